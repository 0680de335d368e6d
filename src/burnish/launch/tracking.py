"""Keeps a run's folder true to its job. Any command may do so, and several may at once."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from burnish.errors import BurnishError, InputError, shorten
from burnish.invocation import command
from burnish.launch.closing import close, has_started, unaccounted_for
from burnish.launch.platform import Platform, Sighting, Unknown
from burnish.launch.platforms import platform_of
from burnish.runs.folder import RunFolder
from burnish.runs.locks import wait_for_lock
from burnish.runs.reference import owner_of, reference_to
from burnish.runs.submissions import (
    JOB_LOCK,
    LIVE,
    SUBMITTING,
    News,
    Submission,
    is_going,
    open_submission,
    stored_news,
)

IN_FLIGHT_SECONDS = 15  # after a command was killed, for which its job may yet turn up
TRIES = 3  # that fail in a row, before a platform is taken to be down
_STRAY_SECONDS, _WAIT_SECONDS = 60, 0.1
_FORGOTTEN = "the platform no longer knows of it"


class Tracker:
    """One command's view of one run. For a run on this machine, it only reads the locks."""

    def __init__(self, run: RunFolder, say: Callable[[str], None] = lambda _: None) -> None:
        self.run, self.say = run, say
        self.submission: Submission | None = None  # the last that was asked about
        self.news: News | None = None
        self.failures = 0  # in a row
        self.is_unheard = False  # whether the last failure was the platform's silence
        self.by_force = False  # how to stop a job whose run is asked to stop
        self._platforms: dict[str, Platform] = {}
        self.asked = self._swept = -math.inf
        self.interval = 1.0
        self._told = ""

    def is_going(self) -> bool:
        """Asks the platform, if it is time to."""
        if time.monotonic() >= self.asked + self.interval:
            self.refresh()
        return is_going(self.run)

    def hurry(self) -> None:
        """Makes it time to ask."""
        self.asked = -math.inf

    def refresh(self) -> News | None:
        """None if no platform has the run. What goes wrong is in the news, and is not raised."""
        if not open_submission(self.run):
            self.asked, self.failures = time.monotonic(), 0
            return None
        try:
            with wait_for_lock(self.run.path / JOB_LOCK):
                news = self._look(may_write=True)
        except OSError as error:  # it may be another user's run, which can still be asked about
            news = self._look(may_write=False)
            if news and not news.problem:
                why = shorten(error.strerror or error)
                news = replace(news, problem=f"The run's folder cannot be updated: {why}.")
        self.asked, self.news = time.monotonic(), news or self.news
        self.failures = self.failures + 1 if news and news.problem else 0
        if not (news and open_submission(self.run)):
            return None
        self._tell(news)
        return news

    def make_sure(self) -> None:
        """Returns when the run is known to have a job, or known to have none."""
        while (news := self.refresh()) and not (news.state in LIVE and not news.problem):
            if news.problem:
                raise self.doubt()
            time.sleep(max(self.interval, _WAIT_SECONDS))

    def doubt(self) -> Unknown:
        assert self.submission and self.news
        kind, name = self.submission.settings.kind, reference_to(self.run.path)
        return Unknown(
            f"It is not known what became of the {kind} job {self.news.job or self.news.token}. "
            f"{self.news.problem}",
            where=str(self.run.path),
            mend=f"Try again when {kind} answers. If the job is surely gone, give it up: "
            + command("runs", "cancel", name, "--force"),
        )

    def platform(self, submission: Submission) -> Platform:
        if (kind := submission.settings.kind) not in self._platforms:
            self._platforms[kind] = platform_of(kind)
        return self._platforms[kind]

    def stop_strays(self, like: Submission | None = None) -> None:
        """Jobs that turned up after their submissions were closed. They would only cost money."""
        self._swept = time.monotonic()
        for stray in unaccounted_for(self.run):
            if like and (like.settings.kind, like.place) != (stray.settings.kind, stray.place):
                continue  # a cluster that was given up must not slow every command
            with suppress(BurnishError):
                sighting = self.platform(stray).find(stray, None)
                if sighting and sighting.state in LIVE:
                    self.platform(stray).stop(stray, sighting, by_force=True)
                    self.say(f"warning: stopped {sighting.job}, a job from an earlier launch.")

    def _look(self, may_write: bool) -> News | None:
        run = self.run
        if not (submission := open_submission(run)):  # another command was quicker
            return None
        self.submission, stored = submission, stored_news(run, submission.token)
        news = replace(stored, problem=None)
        try:
            platform = self.platform(submission)
            self.interval = platform.poll_seconds
            self.is_unheard = True
            sighting = platform.find(submission, news.job)
            self.is_unheard = False
            if not sighting and news.job:
                sighting = Sighting(news.job, "ended", _FORGOTTEN)
            if sighting:
                news = News(news.token, sighting.job, sighting.state, sighting.detail)
            if may_write:
                self._act(submission, sighting, news)
        except BurnishError as error:
            news = replace(news, problem=" ".join(filter(None, [error.cause, error.mend])))
        if may_write and news != stored:
            news.store(run)
        return news

    def _act(self, submission: Submission, sighting: Sighting | None, news: News) -> None:
        run, platform = self.run, self.platform(submission)
        if sighting and sighting.state in LIVE and run.is_asked_to_stop():
            by_force = self.by_force or sighting.state == "queued"
            platform.stop(submission, sighting, by_force)
            if by_force:  # it will soon be gone, and may record nothing
                self.interval = min(self.interval, 1.0)
        if sighting:
            platform.fetch(submission, sighting)
        if time.monotonic() > self._swept + _STRAY_SECONDS:
            self.stop_strays(like=submission)
        is_alive = sighting.state in LIVE if sighting else _may_be_in_flight(submission)
        if not is_alive:
            self._close(submission, news)

    def _close(self, submission: Submission, news: News) -> None:
        run = self.run
        if not (claim := run.claim()):  # it is being submitted, or its job has yet to exit
            return
        with claim:
            if run.has_worker() or open_submission(run) != submission:
                return
            # Whoever was submitting it may have succeeded, and died, since it was looked for.
            if news.job or not self.platform(submission).find(submission, None):
                close(submission, news, may_exist=not (news.job or has_started(submission)))

    def _tell(self, news: News) -> None:
        assert self.submission
        kind = self.submission.settings.kind
        if news.problem:
            line = f"warning: there is no news of the {kind} job. {news.problem}"
        elif not news.job:
            line = f"Waiting to see whether the last launch reached {kind}…"
        elif news.state in LIVE:
            why = f": {news.detail}" if news.detail and news.state == "queued" else "."
            line = f"The {kind} job {news.job} is {news.state}{why}"
        else:
            line = f"The {kind} job {news.job} is over. Waiting for its processes to exit…"
        if line != self._told:
            self._told = line
            self.say(line)


