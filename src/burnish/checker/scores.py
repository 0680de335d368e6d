"""Whether a reward would teach the task: does it pay more for gold than for wrong answers?"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from burnish.checker.findings import Finding, Severity, by_share, not_judged
from burnish.checker.repeats import Noise
from burnish.checker.scripts import (
    ECHO,
    EMPTY,
    GOLD,
    JUNK,
    LISTED,
    LONG,
    OTHER,
    UNREADABLE_CALL,
    WRONG_CALL,
    has_reasoning,
)
from burnish.checker.trials import Trial
from burnish.messages import is_bare
from burnish.types import Reward

MOST = 0.75  # of tasks: a wrong answer may be right in a few by chance
NEARLY = 0.9  # of the way from a task's lowest score to gold's
LOUD_NOISE = 0.15  # where no gold gives the reward a scale

_MENDS = {
    EMPTY: "Score a reply with no answer as wrong. Note that '' is in every string.",
    LISTED: "Read one answer from the reply and compare it, instead of searching the reply.",
    ECHO: "Read one answer from the reply and compare it, instead of searching the reply.",
}
_COMPARE = "Compare the reply's answer with this task's gold, and not only its form."


@dataclass(frozen=True)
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
    def is_flat(self) -> bool:
        return _equal(min(self.scores.values()), max(self.scores.values()))

    def finding(
        self, kind: str, check: str, severity: Severity, message: str, mend: str
    ) -> Finding:
        return self.trials[kind].finding(check, severity, message, mend, self.scores)


def judge_scores(
    trials: Sequence[Trial], noise: Noise | None, per_turn: bool | None
) -> Iterator[Finding]:
    cards = _cards(trials, lambda reward: reward.score)
    if per_turn or (per_turn is None and all(card.is_flat for card in cards)):
        cards = _cards(trials, lambda reward: fmean(reward.per_turn or [reward.score]))
    doubts = defaultdict(list)
    for card in cards:
        doubts[_doubt(card, noise)].append(card)
    judged = [card for card in doubts.pop(None, []) if card.wrong]
    for (reason, mend), doubted in ((key, value) for key, value in doubts.items() if key):
        count = f"{len(doubted)} of {len(cards)} tasks"
        yield not_judged(f"The reward was not compared with gold on {count}: {reason}.", mend)
    if judged:
        yield from _against_gold(judged, noise)
    elif cards:
        yield from _without_gold(cards, noise)


def _cards(trials: Sequence[Trial], value: Callable[[Reward], float]) -> list[Card]:
    cards: dict[int, Card] = {}
    for trial in trials:
        if isinstance(trial.ending, Reward):
            card = cards.setdefault(id(trial.task), Card({}, {}))
            card.trials[trial.kind], card.scores[trial.kind] = trial, value(trial.ending)
    return list(cards.values())


def _doubt(card: Card, noise: Noise | None) -> tuple[str, str] | None:
    """Why this task's gold may not be a reply that deserves the top score."""
    if not (gold := card.trials.get(GOLD)):
        return "there is no scored gold answer", "An output on a few tasks is enough."
    if has_reasoning(gold.task):
        return "the gold has reasoning markup, which a scorer may not expect", ""
    script = gold.script
    tools = any(question.tools for question in script.questions)
    if script.asked != len(gold.probe.replies) or (tools and is_bare(gold.task.output)):
        return (
            "the gold is not a whole episode",
            "Give it as a list of all the assistant's replies.",
        )
    if noise and noise.in_questions and any(t.script.asked > 1 for t in card.trials.values()):
        return "episodes differ by chance, so the gold cannot be replayed", ""
    return None


def _against_gold(cards: list[Card], noise: Noise | None) -> Iterator[Finding]:
    first = cards[0]
    lead = _lead(cards)
    if noise and noise.size and abs(lead) < 2 * noise.size:
        certain = abs(lead) < noise.size and not noise.in_questions
        yield _random(noise, "fail" if certain else "warn", f", and gold leads by {lead:.2g}")
    elif all(card.is_flat for card in cards):
        yield _flat(cards)
    elif _is_by_length(cards):
        message = "The reward follows length alone: junk as long as the gold scores the same."
        yield first.finding(JUNK, "length-reward", "fail", message, _COMPARE)
    elif _most([card.gold < max(card.wrong) and card.gold <= min(card.wrong) for card in cards]):
        card = min(cards, key=lambda card: card.gold - max(card.wrong))
        best = max(card.scores, key=card.scores.__getitem__)
        message = "The reward is upside down: gold scores the lowest, and wrong answers beat it."
        mend = "Training raises the reward, so negate an error, a distance or a count of tries."
        yield card.finding(best, "inverted-reward", "fail", message, mend)
    elif rewarded := list(_rewarded_kinds(cards, 3 * noise.size if noise else 0)):
        yield from rewarded
    elif not (noise and noise.size):
        yield from _unrewarded_rows(cards)


def _lead(cards: list[Card]) -> float:
    """By how much gold beats a wrong answer: one of the right form, where there is one."""
    rival = OTHER if any(OTHER in card.scores for card in cards) else JUNK
    return fmean([card.gold - card.scores[rival] for card in cards if rival in card.scores] or [0])


