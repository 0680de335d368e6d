"""Picks the tasks that are worth playing."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice, zip_longest
from typing import Any, TypeVar

from burnish.types import Task, as_text

T = TypeVar("T")

_GOLDEN = 0.6180339887


def spread(items: Sequence[T], count: int) -> list[T]:
    """The first, the last, and then others such that any prefix covers the whole sequence.

    An even stride would miss a flaw that recurs in step with it.
    """
    last = len(items) - 1
    shares = [0.0, 1.0, *(step * _GOLDEN % 1 for step in range(1, 4 * count))]
    places = dict.fromkeys(round(share * last) for share in shares if items)
    return [items[place] for place in list(places)[:count]]


def odd_ones(tasks: Sequence[Task], count: int) -> list[Task]:
    """A task of each shape, the rarest first: a row that lacks a field is easily missed."""
    examples: dict[Hashable, Task] = {}
    seen: Counter[Hashable] = Counter()
    for task in tasks:
        shape = (_shape(task.input, 0), _shape(task.output, 0), _shape(task.metadata, 2))
        examples.setdefault(shape, task)
        seen[shape] += 1
    return [examples[shape] for shape in sorted(seen, key=seen.__getitem__)[:count]]


def one_of_each_answer(tasks: Sequence[Task], count: int) -> list[Task]:
    """Where a few labels recur, each in turn: a rare one must not go untried. Otherwise none."""
    by_answer = defaultdict(list)
    for task in tasks:
        by_answer[as_text(task.output)].append(task)
    rounds = zip_longest(*by_answer.values()) if len(by_answer) <= count else ()
    return [task for one in islice(rounds, count) for task in one if task][:count]


def distinct(tasks: Iterable[Task]) -> list[Task]:
    return list({id(task): task for task in tasks}.values())


def _shape(value: Any, depth: int) -> Hashable:
    if isinstance(value, dict) and depth:
        return frozenset((key, _shape(item, depth - 1)) for key, item in value.items())
    if isinstance(value, str):
        return "number" if value.isdigit() else "text" if value.strip() else "blank"
    return type(value).__name__, isinstance(value, list | dict) and not value
