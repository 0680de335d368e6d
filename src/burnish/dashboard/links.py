"""Addresses of pages. All that a page shows follows from its address."""

from typing import Any
from urllib.parse import quote, urlencode


def url(path: str, /, **query: Any) -> str:
    """Without the parameters that are None or empty. A list is repeated."""
    given = {key: value for key, value in query.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def run_url(name: str, page: str = "", /, **query: Any) -> str:
    return url(f"/runs/{quote(name, safe='', errors='replace')}/{page}".rstrip("/"), **query)


def view_url(path: str, defaults: dict[str, Any], view: dict[str, Any], /, **changes: Any) -> str:
    """That of a page's view with some changes, without the parameters that go without saying."""
    asked = (view | changes).items()
    return url(path, **{key: value for key, value in asked if value != defaults.get(key)})
