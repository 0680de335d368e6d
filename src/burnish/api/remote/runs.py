"""`burnish.Run` and `burnish.list_runs`, on the server."""

import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from burnish.api.remote import training
from burnish.api.runs import Run, SavedCheckpoint, remark
from burnish.client.connection import PATIENT, Connection, route
from burnish.client.following import POLL_SECONDS
from burnish.client.login import Login, required
from burnish.client.wire import CancelRequest, LogPage
from burnish.display.progress import showing_progress
from burnish.errors import InputError
from burnish.runs.rollouts import StoredRollout
from burnish.runs.status import RunStatus

if TYPE_CHECKING:
    from burnish.api.reporting import WrittenReport
    from burnish.api.training import Result


def list_runs(login: Login) -> list[RunStatus]:
    with Connection(login) as server:
        found = server.call("GET", route("runs"), list[RunStatus])
    return [status.model_copy(update={"server": login.url}) for status in found]


class ServerRun(Run):
    def __init__(self, run: str) -> None:
        if "/" in run:
            mend = f"Name its run: {run.partition('/')[0]}."
            raise InputError(f"{run!r} is a checkpoint, and this takes a run.", mend=mend)
        self._login, self._name = required(), run
        self.status()

    def status(self) -> RunStatus:
        with Connection(self._login) as server:
            return training.status_on(server, self._name)

    def log(self, *, follow: bool = False) -> Iterator[str]:
        path, after, told = self._route("log"), 0, None
        with Connection(self._login) as server:
            while True:
                if follow:
                    page = server.persist(path, LogPage, remark, after=after)
                else:
                    page = server.call("GET", path, LogPage, params={"after": after})
                yield from page.lines
                if page.waiting and page.waiting != told:
                    remark(f"Waiting: {page.waiting}.")
                if not (page.lines or (follow and page.is_going)):
                    break
                after, told = page.after, page.waiting
                time.sleep(POLL_SECONDS if follow and page.is_going else 0)
        yield from f"error: {page.error}".split("\n") if page.error else ()

    def rollouts(
        self, *, step: int | None = None, best: int | None = None, worst: int | None = None
    ) -> Iterator[StoredRollout]:
        given = {"step": step, "best": best, "worst": worst}
        found = self._rollouts({name: n for name, n in given.items() if n is not None})
        next(found)  # so that a refusal is raised here, as it is for a run of this machine
        return filter(None, found)

    def checkpoints(self) -> list[SavedCheckpoint]:
        with Connection(self._login) as server:
            path = self._route("checkpoints")
            return server.call("GET", path, list[SavedCheckpoint], timeout=PATIENT)

    def report(self, to: str | os.PathLike[str] | None = None) -> "WrittenReport":
        from burnish.api.reporting import WrittenReport
        from burnish.experiments.reports.destination import Destination

        place = Destination.checked(f"{self._name}.report.html" if to is None else to)
        kind = {"format": place.path.suffix.lower()[1:]}
        with (
            Connection(self._login) as server,
            server.stream("GET", self._route("report"), params=kind) as response,
        ):
            size = place.store(response.read())
        return WrittenReport(path=place.path, format=place.format.name, bytes=size)

    def cancel(self, *, force: bool = False) -> RunStatus:
        with Connection(self._login) as server:
            asked = CancelRequest(force=force)
            status = server.call("POST", self._route("cancel"), RunStatus, asked, timeout=PATIENT)
        return status.model_copy(update={"server": self._login.url})

    def delete(self) -> None:
        with Connection(self._login) as server:
            server.call("DELETE", self._route(), type(None), timeout=PATIENT)

    def _resume(self, detach: bool, launch: bool, progress_to: TextIO | None) -> "Result":
        with showing_progress(progress_to) as say:
            return training.resume(self._login, self._name, detach, launch, say)

    def _rollouts(self, chosen: dict[str, int]) -> Iterator[StoredRollout | None]:
        with (
            Connection(self._login) as server,
            server.stream("GET", self._route("rollouts"), params=chosen, timeout=PATIENT) as lines,
        ):
            yield None
            yield from (server.parsed(StoredRollout, line) for line in lines.iter_lines())

    def _route(self, *rest: str) -> str:
        return route("runs", self._name, *rest)
