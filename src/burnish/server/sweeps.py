"""A sweep's status, and its cancelling, whether it has started or waits in the queue."""

from burnish.api.sweep_launching import cancel_sweep
from burnish.dashboard.site import Viewer
from burnish.errors import shorten
from burnish.experiments.sweeps.status import SweepStatus, sweep_status
from burnish.experiments.sweeps.stored import StoredSweep
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import is_run_name
from burnish.server.jobs.queue import Queue, has_launched
from burnish.server.jobs.table import Row
from burnish.server.owners import Thing


def status_of_sweep(queue: Queue, name: str) -> SweepStatus:
    sweep, job = _found(queue, name)
    if job and not has_launched(job):
        return _as_ordered(sweep, job, "queued")
    return sweep_status(sweep, sweep.record())


def cancel_in_queue(queue: Queue, viewer: Viewer, name: str) -> SweepStatus:
    sweep, job = _found(queue, name)
    queue.intake.owners.require(viewer, Thing("sweep", name))
    if job:
        queue.scheduler.cancel(job)
    return (
        _as_ordered(sweep, job, "cancelled") if job and not sweep.exists() else cancel_sweep(name)
    )


def _found(queue: Queue, name: str) -> tuple[StoredSweep, Row | None]:
    if is_run_name(name):
        sweep, job = StoredSweep.named(name), queue.table.holding(Thing("sweep", name))
        if (job := job if job and job.slots else None) or sweep.exists():
            return sweep, job
    raise ApiError(404, f"No sweep {shorten(name)!r} has been launched on the server.")


def _as_ordered(sweep: StoredSweep, job: Row, state: str) -> SweepStatus:
    record = job.folder.ticket().sweep
    assert record
    return sweep_status(sweep, record).model_copy(update={"state": state, "error": None})
