"""`burnish.train`."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Literal, TextIO, overload

from burnish.api.blocking import interruptible, run_blocking
from burnish.config.source import ConfigSource
from burnish.display.progress import showing_progress
from burnish.display.reports import opening_lines, show
from burnish.training.job import Job
from burnish.training.preview import Preview
from burnish.training.progress import Progress
from burnish.training.verdict import VERDICT_FILE, Verdict

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: Literal[False] = False,
    quiet: bool = False,
) -> Verdict: ...


@overload
def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: Literal[True],
    quiet: bool = False,
) -> Preview: ...


def train(
    config: ConfigLike,
    *,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Verdict | Preview:
    """Train, or resume, the run that a config describes, and say whether the model got better.

    Args:
        config: A TOML file, or a dict of the same shape.
        name: The run's name. By default the file's stem, or for a dict the environment's.
        overrides: Values that replace the config's, such as `{"train.max_steps": 20}`.
        dry_run: Check everything and return the plan, without loading weights or making a run.
        quiet: Print nothing.

    Raises:
        InputError: The config, data or model cannot be used. No run was made.
        RunError: The run stopped without a usable adapter.
    """
    result = carry_out(config, name, overrides or {}, dry_run, None if quiet else sys.stdout)
    if not quiet:
        show(result, sys.stdout)
    return result


def carry_out(
    config: ConfigLike,
    name: str | None,
    overrides: Mapping[str, Any],
    dry_run: bool,
    progress_to: TextIO | None,
) -> Verdict | Preview:
    source = ConfigSource.read(config, overrides)
    with source.locating_errors():
        job = Job.read(source, name)
        with showing_progress(progress_to) as progress:
            done = job.earlier and job.run.state() == "done" and job.run.adapter.is_dir()
            if done and not dry_run and (stored := job.run.read(VERDICT_FILE)):
                progress.note("This run has finished. To train again, give it another name.")
                return Verdict.model_validate(stored | {"adapter": job.run.adapter.absolute()})
            return run_blocking(_train(job, dry_run, progress))


async def _train(job: Job, dry_run: bool, progress: Progress) -> Verdict | Preview:
    with interruptible():
        progress.note(f"Checking {job.config.model} and the data…")
        from burnish.model.tuned import TunedModel
        from burnish.training.plan import make_plan
        from burnish.training.worker import work

        plan = await make_plan(job)
        preview = Preview.of(plan)
        if dry_run:
            return preview
        opening = opening_lines(preview)
        progress.note("\n".join(opening))
        model = TunedModel(plan.source, plan.shape, plan.compute.placement)
    return await work(plan, model, progress, opening)
