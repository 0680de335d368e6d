"""`burnish.train`."""

import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, Literal, TextIO, overload

from burnish.api.blocking import interruptible, run_blocking
from burnish.api.checking import Checked, ConfigLike, check_before_training
from burnish.config.source import ConfigSource
from burnish.display.progress import showing_progress
from burnish.display.reports import opening_lines, show
from burnish.training.job import Job
from burnish.training.preview import Preview
from burnish.training.progress import Progress
from burnish.training.verdict import VERDICT_FILE, Verdict


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: Literal[False] = False,
    skip_check: bool = False,
    quiet: bool = False,
) -> Verdict: ...


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: Literal[True],
    skip_check: bool = False,
    quiet: bool = False,
) -> Preview: ...


def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    skip_check: bool = False,
    quiet: bool = False,
) -> Verdict | Preview:
    """Train, or resume, the run that a config describes, and say whether the model got better.

    Args:
        config: A TOML file, or a dict of the same shape.
        name: The run's name. By default the file's stem, or for a dict the environment's.
        overrides: Values that replace the config's, such as `{"train.max_steps": 20}`.
        dry_run: Check everything and return the plan, without loading weights or making a run.
        skip_check: Train without checking the environment first.
        quiet: Print nothing.

    Raises:
        InputError: The config, data or model cannot be used. No run was made.
        RunError: The environment failed its check, or the run stopped without a usable adapter.
    """
    stream = None if quiet else sys.stdout
    result = carry_out(config, name, overrides or {}, dry_run, skip_check, stream)
    if not quiet:
        show(result, sys.stdout)
    return result


def carry_out(
    config: ConfigLike,
    name: str | None,
    overrides: Mapping[str, Any],
    dry_run: bool,
    skip_check: bool,
    progress_to: TextIO | None,
) -> Verdict | Preview:
    source = ConfigSource.read(config, overrides)
    with source.locating_errors(), showing_progress(progress_to) as progress:
        return run_blocking(_carry_out(source, name, dry_run, skip_check, progress))


async def _carry_out(
    source: ConfigSource, name: str | None, dry_run: bool, skip_check: bool, progress: Progress
) -> Verdict | Preview:
    async with AsyncExitStack() as stack:
        with interruptible():
            job = await stack.enter_async_context(Job.open(source, name))
        done = job.earlier and job.run.state() == "done" and job.run.adapter.is_dir()
        if done and not dry_run and (stored := job.run.read(VERDICT_FILE)):
            progress.note("This run has finished. To train again, give it another name.")
            return Verdict.model_validate(stored | {"adapter": job.run.adapter.absolute()})
        # A resumed run has been through it.
        checked = None if skip_check or job.earlier else await check_before_training(job, progress)
        return await _train(job, checked, dry_run, progress)


async def _train(
    job: Job, checked: Checked | None, dry_run: bool, progress: Progress
) -> Verdict | Preview:
    with interruptible():
        progress.note(f"Checking {job.config.model} and the data…")
        from burnish.model.tuned import TunedModel
        from burnish.training.plan import make_plan
        from burnish.training.worker import work

        plan = await make_plan(job, checked.turns if checked else 1)
        preview = Preview.of(plan)
        if dry_run:
            return preview
        opening = opening_lines(preview)
        progress.note("\n".join(opening))
        model = TunedModel(plan.source, plan.shape, plan.compute.placement)
    return await work(plan, model, progress, [*(checked.lines if checked else ()), *opening])
