"""The stock rewards. Each gives 1 or 0, and a reply that hedges between answers gets 0."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any

from burnish.types import as_text, split_thinking

# Reads the one answer that a text commits to, or gives None.
Reader = Callable[[str], object]

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_NUMBER = re.compile(
    r"(?<![\w.])(?P<sign>[-\u2212](?=[$€£\d.]))?[$€£]?"
    r"(?P<value>(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})(?:/[1-9]\d{0,99}|\.\d{1,100})?"
    r"|\.\d{1,100})(?P<exponent>[eE][-+]?\d{1,3})?(?!\d)"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_ANSWER_MARK = re.compile(r"(?:####|\\boxed\{|answer(?: is:?|:))[\s*$\\({]*\Z", re.IGNORECASE)
_LIST_JOINT = re.compile(
    r"(?:[\s,;|%$\\{}()\[\]*?.-]|\b(?:or|and|maybe|perhaps)\b)*", re.IGNORECASE
)
_ALTERNATIVE = re.compile(r"[^.\n]{0,30}\b(?:or|maybe|perhaps)\b[^.\n]{0,30}", re.IGNORECASE)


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


def read_number(text: str) -> Fraction | None:
    """The number marked as the answer, or else the last one, unless it is one of a list."""
    text = _FRACTION.sub(r"\1/\2", text)
    numbers = list(_NUMBER.finditer(text))
    marked = [
        index
        for index, number in enumerate(numbers)
        if _ANSWER_MARK.search(text, max(0, number.start() - 24), number.start())
    ]
    if not numbers:
        return None

    def offered() -> Iterator[re.Match[str]]:
        for index in marked or [len(numbers) - 1]:
            yield numbers[index]
            first = index if marked or index == 0 else index - 1
            if first + 1 < len(numbers):
                left, right = numbers[first : first + 2]
                between = text[left.end() : right.start()]
                if _LIST_JOINT.fullmatch(between) or _ALTERNATIVE.fullmatch(between):
                    yield from (left, right)

    values = {_value(number) for number in offered()}
    return values.pop() if len(values) == 1 else None


def _value(number: re.Match[str]) -> Fraction:
    size = Fraction(number["value"].replace(",", "")) * Fraction("1" + (number["exponent"] or ""))
    return -size if number["sign"] else size


def choice_reader(options: Iterable[str]) -> Reader:
    """Reads the only option that a text names, as a whole word and in any letter case."""
    labels = {option.strip().casefold() for option in options} - {""}
    letters = all(len(label) == 1 and "a" <= label <= "z" for label in labels)
    if letters:  # a quiz also offers the letters that are never right
        labels = set(map(chr, range(ord("a"), ord(max([*labels, "e"])) + 1)))
    # The longest first, so that "very good" is not also read as "good".
    longest_first = sorted(labels, key=lambda label: (-len(label), label))
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")

    def read(text: str) -> str | None:
        if letters:  # the article "a" and the pronoun "I" name no option
            text = re.sub(r"\b(?:[aA]|I)(?= (?!or\b|and\b|is\b)[a-z]{2}|')", "", text)
        named = set(pattern.findall(text.casefold()))
        return named.pop() if len(named) == 1 else None

    return read


def gold_answer(output: Any) -> str:
    return split_thinking(as_text(output))[1]


def stock_reader(name: str, gold_answers: Iterable[str]) -> Reader:
    if name == "choice":
        return choice_reader(gold_answers)
    readers: dict[str, Reader] = {"exact": read_exact, "json": read_json, "number": read_number}
    return readers[name]


STOCK_REWARDS = ("exact", "json", "number", "choice")
