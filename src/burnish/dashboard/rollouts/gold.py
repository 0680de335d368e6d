"""The gold answers of a page's tasks, from the run's copy of its training split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json

from burnish.config.schema import ENVIRONMENT_NAME
from burnish.dashboard.rollouts.groups import Group
from burnish.dashboard.rollouts.transcript import Entry, entries_of
from burnish.images.parts import without_image_data
from burnish.runs.files import dump

MEGABYTES_READ = 64  # of each split

Answers = dict[tuple[int, int], list[Entry] | None]


def gold_answers(run: Path, groups: Sequence[Group]) -> Answers:
    """By step and group. Empty if it has none, and None if it lies beyond what is read."""
    answers: Answers = {(group.step, group.number): [] for group in groups}
    for name in {group.environment for group in groups}:
        if name and not re.fullmatch(ENVIRONMENT_NAME, name):
            continue
        folder = run / "environments" / name if name else run
        own = [group for group in groups if group.environment == name]
        with suppress(OSError, ValueError):  # the replies are worth showing without
            answers |= _look_up(folder / "tasks/train.jsonl", own)
    return answers


def _look_up(path: Path, groups: list[Group]) -> Answers:
    """Tasks may share an id. The first stands unless a later one has the group's own input."""
    wanted = defaultdict(list)  # by how a task's line starts
    for group in groups:
        wanted[dump({"id": group.task})[:-2] + b","].append(group)
    found: Answers = {}
    starts, left = tuple(wanted), MEGABYTES_READ * 10**6
    with path.open("rb", buffering=2**18) as file:
        for line in file:
            if line.startswith(starts):
                start, task = next(filter(line.startswith, starts)), from_json(line)
                asked, output = without_image_data(task.get("input")), task.get("output")
                gold = [] if output in (None, "") else entries_of(output, "assistant")
                for group in wanted.pop(start):
                    if group.input == asked:
                        found[group.step, group.number] = gold
                    else:
                        found.setdefault((group.step, group.number), gold)
                        wanted[start].append(group)
                starts = tuple(wanted)
            if not wanted:
                break
            if (left := left - len(line)) < 0:
                return {(group.step, group.number): None for group in groups} | found
    return found
