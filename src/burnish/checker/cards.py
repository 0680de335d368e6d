"""Each task's scores side by side, and whether its gold can be trusted to deserve the best."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from burnish.checker.findings import Finding, Severity, not_judged
from burnish.checker.repeats import Noise
from burnish.checker.scripts import GOLD, JUNK, OTHER, STRAY, answer_of, has_reasoning
from burnish.checker.trials import Trial
from burnish.messages import is_bare
from burnish.types import Reward

NO_GOLD = "there is no scored gold answer"
REASONING = "the gold has reasoning markup, which a scorer may not expect"
_PARTIAL = "the gold is not a whole episode"
_CHANCE = "episodes differ by chance, so the gold cannot be replayed"
_MENDS = {
    NO_GOLD: "An output on a few tasks is enough. If a column has it, name it in the output param.",
    _PARTIAL: "Give it as a list of all the assistant's replies.",
}


@dataclass(frozen=True, eq=False)
class Card:
    """One task's scored trials, by the kind of reply."""

    trials: dict[str, Trial]
    scores: dict[str, float]

    @property
    def gold(self) -> float:
        return self.scores[GOLD]

    @property
    def wrong(self) -> list[float]:
        return [score for kind, score in self.scores.items() if kind != GOLD]

    @property
    def answer(self) -> str:
        return answer_of(self.trials[GOLD].task)

    @property
    def is_flat(self) -> bool:
        return equal(min(self.scores.values()), max(self.scores.values()))

    def beats(self, kind: str) -> bool:
        return kind in self.scores and self.gold > self.scores[kind] + 1e-9

    def doubt(self, noise: Noise | None) -> str | None:
        """Why the gold may not be a reply that deserves the top score."""
        if not (gold := self.trials.get(GOLD)):
            return NO_GOLD
        tools = any(question.tools for question in gold.script.questions)
        if gold.script.asked != len(gold.probe.replies) or (tools and is_bare(gold.task.output)):
            return _PARTIAL
        if noise and noise.in_questions and any(t.script.asked > 1 for t in self.trials.values()):
            return _CHANCE
        return REASONING if has_reasoning(gold.task) else None

    def finding(
        self, kind: str, check: str, severity: Severity, message: str, mend: str
    ) -> Finding:
        return self.trials[kind].finding(check, severity, message, mend, self.scores)


def cards_of(trials: Sequence[Trial], per_turn: bool | None) -> list[Card]:
    """By turns' rewards where they are trained on, or where they may be and nothing else varies."""
    cards = _cards(trials, lambda reward: reward.score)
    if per_turn or (per_turn is None and all(card.is_flat for card in cards)):
        return _cards(trials, lambda reward: fmean(reward.per_turn or [reward.score]))
    return cards


def state_doubts(cards: list[Card], noise: Noise | None) -> Iterator[Finding]:
    doubts = [card.doubt(noise) for card in cards]
    scores = {score for card in cards for score in card.scores.values()}
    flat = f" Every script scored {min(scores):g}." if len(scores) == 1 else ""
    for doubt in filter(None, dict.fromkeys(doubts)):
        count = f"{doubts.count(doubt)} of {len(cards)} tasks"
        message = f"The reward was not compared with gold on {count}: {doubt}.{flat}"
        yield not_judged(message, _MENDS.get(doubt, ""))


def without_abstentions(cards: list[Card]) -> list[Card]:
    """Where the answer is "none of these", a reply that names nothing is rightly paid."""
    abstaining = {card.answer for card in cards if card.beats(OTHER) and not card.beats(JUNK)}
    rest = [card for card in cards if card.answer not in abstaining]
    return rest if len(abstaining) == 1 and any(card.beats(JUNK) for card in rest) else cards


def equal(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)


def _cards(trials: Sequence[Trial], value: Callable[[Reward], float]) -> list[Card]:
    cards: dict[int, Card] = {}
    for trial in trials:
        if isinstance(trial.ending, Reward) and trial.kind != STRAY:
            card = cards.setdefault(id(trial.task), Card({}, {}))
            card.trials[trial.kind], card.scores[trial.kind] = trial, value(trial.ending)
    return list(cards.values())
