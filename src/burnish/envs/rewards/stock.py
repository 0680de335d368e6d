"""The stock rewards. Each gives 1 or 0, and reads at most one answer from a reply."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from burnish.envs.rewards.choices import choice_reader
from burnish.envs.rewards.formulas import read_formula
from burnish.envs.rewards.numbers import read_number
from burnish.errors import Unscored, shorten
from burnish.messages import gold_messages
from burnish.types import Task, ToolCall, split_thinking

STOCK_REWARDS = ("exact", "json", "number", "choice", "math")

T = TypeVar("T")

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
    """The last gold reply, without its reasoning."""
    messages = gold_messages(output)
    return split_thinking(messages[-1]["content"])[1] if messages else ""


def read_gold(read: Callable[[str], T | None], task: Task) -> T:
    """Without this guard, a reply with no answer would match a gold output with none."""
    gold = gold_answer(task.output)
    if not gold.strip() or (answer := read(gold)) is None:
        raise Unscored(f"The gold output of {task.where} has no single answer: {shorten(gold)!r}.")
    return answer


def same_answer(read: Reader, task: Task, reply: str) -> float:
    return float(read(reply) == read_gold(read, task))


def same_calls(made: Sequence[ToolCall], wanted: Sequence[ToolCall]) -> float:
    """The same tools with the same arguments, as often, in any order."""
    ours, theirs = (
        [(call.name, _comparable(call.arguments)) for call in calls] for calls in (made, wanted)
    )
    same_number = len(ours) == len(theirs)
    return float(same_number and all(ours.count(call) == theirs.count(call) for call in theirs))


def stock_reader(name: str, gold_answers: Iterable[str] = ()) -> Reader:
    readers: dict[str, Reader] = {
        "exact": read_exact,
        "json": read_json,
        "number": read_number,
        "math": read_formula,
    }
    read = choice_reader(map(_composed, gold_answers)) if name == "choice" else readers[name]
    return lambda text: read(_composed(text))


def _composed(text: str) -> str:
    """An accent may be stored with its letter or after it."""
    return unicodedata.normalize("NFC", text)
