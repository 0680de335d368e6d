"""Compares maths answers by value, through math-verify."""

import importlib.util
import math
import threading
from functools import lru_cache
from typing import Any

from burnish.envs.rewards.formulas import read_formula
from burnish.envs.rewards.stock import read_gold
from burnish.errors import InputError, Unscored, shorten
from burnish.types import Task

TIMEOUT_SECONDS = 5
_DECIMAL_PLACES = 6


def math_answer(task: Task, reply: str) -> float:
    """1 if the reply's answer has the value of the one in `task.output`, and otherwise 0."""
    require_math_verify()
    if threading.current_thread() is not threading.main_thread():
        raise InputError(
            "math_answer() was called in a thread, where math-verify cannot time itself out.",
            mend="Call it directly, without asyncio.to_thread or an executor.",
        )
    gold, answer = read_gold(read_formula, task), read_formula(reply)
    return float(answer is not None and (answer == gold or _equal(gold, answer)))


def require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise InputError(
            "The maths reward needs math-verify, which is not installed.",
            mend="pip install 'burnish[math]'",
        )


def _equal(gold: str, answer: str) -> bool:
    from math_verify import verify  # type: ignore[import-untyped, unused-ignore]
    from math_verify.errors import TimeoutException  # type: ignore[import-untyped, unused-ignore]

    try:
        wanted = _parsed(gold)
        return bool(
            verify(
                wanted,
                _parsed(answer),
                float_rounding=_places(wanted),
                timeout_seconds=TIMEOUT_SECONDS,
                raise_on_error=True,  # or else a timeout would pass for a wrong answer
            )
        )
    except TimeoutException:
        raise Unscored(
            f"math-verify took over {TIMEOUT_SECONDS} s to compare {shorten(answer)!r} with "
            f"{shorten(gold)!r}."
        ) from None
    except Exception:  # sympy raises all kinds at nonsense, such as a matrix plus a set
        return False


@lru_cache(maxsize=1024)
def _parsed(formula: str) -> list[Any]:
    """The value if it parses, and the tidied text, which is compared where it does not."""
    from math_verify import LatexExtractionConfig, parse

    return list(
        parse(
            rf"\boxed{{{formula}}}",
            # The box goes first, or else a part of the formula could be taken for the whole.
            [LatexExtractionConfig(boxed_match_priority=0)],
            extraction_mode="first_match",
            parsing_timeout=TIMEOUT_SECONDS,
            raise_on_error=True,
        )
    )


def _places(gold: list[Any]) -> int:
    """More for a small number, which would otherwise be rounded to 0."""
    size = abs(float(gold[0])) if gold and getattr(gold[0], "is_comparable", False) else 0
    return _DECIMAL_PLACES + (int(-math.log10(size)) if 0 < size < 1 else 0)
