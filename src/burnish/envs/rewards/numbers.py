"""Reads the number that a text gives as its answer."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"(?<![\w.])(?P<sign>[-\u2212](?=[$€£\d.]))?[$€£]?"
    r"(?P<value>(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100})(?:/[1-9]\d{0,99}|\.\d{1,100})?"
    r"|\.\d{1,100})(?P<exponent>[eE][-+]?\d{1,3})?(?!\d)"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_OPERAND = r"\$?\d[\d,.]{0,30}"
_SUM = rf"{_OPERAND}(?: ?(?:[-+*/x\u00d7\u00f7]|\\times|\\cdot) ?{_OPERAND}){{1,20}}"
_WORKING = re.compile(rf"(?<![\w.,-]){_SUM} ?= ?|(?<=\d) \({_SUM}\)")
_STEP_NUMBER = re.compile(r"(?<=\n) {0,8}(\d{1,3})[.)] +(?=[^\W\d]|\*)")
_ANSWER_MARK = re.compile(
    r"(?:####|\\boxed\{|answer\**(?: is:?|:))[\s*$\\({]*\Z", flags=re.IGNORECASE
)
_LIST_JOINT = re.compile(
    r"(?:[\s,;|/%$\\{}()\[\]*?.-]|\b(?:or|and|maybe|perhaps)\b|\b[a-z]\))*", flags=re.IGNORECASE
)
_ALTERNATIVE = re.compile(r"[^.\n]{0,30}\b(?:or|maybe|perhaps)\b[^.\n]{0,30}", re.IGNORECASE)
# Beside these, a number is only part of a value: a time, a power, a root, a multiple of pi.
_CONTINUES = re.compile(r"(?:\d:|\^\{?|\\sqrt\{?|\}\{|\\[dt]?frac\{)\Z")
_IS_CONTINUED = re.compile(r":\d|\^(?!\{?\\circ)| ?\\(?:sqrt|pi)")


def read_number(text: str) -> Fraction | None:
    """The number marked as the answer, or else the last one, unless it is one of a list."""
    text = _without_working(_LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ",")))
    numbers = list(_NUMBER.finditer(text))
    marked = [index for index, number in enumerate(numbers) if _follows(_ANSWER_MARK, number)]
    offered = [numbers[index] for index in marked] or numbers[-1:]
    neighbours = [numbers[index : index + 2] for index in marked] or [numbers[-2:]]
    for pair in neighbours:
        between = text[pair[0].end() : pair[1].start()] if len(pair) == 2 else None
        if between and (_LIST_JOINT.fullmatch(between) or _ALTERNATIVE.fullmatch(between)):
            offered += pair
    if any(_follows(_CONTINUES, one) or _IS_CONTINUED.match(text, one.end()) for one in offered):
        return None
    values = set(map(_value, offered))
    return values.pop() if len(values) == 1 else None


def _without_working(text: str) -> str:
    """Drops sums that come with their result, and the numbers of steps 1, 2, 3…"""
    steps = 0

    def drop_next_step(step: re.Match[str]) -> str:
        nonlocal steps
        if int(step[1]) != steps + 1:
            return step[0]
        steps += 1
        return "Step: "

    return _WORKING.sub("", _STEP_NUMBER.sub(drop_next_step, text))


def _follows(pattern: re.Pattern[str], number: re.Match[str]) -> bool:
    return bool(pattern.search(number.string, max(0, number.start() - 24), number.start()))


def _value(number: re.Match[str]) -> Fraction:
    size = Fraction(number["value"].replace(",", "")) * Fraction("1" + (number["exponent"] or ""))
    return -size if number["sign"] else size
