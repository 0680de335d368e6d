"""Whether the tuned model is better than the base, from their outcomes on the same tasks."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from pydantic import BaseModel

from burnish.envs.rewards.stock import gold_answer
from burnish.statistics import paired_interval
from burnish.types import is_structured

SHOWN_EXAMPLES = 3
OPEN_ENDED_WORDS = 5
SMALLEST_LOSS_CHANGE = 0.005  # even a nudge that alters no reply can be statistically clear

Measure = Literal["score", "loss"]
Interval = tuple[float, float]


class Outcome(BaseModel):
    """One model on one held-out task."""

    task: str
    prompt: str
    gold: str | None
    reply: str
    truncated: bool
    score: float | None
    loss: float | None
    error: str | None
    environment: str | None = None  # its name, among several


def mean_of(outcomes: Sequence[Outcome], measure: Measure) -> float | None:
    values = [value for one in outcomes if (value := getattr(one, measure)) is not None]
    return fmean(values) if values else None


class Side(BaseModel):
    """One model's means, over the tasks measured on both sides."""

    score: float | None
    loss: float | None
    unscored: int
    truncated: int


class BeforeAndAfter(BaseModel):
    task: str
    prompt: str
    gold: str | None
    base: str
    tuned: str
    base_score: float | None
    tuned_score: float | None


class Verdict(BaseModel):
    """The result of a run. Differences are tuned minus base, and intervals are at 95%."""

    name: str
    verdict: Literal["better", "worse", "unclear", "not measured"]
    judged_by: Measure
    base: Side
    tuned: Side
    n: int
    difference: float | None
    interval: Interval | None
    loss_difference: float | None
    loss_interval: Interval | None
    steps: int
    adapter: Path
    adapter_step: int
    examples: list[BeforeAndAfter]
    warnings: list[str]
    started_from: str | None = None  # the adapter that `base` includes


class Comparison:
    """Base against tuned on one measure, over the tasks where both have it."""

    def __init__(self, base: Sequence[Outcome], tuned: Sequence[Outcome], measure: Measure) -> None:
        pairs = [
            (getattr(b, measure), getattr(t, measure)) for b, t in zip(base, tuned, strict=True)
        ]
        pairs = [pair for pair in pairs if None not in pair]
        before, after = [b for b, _ in pairs], [t for _, t in pairs]
        self.count = len(pairs)
        self.base = fmean(before) if pairs else None
        self.tuned = fmean(after) if pairs else None
        self.difference = fmean(t - b for b, t in pairs) if pairs else None
        self.interval = paired_interval(before, after)
        self._sign, self._smallest = (1, 0.0) if measure == "score" else (-1, SMALLEST_LOSS_CHANGE)

    @property
    def verdict(self) -> Literal["better", "worse", "unclear", "not measured"]:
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
) -> Verdict:
    score, loss = Comparison(base, tuned, "score"), Comparison(base, tuned, "loss")
    by_loss = loss_leads(base, reward_is_a_default) and loss.count > 0 and score.verdict != "worse"

    def side(outcomes: Sequence[Outcome], score: float | None, loss: float | None) -> Side:
        unscored = sum(outcome.score is None for outcome in outcomes)
        truncated = sum(outcome.truncated for outcome in outcomes)
        return Side(score=score, loss=loss, unscored=unscored, truncated=truncated)

    return Verdict(
        name=name,
        verdict=(loss if by_loss else score).verdict,
        judged_by="loss" if by_loss else "score",
        base=side(base, score.base, loss.base),
        tuned=side(tuned, score.tuned, loss.tuned),
        n=score.count,
        difference=score.difference,
        interval=score.interval,
        loss_difference=loss.difference,
        loss_interval=loss.interval,
        steps=steps,
        adapter=adapter,
        adapter_step=adapter_step,
        examples=_examples(base, tuned),
        warnings=warnings,
    )


def loss_leads(base: Sequence[Outcome], reward_is_a_default: bool) -> bool:
    golds = [outcome.gold for outcome in base if outcome.gold]
    return reward_is_a_default and bool(golds) and is_open_ended(golds)


def is_open_ended(golds: Sequence[str]) -> bool:
    """Whether the answers are free text, which a good reply would seldom match exactly."""
    answers = map(gold_answer, golds)
    return median(0 if is_structured(one) else _words(one) for one in answers) > OPEN_ENDED_WORDS


def _words(text: str) -> float:
    return max(len(text.split()), len(text.encode()) / 8)  # some scripts have no spaces


def _examples(base: Sequence[Outcome], tuned: Sequence[Outcome]) -> list[BeforeAndAfter]:
    """Evenly spaced from the largest gain to the largest loss, so that they flatter nobody."""
    pairs = sorted(
        zip(base, tuned, strict=True), key=lambda p: (p[0].score or 0) - (p[1].score or 0)
    )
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
        )
        for place, (before, after) in enumerate(pairs)
        if place in places
    ]
