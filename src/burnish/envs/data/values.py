"""Parses JSON from data files, in a whole row or in one cell, within the limits."""

import ast
import json
import re
import warnings
from collections import Counter
from typing import Any

from burnish.envs.data.reading import MAX_NESTING, TOO_DEEP
from burnish.errors import InputError, shorten

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser needs far more memory than JSON's


class RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


# pandas writes NaN for a value that is missing.
DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def flaw_in(value: Any, source: str) -> str | None:
    """Why a value that was parsed from `source` cannot be used. Most need no closer look."""
    shallow = source.count("{") + source.count("[") <= MAX_NESTING
    if shallow and "\\ud" not in source and "\\uD" not in source:
        return None
    return _flaw(value, MAX_NESTING)


def parse_cell(value: Any, column: str) -> Any:
    """A list or an object, which a table can only hold as text."""
    if not isinstance(value, str):
        return value
    if not (text := value.strip()):
        return None
    mend = f"Correct the cell. If {column!r} is meant as plain text, rename the column."
    try:
        parsed = _json_or_python(text)
    except RepeatedKey as error:
        raise InputError(f"A row has the key {shorten(error)!r} twice.", mend=mend) from None
    except RecursionError:
        raise InputError(TOO_DEEP, mend=mend) from None
    except ValueError as error:
        cause = f"The row's {column} is not valid JSON ({shorten(error, 70)}): {shorten(text, 40)}"
        raise InputError(cause, mend=mend) from None
    if flaw := flaw_in(parsed, text):
        raise InputError(flaw, mend=mend)
    return parsed


def _json_or_python(text: str) -> Any:
    """pandas saves a column of lists or dicts as Python would print them."""
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        if len(text) > _MAX_PYTHON_CHARACTERS or not re.match(r"\[?\s*\{'", text):
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(text)))
        except (SyntaxError, TypeError, ValueError, MemoryError):
            raise error from None


def _flaw(value: Any, depth_left: int) -> str | None:
    if isinstance(value, str):
        return "A row holds half of a Unicode character." if _SURROGATE.search(value) else None
    if not isinstance(value, dict | list):
        return None
    if not depth_left:
        return TOO_DEEP
    children = [*value, *value.values()] if isinstance(value, dict) else value
    return next(filter(None, (_flaw(child, depth_left - 1) for child in children)), None)
