"""The runs as their folders have them, with their owners and with what waits in the queue."""

import re
import shutil
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from burnish.api.runs import Run
from burnish.client.wire import Order, ResumeOrder, TrainOrder
from burnish.dashboard.local import LocalSite
from burnish.dashboard.site import Viewer
from burnish.dashboard.wording import in_utc
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder, has_run, is_run_name
from burnish.runs.status import RunStatus
from burnish.runs.submissions import LIVE
from burnish.server.gate import require_role, viewer_of
from burnish.server.jobs.intake import project_of
from burnish.server.jobs.queue import CHECKING, ENDING_SECONDS, Queue, failure_of, has_launched
from burnish.server.jobs.table import Row
from burnish.server.lookup import unknown_run
from burnish.server.owners import Owners, Thing, deed_of, require_owner

_LONG_AGO = datetime.fromtimestamp(0, UTC)
_PROJECT = r"/\S*/projects/[0-9a-f]{16}/"  # the rest of such a path is the member's own


@dataclass(frozen=True)
class TeamSite:
    local: LocalSite
    queue: Queue
    owners: Owners

    def viewer(self, request: Request) -> Viewer:
        return viewer_of(request)

    def runs(self) -> list[RunStatus]:
        # Jobs first: one that ends meanwhile is then shown as going, and never as missing.
        jobs, owners = self.queue.table.last_trainings(), self.owners.everything()
        reasons = self.queue.reasons(self.queue.table.active())
        launched = {name for name, job in jobs.items() if _is_launched(job)}
        stored = {status.name: status for status in self.local.runs()}
        found = []
        for name in {*stored, *jobs}:
            deed = deed_of(name, stored[name].created) if name in stored else ""
            owner = owners.get(deed) or owners.get(Thing("run", name).claim)
            job, is_launched = jobs.get(name), name in launched
            found.append(_together(stored.get(name), job, is_launched, owner, reasons))
        return sorted(
            filter(None, found), key=lambda one: (in_utc(one.created) or _LONG_AGO, one.name)
        )

    def status(self, name: str) -> RunStatus:
        if not is_run_name(name):
            raise unknown_run(name)
        job = self.queue.table.last_trainings(name).get(name)
        reasons = self.queue.reasons(self.queue.table.active()) if job and job.is_active else {}
        is_launched = _is_launched(job)
        stored = self.local.status(name) if RunFolder.named(name).exists() else None
        if not (status := _together(stored, job, is_launched, self.owners.of_run(name), reasons)):
            raise unknown_run(name)
        return status

    def folder(self, name: str) -> RunFolder:
        """For what only a run that has started has."""
        if not (run := RunFolder.named((status := self.status(name)).name)).exists():
            raise ApiError(409, f"The run {name!r} is {status.state}, and has not started.")
        return run

    def cancel(self, viewer: Viewer, name: str, force: bool = False) -> RunStatus:
        run, job = self._own(viewer, name), self.queue.table.holding(Thing("run", name))
        if force and run.exists():  # first, since its job would wait for the platform
            Run(run.path).cancel(force=True)
        if job and job.trains_a_run:
            self.queue.scheduler.cancel(job)
        if run.exists():
            Run(run.path).cancel()
        return self.status(name)

    def delete(self, viewer: Viewer, name: str) -> None:
        run, thing = self._own(viewer, name), Thing("run", name)
        given_up = time.monotonic() + ENDING_SECONDS
        while job := self.queue.table.holding(thing):
            if time.monotonic() > given_up:
                cause = f"The run {name!r} has a job that is {job.state}."
                raise ApiError(409, f"{cause} First: burnish queue --cancel {job.id}")
            time.sleep(0.1)
        if deed := thing.deed():
            Run(run.path).delete()
            self.owners.forget(deed)
        self.queue.table.forget_run(name)
        shutil.rmtree(self.queue.intake.settings.data / project_of(thing), ignore_errors=True)

    def resumed(self, order: ResumeOrder, viewer: Viewer) -> tuple[Order, Viewer]:
        """A run that never got as far as a folder is resumed by its first order, as its owner's."""
        if self._own(viewer, order.run).exists():
            return order, viewer
        job = self.queue.table.last_trainings(order.run).get(order.run)
        if not (job and isinstance(first := job.folder.ticket().order, TrainOrder)):
            raise unknown_run(order.run)
        again = first.model_copy(update={"secrets": order.secrets, "launch": order.launch})
        return again, Viewer(job.owner, viewer.role)

    async def chat(self, viewer: Viewer, body: dict[str, Any], base: bool) -> Response:
        require_role(viewer, "member")
        return await self.local.chat(viewer, body, base)

    def _own(self, viewer: Viewer, name: str) -> RunFolder:
        require_role(viewer, "member")
        is_stored = has_run(name)  # though it be damaged
        owner = self.owners.of_run(name) if is_stored else self.status(name).owner
        require_owner(viewer, owner, f"The run {name!r}")
        return RunFolder.named(name)


def _is_launched(job: Row | None) -> bool:
    """Asked before the run is read, or its last ending might pass for that of this launch."""
    return bool(job and job.state != "done" and has_launched(job))


def _together(
    stored: RunStatus | None,
    job: Row | None,
    is_launched: bool,
    owner: str | None,
    reasons: dict[str, str],
) -> RunStatus | None:
    if not job or job.state == "done":
        return stored and stored.model_copy(update={"owner": owner})
    failure, news = failure_of(job), dict[str, Any](owner=owner)
    error = failure and re.sub(_PROJECT, "", str(failure.error()))
    if not stored:
        about = {"algorithm": job.algorithm, "model": job.model, "created": job.created}
        news |= {"owner": owner or job.owner, "error": error, **about}
        news |= {"state": "queued" if job.is_active else job.state}
        stored = RunStatus(name=job.name, path=RunFolder.named(job.name).path, state="queued")
    elif stored.state in LIVE or is_launched:
        return stored.model_copy(update=news)
    elif job.is_active:
        news |= {"state": "queued", "error": None, "verdict": None, "difference": None}
    elif failure and stored.state != "done":
        news |= {"note": f"The last try to start it failed. {failure.cause}"}
    if job.is_active:
        news["waiting"] = reasons.get(job.id, CHECKING)
    return stored.model_copy(update=news)
