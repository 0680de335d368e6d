"""An HTTP client for a server in this process."""

import httpx2


def loopback_client() -> httpx2.AsyncClient:
    """No proxy applies, loading certificates would only take time, and the model may be slow."""
    return httpx2.AsyncClient(trust_env=False, verify=False, timeout=None)
