"""The queue as its users see it: orders go in, and news of jobs comes out."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from burnish.client.wire import Failure, Job, JobNews, Order
from burnish.dashboard.site import Viewer
from burnish.errors import InputError
from burnish.experiments.sweeps.stored import StoredSweep
from burnish.launch.following import read_lines
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder
from burnish.server.jobs.intake import Intake
from burnish.server.jobs.scheduler import TICK_SECONDS, Scheduler
from burnish.server.jobs.table import JobTable, Row, Taken
from burnish.server.owners import require_owner

PAGE_BYTES = 2**20
CHECKING = "its config and data are being checked"
ENDING_SECONDS = 2  # for which a job may outlive its run


@dataclass(frozen=True)
class Queue:
    intake: Intake
    table: JobTable
    scheduler: Scheduler

    def submit(self, order: Order, viewer: Viewer) -> JobNews:
        settings = self.intake.settings
        for name in order.secrets.keys() & settings.variables().keys() - {*settings.shared}:
            raise ApiError(400, f"The server sets {name} itself, so it cannot be a secret.")
        request, given_up = self.intake.read(order, viewer), time.monotonic() + ENDING_SECONDS
        request.ticket.secrets = sorted(order.secrets)
        while True:
            try:
                row, is_new = self.table.add(request, viewer, order.secrets)
                break
            except Taken:
                if time.monotonic() > given_up:
                    raise
                time.sleep(TICK_SECONDS)
        self.scheduler.tick()
        news = self._news(self.table.find(row.id), 0)
        project = str(row.folder.project(request.ticket))
        return news.model_copy(update={"is_new": is_new, "folder": project})

    def listed(self) -> list[Job]:
        reasons = self.reasons(active := self.table.active())
        return [Job(**_about(row), waiting=reasons.get(row.id)) for row in active]

    def own(self, id_: str, viewer: Viewer) -> Row:
        """A job's output may show what its owner's code prints, secrets and all."""
        row = self.table.find(id_)
        if not (viewer.may_act and self._owns_its_run(row, viewer)):
            require_owner(viewer, row.owner, "The job")
        return row

    def news(self, id_: str, viewer: Viewer, after: int) -> JobNews:
        return self._news(self.own(id_, viewer), after)

    def cancel(self, id_: str, viewer: Viewer) -> JobNews:
        return self._news(self.scheduler.cancel(self.own(id_, viewer)), 0)

    def reasons(self, active: list[Row]) -> dict[str, str]:
        """Why each of the jobs that wait does."""
        reasons, ahead = {}, sum(bool(row.slots) for row in active if row.state == "running")
        for row in active:
            if row.state != "running" and row.slots:
                behind = f"{ahead:,} job(s) ahead in the server's queue"
                reasons[row.id] = CHECKING if row.state == "checking" and not ahead else behind
                ahead += 1
            elif row.state != "running":
                reasons[row.id] = "the server is busy with other checks and exports"
        return reasons

    def _owns_its_run(self, row: Row, viewer: Viewer) -> bool:
        """An admin may have resumed it."""
        return row.trains_a_run and self.intake.owners.of_run(row.name) == viewer.name

    def _news(self, row: Row, after: int) -> JobNews:
        text, after = read_lines(row.folder.output, after, PAGE_BYTES)
        outcome = None if row.is_active else row.folder.outcome()
        is_waiting = row.state in ("queued", "checking")
        is_begun = row.starts > 1 or has_launched(row)  # a later start may only follow its run
        return JobNews(
            **_about(row),
            waiting=self.reasons(self.table.active()).get(row.id) if is_waiting else None,
            is_accepted=(row.state == "queued" and row.is_checked) or is_begun,
            lines=text.split("\n")[:-1],
            after=after,
            result=outcome.result if outcome else None,
            error=failure_of(row),
        )


def failure_of(row: Row) -> Failure | None:
    if row.state != "failed":
        return None
    outcome = row.folder.outcome()
    return (outcome and outcome.error) or Failure(cause="The job failed, and could not say why.")


def has_launched(row: Row) -> bool:
    """Whether its run or sweep has been given to a launcher since the job last started."""
    with suppress(InputError):
        if row.started and row.trains_a_run:
            events = RunFolder.named(row.name).events()
            last = next((e for e in reversed(events) if e.get("event") == "submitted"), {})
            return bool(last.get("time", "") >= row.started)
        if row.started and row.kind == "sweep" and (sweep := StoredSweep.named(row.name)).exists():
            return sweep.record().created >= row.started
    return False


def _about(row: Row) -> dict[str, Any]:
    state = "queued" if row.state == "checking" else row.state
    names = ("id", "kind", "name", "owner", "created")
    return {name: getattr(row, name) for name in names} | {"state": state}
