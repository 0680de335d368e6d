"""Gives each arm a dry run, and freezes its jobs, before any of them is started."""

import shutil
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from burnish.blocking import interruptible
from burnish.config.schema import Config
from burnish.config.stored import stored_config
from burnish.errors import shorten
from burnish.experiments.sweeps.choices import Choices
from burnish.experiments.sweeps.file import SweepFile
from burnish.experiments.sweeps.inputs import Inputs
from burnish.experiments.sweeps.jobs import SweepJob, blaming_arm
from burnish.experiments.sweeps.stored import StoredSweep
from burnish.launch.cores import THREAD_LIMIT
from burnish.runs.folder import Record, RunFolder
from burnish.training.amending import digest
from burnish.training.job import Job
from burnish.training.progress import Say, size
from burnish.training.schedule import Position

if TYPE_CHECKING:
    from burnish.training.plan import Plan

Check = Callable[[Job, Say], Awaitable[int]]  # gives the turns that an episode takes

_CHANGED_BESIDE = (
    "{} changed after the sweep began. If episodes use that, the new jobs do not compare with "
    "the earlier ones."
)


@dataclass
class Freezer:
    """Tasks and plans do not depend on the seed, so an arm is loaded once for all of its jobs."""

    file: SweepFile
    sweep: StoredSweep
    check: Check | None
    say: Say
    concurrency: int
    thread_limit: int | None
    steps: dict[str, int] = field(default_factory=dict)  # by arm
    _warned: dict[str, list[str]] = field(default_factory=dict)  # each warning's arms
    _turns: dict[str, int] = field(default_factory=dict)
    _choices: Choices = field(default_factory=Choices)
    _inputs: Inputs = field(default_factory=Inputs)
    _created: datetime | None = None  # chat templates see it

    def go_on_from(self, earlier: Iterable[RunFolder]) -> None:
        for run in earlier:
            manifest = run.manifest()
            self._choices.learn(*(stored_config(manifest[key]) for key in ("requested", "config")))
            self._inputs.remember(run, manifest)
            self._created = self._created or datetime.fromisoformat(manifest["created"])

    def warnings(self) -> list[str]:
        return [
            warning if len(arms) == len(self.file.arms) else f"{', '.join(arms)}: {warning}"
            for warning, arms in self._warned.items()
        ]

    async def prepare(self, jobs: list[SweepJob], freeze: bool) -> None:
        """If one of them fails, none is kept."""
        arms: dict[str, list[SweepJob]] = {}
        for job in jobs:
            arms.setdefault(job.arm.name, []).append(job)
        try:
            for own in arms.values():
                with blaming_arm(self.file, own[0].arm, own[0].source):
                    plan = await self._dry_run(own[0])
                    with interruptible():
                        plan.check_weights(download=freeze)
                        for job in own if freeze else ():
                            self._freeze(plan, job)
        except BaseException:
            for job in jobs if freeze else ():
                shutil.rmtree(self.sweep.waiting(job.name).path, ignore_errors=True)
            raise

    async def _dry_run(self, first: SweepJob) -> "Plan":
        self.say(f"Checking the arm {first.arm.name}…")
        async with AsyncExitStack() as stack:
            with interruptible():
                run = self.sweep.run(first.name)
                job = await stack.enter_async_context(Job.new(first.source, run, self.say))
            self._created = self._created or job.created
            turns = await self._checked(job)
            with interruptible():
                from burnish.training.estimates import Estimator
                from burnish.training.planning import make_plan

                make = partial(make_plan, turns=turns, start=Position())
                plan = await self._choices.plan(replace(job, created=self._created), make)
                found = [*plan.warnings(), *plan.job.to_freeze.warnings]
                found += [*Estimator(plan).check_disk(), *self._choices.departures(plan)]
        for warning in [*found, *self._crowding(plan)]:
            self._warn(first, warning)
        self.steps[first.arm.name] = plan.schedule.steps
        return plan

    def _warn(self, job: SweepJob, warning: str) -> None:
        if job.arm.name not in (arms := self._warned.setdefault(warning, [])):
            arms.append(job.arm.name)

    async def _checked(self, job: Job) -> int:
        asked = asked_of_the_environment(job.config)
        if asked not in self._turns:
            self._turns[asked] = await self.check(job, self.say) if self.check else 1
        return self._turns[asked]

    def _crowding(self, plan: "Plan") -> list[str]:
        from burnish.model.hardware import free_memory

        if plan.config.launcher.kind != "local":
            return []
        needed, device = self.concurrency * plan.compute.estimated_bytes, plan.config.compute.device
        if needed <= free_memory(device):
            return []
        return [
            f"{self.concurrency} jobs at once need about {size(needed)}, more than {device} has "
            "free. Lower the concurrency."
        ]

    def _freeze(self, plan: "Plan", job: SweepJob) -> None:
        from burnish.training.freezing import freeze_plan

        if self.sweep.is_asked_to_stop():
            raise KeyboardInterrupt("The sweep was cancelled, and no job was started.")

        def fill(folder: RunFolder) -> Record:
            manifest = freeze_plan(_with_seed(plan, job), folder)
            if changed := self._inputs.check(folder, manifest):
                self._warn(job, _CHANGED_BESIDE.format(shorten(", ".join(changed), 160)))
            if self.thread_limit and job.config.launcher.kind == "local":
                threads = min(self.thread_limit, manifest["threads"])
                manifest |= {THREAD_LIMIT: self.thread_limit, "threads": threads}
            return manifest

        if claim := self.sweep.waiting(job.name).create(fill):
            claim.close()


def _with_seed(plan: "Plan", job: SweepJob) -> "Plan":
    seeded = replace(plan.job, requested=job.config)
    return replace(plan, job=seeded, config=plan.config.updated(seed=job.config.seed))


def asked_of_the_environment(config: Config) -> str:
    """All that its check depends on."""
    members = {name: settings.model_dump(mode="json") for name, settings in config.members.items()}
    train = (config.learns_from_reward, config.train.max_turns, config.train.credit_assignment)
    return digest([members, config.algorithm, config.model, train])
