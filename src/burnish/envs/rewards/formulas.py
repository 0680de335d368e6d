"""Reads the maths that a text gives as its answer, as LaTeX.

math-verify's own search takes the last of several answers, and does not know the `####` mark.
"""

import re
from decimal import Decimal
from fractions import Fraction

from burnish.envs.rewards.numbers import read_number

MAX_FORMULA_CHARACTERS = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)\s{0,9}\{")
_BRACE = re.compile(r"\\.|[{}]")
_MARK = re.compile(r"(?:####|answer\**(?: is:?|:))[\s*]{0,20}", flags=re.IGNORECASE)
_SENTENCE = re.compile(r".{0,1000}?(?=\.\s|\n|\Z)")
_FORMULA = re.compile(
    r"\$\$([^$]{1,1000})\$\$|\\\[((?:(?!\\\[).){1,1000}?)\\\]|\\\(((?:(?!\\\().){1,1000}?)\\\)"
    r"|(?<!\\)\$(?!\s)((?:\\\$|[^$\n]){1,1000}?)(?<![\s\\])\$(?!\d)",  # but not "$5 or $6"
    flags=re.DOTALL,
)
_LIST_JOINT = re.compile(r"(?:[\s,;|/*?.-]|\b(?:or|and|maybe|perhaps)\b|\b[a-z]\)){0,20}")
_COMMAND = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(
    r"\b(?!(?:sqrt|sin|cos|tan|log|exp|xyz|abc)\b)[^\W\d]{3,}|\b(?:i[stnf]|so|to|of|or|we|no)\b",
    flags=re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"[-\u2212]?[$€£]?(?:\d{1,3}(?:,\d{3})+|\d*)\.?\d*(?:[eE][-+]?\d+)?")
_GAP = re.compile(r"(?<=\d)(?:\s|~|\\[,;:! ]|\\q?quad)+(?=\d)")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.^_])\d{1,3}(?:(?: |\\,)\d{3})+(?!\d)")
_MIXED_NUMBER = re.compile(r"(?<=\d) (\d+)/(\d+)")
_OR = r"[\s$*,})\]\\]{1,9}(?:or|maybe|perhaps)(?: maybe| perhaps)?[\s$*(\[\\]{1,9}"
_HEDGE_BEFORE = re.compile(rf"\d{_OR}(?:boxed\{{)?\Z")
_HEDGE_AFTER = re.compile(rf"{_OR}(?:-?\d|d?frac|sqrt)")
_HEDGE_IN_TEXT = re.compile(r"\\text[a-z]*\{[^{}]*\b(?:or|and|maybe|perhaps) -?\d")


def read_formula(text: str) -> str | None:
    """What is boxed, or else marked as the answer, or else the last formula or number.

    Several answers are joined into one list, which equals only a gold answer that is that list.
    """
    offered = _boxed(text) or _marked(text) or _unmarked(text)
    distinct = list(dict.fromkeys(one.strip() for one in offered))
    formula = ", ".join(distinct)
    if not 0 < len(formula) <= MAX_FORMULA_CHARACTERS or _HEDGE_IN_TEXT.search(formula):
        return None
    return None if len(distinct) == 1 and _is_hedged(formula, text) else _without_gaps(formula)


def _is_hedged(formula: str, text: str) -> bool:
    """Whether the text's last word on it is "this or another", outside the delimiters."""
    before, found, after = text.rpartition(formula)
    return bool(found and (_HEDGE_BEFORE.search(before[-40:]) or _HEDGE_AFTER.match(after)))


def _without_gaps(formula: str) -> str:
    """math-verify adds up numbers that stand side by side, so that "20 22" would be 42."""
    formula = _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), formula)
    formula = _MIXED_NUMBER.sub(r"\\frac{\1}{\2}", formula)
    return _GAP.sub(", ", formula)


def _boxed(text: str) -> list[str]:
    contents, end = [], 0
    while box := _BOX.search(text, end):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                break
        if depth:
            return [""]  # cut off in the middle of its answer
        contents.append(text[box.end() : brace.start()])
        end = brace.end()
    return contents


def _marked(text: str) -> list[str]:
    offered, numeric = [], False
    for mark in _MARK.finditer(text):
        sentence = _SENTENCE.match(text, mark.end())
        if listed := _formulas_from(text, mark.end()):
            offered += listed
        elif sentence and (bare := _bare(sentence[0])):
            offered.append(bare)
        elif re.match(r"[-\u2212$€£.]{0,3}\d", text[mark.end() : mark.end() + 4]):
            numeric = True
    return [*offered, _number(text)] if numeric else offered


def _unmarked(text: str) -> list[str]:
    formulas = list(_FORMULA.finditer(text))
    if not formulas:
        return [_bare(text) or _number(text)]
    if re.search(r"\d", text[formulas[-1].end() :]):
        return [_number(text)]
    first = formulas.pop()
    while formulas and _LIST_JOINT.fullmatch(text, formulas[-1].end(), first.start()):
        first = formulas.pop()
    return _formulas_from(text, first.start())


def _formulas_from(text: str, start: int) -> list[str]:
    """The formula that starts here, and those listed with it."""
    listed = []
    while formula := _FORMULA.match(text, start):
        listed.append("".join(filter(None, formula.groups())))
        joint = _LIST_JOINT.match(text, formula.end())
        start = (joint or formula).end()
    return listed


def _bare(text: str) -> str:
    """The text, if it is a formula without delimiters. A plain number is left to `read_number`."""
    text = text.strip().rstrip(".").strip("*")
    if len(text) > MAX_FORMULA_CHARACTERS or _PLAIN_NUMBER.fullmatch(text):
        return ""
    return "" if _WORD.search(_COMMAND.sub(" ", text)) else text


def _number(text: str) -> str:
    number = read_number(text)
    return "" if number is None else _as_latex(number)


def _as_latex(number: Fraction) -> str:
    """A decimal where that is exact, since math-verify lets only decimals be rounded."""
    decimal = Decimal(number.numerator) / number.denominator
    exact = Fraction(decimal) == number
    return f"{decimal:f}" if exact else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
