"""Stops a run, wherever it is, and waits until it has stopped."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from burnish.errors import BurnishError, InputError
from burnish.launch.closing import close
from burnish.launch.following import POLL_SECONDS, wait_for_the_end
from burnish.launch.tracking import TRIES, Tracker
from burnish.runs.folder import RunFolder
from burnish.runs.locks import wait_for_lock
from burnish.runs.submissions import JOB_LOCK, LIVE, is_going, open_submission

PATIENCE_SECONDS = 120  # for which a job that was asked to stop may show no progress
_EXIT_SECONDS = 10


def stop_and_wait(
    tracker: Tracker, by_force: bool = False, on_tick: Callable[[], None] = lambda: None
) -> None:
    """`by_force` saves nothing, and gives up a job whose platform cannot say that it is gone."""
    run = tracker.run
    if by_force and run.is_claimed() and not open_submission(run):
        cause = "--force is for a job on a cluster or a cloud, and this run is on this machine."
        raise InputError(cause, mend="Leave it out. A worker that does not stop is killed anyway.")
    before = _endings(run)
    tracker.refresh()  # so that a job that had already failed is not called cancelled
    tracker.hurry()
    progress, since = _progress(run), time.monotonic()
    while is_going(run) and _endings(run) == before:
        with run.writing():  # again and again, since a launch that was under way clears it
            run.ask_to_stop()
        if progress != (progress := _progress(run)):
            since = time.monotonic()
        is_stuck = time.monotonic() > since + PATIENCE_SECONDS
        tracker.by_force = by_force or is_stuck
        if tracker.is_going() and by_force and (tracker.failures or is_stuck):
            return _give_up(tracker)
        if tracker.failures >= TRIES:
            raise tracker.doubt()
        on_tick()
        time.sleep(POLL_SECONDS)
    _see_the_job_out(tracker)
    tracker.stop_strays()
    wait_for_the_end(run, _EXIT_SECONDS)
    return on_tick()


def stop_together(runs: Sequence[RunFolder]) -> None:
    """All are asked before any is waited for, so that they save at the same time."""
    trackers, errors = [*map(Tracker, runs)], []
    for run in runs:
        with suppress(OSError):
            run.ask_to_stop()
    for tracker in trackers:
        tracker.refresh()
    for tracker in trackers:
        try:
            stop_and_wait(tracker)
        except BurnishError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _endings(run: RunFolder) -> int:
    return sum(event.get("event") == "ended" for event in run.events())


def _progress(run: RunFolder) -> object:
    with suppress(InputError):
        return run.read("progress.json")
    return None


def _give_up(tracker: Tracker) -> None:
    run = tracker.run
    with run.writing(), wait_for_lock(run.path / JOB_LOCK):
        if not (claim := run.claim()):
            cause = "The run's job cannot be given up, since one of its processes is alive."
            mend = "It has been asked to stop. Try again in a minute."
            raise InputError(cause, where=str(run.path), mend=mend)
        with claim:
            if (submission := open_submission(run)) and tracker.news:
                job = f"{submission.settings.kind} job {tracker.news.job or submission.token}"
                warning = f"warning: gave up the {job}. If it still exists, stop it there."
                run.log(warning)
                close(submission, tracker.news, may_exist=True)
                tracker.say(warning)


def _see_the_job_out(tracker: Tracker) -> None:
    """It records the run's end a moment before its own, and holds its machines until then."""
    submission, news = tracker.submission, tracker.news
    if not (submission and news and news.state in LIVE):
        return
    started = time.monotonic()
    with suppress(BurnishError):
        platform = tracker.platform(submission)
        while (sighting := platform.find(submission, news.job)) and sighting.state in LIVE:
            if time.monotonic() > started + 3 * _EXIT_SECONDS:
                platform.stop(submission, sighting, by_force=True)
            if time.monotonic() > started + PATIENCE_SECONDS:
                tracker.say(f"warning: the job {sighting.job} has yet to leave its machines.")
                break
            time.sleep(min(platform.poll_seconds, time.monotonic() - started + POLL_SECONDS))
