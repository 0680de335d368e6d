"""Gives the server an order, and follows its job."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from burnish.client.connection import PATIENT, Connection, Unreachable, placed_there, route
from burnish.client.origin import Origin
from burnish.client.wire import Failure, JobNews, Order
from burnish.errors import BurnishError, RunError
from burnish.invocation import command
from burnish.launch.remote import leaving_on_hangup
from burnish.redaction import protect
from burnish.runs.submissions import LIVE
from burnish.training.progress import Say

POLL_SECONDS = 0.25
_TRIES, _RETRY_SECONDS = 3, 1.0


class Follower:
    """Ctrl-C cancels a job that this command made. Nothing else that befalls it does."""

    def __init__(self, server: Connection, say: Say, origin: Origin | None = None) -> None:
        self._server, self._say, self._origin = server, say, origin
        self._waiting: str | None = None
        self._folder: str | None = None

    def carry_out(self, order: Order, detach: bool = False) -> JobNews:
        """Raises the job's error. It has no result yet only if it is detached."""
        job = self._submit(order)
        self._folder = job.folder
        with leaving_on_hangup(True), self._stopping(job):
            if not job.is_new:
                following = " Following it; Ctrl-C leaves it." * (not detach)
                self._say(f"This is already going.{following}")
            while self._tell(job) or (_is_going(job) and not (detach and job.is_accepted)):
                time.sleep(0 if job.lines else POLL_SECONDS)
                job = self._server.persist(
                    route("jobs", job.id), JobNews, self._say, after=job.after
                )
        if job.error:
            error = Failure(**self._as_here(job.error.model_dump())).error()
            if error.where == job.error.where:
                error = placed_there(error)
            raise self._origin.explained(error) if self._origin else error
        if job.state == "cancelled" and job.result is None:
            raise RunError("The job was cancelled.", mend="The same command resumes it.")
        return job.model_copy(update={"result": self._as_here(job.result)})

    def _submit(self, order: Order) -> JobNews:
        """An order that arrives twice makes one job, so it is safe to send it again."""
        try:
            for _ in range(_TRIES - 1):
                with suppress(Unreachable):
                    return self._server.call("POST", route("jobs"), JobNews, order)
                time.sleep(_RETRY_SECONDS)
            return self._server.call("POST", route("jobs"), JobNews, order)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"The job may have arrived: see {command('queue')}") from None

    def _tell(self, job: JobNews) -> bool:
        """Says whether there were lines, since more may follow."""
        for line in job.lines:
            self._say(self._as_here(line))
        if job.waiting and job.waiting != self._waiting:
            self._say(f"Waiting: {job.waiting}.")
        self._waiting = job.waiting
        return bool(job.lines) and not _is_going(job)

    def _as_here(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._as_here(one) for key, one in value.items()}
        if isinstance(value, list):
            return [self._as_here(one) for one in value]
        if isinstance(value, str) and self._origin and self._folder:
            return self._origin.as_here(value, self._folder)
        return value

    @contextmanager
    def _stopping(self, job: JobNews) -> Iterator[None]:
        hint = command("queue", "--cancel", job.id)
        try:
            yield
        except KeyboardInterrupt:
            if not job.is_new:
                raise KeyboardInterrupt(f"The job goes on. To stop it: {hint}") from None
            try:
                self._server.call("POST", route("jobs", job.id, "cancel"), JobNews, timeout=PATIENT)
            except (BurnishError, KeyboardInterrupt):
                raise KeyboardInterrupt(f"The job may go on. To be sure: {hint}") from None
            raise


def secrets_for(names: Iterable[str], say: Say) -> dict[str, str]:
    """Those of these variables that are set here."""
    protect(names := sorted({*names}))
    if found := {name: os.environ[name] for name in names if os.environ.get(name)}:
        say(f"Sending the secret(s) {', '.join(found)}, for this job alone.")
    return found


def _is_going(job: JobNews) -> bool:
    return job.state in LIVE
