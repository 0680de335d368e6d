"""Stops a run that is not learning anything, and says why."""

from collections.abc import Callable, Sequence
from statistics import fmean

from burnish.errors import RunError
from burnish.runs.folder import Record
from burnish.training.records import NOT_FINITE

PATIENCE = 10  # steps
MAX_NOT_FINITE = 3  # steps in a row
UNSCORED_WINDOW, UNSCORED_ENOUGH = 5, 32  # steps, or episodes


def check_health(
    history: Sequence[Record], has_moved: Callable[[], bool], finished: bool, errors: Sequence[str]
) -> None:
    """`history` is the metrics of every step so far, and `errors` are the last step's."""
    recent = history[-UNSCORED_WINDOW:]
    episodes, unscored = (sum(m.get(key, 0) for m in recent) for key in ("episodes", "unscored"))
    never_updated = all(metrics["skipped"] for metrics in history)
    enough = len(recent) == UNSCORED_WINDOW or episodes >= UNSCORED_ENOUGH
    if errors and 2 * unscored > episodes and (enough or (finished and never_updated)):
        raise mostly_unscored(unscored, episodes, errors[-1])
    overflowed = [metrics["skipped"] == NOT_FINITE for metrics in history[-MAX_NOT_FINITE:]]
    if sum(overflowed) == MAX_NOT_FINITE or (finished and never_updated and any(overflowed)):
        raise RunError(
            f"The loss or gradient was not finite in {sum(overflowed)} step(s), up to step "
            f"{len(history)}. Those updates were not applied.",
            mend="Lower train.learning_rate, and check the scale of any rewards.",
        )
    if never_updated and (finished or len(history) >= PATIENCE):
        raise _no_signal(history)
    if (finished or len(history) == PATIENCE) and not has_moved():
        raise RunError(
            f"The weights did not change in {len(history)} step(s), so nothing was learned.",
            mend="Raise train.learning_rate, or remove it to use the default.",
        )


def is_lost(metrics: Record) -> bool:
    """Whether most of a step's episodes went unscored."""
    return bool(2 * metrics.get("unscored", 0) > metrics.get("episodes", 0))


def mostly_unscored(unscored: int, episodes: int, error: str | None) -> RunError:
    return RunError(
        f"{unscored} of {episodes} episodes could not be scored. The last one's reason is below.",
        mend="If the cause has passed, the same command resumes the run. If not, make the reward "
        "return a finite number for any reply. A run that has a checkpoint keeps its old code, so "
        "then use a new --name.",
        detail=error or "",
    )


def _no_signal(history: Sequence[Record]) -> RunError:
    rewards = [metrics["reward"] for metrics in history if metrics["reward"] is not None]
    episodes, cut = (sum(metrics[key] for metrics in history) for key in ("episodes", "truncated"))
    if ungraded := sum(metrics.get("ungraded", 0) for metrics in history):
        return RunError(
            f"In {len(history)} step(s) nothing was trained on: the teacher could not read "
            f"{ungraded} of {episodes} episodes.",
            mend="The log says why. Shorten the episodes, or choose another teacher.",
        )
    if cut and any(
        "ungraded" in metrics or metrics["flat_groups"] < metrics["tasks"] for metrics in history
    ):
        return RunError(
            f"In {len(history)} step(s), mask_truncated left no replies to learn from: "
            f"{cut} of {episodes} were cut off.",
            mend="Raise train.max_completion_tokens, or remove train.mask_truncated.",
        )
    mend = (
        "Read the replies in the run's rollouts/ folder. If all are wrong, give partial credit, "
        "use easier tasks or a stronger model, or use sft. If all are right, use harder tasks."
    )
    if replaced := sum(metrics.get("replaced", 0) for metrics in history):
        mend += f" {replaced} flat group(s) were replaced, in vain."
    if 2 * cut > episodes:
        mend += f" {cut} of {episodes} replies were cut off at max_completion_tokens."
    return RunError(
        f"Rewards never varied within a group in {len(history)} step(s) (their mean is "
        f"{fmean(rewards):.3g}), so there was nothing to learn from and the weights never changed.",
        mend=mend,
    )
