"""The addresses and keys of the servers that a config names."""

import os
from urllib.parse import urlsplit

from burnish.errors import InputError
from burnish.redaction import secret_in


def check_url(url: str, whose: str, key: str, variable: str) -> None:
    """It is not shown, since a malformed one may hold a password."""
    import httpx2

    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        usable = usable and not ("@" in parts.netloc or parts.query or parts.fragment)
        httpx2.URL(url)
    except (ValueError, httpx2.InvalidURL):
        usable = False
    if not usable or secret_in(url):
        raise InputError(
            f"The {whose}'s address is not a plain URL.",
            key=key,
            mend=f'Write it like "http://HOST:8000/v1", and put any key in {variable}.',
        )


def key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no key has.", mend="Set it again.")
    return key


def authorization(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}
