"""What every format does to users' and models' text, and how it writes a number."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from burnish.redaction import redact, secrets

NAME_LIMIT, TEXT_LIMIT = 120, 2000  # characters
MISSING = "\N{EN DASH}"

# Controls but for tab and newline; what reorders text or breaks its line; what UTF-8 cannot hold.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\ud800-\udfff\ufeff\ufffe\uffff]"
)
_secrets: ContextVar[dict[str, str] | None] = ContextVar("secrets", default=None)


@contextmanager
def one_page() -> Iterator[None]:
    """Looks the secrets up once, which for each of a page's texts would take most of its time."""
    token = _secrets.set(secrets())
    try:
        yield
    finally:
        _secrets.reset(token)


def redacted(text: str) -> str:
    known = _secrets.get()
    return str(redact(text)) if known is None or any(one in text for one in known) else text


def visible(text: str) -> str:
    """Without secrets, and with the characters that would act unseen spelled out."""
    text = redacted(text).replace("\r\n", "\n")
    return _UNSEEN.sub(lambda unseen: unseen[0].encode("unicode_escape").decode(), text)


def clipped(text: str, limit: int = TEXT_LIMIT) -> str:
    """Its start and its end, where an answer usually is."""
    if len(text) <= limit:
        return text
    text, half = redacted(text), limit // 2  # half a secret would not be known
    if len(text) <= limit:
        return text
    gap = f"\n[… {len(text) - 2 * half:,} characters left out …]\n" if limit > NAME_LIMIT else "…"
    return text[:half] + gap + text[-half:]


def as_name(text: str) -> str:
    return clipped(text, NAME_LIMIT)


def number(value: float | None, *, signed: bool = False) -> str:
    """Three decimals, unless that would hide it or make it long."""
    if value is None or not math.isfinite(value):
        return MISSING
    size = abs(value) if abs(value) > 1e-12 else 0  # less is a rounding error
    if not size:
        return "0.000"
    form = ".1e" if not 5e-4 <= size < 1e12 else ".3f" if size < 100 else ",.1f"
    return format(value, "+" * signed + form).replace("-", "\N{MINUS SIGN}")


def whole(value: float | None) -> str:
    if isinstance(value, int):  # it may be too large for a float
        return f"{value:,}"
    return MISSING if value is None or not math.isfinite(value) else f"{value:,.0f}"


def span(interval: tuple[float, float] | None, *, signed: bool = False) -> str:
    return " to ".join(number(end, signed=signed) for end in interval) if interval else MISSING


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