def refresh_all(runs: Iterable[RunFolder]) -> dict[RunFolder, News | None]:
    """A platform that keeps failing is not asked about the rest, since each may take a minute."""
    found: dict[RunFolder, News | None] = {}
    problems: dict[str, list[str]] = {}  # in a row, by place
    for run in runs:
        with suppress(InputError):  # its status says what is damaged
            if not (submission := open_submission(run)):
                continue
            seen = problems.setdefault(f"{submission.settings.kind} {submission.place}", [])
            if len(seen) >= TRIES:
                found[run] = replace(stored_news(run, submission.token), problem=seen[-1])
                continue
            found[run] = news = (tracker := Tracker(run)).refresh()
            seen[:] = [*seen, news.problem] if news and news.problem and tracker.is_unheard else []
    return found


def ask_in_turn(trackers: Sequence[Tracker]) -> None:
    """However many jobs there are, their platform is asked no more often than for four."""
    if trackers:
        due = min(trackers, key=lambda tracker: tracker.asked)
        if time.monotonic() >= max(tracker.asked for tracker in trackers) + due.interval / 4:
            due.is_going()


def catch_up(reference: str) -> None:
    """Fetches what a job has made, for a command that is about to use a run's results."""
    if run := owner_of(reference):
        Tracker(run).refresh()


def _may_be_in_flight(submission: Submission) -> bool:
    moments = [datetime.fromisoformat(submission.time).timestamp()]
    with suppress(OSError):
        moments.append((submission.run.path / SUBMITTING).stat().st_mtime)
    is_recent = any(abs(time.time() - moment) < IN_FLIGHT_SECONDS for moment in moments)
    return is_recent and not has_started(submission)
