"""A sweep file as it is now, beside what earlier launches have left in the runs folder."""

import os
from collections.abc import Iterable

from burnish.blocking import run_blocking
from burnish.errors import InputError, shorten
from burnish.experiments.sweeps.file import MAX_CONCURRENCY, SweepFile
from burnish.experiments.sweeps.freezing import Check, Freezer
from burnish.experiments.sweeps.jobs import SweepJob, blaming_arm, jobs_of, pick
from burnish.experiments.sweeps.review import Review
from burnish.experiments.sweeps.starting import is_done
from burnish.experiments.sweeps.status import SweepStatus, sweep_status
from burnish.experiments.sweeps.stored import StoredSweep, SweepRecord
from burnish.launch.cores import THREAD_LIMIT, thread_limit
from burnish.launch.plan import job_in_words
from burnish.launch.platforms import what_is_missing
from burnish.launch.preflight import check_inherited_needs, checked_place
from burnish.launch.tracking import Tracker, refresh_all
from burnish.runs.folder import RunFolder, now, runs_root
from burnish.runs.submissions import claim_if_idle
from burnish.training.amending import amended, differences, store
from burnish.training.progress import Say


class Study:
    def __init__(
        self, file: SweepFile, only: Iterable[str] | None, concurrency: int | None, say: Say
    ) -> None:
        check_concurrency(concurrency)
        self.file, self.sweep, self._say = file, StoredSweep.named(file.name), say
        self._jobs = jobs_of(file)
        self._picked = self._to_run = self._jobs if only is None else pick(self._jobs, only)
        # Of all jobs, so that one has the same share of the cores whichever are picked with it.
        self._concurrency = min(concurrency or file.outline.concurrency, len(self._jobs))
        self._warnings: list[str] = []
        self.sweep.check_is_of(file.path)

    def plan(self, check: Check | None) -> SweepStatus:
        """Writes nothing but what it hears of jobs on platforms."""
        self.check_launchers(detach=False)
        refresh_all(self.sweep.run(job.name) for job in self._jobs)
        asks, missing = {}, set()
        for job in self._remote_arms():
            with blaming_arm(self.file, job.arm, job.source):
                asks[job.arm.name] = job_in_words(job.config)
            if error := what_is_missing(job.config.launcher.kind):
                missing.add(f"{error.cause} {error.mend}")
        review, new = self._review()
        freezer = self._freezer(review, check)
        run_blocking(freezer.prepare(new, freeze=False))
        status = sweep_status(self.sweep, self._record(self._picked), freezer.steps)
        warnings = [*self._warnings, *freezer.warnings(), *sorted(missing)]
        return status.model_copy(update={"warnings": warnings, "asks": asks})

    def prepare(self, check: Check | None) -> None:
        """With the sweep's claim. It ends with the intent stored, and every job frozen."""
        for job in self._jobs:
            Tracker(self.sweep.run(job.name)).make_sure()
        for job in self._remote_arms():
            with blaming_arm(self.file, job.arm, job.source):
                checked_place(job.config)
        review, new = self._review()
        for job in self._to_run:
            if job.name in review.kept:
                self._amend(job, review.kept[job.name])
        self.sweep.clear_waiting(keep=review.kept.values())
        freezer = self._freezer(review, check)
        run_blocking(freezer.prepare(new, freeze=True))
        for job in self._jobs:
            if job.name not in review.kept:
                self._set_aside(self.sweep.run(job.name))
        self._warnings += freezer.warnings()
        self.sweep.write(self._record(self._to_run))

    def status(self) -> SweepStatus:
        status = sweep_status(self.sweep, self._record(self._picked))
        return status.model_copy(update={"warnings": self._warnings})

    def beyond_the_launch(self) -> list[str]:
        """The names of the picked jobs that the launch that is going will leave undone."""
        review, launched = self._review()[0], self.sweep.record()
        left = [job for job in self._to_run if not is_done(self.sweep.run(job.name))]
        late = {"concurrency"} if launched.concurrency != self._concurrency else set()
        for job in left:
            if job.name in review.kept and (run := self.sweep.frozen(job.name)):
                late.update(differences(run.manifest(), job.config))
        if late:
            keys = shorten(", ".join(sorted(late)), 160)
            self._warnings.append(f"The launch that is going keeps its own {keys}.")
        return [job.name for job in left if job.name not in launched.picked]

    def leave_out(self, names: list[str]) -> None:
        self._to_run = [job for job in self._to_run if job.name not in names]

    def check_launchers(self, detach: bool) -> None:
        for job in self._picked:
            if job.config.launcher.kind == "inline" and (detach or self._concurrency > 1):
                wish = "be detached" if detach else "run beside another"
                with blaming_arm(self.file, job.arm, job.source):
                    cause = f"An inline job cannot {wish}."
                    raise InputError(cause, key="launcher.kind", mend="Remove the key.")

    def has_remote_jobs(self) -> bool:
        return bool(self._remote_arms())

    def _remote_arms(self) -> list[SweepJob]:
        """A job of each arm that has work left for a platform."""
        remote = (job for job in self._to_run if job.config.launcher.is_remote)
        left = (job for job in remote if not is_done(self.sweep.run(job.name)))
        return [*{job.arm.name: job for job in left}.values()]

    def _review(self) -> tuple[Review, list[SweepJob]]:
        """With the jobs that are yet to be frozen."""
        review = Review.of(self.sweep, self._jobs)
        new = [job for job in self._to_run if job.name not in review.kept]
        self._warnings = review.check_additions(new) + self._dropped()
        return review, new

    def _dropped(self) -> list[str]:
        earlier = {job.name for job in self.sweep.record().jobs} if self.sweep.exists() else set()
        gone = sorted(earlier - {job.name for job in self._jobs})
        if not (left := [name for name in gone if self.sweep.run(name).exists()]):
            return []
        names = shorten(", ".join(left), 160)
        return [f"These runs are no longer part of the sweep, and are left as they are: {names}."]

    def _freezer(self, review: Review, check: Check | None) -> Freezer:
        sharing = (self._concurrency, thread_limit(self._concurrency))
        freezer = Freezer(self.file, self.sweep, check, self._say, *sharing)
        freezer.go_on_from(review.kept.values())
        return freezer

    def _amend(self, job: SweepJob, run: RunFolder) -> None:
        """Gives a job that has yet to finish its new limits, launcher and share of the cores."""
        if is_done(run) or not (claim := claim_if_idle(run)):
            return
        with claim, blaming_arm(self.file, job.arm, job.source):
            check_inherited_needs(job.config)
            manifest = amended(run, run.manifest(), job.config, job.source.folder)
            manifest.pop(THREAD_LIMIT, None)
            if job.config.launcher.kind == "local" and (limit := thread_limit(self._concurrency)):
                manifest[THREAD_LIMIT] = limit
            if manifest != run.manifest():
                store(run, manifest)

    def _set_aside(self, run: RunFolder) -> None:
        if run.exists() and (claim := claim_if_idle(run)):
            with claim:
                self._say(f"{run.name} had saved nothing, and was moved to {run.give_up_name()}.")

    def _record(self, picked: list[SweepJob]) -> SweepRecord:
        return record_of(self.file, self._jobs, picked, self._concurrency)


def check_concurrency(concurrency: int | None) -> None:
    if concurrency is not None and not (
        type(concurrency) is int and 1 <= concurrency <= MAX_CONCURRENCY
    ):
        raise InputError(
            f"The concurrency cannot be {shorten(repr(concurrency))}.",
            where="--concurrency",
            mend=f"Use a whole number from 1 to {MAX_CONCURRENCY}.",
        )


def record_of(
    file: SweepFile, jobs: list[SweepJob], picked: list[SweepJob], concurrency: int
) -> SweepRecord:
    return SweepRecord(
        file=os.path.relpath(file.path.resolve(), runs_root().resolve()),
        created=now(),
        arms={arm.name: {one.key: one.value for one in arm.overrides} for arm in file.arms},
        jobs=[job.stored() for job in jobs],
        picked=[job.name for job in picked],
        concurrency=concurrency,
    )
