"""The order of the checks."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from statistics import fmean

from burnish.checker.choosing import distinct, spread
from burnish.checker.conversations import find_gold_misfits, find_per_turn_flaws, find_role_order
from burnish.checker.faults import find_faults
from burnish.checker.findings import CheckReport, Finding, not_judged
from burnish.checker.playing import FULL, Depth, Played, play_scripts
from burnish.checker.prompts import find_empty, find_leaks, hear_openings, suspects
from burnish.checker.repeats import NewHost, Noise, replay
from burnish.checker.rows import find_conflicts, find_misshapen, find_one_prompt, find_overlap
from burnish.checker.scores import judge_scores
from burnish.checker.trials import Bench, Trial
from burnish.envs.data.raw_text import is_raw
from burnish.envs.host import Host
from burnish.envs.loaded import Contents
from burnish.errors import InputError
from burnish.types import Task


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
        if not tasks:
            yield not_judged("The rows are raw text, which has no reward. Only sft trains on it.")
            return
        for finding in find_misshapen(tasks):
            yield finding
            return
        played = await play_scripts(bench, tasks, self.depth, grpo)
        self.trials = played.trials
        found = [
            *find_faults(self.trials, grpo),
            *find_role_order(self.trials),
            *(find_per_turn_flaws(self.trials, self.per_turn) if grpo else ()),
        ]
        if bench.gave_up:
            found.append(not_judged("The other checks were left out, because episodes hang."))
        else:
            found += await self._of_episodes(played)
            heard = distinct([*suspects(tasks, 16), *spread(tasks, self.depth.openings)])
            openings = await hear_openings(self.host, heard)
            found += [*find_empty(openings, tasks), *find_leaks(openings)]
            found += find_one_prompt(self.trials)
            found += [finding async for finding in find_conflicts(bench, tasks, played.form, grpo)]
            if self.depth is FULL:  # a run says so itself, of the tasks that it uses
                found += [finding async for finding in find_overlap(bench, train, dev)]
        for finding in found:
            yield finding

    def _read(self, tasks: list[Task]) -> list[Task]:
        rows, tasks = self.depth.rows, [task for task in tasks if not is_raw(task)]
        return spread(tasks, rows) if rows and len(tasks) > rows else tasks

    async def _of_episodes(self, played: Played) -> list[Finding]:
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
        return [*found, *judge_scores(played, noise, self.per_turn)]
