"""Plays some episodes again in new workers, to tell noise from state that outlives an episode."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import groupby
from statistics import pstdev

from burnish.checker.findings import Finding, Severity
from burnish.checker.scripts import GOLD, JUNK
from burnish.checker.trials import Bench, Probe, Trial
from burnish.envs.host import Host

RECHECKED, REPEATS, ENOUGH_REPEATS = 6, 12, 6
MOST_CALLS_TO_REPLAY = 3 * RECHECKED + REPEATS

NewHost = Callable[[int], AbstractAsyncContextManager[Host]]  # given a seed


@dataclass(frozen=True)
class Noise:
    """One script, played many times over."""

    trials: Sequence[Trial]

    @property
    def scores(self) -> list[float]:
        return [trial.score for trial in self.trials if trial.score is not None]

    @property
    def size(self) -> float:
        return pstdev(self.scores or [0.0])

    @property
    def in_questions(self) -> bool:
        return len({_heard(trial) for trial in self.trials}) > 1


async def replay(
    bench: Bench, trials: Sequence[Trial], new_host: NewHost
) -> Finding | Noise | None:
    """None if the episodes go as they did among the others, in a worker that had been used."""
    originals = [*await _unsteady(bench, trials), *_worth_rechecking(trials)][:RECHECKED]
    probes = [trial.probe for trial in originals]
    async with new_host(-1) as host:
        alone = await bench.play_in_turn(probes, host)
    changed = [(a, b) for a, b in zip(originals, alone, strict=False) if _seen(a) != _seen(b)]
    if not changed:
        return None
    among_others, by_itself = max(changed, key=lambda pair: pair[0].score != pair[1].score)
    async with new_host(-2) as host:
        again = await bench.play_in_turn(probes, host)
        repeats = await bench.play_in_turn([by_itself.probe] * REPEATS, host)
    repeatable = list(map(_seen, alone)) == list(map(_seen, again))
    is_steady = repeatable and len(repeats) >= ENOUGH_REPEATS and _drifts(repeats)
    if not (is_steady and await _differs_again(bench, probes, by_itself)):
        return Noise([among_others, by_itself, *repeats])
    reshaped = _shape(among_others) != _shape(by_itself)
    severity: Severity = "fail" if reshaped or among_others.score != by_itself.score else "warn"
    return among_others.finding(
        "state-leak",
        severity,
        "An episode goes differently when others run before it or beside it: the same replies "
        + ("get another score." if among_others.score != by_itself.score else "get other prompts."),
        "Many episodes share one environment at once. Keep an episode's state in local variables "
        "of run(), and not on self, in a global or in a default argument.",
        {"among other episodes": among_others.score, "in a new worker": by_itself.score},
    )


async def _differs_again(bench: Bench, probes: list[Probe], by_itself: Trial) -> bool:
    """A leak shows whenever the episode is among others, and a scorer's rare slip does not."""
    crowd = [by_itself.probe, *(probe for probe in probes if probe is not by_itself.probe)][:3]
    for _ in range(3):
        if _seen(by_itself) in map(_seen, (await bench.play(crowd))[:1]):
            return False
    return True


async def _unsteady(bench: Bench, trials: Sequence[Trial]) -> list[Trial]:
    """Where gold scores unevenly, chance is a likely cause, and worth more calls to catch."""
    golds = [trial for trial in trials if trial.kind == GOLD and trial.score is not None]
    if len({trial.score for trial in golds}) < 2:
        return []
    again = await bench.play(trial.probe for trial in golds[: bench.max_calls and RECHECKED])
    pairs = ((a, b) for a in golds for b in again if a.probe is b.probe and a.score != b.score)
    return [trial for pair in pairs for trial in pair]


def _worth_rechecking(trials: Sequence[Trial]) -> list[Trial]:
    """Gold and junk by turns, each on a task of its own."""
    chosen: dict[int, Trial] = {}
    for trial in trials:
        wanted = (GOLD, JUNK)[len(chosen) % 2] if any(t.kind == GOLD for t in trials) else JUNK
        if trial.kind == wanted and not trial.hung:
            chosen.setdefault(id(trial.task), trial)
    return list(chosen.values())


def _drifts(trials: Sequence[Trial]) -> bool:
    """State stays put or moves one way. A random generator, even a seeded one, comes and goes."""
    runs = [seen for seen, _ in groupby(map(_seen, trials))]
    if len(runs) <= 2:
        return True
    series = [[t.score or 0.0 for t in trials], [float(len(_heard(t))) for t in trials]]
    steady = all(values in (sorted(values), sorted(values, reverse=True)) for values in series)
    return steady and len(set(runs)) == len(runs) and any(len(set(v)) > 1 for v in series)


def _heard(trial: Trial) -> str:
    return repr(trial.script.questions)


def _seen(trial: Trial) -> tuple[float | None, str]:
    return trial.score, _heard(trial)


def _shape(trial: Trial) -> list[int]:
    return [len(question.messages) for question in trial.script.questions]
