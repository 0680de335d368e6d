"""The checks before a run exists, and the creation that follows them."""

from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from burnish.api.checking import check_before_training
from burnish.blocking import interruptible
from burnish.config.source import ConfigSource
from burnish.launch.earlier import ended_empty
from burnish.launch.launcher import Launcher
from burnish.runs.checkpoints import newest_whole
from burnish.runs.folder import Record, RunFolder
from burnish.runs.locks import Lock
from burnish.runs.submissions import claim_if_idle
from burnish.training.job import Job
from burnish.training.preview import Preview
from burnish.training.progress import Say
from burnish.training.schedule import Position

if TYPE_CHECKING:
    from burnish.training.plan import Plan


async def check_new(source: ConfigSource, run: RunFolder, skip_check: bool, say: Say) -> None:
    async with AsyncExitStack() as stack:
        job = await _opened(stack, source, run, say)
        if not skip_check:
            await check_before_training(job, say)


async def preview_new(source: ConfigSource, run: RunFolder, skip_check: bool, say: Say) -> Preview:
    async with AsyncExitStack() as stack:
        job = await _opened(stack, source, run, say)
        turns = 1 if skip_check else await check_before_training(job, say)
        plan, warnings = await _plan(job, turns, Position(), say)
        return _preview(plan, warnings)


async def preview_frozen(
    run: RunFolder, manifest: Record, warnings: list[str], say: Say
) -> Preview:
    async with Job.frozen(run, manifest) as job:
        plan, more = await _plan(job, manifest["turns"], Position.of(newest_whole(run)), say)
        return _preview(plan, warnings + more)


async def create(
    source: ConfigSource,
    run: RunFolder,
    skip_check: bool,
    launcher: Launcher,
    detach: bool,
    say: Say,
) -> Lock | None:
    """None if another command created the run first."""
    said: list[str] = []

    def say_and_keep(line: str) -> None:
        said.append(line)
        say(line)

    async with AsyncExitStack() as stack:
        job = await _opened(stack, source, run, say)
        turns = 1 if skip_check else await check_before_training(job, say_and_keep)
        launcher.warm_up()
        plan, warnings = await _plan(job, turns, Position(), say)
    with interruptible():
        from burnish.training.freezing import freeze_plan

        for warning in warnings:
            say_and_keep(f"warning: {warning}")
        if detach:  # or else the worker is heard to say it
            unfrozen = job.to_freeze.warnings
            cautions = (f"warning: {warning}" for warning in (*plan.warnings(), *unfrozen))
            say("\n".join([*plan.summary(), *cautions]))
        plan.check_weights(download=True)
        if run.exists() and not _make_way(run, say):
            return None
        claim = run.create(partial(freeze_plan, plan))
    for line in said if claim else ():
        run.log(line)
    return claim


async def _opened(stack: AsyncExitStack, source: ConfigSource, run: RunFolder, say: Say) -> Job:
    with interruptible():
        return await stack.enter_async_context(Job.new(source, run, say))


async def _plan(job: Job, turns: int, start: Position, say: Say) -> tuple["Plan", list[str]]:
    with interruptible():
        say(f"Checking {job.config.model} and the data…")
        from burnish.training.estimates import Estimator
        from burnish.training.planning import make_plan

        plan = await make_plan(job, turns, start)
        return plan, list(Estimator(plan).check_disk())


def _preview(plan: "Plan", warnings: list[str]) -> Preview:
    from burnish.training.estimates import Estimator
    from burnish.training.freezing import check_model

    if plan.job.manifest:
        check_model(plan, plan.job.manifest)
    plan.check_weights(download=False)
    return Preview.of(plan, Estimator(plan).all(), warnings)


def _make_way(run: RunFolder, say: Say) -> bool:
    if not (ended_empty(run) and (claim := claim_if_idle(run))):
        return False
    with claim:
        say(f"An earlier run of this name saved nothing. It was moved to {run.give_up_name()}.")
    return True
