"""A sweep at one moment, read from its folder and its runs'."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from burnish.errors import InputError
from burnish.experiments.sweeps.stored import StoredJob, StoredSweep, SweepRecord
from burnish.runs.folder import VERDICT_FILE
from burnish.runs.status import status_of

State = Literal["planned", "queued", "running", "done", "failed", "cancelled"]


class JobStatus(BaseModel):
    """What is not known, or does not apply, is None."""

    number: int
    id: str
    name: str
    arm: str
    seed: int
    picked: bool
    state: State
    path: Path  # of its run, once that has started
    step: int = 0
    steps: int | None = None
    seconds: float = 0.0
    score: float | None = None
    difference: float | None = None
    verdict: str | None = None
    error: str | None = None
    job: str | None = None
    waiting: str | None = None
    note: str | None = None


class SweepStatus(BaseModel):
    """Its state is that of the picked jobs together."""

    name: str
    file: Path
    state: State
    concurrency: int
    arms: dict[str, dict[str, Any]]
    jobs: list[JobStatus]
    asks: dict[str, list[str]] = {}  # in a plan: what each arm's jobs would ask of a platform
    warnings: list[str] = []
    error: str | None = None
    server: str | None = None  # the address of the team server that has it


def sweep_status(
    sweep: StoredSweep,
    record: SweepRecord,
    steps: Mapping[str, int] | None = None,
) -> SweepStatus:
    """Of the jobs in `record`, launched or not. `steps` are each arm's, from its dry run."""
    is_going = sweep.is_claimed()  # first, or a launch that ends meanwhile would look killed
    launched = sweep.record() if sweep.exists() else None
    is_going = is_going and launched is not None and not launched.ended
    queued = {*launched.picked} - {*launched.started} if launched and is_going else set()
    errors, picked = launched.errors if launched else {}, set(record.picked)
    jobs = []
    for number, job in enumerate(record.jobs, start=1):
        place = {"number": number, "picked": job.name in picked, "path": sweep.run(job.name).path}
        found = {"state": "planned"} | _progress(sweep, job)
        if job.name in errors and found["state"] != "done":
            found |= {"state": "failed", "error": errors[job.name]}
        elif job.name in queued and found["state"] not in ("running", "done"):
            found |= {"state": "queued", "error": None}
        known = {"steps": (steps or {}).get(job.arm)} | job.model_dump() | place
        jobs.append(JobStatus.model_validate(known | found))
    state = _together({job.state for job in jobs if job.picked}, is_going, launched)
    return SweepStatus(
        name=sweep.name,
        file=(sweep.runs.resolve() / record.file).resolve(),
        state=state,
        concurrency=record.concurrency,
        arms=record.arms,
        jobs=jobs,
        error=_error(launched) if launched and state == "failed" else None,
    )


def _progress(sweep: StoredSweep, job: StoredJob) -> dict[str, Any]:
    run = sweep.run(job.name)
    if not run.exists():
        with suppress(InputError):  # it is not frozen, or is moving to its place
            return {"steps": sweep.waiting(job.name).manifest()["steps"]}
        return {}
    try:
        status = status_of(run)
        tuned = (run.read(VERDICT_FILE) or {}).get("tuned", {}) if status.state == "done" else {}
    except InputError as error:
        return {"state": "failed", "error": str(error)}
    shown = {"state", "step", "steps", "seconds", "difference", "verdict", "error"}
    shown |= {"job", "waiting", "note"}
    return status.model_dump(include=shown) | {"score": tuned.get("score")}


def _together(states: set[State], is_going: bool, launched: SweepRecord | None) -> State:
    if is_going or states & {"queued", "running"}:
        return "running"
    if states == {"done"}:
        return "done"
    if launched and launched.ended == "cancelled":
        return "cancelled"
    if "failed" in states or (launched and launched.ended in (None, "crashed")):
        return "failed"
    return "cancelled" if "cancelled" in states else "planned"


def _error(launched: SweepRecord) -> str | None:
    if launched.ended == "canary failed":
        return "The canary ended before its first update, so no other job started."
    if launched.ended == "crashed":
        return "The process that starts the sweep's jobs crashed."
    return None if launched.ended else "The process that starts the sweep's jobs was killed."
