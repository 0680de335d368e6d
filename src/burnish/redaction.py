"""Keeps the values of secret environment variables out of what is stored and shown."""

import os
import re
from collections.abc import Iterable
from typing import Any

_SECRET_NAME = re.compile(r"((^|_)KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$", re.I)
# Shorter values are too likely to be ordinary words.
_SHORTEST_LISTED, _SHORTEST_GUESSED = 6, 12

_listed: set[str] = set()


def protect(names: Iterable[str]) -> None:
    """Treats these variables as secrets, whatever they are called."""
    _listed.update(names)


def secrets() -> dict[str, str]:
    """Each secret value with its variable's name, longest first."""
    found = {os.environ[name]: name for name in os.environ if _is_secret(name)}
    found |= {repr(value)[1:-1]: name for value, name in found.items()}  # as an error quotes it
    return dict(sorted(found.items(), key=lambda entry: -len(entry[0])))


def secret_in(value: Any, known: dict[str, str] | None = None) -> str | None:
    """The name of a secret that this text, or any text within this JSON value, holds."""
    known = secrets() if known is None else known
    return next((name for one, name in known.items() if _replace(value, {one: ""}) != value), None)


def redact(value: Any) -> Any:
    """Text or a JSON value, with `[NAME]` in place of each secret."""
    known = secrets()
    return _replace(value, known) if known else value


def _is_secret(name: str) -> bool:
    if name in _listed:
        return len(os.environ[name]) >= _SHORTEST_LISTED
    if not _SECRET_NAME.search(name):
        return False
    value = os.environ[name]
    is_file = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (never an error)
    return len(value) >= _SHORTEST_GUESSED and not is_file


def _replace(value: Any, known: dict[str, str]) -> Any:
    if isinstance(value, str):
        for secret, name in known.items():
            value = value.replace(secret, f"[{name}]")
    elif isinstance(value, dict):
        return {_replace(key, known): _replace(item, known) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        return type(value)(_replace(item, known) for item in value)
    return value
