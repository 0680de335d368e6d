"""`burnish.sweep`."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from burnish.api.checking import check_before_training
from burnish.api.preparing import check_new
from burnish.api.sweep_launching import cancel_sweep, launch_sweep
from burnish.blocking import run_blocking
from burnish.client.login import current
from burnish.display.progress import showing_progress
from burnish.display.sweeps import show_sweep
from burnish.errors import InputError
from burnish.experiments.sweeps.file import SweepFile
from burnish.experiments.sweeps.freezing import asked_of_the_environment
from burnish.experiments.sweeps.jobs import blaming_arm, jobs_of, pick
from burnish.experiments.sweeps.status import SweepStatus
from burnish.experiments.sweeps.stored import StoredSweep
from burnish.experiments.sweeps.study import Study
from burnish.invocation import command
from burnish.training.progress import Say


def sweep(
    file: str | os.PathLike[str],
    *,
    only: str | Iterable[str | int] | None = None,
    launch: bool = False,
    detach: bool = False,
    cancel: bool = False,
    concurrency: int | None = None,
    skip_check: bool = False,
    quiet: bool = False,
) -> SweepStatus:
    """Check every job of a sweep file and show the plan, or run what is not yet done.

    A job that fails raises nothing. The result's `state` is then "failed", and the job says why.

    Args:
        file: A TOML file with `base`, `seeds`, and `[arms.NAME]` or `[grid]`.
        only: The jobs to run, by id, name, arm or number.
        launch: Start the jobs that are missing, resume those that stopped, and wait for them.
        detach: With `launch`, return once the jobs are frozen, and leave the sweep going.
        cancel: Stop the sweep and its jobs. `file` may then be the sweep's name.
        concurrency: The most jobs at once. By default the file's, or else 1.
        skip_check: Do not check the environments first.
        quiet: Print nothing.

    Raises:
        InputError: The file or one of its jobs cannot be used. No job was started.
        RunError: An environment failed its check. No job was started.
    """
    options = Options(words_of(only), launch, detach, cancel, concurrency, skip_check)
    status = carry_out(file, options, None if quiet else sys.stdout)
    if not quiet:
        show_sweep(status, options.flags(), sys.stdout)
    return status


@dataclass(frozen=True)
class Options:
    only: list[str] | None
    launch: bool
    detach: bool
    cancel: bool
    concurrency: int | None
    skip_check: bool

    def check(self) -> None:
        others = (self.launch, self.detach, self.skip_check, self.concurrency is not None)
        if self.cancel and (any(others) or self.only is not None):
            mend = f"Give it alone. To stop one job: {command('runs', 'cancel', 'NAME')}"
            raise InputError("--cancel stops the whole sweep, and takes no options.", mend=mend)
        if self.detach and not self.launch:
            raise InputError("A plan starts nothing that could be detached.", mend="Add --launch.")

    def flags(self) -> list[str]:
        """Those that ask for the same jobs, in the same way."""
        only = ["--only", ",".join(self.only)] if self.only else []
        limit = ["--concurrency", str(self.concurrency)] if self.concurrency else []
        return [*only, *limit, *["--skip-check"] * self.skip_check]


def words_of(only: str | Iterable[str | int] | None) -> list[str] | None:
    if only is None:
        return None
    given = [only] if isinstance(only, str | int) else only
    return [word.strip() for one in given for word in str(one).split(",") if word.strip()]


def carry_out(
    file: str | os.PathLike[str], options: Options, progress_to: TextIO | None
) -> SweepStatus:
    options.check()
    with showing_progress(progress_to) as say:
        if login := current():
            from burnish.api.remote.sweeping import sweep as sweep_there

            return sweep_there(login, file, options, say)
        if options.cancel:
            return cancel_sweep(file)
        study = Study(SweepFile.read(file), options.only, options.concurrency, say)
        is_skipped = options.skip_check or study.file.outline.skip_check
        check = None if is_skipped else check_before_training
        if not options.launch:
            return study.plan(check)
        return launch_sweep(study, check, options.detach, say)


def check_ahead(path: Path, only: list[str] | None, say: Say) -> None:
    """Raises what can be known of its new jobs' environments without a model."""
    jobs = jobs_of(file := SweepFile.read(path))
    sweep, picked = StoredSweep.named(file.name), jobs if only is None else pick(jobs, only)
    new = (job for job in picked if not sweep.frozen(job.name))
    for job in {asked_of_the_environment(job.config): job for job in new}.values():
        with blaming_arm(file, job.arm, job.source):
            run_blocking(check_new(job.source, sweep.run(job.name), file.outline.skip_check, say))
