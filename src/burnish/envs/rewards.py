"""The stock rewards. Each gives 1 or 0, and reads at most one answer from a reply."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from burnish.envs.choices import choice_reader
from burnish.envs.numbers import read_number
from burnish.types import as_text, split_thinking

STOCK_REWARDS = ("exact", "json", "number", "choice")

# Reads the one answer that a text commits to, or gives None.
Reader = Callable[[str], object]

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def read_exact(text: str) -> str:
    return text.strip()


def read_json(text: str) -> object:
    """The whole text as JSON, or else the only object or array in it."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    fenced = _FENCE.fullmatch(text.strip())
    try:
        return _comparable(decoder.decode(fenced[1] if fenced else text))
    except (ValueError, RecursionError):
        pass
    if not (opening := re.search(r"[{\[]", text)):
        return None
    try:
        value, end = decoder.raw_decode(text, opening.start())
        return None if re.search(r"[{\[]", text[end:]) else _comparable(value)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return dict(pairs)


def _comparable(value: Any) -> object:
    """Equal exactly where the JSON values are: in Python alone, true would equal 1."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (repr(value),) if value is None or isinstance(value, bool) else value


def gold_answer(output: Any) -> str:
    return split_thinking(as_text(output))[1]


def stock_reader(name: str, gold_answers: Iterable[str]) -> Reader:
    readers: dict[str, Reader] = {"exact": read_exact, "json": read_json, "number": read_number}
    read = choice_reader(map(_composed, gold_answers)) if name == "choice" else readers[name]
    return lambda text: read(_composed(text))


def _composed(text: str) -> str:
    """An accent may be stored with its letter or after it."""
    return unicodedata.normalize("NFC", text)
