"""The order of the checks, and how many tasks each may play."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from statistics import fmean

from burnish.checker.choosing import distinct, odd_ones, spread
from burnish.checker.conversations import find_gold_misfits, find_per_turn_flaws, find_role_order
from burnish.checker.faults import find_faults
from burnish.checker.findings import CheckReport, Finding, not_judged
from burnish.checker.prompts import find_empty, find_leaks, hear_openings, suspects
from burnish.checker.repeats import RECHECKED, NewHost, Noise, replay
from burnish.checker.rows import find_conflicts, find_misshapen, find_overlap
from burnish.checker.scores import judge_scores
from burnish.checker.scripts import (
    GOLD,
    JUNK,
    LONG,
    Form,
    forms_asked,
    gold_replies,
    junk_replies,
    wrong_replies,
)
from burnish.checker.trials import Bench, Probe, Trial
from burnish.envs.host import Host
from burnish.envs.loaded import Contents
from burnish.errors import InputError
from burnish.messages import is_bare
from burnish.types import Task

_CALLS_PER_TASK = 7


@dataclass(frozen=True)
class Depth:
    rows: int | None  # that are read
    openings: int  # tasks that are played up to their first question
    thorough: int  # tasks that get every kind of wrong reply
    brief: int  # tasks that get only gold and junk: so many of odd shape, and twice as many others


FULL, SHORT = Depth(None, 400, 12, 10), Depth(20_000, 64, 6, 2)


@dataclass
class Check:
    host: Host
    contents: Contents
    new_host: NewHost | None  # None for Burnish's own code, which keeps no state
    algorithm: str
    max_turns: int
    per_turn: bool | None  # whether per-turn rewards are trained on; None without a config
    max_calls: int | None
    depth: Depth
    trials: list[Trial] = field(default_factory=list)

    async def run(self) -> CheckReport:
        self._bench = Bench(self.host, self.max_turns, self.max_calls)
        findings = [finding async for finding in self._findings()]
        if self._bench.left_out:
            message = f"The cap of {self.max_calls} scorer call(s) left checks undone."
            findings.append(not_judged(message, "Raise the cap."))
        return CheckReport(
            environment=self.contents.description,
            algorithm=self.algorithm,
            tasks=len(self.contents.train) + len(self.contents.dev),
            played=len(distinct(trial.task for trial in self.trials)),
            calls=self._bench.calls,
            findings=[],
        ).with_findings(findings)

    @property
    def turns(self) -> int:
        """How many an episode takes, on average."""
        return round(fmean([len(trial.script.given) for trial in self.trials] or [1])) or 1

    async def _findings(self) -> AsyncIterator[Finding]:
        train, dev = map(self._read, (self.contents.train, self.contents.dev))
        tasks, bench, grpo = [*train, *dev], self._bench, self.algorithm == "grpo"
        for finding in find_misshapen(tasks):
            yield finding
            return
        form = await self._play(tasks)
        found = [
            *find_faults(self.trials, grpo),
            *find_role_order(self.trials),
            *(find_per_turn_flaws(self.trials, self.per_turn) if grpo else ()),
        ]
        if bench.gave_up:
            found.append(not_judged("The other checks were left out, because episodes hang."))
        else:
            found += await self._of_episodes()
            heard = distinct([*suspects(tasks, 16), *spread(tasks, self.depth.openings)])
            openings = await hear_openings(self.host, heard)
            found += [*find_empty(openings, tasks), *find_leaks(openings)]
            found += [finding async for finding in find_conflicts(bench, tasks, form, grpo)]
            if self.depth is FULL:  # a run says so itself, of the tasks that it uses
                found += [finding async for finding in find_overlap(bench, train, dev)]
        for finding in found:
            yield finding

    def _read(self, tasks: list[Task]) -> list[Task]:
        rows = self.depth.rows
        return spread(tasks, rows) if rows and len(tasks) > rows else tasks

    async def _play(self, tasks: list[Task]) -> Form:
        """Fills `trials`, and returns the form in which the answers were given."""
        thorough, brief = self._choose(tasks)
        form = await self._best_form(thorough)
        first = [
            Probe(task, GOLD, gold)
            if (gold := gold_replies(task, form))
            else self._junk(task, form)
            for task in [*thorough, *brief]
        ]
        golds = await self._bench.play(first)
        self.trials += golds
        others, later = spread(tasks, 64), []
        for trial in golds:
            task, questions = trial.task, trial.script.questions
            if questions and any(task is one for one in thorough):
                wrong = wrong_replies(task, questions[0], others, form)
                later += [Probe(task, *one) for one in wrong if one[0] != trial.kind]
            elif trial.kind == GOLD:
                later.append(self._junk(task, form))
        # The longest go last, since they are the likeliest to hang a scorer.
        self.trials += await self._bench.play(probe for probe in later if probe.kind != LONG)
        self.trials += await self._bench.play(probe for probe in later if probe.kind == LONG)
        return form

    def _choose(self, tasks: list[Task]) -> tuple[list[Task], list[Task]]:
        depth = self.depth
        thorough, brief = (depth.thorough if self.algorithm == "grpo" else 2), 3 * depth.brief
        if self.max_calls is not None:
            thorough = max(1, min(thorough, (self.max_calls - RECHECKED) // _CALLS_PER_TASK))
            brief = max(
                0, min(brief, (self.max_calls - RECHECKED - thorough * _CALLS_PER_TASK) // 2)
            )
        sample = spread(tasks, thorough + brief)
        chosen = distinct([*sample[:thorough], *odd_ones(tasks, depth.brief), *sample])
        return chosen[:thorough], chosen[thorough : thorough + brief]

    async def _best_form(self, tasks: list[Task]) -> Form:
        bare = [task for task in tasks if is_bare(task.output)][:2]
        openings = await hear_openings(self.host, bare[:1]) if self.algorithm == "grpo" else []
        forms = [Form(), *(forms_asked(openings[0].question) if openings else ())]
        if len(forms) == 1 or (self.max_calls or 100) < 4 * len(forms) * len(bare):
            return Form()
        totals = []
        for form in forms:
            trials = await self._bench.play(Probe(t, GOLD, gold_replies(t, form)) for t in bare)
            self.trials += [trial for trial in trials if trial.fault and trial.fault.kind == "hang"]
            scores = [trial.score for trial in trials if trial.score is not None]
            totals.append((len(scores), sum(scores)))
        return forms[totals.index(max(totals))]

    @staticmethod
    def _junk(task: Task, form: Form) -> Probe:
        return Probe(task, JUNK, junk_replies(task, form))

    async def _of_episodes(self) -> list[Finding]:
        found: list[Finding] = []
        repeated = None
        try:
            if self.new_host:
                repeated = await replay(self._bench, self.trials, self.new_host)
        except InputError as error:
            found.append(not_judged(f"No second worker could look for leaks. {error.cause}"))
        if isinstance(repeated, Finding):
            found.append(repeated)
            if repeated.severity == "fail":  # the scores mean nothing until that is mended
                return found
        noise = repeated if isinstance(repeated, Noise) else None
        if not (noise and noise.in_questions):
            found += find_gold_misfits(self.trials, self.max_turns, self.algorithm == "sft")
        if self.algorithm != "grpo":
            return [*found, not_judged(f"{self.algorithm} does not train on the reward.")]
        return [*found, *judge_scores(self.trials, noise, self.per_turn)]
