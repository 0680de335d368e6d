"""Every number that a run has recorded against its steps, by name."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from burnish.runs.folder import METRICS_FILE, SCORES_FILE, Record, RunFolder

Numbers = NDArray[np.float64]

MAX_EVALUATIONS = 60  # whose episodes are read
_NUMBERS = (int, float)
_LARGEST = 1e100  # sums of these stay finite
_SHARES = {
    "truncated": "episodes",
    "unscored": "episodes",
    "discarded": "episodes",
    "flat_groups": "tasks",
}


@dataclass(frozen=True)
class Series:
    """Finite values, at steps that rise."""

    steps: Numbers
    values: Numbers

    @classmethod
    def of(cls, by_step: dict[int, float]) -> Self:
        steps = sorted(by_step)
        return cls(np.array(steps, float), np.array([by_step[step] for step in steps], float))


History = dict[str, Series]


def read_history(run: RunFolder, until: float = math.inf) -> History:
    """Names start with train/, share/, metrics/, hook/, environments/, eval/ or eval-metrics/."""
    found: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for step, prefix, table in chain(_evaluations(run), _steps(run)):
        columns = found[prefix]
        for name, value in table.items() if step <= until else ():
            if type(value) in _NUMBERS and -_LARGEST < value < _LARGEST:  # is_number, but no call
                columns[name][step] = value
    return {
        f"{prefix}/{name}": Series.of(by_step)
        for prefix, columns in found.items()
        for name, by_step in columns.items()
    }


def evaluated_steps(run: RunFolder) -> list[int]:
    return sorted({line["step"] for line in _lines(run, SCORES_FILE)})


def outcomes_file(step: int) -> str:
    return f"eval/step-{step}.jsonl" if step else "eval/base.jsonl"


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS and abs(value) < _LARGEST


def _steps(run: RunFolder) -> Iterator[tuple[int, str, Record]]:
    for line in _lines(run, METRICS_FILE):
        step = line.pop("step")
        yield step, "train", line
        yield step, "metrics", _table(line, "metrics")
        yield step, "hook", _table(line, "hook")
        if each := _table(line, "environments"):
            yield step, "environments", {name: _table(each, name).get("reward") for name in each}
        shares = {
            part: line[part] / line[total]
            for part, total in _SHARES.items()
            if is_number(line.get(part)) and is_number(line.get(total)) and line[total]
        }
        yield step, "share", shares


def _evaluations(run: RunFolder) -> Iterator[tuple[int, str, Record]]:
    for line in _lines(run, SCORES_FILE):
        yield line.pop("step"), "eval", line
    steps = evaluated_steps(run)
    for step in {*steps[:: math.ceil(len(steps) / MAX_EVALUATIONS) or 1], *steps[-1:]}:
        named = defaultdict(list)
        for outcome in run.lines(outcomes_file(step)):
            for name, value in _table(outcome, "metrics").items():
                if is_number(value):
                    named[name].append(value)
        yield step, "eval-metrics", {name: fmean(own) for name, own in named.items()}


def _lines(run: RunFolder, name: str) -> list[Record]:
    return [line for line in run.lines(name) if type(line.get("step")) is int]


def _table(record: Record, key: str) -> Record:
    return table if isinstance(table := record.get(key), dict) else {}
