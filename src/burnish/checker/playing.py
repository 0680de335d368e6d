"""Which tasks are played, with which scripts, and in what order."""

from dataclasses import dataclass, field

from burnish.checker.choosing import distinct, odd_ones, one_of_each_answer, spread
from burnish.checker.forms import Form, forms_to_try
from burnish.checker.prompts import hear_openings
from burnish.checker.repeats import MOST_CALLS_TO_REPLAY
from burnish.checker.scripts import (
    GOLD,
    JUNK,
    LONG,
    gold_script,
    guesses,
    junk_script,
    stray_values,
    wrong_scripts,
)
from burnish.checker.trials import Bench, Probe, Trial
from burnish.messages import is_bare
from burnish.types import Task

_CALLS_PER_TASK = 7


@dataclass(frozen=True)
class Depth:
    rows: int | None  # that are read
    openings: int  # tasks that are played up to their first question
    thorough: int  # tasks that get every kind of wrong reply
    brief: int  # tasks that get only gold and junk


FULL, SHORT = Depth(None, 400, 12, 30), Depth(20_000, 64, 6, 6)


@dataclass
class Played:
    trials: list[Trial] = field(default_factory=list)
    form: Form = field(default_factory=Form)  # in which the answers were given
    lucky_guess: Trial | None = None  # that scored where no script did, the gold included


async def play_scripts(bench: Bench, tasks: list[Task], depth: Depth, for_reward: bool) -> Played:
    thorough, brief = _choose(tasks, depth, bench.max_calls, for_reward)
    played = Played()
    if for_reward:
        await _find_form(bench, thorough, played)
    form = played.form
    first, *rest = [
        Probe(task, GOLD, gold) if (gold := gold_script(task, form)) else _junk(task, form)
        for task in [*thorough, *brief]
    ]
    # One goes ahead, from which the workers learn whether the code is slow.
    opened = await bench.play([first]) + await bench.play(rest)
    others, later = distinct([*thorough, *spread(tasks, 64)]), []
    for trial in opened:
        task, questions = trial.task, trial.script.questions
        if questions and any(task is one for one in thorough):
            wrong = wrong_scripts(task, questions[0], others, form)
            later += [Probe(task, *one) for one in wrong if one[0] != trial.kind]
        elif trial.kind == GOLD:
            later.append(_junk(task, form))
    later += [Probe(first.task, *one) for one in stray_values(form)]
    played.trials += opened + await bench.play(probe for probe in later if probe.kind != LONG)
    # The longest go last, since they are the likeliest to hang a scorer.
    played.trials += await bench.play(probe for probe in later if probe.kind == LONG)
    if for_reward and len({trial.score for trial in played.trials} - {None}) == 1:
        played.lucky_guess = await _guess(bench, opened[:2])
    return played


def _choose(
    tasks: list[Task], depth: Depth, max_calls: int | None, for_reward: bool
) -> tuple[list[Task], list[Task]]:
    thorough, brief = depth.thorough if for_reward else 2, depth.brief
    if max_calls is not None:
        calls = max_calls - min(max_calls // 2, MOST_CALLS_TO_REPLAY)
        thorough = max(1, min(thorough, calls // _CALLS_PER_TASK))
        brief = max(0, min(brief, (calls - thorough * _CALLS_PER_TASK) // 2))
    sample = spread(tasks, thorough + brief)
    first = distinct([*one_of_each_answer(spread(tasks, 2000), thorough), *sample])[:thorough]
    chosen = distinct([*first, *odd_ones(tasks, depth.brief // 3), *sample])
    return first, chosen[thorough : thorough + brief]


async def _find_form(bench: Bench, tasks: list[Task], played: Played) -> None:
    bare = [task for task in tasks if is_bare(task.output)][:2]
    for opening in await hear_openings(bench.host, bare[:1]):
        forms = forms_to_try(opening.question, opening.task.output)
        if len(forms) == 1 or (bench.max_calls or 1000) < 2 * len(forms) * len(bare):
            return
        totals = []
        for form in forms:
            trials = await bench.play(Probe(task, GOLD, gold_script(task, form)) for task in bare)
            played.trials += [trial for trial in trials if trial.hung]  # they are not played again
            scores = [trial.score for trial in trials if trial.score is not None]
            totals.append((len(scores), sum(scores)))
        played.form = forms[totals.index(max(totals))]


async def _guess(bench: Bench, golds: list[Trial]) -> Trial | None:
    """An output may be a class's number or an option's text, and the reply something else."""
    for gold in (gold for gold in golds if gold.kind == GOLD and gold.is_one_turn):
        probes = (Probe(gold.task, "a guess", one) for one in guesses(gold.script.questions[0]))
        for trial in await bench.play(probes):
            if None not in (trial.score, gold.score) and trial.score != gold.score:
                return trial
    return None


def _junk(task: Task, form: Form) -> Probe:
    return Probe(task, JUNK, junk_script(task, form))
