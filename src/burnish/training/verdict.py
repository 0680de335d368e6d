"""Whether the tuned model is better than the base, from their outcomes on the same tasks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Literal, get_args

from pydantic import BaseModel

from burnish.envs.rewards.stock import gold_answer
from burnish.training.audit import Audit
from burnish.training.figures import Figure, measured, named_metrics, pass_rates
from burnish.training.figures import Interval as Interval
from burnish.training.outcome import Measure as Measure
from burnish.training.outcome import Outcome as Outcome
from burnish.training.outcome import by_task
from burnish.training.outcome import mean_of as mean_of
from burnish.types import is_structured

SHOWN_EXAMPLES = 3
OPEN_ENDED_WORDS = 5
SMALLEST_LOSS_CHANGE = 0.005  # even a nudge that alters no reply can be statistically clear

Word = Literal["better", "worse", "unclear", "not measured"]


class Side(BaseModel):
    """One model's means, over the tasks measured on both sides."""

    score: float | None
    loss: float | None
    unscored: int
    truncated: int
    divergence: float | None = None
    interval: Interval | None = None  # of its score


class BeforeAndAfter(BaseModel):
    task: str
    prompt: str
    gold: str | None
    base: str
    tuned: str
    base_score: float | None
    tuned_score: float | None
    environment: str | None = None


class Scores(BaseModel):
    """Of a base model, and of a tuned one if there is one.

    Differences are tuned minus base. Intervals are at 95%, and count each task once.
    """

    verdict: Word | None
    judged_by: Measure
    base: Side
    tuned: Side | None
    n: int
    difference: float | None
    interval: Interval | None
    loss_difference: float | None
    loss_interval: Interval | None
    divergence_difference: float | None = None
    divergence_interval: Interval | None = None
    metrics: dict[str, Figure] = {}  # the reward's named ones
    pass_at: dict[int, Figure] = {}  # by k


class Judgement(Scores):
    """Base against tuned on some tasks."""

    verdict: Word
    tuned: Side


class Verdict(Judgement):
    """The result of a run, on all its held-out tasks and on each named environment's."""

    name: str
    steps: int
    adapter: Path
    adapter_step: int
    examples: list[BeforeAndAfter]
    warnings: list[str]
    started_from: str | None = None  # the adapter that `base` includes
    environments: dict[str, Judgement] = {}
    further: dict[str, Judgement] = {}  # environments that were only scored
    audit: Audit | None = None
    server: str | None = None  # the address of the team server that has the run


class Comparison:
    """Base against tuned on one measure, over the tasks where both have it."""

    def __init__(
        self, base: Sequence[Outcome], tuned: Sequence[Outcome] | None, measure: Measure
    ) -> None:
        figure = Figure.of(base, tuned, measured(measure), is_score=measure == "score")
        if tuned is not None and figure.difference is None:
            figure = Figure(base=None, tuned=None)
        self.figure, self.difference, self.interval = figure, figure.difference, figure.interval
        self.count = figure.base.n if figure.base else 0
        self.base = figure.base.mean if figure.base else None
        self.tuned = figure.tuned.mean if figure.tuned else None
        self._sign, self._smallest = (1, 0.0) if measure == "score" else (-1, SMALLEST_LOSS_CHANGE)

    @property
    def verdict(self) -> Word:
        if not self.count:
            return "not measured"
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "unclear"
        if abs(self.difference or 0) < self._smallest:
            return "unclear"
        return "better" if self._sign * self.interval[0] > 0 else "worse"


def judge(
    base: Sequence[Outcome],
    tuned: Sequence[Outcome],
    *,
    name: str,
    steps: int,
    adapter: Path,
    adapter_step: int,
    reward_is_a_default: bool,
    warnings: list[str],
    started_from: str | None = None,
    further: Mapping[str, Judgement] | None = None,
    audit: Audit | None = None,
) -> Verdict:
    whole, further = judgement_of(base, tuned, reward_is_a_default), further or {}
    parts = {
        part: judgement_of(before, after or (), reward_is_a_default)
        for part, (before, after) in by_environment(base, tuned).items()
    }
    return Verdict(
        **dict(whole),
        name=name,
        steps=steps,
        adapter=adapter,
        adapter_step=adapter_step,
        examples=examples_of(base, tuned),
        warnings=[*warnings, *_hidden_setbacks(whole, parts), *forgetting(further)],
        started_from=started_from,
        environments=parts,
        further=dict(further),
        audit=audit,
    )


def by_environment(
    base: Sequence[Outcome], tuned: Sequence[Outcome] | None
) -> dict[str, tuple[list[Outcome], list[Outcome] | None]]:
    """Empty for a lone environment."""

    def within(name: str, outcomes: Sequence[Outcome]) -> list[Outcome]:
        return [outcome for outcome in outcomes if outcome.environment == name]

    names = dict.fromkeys(one.environment for one in base if one.environment)
    return {name: (within(name, base), within(name, tuned) if tuned else None) for name in names}


