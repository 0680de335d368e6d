"""Addresses of pages. All that a page shows follows from its address."""

from typing import Any
from urllib.parse import quote, urlencode


def url(path: str, /, **query: Any) -> str:
    """Without the parameters that are None or empty. A list is repeated."""
    given = {key: value for key, value in query.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def run_url(name: str, page: str = "", /, **query: Any) -> str:
    return url(f"/runs/{quote(name, safe='', errors='replace')}/{page}".rstrip("/"), **query)
