"""A screening's histogram and splits, in words."""

import math
from collections.abc import Iterator
from typing import TextIO

from burnish.display.text import Line, print_lines
from burnish.experiments.screening.summary import Screening
from burnish.invocation import from_here

_BAR_WIDTH, _ALL_ROWS_UP_TO = 40, 32


def show_screening(result: Screening, stream: TextIO) -> None:
    print_lines(_lines(result), stream)


def _lines(result: Screening) -> Iterator[Line]:
    yield []
    yield [("passes   tasks", "bold")]
    most = max(*result.histogram, 1)
    for passes, tasks in enumerate(result.histogram):
        if tasks or result.attempts <= _ALL_ROWS_UP_TO:
            kept = result.min_passes <= passes <= result.max_passes
            row = f"{f'{passes}/{result.attempts}':>6} {tasks:>7,}  {'kept' if kept else '':4}  "
            bar = "#" * math.ceil(_BAR_WIDTH * tasks / most)
            yield [((row + bar).rstrip(), "green" if kept else "dim")]
    yield []
    yield [(f"{result.train:,} train, {result.dev:,} dev and {result.test:,} test task(s)", "bold")]
    if result.earlier:
        yield [(f"{result.earlier:,} task(s) had been screened in an earlier round.", "")]
    if result.waiting:
        yield [(f"{result.waiting:,} task(s) are left for a later round, with --after.", "")]
    for warning in result.warnings:
        yield [(f"warning: {warning}", "yellow")]
    kind = "shard {}/{}".format(*result.shard) if result.shard else "manifest"
    yield [(f"{kind}  ", "dim"), (str(from_here(result.path)), "")]
