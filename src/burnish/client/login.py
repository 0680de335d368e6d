"""Which team server commands go to, if any. Every command asks, so this imports little."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from burnish.errors import InputError, shorten
from burnish.invocation import command
from burnish.runs.reference import is_name

SERVER_VARIABLE, KEY_VARIABLE = "BURNISH_SERVER", "BURNISH_SERVER_KEY"
LOCAL = "local"


@dataclass(frozen=True)
class Login:
    url: str
    key: str = field(repr=False)

    @classmethod
    def checked(cls, url: str, key: str) -> "Login":
        if not ((key := key.strip()) and key.isascii() and key.isprintable()):
            cause = "The key is empty, or holds characters that no key has."
            raise InputError(cause, mend="Copy it again. An admin can make a new one.")
        return cls(checked_url(url), key)


def current() -> Login | None:
    """The variables come before the stored login."""
    chosen, key = (os.environ.get(name, "").strip() for name in (SERVER_VARIABLE, KEY_VARIABLE))
    if chosen == LOCAL:
        return None
    if chosen and key:
        return Login.checked(chosen, key)
    stored = _stored()
    if chosen and not (stored and stored.url == checked_url(chosen)):
        raise InputError(
            f"{SERVER_VARIABLE} names a server for which there is no key.",
            mend=f"Set {KEY_VARIABLE}, or run `{command('login', checked_url(chosen))}`.",
        )
    return Login.checked(stored.url, key) if stored and key else stored


def required() -> Login:
    if login := current():
        return login
    is_local = os.environ.get(SERVER_VARIABLE) == LOCAL
    raise InputError(
        "This needs a team server, and " + ("--local is on." if is_local else "none is logged in."),
        mend=f"Run `{command('login', 'URL')}`. `{command('server')}` starts one.",
    )


def holding(run: object) -> Login | None:
    """A name is that of a run on the server. A path is always one of this machine."""
    return current() if isinstance(run, str) and is_name(run, with_step=True) else None


def checked_url(url: str) -> str:
    mend = "Write it like http://127.0.0.1:8200 or https://burnish.example.com."
    try:
        parts = urlsplit(url.strip())
        is_plain = not (parts.query or parts.fragment or parts.path.strip("/")) and parts.port != 0
    except ValueError:
        is_plain = False
    if "@" in url:  # which is not repeated, since a password may precede it
        raise InputError("A server's address takes no user or password.", mend=mend)
    if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
        raise InputError(f"{shorten(url)!r} is not a server's address.", mend=mend)
    return f"{parts.scheme}://{parts.netloc.lower()}"


def login_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "burnish/login.json")


def store(login: Login) -> None:
    path = login_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as private:
            json.dump(asdict(login), private)
        Path(private.name).replace(path)
    except OSError as error:
        mend = f"Set {SERVER_VARIABLE} and {KEY_VARIABLE} instead."
        cause = f"Cannot store the login: {error.strerror}."
        raise InputError(cause, where=str(path), mend=mend) from None


def forget() -> bool:
    """Says whether there was one."""
    try:
        login_file().unlink()
    except FileNotFoundError:
        return False
    except OSError as error:
        cause = f"Cannot remove the login: {error.strerror}."
        raise InputError(cause, where=str(login_file()), mend="Remove it by hand.") from None
    return True


def _stored() -> Login | None:
    try:
        if not os.path.lexists(path := login_file()):
            return None
    except RuntimeError:  # a user without a home, as in some containers
        return None
    try:
        found = json.loads(path.read_bytes())
        return Login.checked(found["url"], found["key"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, InputError):
        mend = f"Log in again, or run `{command('logout')}`."
        raise InputError("The stored login cannot be read.", where=str(path), mend=mend) from None
