"""Stored episodes, for people to read."""

import heapq
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from burnish.errors import InputError
from burnish.runs.checkpoints import by_step
from burnish.runs.folder import RunFolder


class StoredRollout(BaseModel):
    """One episode that was played in training."""

    step: int
    group: int
    task: str
    input: Any
    replies: list[str]
    messages: list[dict[str, Any]] | None
    reward: float | None
    advantage: float | list[float] | None
    metrics: dict[str, float]
    truncated: bool
    error: str | None
    environment: str | None = None  # its name, among several


def read_rollouts(
    run: RunFolder, step: int | None, best: int | None, worst: int | None
) -> Iterator[StoredRollout]:
    """All of them in order, or else the best and then the worst of those that were scored."""
    if any(count is not None and count < 1 for count in (best, worst)):
        raise InputError("The number of best or worst rollouts must be 1 or more.")
    steps = list(by_step(run.path / "rollouts"))
    if step is not None and step not in steps:
        mend = f"Choose one from {steps[0]} to {steps[-1]}." if steps else ""
        raise InputError(f"There are no rollouts of step {step}.", where=str(run.path), mend=mend)
    steps = steps if step is None else [step]
    if best is None and worst is None:
        return _read(run, steps)

    def extreme(count: int | None, sign: int) -> list[StoredRollout]:
        scored = (one for one in _read(run, steps) if one.reward is not None)
        # Among equals the latest, which says most about the model as it is.
        return heapq.nlargest(count or 0, scored, lambda one: (sign * (one.reward or 0), one.step))

    highest = extreme(best, 1)
    return iter(highest + [one for one in reversed(extreme(worst, -1)) if one not in highest])


def _read(run: RunFolder, steps: list[int]) -> Iterator[StoredRollout]:
    for step in steps:
        for record in run.lines(f"rollouts/step-{step}.jsonl"):
            turns = record["turns"]
            cut = bool(record["cap"]) or any(turn["finish_reason"] == "length" for turn in turns)
            replies = [turn["text"] for turn in turns]
            shown = {"step": step, "task": str(record["task"]), "replies": replies}
            yield StoredRollout.model_validate(record | shown | {"truncated": cut})