def _flat(cards: list[Card]) -> Finding:
    if all(_equal(card.gold, 0) for card in cards):
        return cards[0].finding(
            GOLD,
            "zero-reward",
            "fail",
            "Every reply scores 0, the gold answer included.",
            "Look for a comparison of unlike types, a wrong field or a swallowed error. If the "
            "scorer wants a special form, write the outputs in that form.",
        )
    per_turn = any(
        isinstance(t.ending, Reward) and t.ending.per_turn for t in cards[0].trials.values()
    )
    mend = (
        'To train on per_turn, set train.credit_assignment = "per_turn".' if per_turn else _COMPARE
    )
    message = "All replies to a task score the same, gold or wrong, so there is nothing to learn."
    return cards[0].finding(GOLD, "constant-reward", "fail", message, mend)


def _random(noise: Noise, severity: Severity, comparison: str = "") -> Finding:
    return noise.trials[0].finding(
        "random-reward",
        severity,
        f"The same replies get scores that vary by {noise.size:.2g}{comparison}.",
        "Take chance out of the scorer, for example with a judge at temperature 0.",
        {f"try {number}": score for number, score in enumerate(noise.scores[:6], start=1)},
    )


def _is_by_length(cards: list[Card]) -> bool:
    compared = [card.scores for card in cards if JUNK in card.scores]
    content_is_ignored = compared and all(_equal(one[JUNK], one[GOLD]) for one in compared)
    longer = [not _equal(one[LONG], one[JUNK]) for one in compared if LONG in one]
    return bool(content_is_ignored) and _most(longer)


def _rewarded_kinds(cards: list[Card], tolerance: float) -> Iterator[Finding]:
    """The first kind of wrong reply that does as well as gold, or else nearly as well."""
    kinds = (JUNK, EMPTY, OTHER, LISTED, ECHO, LONG, WRONG_CALL, UNREADABLE_CALL)
    tried = {kind: [card for card in cards if kind in card.scores] for kind in kinds}
    as_high = {
        kind: [card for card in among if card.scores[kind] >= card.gold - tolerance - 1e-9]
        for kind, among in tried.items()
    }
    found = [k for k in kinds if as_high[k] and len(as_high[k]) >= MOST * len(tried[k])]
    for kind in found[:1]:
        also = f" So does: {', '.join(found[1:])}." if found[1:] else ""
        count = f"{len(as_high[kind])} of {len(tried[kind])} tasks"
        message = f"In {count}, {kind} scores as high as gold.{also}"
        mend = _MENDS.get(kind, _COMPARE)
        # A model may well learn the task before it finds that a list would do.
        severity: Severity = "warn" if found == [LISTED] else "fail"
        yield as_high[kind][0].finding(kind, "wrong-scores-as-gold", severity, message, mend)
    for kind in () if found else (LISTED, ECHO):
        close = [card for card in tried[kind] if _is_nearly_gold(card, kind)]
        if close and len(close) >= MOST * len(tried[kind]):
            message = f"In {len(close)} of {len(tried[kind])} tasks, {kind} nearly scores as gold."
            yield close[0].finding(kind, "wrong-scores-as-gold", "warn", message, _MENDS[kind])


def _is_nearly_gold(card: Card, kind: str) -> bool:
    junk = card.scores.get(JUNK, card.gold)
    return card.gold > junk and card.scores[kind] - junk >= NEARLY * (card.gold - junk)


def _unrewarded_rows(cards: list[Card]) -> Iterator[Finding]:
    """Rows on which gold gains nothing, although it does on others."""
    failing = [card for card in cards if card.gold <= min(card.wrong) + 1e-9]
    if not failing:
        return
    sound = [card.trials[GOLD].task.metadata for card in cards if card not in failing]
    held = failing[0].trials[GOLD].task.metadata
    usual = [key for key in (sound[0] if sound else ()) if all(_has(one, key) for one in sound)]
    message = f"In {len(failing)} of {len(cards)} tasks, gold scores no higher than junk."
    severity = by_share(len(failing), len(cards))
    if lacking := [key for key in usual if not _has(held, key)]:
        message += f" This row lacks {lacking[0]!r}, which the sound ones have."
        yield failing[0].finding(GOLD, "missing-field", severity, message, "Add the field.")
    else:
        check = "zero-reward" if _equal(failing[0].gold, 0) else "wrong-scores-as-gold"
        mend = "Correct these rows, or the scorer: no reply to them may be able to score."
        yield failing[0].finding(GOLD, check, severity, message, mend)


def _without_gold(cards: list[Card], noise: Noise | None) -> Iterator[Finding]:
    """Any reward may pay all wrong answers alike, so at most this warns."""
    full = [card for card in cards if {EMPTY, JUNK, LONG} <= card.scores.keys()]
    if not full or any(trial.script.asked > 1 for trial in full[0].trials.values()):
        return
    if noise and noise.size:
        if noise.size >= LOUD_NOISE and not noise.in_questions:
            yield _random(noise, "warn")
    elif all(card.scores[EMPTY] < card.scores[JUNK] < card.scores[LONG] for card in full):
        message = "The longer that junk is, the more it scores."
        mend = "Pay for content, or the model will learn to ramble."
        yield full[0].finding(LONG, "length-reward", "warn", message, mend)
    elif all(card.is_flat and card.scores[EMPTY] >= 1 for card in full):
        message = "Every reply gets what looks like full marks, even an empty one."
        mend = "Give a wrong reply less than a right one."
        yield full[0].finding(EMPTY, "constant-reward", "warn", message, mend)


def _has(metadata: dict[str, object], key: str) -> bool:
    return metadata.get(key) not in (None, "")


def _most(facts: list[bool]) -> bool:
    return bool(facts) and sum(facts) >= MOST * len(facts)


def _equal(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)
