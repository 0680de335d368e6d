"""Reads the option that a text chooses."""

import re
from collections.abc import Callable, Iterable
from functools import partial

_NO_OPTION = re.compile(
    r"\b(?:[a-z]\.){2,}|\b\w+['\u2019][a-z]{1,2}\b"  # "e.g.", "I'd"
    r"|\b(?:[aA]|I)(?= (?!(?:or|and|is|seems|looks|because|since|maybe)\b)[a-z]{2})"  # "a dog"
)
_MARKED = re.compile(
    r"(?:answer\**(?: is:?|:)|\\boxed\{)[\s*(]{0,9}([a-z])\b"
    r"|^[ *(]{0,9}([a-z])[.:)]|\b([a-z])\)",
    flags=re.MULTILINE,
)
_NEXT_IN_LIST = re.compile(r"(?:\W|\b(?:or|and|maybe|perhaps)\b){0,20}\b([a-z])\b")


def choice_reader(options: Iterable[str]) -> Callable[[str], str | None]:
    """Reads the only option that a text names, as a whole word and in any letter case."""
    labels = {option.strip().casefold() for option in options} - {""}
    if all(len(label) == 1 and "a" <= label <= "z" for label in labels):
        # A quiz also offers the letters that are never right.
        return partial(_read_letter, last=max([*labels, "e"]))
    # The longest first, so that "very good" is not also read as "good".
    longest_first = sorted(labels, key=lambda label: (-len(label), label))
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")
    return lambda text: _only(pattern.findall(text.casefold()))


def _read_letter(text: str, last: str) -> str | None:
    """A letter marked as the answer outweighs those in its explanation: "B) Vitamin C"."""
    text = _NO_OPTION.sub("_", text).casefold()
    marked: list[str] = []
    for mark in _MARKED.finditer(text):
        marked += filter(None, mark.groups())
        if following := _NEXT_IN_LIST.match(text, mark.end()):
            marked.append(following[1])
    named = [letter for letter in marked if letter <= last] or re.findall(rf"\b[a-{last}]\b", text)
    return _only(named)


def _only(named: list[str]) -> str | None:
    return named[0] if len(set(named)) == 1 else None
