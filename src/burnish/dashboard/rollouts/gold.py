"""The gold answers of a page's tasks, from the run's copy of its training split."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from burnish.config.schema import ENVIRONMENT_NAME
from burnish.dashboard.rollouts.groups import Group
from burnish.dashboard.rollouts.transcript import Entry, entries_of
from burnish.runs.files import dump

MEGABYTES_READ = 64  # of each split

Answers = dict[tuple[str | None, str | int], list[Entry] | None]


def gold_answers(run: Path, groups: Iterable[Group]) -> Answers:
    """By environment and task. Empty if it has none, and None if it lies beyond what is read."""
    answers: Answers = {(group.environment, group.task): [] for group in groups}
    for name in {environment for environment, _ in answers}:
        if name and not re.fullmatch(ENVIRONMENT_NAME, name):
            continue
        folder = run / "environments" / name if name else run
        tasks = {task for environment, task in answers if environment == name}
        with suppress(OSError, ValueError):  # the replies are worth showing without
            for task, answer in _look_up(folder / "tasks/train.jsonl", tasks):
                answers[name, task] = answer
    return answers


def _look_up(path: Path, tasks: set[str | int]) -> Iterable[tuple[str | int, list[Entry] | None]]:
    wanted = {dump({"id": task})[:-2] + b",": task for task in tasks}  # how its line starts
    starts, left = tuple(wanted), MEGABYTES_READ * 10**6
    with path.open("rb", buffering=2**18) as file:
        for line in file:
            if line.startswith(starts):
                task = wanted.pop(next(filter(line.startswith, starts)))
                starts, output = tuple(wanted), from_json(line).get("output")
                yield task, [] if output in (None, "") else entries_of(output, "assistant")
            if not wanted:
                return
            if (left := left - len(line)) < 0:
                yield from ((task, None) for task in wanted.values())
                return
