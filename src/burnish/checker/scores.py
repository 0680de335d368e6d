"""Whether a reward would teach the task: does it pay more for gold than for wrong answers?"""

from collections.abc import Iterator
from statistics import fmean, median

from burnish.checker.cards import (
    REASONING,
    Card,
    cards_of,
    equal,
    state_doubts,
    without_abstentions,
)
from burnish.checker.findings import Finding, Severity
from burnish.checker.playing import Played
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
)
from burnish.messages import is_bare
from burnish.types import Reward, is_structured

MOST = 0.75  # of tasks: a wrong answer may be right in a few by chance
NEARLY = 0.9  # of the way from a task's lowest score to gold's
LOUD_NOISE = 0.15  # where no gold gives the reward a scale

_MENDS = {
    EMPTY: "Score a reply with no answer as wrong. Note that '' is in every string.",
    LISTED: "Read one answer from the reply and compare it, instead of searching the reply.",
    ECHO: "Read one answer from the reply and compare it, instead of searching the reply.",
}
_COMPARE = "Compare the reply's answer with this task's gold, and not only its form."


def judge_scores(played: Played, noise: Noise | None, per_turn: bool | None) -> Iterator[Finding]:
    if guess := played.lucky_guess:
        message = (
            "The reward was not compared with gold, which gains nothing although a guess does."
        )
        yield guess.finding(
            "not-judged", "info", message, "Write outputs as the model should reply."
        )
        return
    cards = cards_of(played.trials, per_turn)
    yield from state_doubts(cards, noise)
    if judged := [card for card in cards if not card.doubt(noise) and card.wrong]:
        yield from _against_gold(without_abstentions(judged), noise)
        return
    reasoned = [card for card in cards if card.doubt(noise) == REASONING and card.wrong]
    if _is_inverted(reasoned):
        yield _inverted(reasoned, "warn")
    else:
        yield from _without_gold(cards, noise)


def _against_gold(cards: list[Card], noise: Noise | None) -> Iterator[Finding]:
    lead, spread = abs(_lead(cards)), noise.size if noise else 0
    if noise and lead < 2 * spread:
        certain = lead < spread and not noise.in_questions
        yield _random(noise, "fail" if certain else "warn", f", and gold leads by {lead:.2g}")
    elif all(card.is_flat for card in cards):
        yield _flat(cards)
    elif _is_by_length(cards):
        # Where gold's length is the best, the length may be what the task is about.
        at_the_peak = _most(
            [card.beats(EMPTY) and card.beats(LONG) for card in cards if LONG in card.scores]
        )
        message = "Junk as long as the gold scores the same, and only length changes the reward."
        yield cards[0].finding(
            GOLD, "length-reward", "warn" if at_the_peak else "fail", message, _COMPARE
        )
    elif _is_inverted(cards):
        yield _inverted(cards, "fail")
    elif rewarded := list(_rewarded_kinds(cards, tolerance=min(3 * spread, lead / 2))):
        yield from rewarded
    elif not spread:
        yield from _unrewarded_rows(cards)


def _is_inverted(cards: list[Card]) -> bool:
    return _most([card.gold < max(card.wrong) and card.gold <= min(card.wrong) for card in cards])


def _inverted(cards: list[Card], severity: Severity) -> Finding:
    card = min(cards, key=lambda card: card.gold - max(card.wrong))
    best = max(card.scores, key=card.scores.__getitem__)
    message = "The reward is upside down: gold scores the lowest, and wrong answers beat it."
    mend = "Training raises the reward, so negate an error, a distance or a count of tries."
    return card.finding(best, "inverted-reward", severity, message, mend)


def _is_free_text(cards: list[Card]) -> bool:
    """Whether another task's answer might be a fair reply, as one refusal is as good as another."""
    plain = all(is_bare(card.trials[GOLD].task.output) for card in cards)
    return (
        plain and median(0 if is_structured(c.answer) else len(c.answer.split()) for c in cards) > 3
    )


def _lead(cards: list[Card]) -> float:
    """By how much gold beats a wrong answer: one of the right form, where there is one."""
    rival = OTHER if any(OTHER in card.scores for card in cards) else JUNK
    return fmean([card.gold - card.scores[rival] for card in cards if rival in card.scores] or [0])


def _flat(cards: list[Card]) -> Finding:
    if all(equal(card.gold, 0) for card in cards):
        return cards[0].finding(
            GOLD,
            "zero-reward",
            "fail",
            "Every reply scores 0, the gold answer included.",
            "Look for a comparison of unlike types, a wrong field or a swallowed error. If the "
            "scorer wants a special form, write the outputs in that form. If an output is no "
            "reply, but only something to check replies by, move it to the metadata.",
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
    content_is_ignored = compared and all(equal(one[JUNK], one[GOLD]) for one in compared)
    longer = [not equal(one[LONG], one[JUNK]) for one in compared if LONG in one]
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
        clear = len(as_high[kind]) >= min(3, len(cards))
        # A model may well learn the task before it finds that a list would do.
        tolerable = {LISTED, OTHER} if _is_free_text(cards) else {LISTED}
        severity: Severity = "fail" if clear and not tolerable.issuperset(found) else "warn"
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
    # Counted by answer too: a rare label that can never score is half of what there is to learn.
    answers = {card.answer for card in cards}
    lost = answers - {card.answer for card in cards if card not in failing}
    common = 2 * len(failing) >= len(cards) or (2 * len(lost) >= len(answers) and len(failing) > 2)
    severity: Severity = "fail" if common else "warn"
    if lacking := [key for key in usual if not _has(held, key)]:
        message += f" This row lacks {lacking[0]!r}, which the sound ones have."
        yield failing[0].finding(GOLD, "missing-field", severity, message, "Add the field.")
    else:
        check = "zero-reward" if equal(failing[0].gold, 0) else "wrong-scores-as-gold"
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
