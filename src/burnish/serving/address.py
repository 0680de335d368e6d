"""Where the server listens, and whether it may do so without a key."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from burnish.errors import BurnishError, shorten
from burnish.openai_api.guards import is_loopback

KEY_VARIABLE = "BURNISH_API_KEY"


class ServerError(BurnishError):
    """The server cannot be set up as it was asked to be."""

    exit_status = 3


def choose_key(given: str | None) -> str | None:
    key = (os.environ.get(KEY_VARIABLE, "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()) or (given is not None and not key):
        cause = "The API key is empty, or holds characters that a header cannot carry."
        raise ServerError(cause, mend="Use ASCII letters, digits and punctuation.")
    return key or None


@contextmanager
def bound(host: str, port: int, has_key: bool) -> Iterator[socket.socket]:
    """It does not listen yet, so clients are turned away until the model is loaded."""
    if not 0 <= port < 2**16:
        raise ServerError(f"There is no port {port}.", mend="Use 1 to 65535, or 0 for a free one.")
    if not (has_key or is_loopback(host)):
        raise ServerError(
            f"Other machines may reach {shorten(host)!r}, so the server needs a key.",
            where="--host",
            mend=f"Set {KEY_VARIABLE}, or pass --api-key.",
        )
    with explained(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # With the protocol named, asyncio turns off Nagle's delay on each connection.
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
    with listener:
        with explained(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


def listen(listener: socket.socket) -> str:
    """Returns the base URL for clients."""
    host, port = listener.getsockname()[:2]
    with explained(host, port):
        listener.listen(socket.SOMAXCONN)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


@contextmanager
def explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not a host name"
        cause = f"Cannot listen on {shorten(host)!r}, port {port}: {reason}."
        raise ServerError(cause, mend="Choose another --port or --host.") from None
