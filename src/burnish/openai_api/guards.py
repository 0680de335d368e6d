"""What a request must pass before it is read. Each guard raises ApiError."""

import hmac
import ipaddress
import json
import re
from typing import Any

from starlette.requests import ClientDisconnect, Request

from burnish.errors import shorten
from burnish.openai_api.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20  # holds the largest image that Burnish reads, in base64

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def bearer_key(request: Request) -> str:
    """Empty if the request has none."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def wrong_key() -> ApiError:
    return ApiError(
        401,
        "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )


def require_key(request: Request, key: str) -> None:
    if not hmac.compare_digest(bearer_key(request).encode(), key.encode()):
        raise wrong_key()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_loopback_host(request: Request) -> None:
    """A web page can point its own name at 127.0.0.1, but cannot hide that name."""
    given = request.headers.get("host", "")
    host = given[1:].partition("]")[0] if given.startswith("[") else given.partition(":")[0]
    if not is_loopback(host):
        raise ApiError(
            403,
            f"A server without a key answers only to localhost, not to {shorten(given)!r}. "
            "Use that name, or start the server with a key.",
        )


async def read_json(request: Request, limit: int = MAX_BODY_BYTES) -> Any:
    """A web page cannot send this content type to another site without that site's consent."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise ApiError(415, "Send the body with 'Content-Type: application/json'.")
    too_large = ApiError(413, f"The body is larger than {limit:,} bytes.", code="body_too_large")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > limit:
        raise too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return _parsed(body.decode("utf-8-sig"))
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body was complete.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {shorten(error)}.") from None


def _parsed(text: str) -> Any:
    """JavaScript can cut a character in half. No tokenizer takes that, so it becomes "?"."""
    value = json.loads(text)
    if _SURROGATE.search(text):
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value