def forgetting(further: Mapping[str, Scores]) -> Iterator[str]:
    for name, part in further.items():
        if part.verdict == "worse":
            yield (
                f"The model got worse at {name}, which it was not trained on: {_fall(part)}. Train "
                "for less long, or on that environment too."
            )


def _hidden_setbacks(whole: Judgement, parts: dict[str, Judgement]) -> Iterator[str]:
    for name, part in parts.items():
        if whole.verdict == "better" and part.verdict == "worse":
            yield (
                f"The whole got better, but {name} got worse: {_fall(part)}. Raise "
                f"environments.{name}.weight."
            )


def _fall(part: Scores) -> str:
    before, after = (getattr(side, part.judged_by) for side in (part.base, part.tuned))
    return f"its {part.judged_by} went from {before:.3f} to {after:.3f}"


def judgement_of(
    base: Sequence[Outcome], tuned: Sequence[Outcome], reward_is_a_default: bool
) -> Judgement:
    return Judgement(**dict(scores_of(base, tuned, reward_is_a_default)))


def scores_of(
    base: Sequence[Outcome],
    tuned: Sequence[Outcome] | None,
    reward_is_a_default: bool,
    pass_mark: float | None = None,
) -> Scores:
    found = {measure: Comparison(base, tuned, measure) for measure in get_args(Measure)}
    score, loss, divergence = found.values()
    leading = leading_measure(base, reward_is_a_default)
    leading = "loss" if leading == "divergence" and not divergence.count else leading
    leading = leading if found[leading].count and score.verdict != "worse" else "score"

    def side(outcomes: Sequence[Outcome], which: str) -> Side:
        estimate = getattr(score.figure, which)
        return Side(
            **{measure: getattr(one, which) for measure, one in found.items()},
            unscored=sum(outcome.is_unscored for outcome in outcomes),
            truncated=sum(outcome.truncated for outcome in outcomes),
            interval=estimate and estimate.interval,
        )

    return Scores(
        verdict=None if tuned is None else found[leading].verdict,
        judged_by=leading,
        base=side(base, "base"),
        tuned=None if tuned is None else side(tuned, "tuned"),
        n=score.count or found[leading].count,
        difference=score.difference,
        interval=score.interval,
        loss_difference=loss.difference,
        loss_interval=loss.interval,
        divergence_difference=divergence.difference,
        divergence_interval=divergence.interval,
        metrics=named_metrics(base, tuned),
        pass_at=pass_rates(base, tuned, pass_mark),
    )


def leading_measure(base: Sequence[Outcome], reward_is_a_default: bool) -> Measure:
    """The score, unless there is none, or it is exact match on answers that are free text."""
    golds = [outcome.gold for outcome in base if outcome.gold]
    has_none = mean_of(base, "score") is None and not all(one.is_unscored for one in base)
    if not (has_none or (reward_is_a_default and golds and is_open_ended(golds))):
        return "score"
    return "loss" if mean_of(base, "divergence") is None else "divergence"


def _is_raw_text(outcome: Outcome) -> bool:
    return outcome.score is None and outcome.error is None and outcome.loss is not None


def is_open_ended(golds: Sequence[str]) -> bool:
    """Whether the answers are free text, which a good reply would seldom match exactly."""
    answers = map(gold_answer, golds)
    return median(0 if is_structured(one) else _words(one) for one in answers) > OPEN_ENDED_WORDS


def _words(text: str) -> float:
    return max(len(text.split()), len(text.encode()) / 8)  # some scripts have no spaces


def examples_of(base: Sequence[Outcome], tuned: Sequence[Outcome]) -> list[BeforeAndAfter]:
    """Evenly spaced from the largest gain to the largest loss, so that they flatter nobody."""
    firsts = ((b[0], t[0]) for b, t in zip(by_task(base), by_task(tuned), strict=True))
    replied = (pair for pair in firsts if not _is_raw_text(pair[0]))
    pairs = sorted(replied, key=lambda pair: (pair[0].score or 0) - (pair[1].score or 0))
    places = {(len(pairs) - 1) * i // (SHOWN_EXAMPLES - 1) for i in range(SHOWN_EXAMPLES)}
    return [
        BeforeAndAfter(
            task=before.task,
            prompt=before.prompt,
            gold=before.gold,
            base=before.reply,
            tuned=after.reply,
            base_score=before.score,
            tuned_score=after.score,
            environment=before.environment,
        )
        for place, (before, after) in enumerate(pairs)
        if place in places
    ]
