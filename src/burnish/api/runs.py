"""`burnish.Run` and `burnish.list_runs`."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from pydantic import BaseModel

from burnish.client.login import current, holding
from burnish.display.text import write
from burnish.errors import InputError
from burnish.invocation import command
from burnish.launch.following import LogReader
from burnish.launch.stopping import stop_and_wait
from burnish.launch.tracking import Tracker, refresh_all
from burnish.redaction import redact
from burnish.runs.checkpoints import best_step, checkpoints
from burnish.runs.folder import SCORES_FILE, NotARun, RunFolder
from burnish.runs.reference import all_runs, find_run, reference_to
from burnish.runs.rollouts import StoredRollout, read_rollouts
from burnish.runs.status import RunStatus, status_of, unreadable_status
from burnish.runs.submissions import claim_if_idle

if TYPE_CHECKING:
    from burnish.api.reporting import WrittenReport
    from burnish.api.training import Result
    from burnish.config.schema import Config


class SavedCheckpoint(BaseModel):
    step: int
    path: Path
    bytes: int
    whole: bool  # whether its files match their checksums
    score: float | None
    loss: float | None
    best: bool


def list_runs() -> list[RunStatus]:
    """The runs in the runs folder, oldest first. An unreadable one is failed, and says why."""
    if login := current():
        from burnish.api.remote.runs import list_runs as list_there

        return list_there(login)
    found, runs = [], all_runs()
    news = refresh_all(runs)
    for run in runs:
        try:
            found.append(status_of(run, news.get(run)))
        except NotARun:
            continue
        except InputError as error:
            found.append(unreadable_status(run, error))
    return sorted(found, key=lambda status: status.created or "")


class Run:
    """A run that exists, by its name or its folder. Raises `InputError` if there is none."""

    def __new__(cls, run: str | os.PathLike[str] = "", *_: object, **__: object) -> "Run":
        """Takes any arguments, since a subclass may have its own."""
        if cls is Run and holding(run):
            from burnish.api.remote.runs import ServerRun

            return super().__new__(ServerRun)
        return super().__new__(cls)

    def __init__(self, run: str | os.PathLike[str]) -> None:
        self._run = RunFolder(find_run(os.fspath(run)).path.absolute())  # whatever %cd follows

    def status(self) -> RunStatus:
        return status_of(self._run, Tracker(self._run).refresh())

    def log(self, *, follow: bool = False) -> Iterator[str]:
        """Its lines so far, and with `follow` those to come, until the run ends."""
        reader = LogReader(self._run)
        if follow:
            return reader.until_the_end(Tracker(self._run, remark))
        self._catch_up()
        return iter(reader.new_lines())

    def rollouts(
        self, *, step: int | None = None, best: int | None = None, worst: int | None = None
    ) -> Iterator[StoredRollout]:
        """Its episodes, of one step or all; or only so many of the highest and lowest reward."""
        if self._run.manifest()["config"]["algorithm"] == "sft":
            raise InputError(
                "SFT plays no episodes in training, so the run has no rollouts.",
                where=str(self._run.path),
                mend="Its held-out replies are in its eval/ folder.",
            )
        self._catch_up()
        return read_rollouts(self._run, step, best, worst)

    def checkpoints(self) -> list[SavedCheckpoint]:
        self._catch_up()
        scores = {score["step"]: score for score in self._run.lines(SCORES_FILE)}
        best = best_step(self._run)
        return [
            SavedCheckpoint(
                step=one.step,
                path=one.path.absolute(),
                bytes=one.size(),
                whole=one.is_whole(),
                score=scores.get(one.step, {}).get("score"),
                loss=scores.get(one.step, {}).get("loss"),
                best=one.step == best,
            )
            for one in checkpoints(self._run)
        ]

    def report(self, to: str | os.PathLike[str] | None = None) -> "WrittenReport":
        """Writes a .html, .md or .csv file, by default report.html in the run's folder."""
        from burnish.api.reporting import write_run

        self._catch_up()
        return write_run(self._run, to)

    def cancel(self, *, force: bool = False) -> RunStatus:
        """Saves and stops the run, and waits for that. One that is not going is left as it is.

        `force` kills a job on SLURM, Ray or Modal, and gives it up if that does not answer.
        """
        stop_and_wait(Tracker(self._run, remark), force)
        return status_of(self._run)

    def resume(
        self, *, detach: bool = False, launch: bool = False, quiet: bool = False
    ) -> "Result":
        """As `train` would with the run's own config, which it does not need."""
        from burnish.display.reports import show

        result = self._resume(detach, launch, None if quiet else sys.stdout)
        if not quiet:
            show(result, sys.stdout)
        return result

    def delete(self) -> None:
        """Removes the run's folder for good. Refuses while the run is going."""
        run, tracker = self._run, Tracker(self._run)
        tracker.make_sure()
        with run.writing():
            if not (claim := claim_if_idle(run)):
                hint = command("runs", "cancel", reference_to(run.path))
                raise InputError("The run is going.", where=str(run.path), mend=f"First: {hint}")
            with claim:
                tracker.stop_strays()
                run.delete()

    def _resume(self, detach: bool, launch: bool, progress_to: TextIO | None) -> "Result":
        return resume(self._run, detach, launch, progress_to)

    def _catch_up(self) -> None:
        if (news := Tracker(self._run).refresh()) and news.problem:
            remark(f"warning: this may be out of date. {news.problem}")


def resume(run: RunFolder, detach: bool, launch: bool, progress_to: TextIO | None) -> "Result":
    from burnish.api.launching import Launching, stored_verdict
    from burnish.config.stored import stored_config
    from burnish.display.progress import showing_progress

    config = stored_config(run.manifest()["config"])
    with showing_progress(progress_to) as say, Launching(run, config, detach, say) as launching:
        if not (verdict := stored_verdict(run)):
            if not (claim := launching.claim()):
                return launching.attach()
            with claim:
                verdict = stored_verdict(run)  # it may have finished meanwhile
                if not verdict and (launch or not config.launcher.is_remote):
                    return launching.launch(claim)
        if not verdict:
            return _plan(run, config, say)
        say("This run has finished.")
        return status_of(run) if detach else verdict


def _plan(run: RunFolder, config: "Config", say: Callable[[str], None]) -> "Result":
    from burnish.api.preparing import preview_frozen
    from burnish.blocking import run_blocking
    from burnish.launch.plan import with_its_job

    return with_its_job(config, lambda: run_blocking(preview_frozen(run, run.manifest(), [], say)))


def remark(line: str) -> None:
    write(redact(line), sys.stderr)
