"""What a screening found, in numbers and warnings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from burnish.experiments.screening.journal import Progress
from burnish.experiments.screening.plan import Plan
from burnish.redaction import redact
from burnish.training.screened import Manifest

_MANY_CUT_OFF = 0.2


class Screening(BaseModel):
    """A finished manifest, or one shard. Its counts include the tasks that were carried over."""

    path: Path
    shard: tuple[int, int] | None
    attempts: int
    min_passes: int
    max_passes: int
    histogram: list[int]  # the number of tasks with 0, 1, … passes
    train: int
    dev: int
    test: int
    unscreened: int
    earlier: int  # tasks that an earlier round had screened
    waiting: int  # tasks that the limit left for a later round
    warnings: list[str]


def summarise(
    manifest: Manifest,
    plan: Plan,
    path: Path,
    warnings: Sequence[str],
    shard: tuple[int, int] | None = None,
) -> Screening:
    settings = manifest.settings
    counts = Counter(entry.passes for _, entry in manifest.counted())
    return Screening(
        path=path.absolute(),
        shard=shard,
        attempts=settings.attempts,
        min_passes=settings.min_passes,
        max_passes=settings.max_passes,
        histogram=[counts[passes] for passes in range(settings.attempts + 1)],
        train=len(manifest.train),
        dev=len(manifest.dev),
        test=len(manifest.test),
        unscreened=len(manifest.unscreened),
        earlier=len([*plan.settled.counted(), *plan.settled.skipped]),
        waiting=plan.waiting,
        warnings=redact([*warnings, *_of_manifest(manifest, is_whole=shard is None)]),
    )


def of_attempts(plan: Plan, shards: Sequence[Progress]) -> Iterator[str]:
    """Warnings, where the settings and not the tasks may be why attempts fail."""
    attempts = [
        attempt
        for place, task in enumerate(plan.pending)
        for attempt in shards[place % len(shards)].attempts_at(task, plan)
    ]
    scores = {attempt.score for attempt in attempts if attempt.score is not None}
    if len(scores) > 1 and (best := max(scores)) < plan.settings.threshold:
        yield f"No attempt passed: the best score was {best:.4g}. Consider a lower --threshold."
    if (cut := sum(attempt.cut_off for attempt in attempts)) > _MANY_CUT_OFF * len(attempts):
        yield (
            f"{cut / len(attempts):.0%} of the attempts ran into a limit on tokens or turns, such "
            "as train.max_completion_tokens."
        )


def _of_manifest(manifest: Manifest, is_whole: bool) -> Iterator[str]:
    if lost := manifest.unscreened:
        again = "A round with --after" if is_whole else "The same command"
        yield (
            f"{len(lost):,} task(s) are unscreened, for want of scores. {again} tries them again. "
            f"The first is {lost[0].id}: {lost[0].error}"
        )
    if is_whole and not manifest.train:
        yield "No task is left to train on. Screen more tasks, or keep a wider range of passes."
    elif is_whole and not manifest.dev:
        yield "No task is left for dev, so a run cannot be judged. Screen more, or use --whole-dev."
