"""The queue as the database has it. Each method is one transaction, or only reads."""

import json
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from burnish.dashboard.site import Viewer
from burnish.errors import shorten
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import now
from burnish.server.database import Database
from burnish.server.jobs.folder import JobFolder
from burnish.server.jobs.intake import Request
from burnish.server.owners import Owners, Thing

MAX_WAITING = 1000
_ACTIVE = "state IN ('queued', 'checking', 'running')"
_RENAMING = {
    "train": "Give yours another name, with --name.",
    "sweep": 'Give yours another name, with name = "…" in its file.',
}


@dataclass(frozen=True)
class Row:
    id: str
    kind: str
    name: str
    owner: str
    fingerprint: str
    slots: int  # 0 for light work
    is_local: bool
    algorithm: str | None
    model: str | None
    state: Literal["queued", "checking", "running", "done", "failed", "cancelled"]
    is_checked: bool
    places: list[int]  # in the queue, which it has while it runs
    starts: int
    created: str
    started: str | None
    ended: str | None
    folder: JobFolder

    @property
    def is_active(self) -> bool:
        return self.ended is None

    @property
    def trains_a_run(self) -> bool:
        return self.kind in ("train", "resume") and self.slots > 0


class Taken(ApiError):
    """Another job has one of the names."""


class JobTable:
    def __init__(self, database: Database, owners: Owners, folder: Path) -> None:
        self._database, self._owners, self.folder = database, owners, folder
        folder.mkdir(exist_ok=True)
        for name in {path.name for path in folder.iterdir()} - {r.id for r in self.everything()}:
            if not (stray := JobFolder(folder / name)).is_claimed():
                stray.remove()  # a kill came before its row was written, and it may hold secrets

    def add(self, request: Request, viewer: Viewer, given: dict[str, str]) -> tuple[Row, bool]:
        """With whether it is new. An order that equals one that is going is that one."""
        kind = request.ticket.order.kind
        with self._database.transaction():
            for thing in request.claims:
                self._owners.require(viewer, thing, _RENAMING.get(kind, ""))
            if twin := self._twin(request, viewer):
                return twin, False
            self._check_room(request)
            folder = JobFolder(self.folder / secrets.token_hex(6))
            folder.create(request.ticket, given)
            config = request.configs[0] if request.configs else None
            self._database.insert(
                "jobs",
                id=folder.path.name,
                kind=kind,
                name=request.ticket.name,
                owner=viewer.name,
                fingerprint=request.fingerprint,
                slots=request.slots,
                is_local=not any(one.launcher.is_remote for one in request.configs),
                algorithm=config and config.algorithm,
                model=config and config.model,
                state="queued",
                is_checked=not (request.slots and kind in ("train", "sweep")),
                created=now(),
            )
            for thing in request.claims:
                if not thing.deed():  # one of that name may have been removed by hand
                    self._owners.forget(thing.claim)
                self._database.insert("claims", thing=thing.claim, job=folder.path.name)
        return self.find(folder.path.name), True

    def find(self, id_: str) -> Row:
        if not (found := self._select("id = ?", id_)):
            raise ApiError(404, f"There is no job {shorten(id_)!r}.")
        return found[0]

    def active(self) -> list[Row]:
        """In the order of their arrival, as all lists here are."""
        return self._select(_ACTIVE)

    def holding(self, thing: Thing) -> Row | None:
        found = self._select("id = (SELECT job FROM claims WHERE thing = ?)", thing.claim)
        return found[0] if found else None

    def last_trainings(self, name: str | None = None) -> dict[str, Row]:
        """By the run's name, of all runs or of one."""
        last = "SELECT max(rowid) FROM jobs WHERE kind IN ('train', 'resume') AND slots"
        query = f"rowid IN ({last} AND name = coalesce(?, name) GROUP BY name)"
        return {row.name: row for row in self._select(query, name)}

    def ended_before(self, time: str) -> list[Row]:
        return self._select("ended < ?", time)

    def everything(self) -> list[Row]:
        return self._select("1")

    def update(self, row: Row, **fields: Any) -> None:
        assignments = ", ".join(f"{name} = ?" for name in fields)
        self._database.rows(f"UPDATE jobs SET {assignments} WHERE id = ?", *fields.values(), row.id)

    def end(self, row: Row, state: str) -> None:
        with self._database.transaction():
            claims = self._database.rows("SELECT thing FROM claims WHERE job = ?", row.id)
            for claim in claims if row.slots else ():
                self._owners.record(Thing.of(claim["thing"]), row.owner)
            self._database.rows("DELETE FROM claims WHERE job = ?", row.id)
            self.update(row, state=state, ended=now())
            row.folder.forget_secrets()

    def forget(self, row: Row) -> None:
        self._database.rows("DELETE FROM jobs WHERE id = ?", row.id)
        row.folder.remove()

    def forget_run(self, name: str) -> None:
        for row in self._select("kind IN ('train', 'resume') AND name = ? AND ended NOTNULL", name):
            self.forget(row)

    def _twin(self, request: Request, viewer: Viewer) -> Row | None:
        if request.ticket.order.kind == "export":  # whoever fetched it first would remove it
            return None
        if not request.claims:
            query = f"{_ACTIVE} AND owner = ? AND fingerprint = ?"
            equal = self._select(query, viewer.name, request.fingerprint)
            return next((row for row in equal if not row.folder.is_asked_to_stop()), None)
        if not (holder := self.holding(request.claims[0])) or holder.folder.is_asked_to_stop():
            return None
        if request.ticket.order.kind == "resume" and holder.trains_a_run:
            return holder
        is_enough = holder.slots or not request.slots  # a plan does not stand in for a launch
        return holder if holder.fingerprint == request.fingerprint and is_enough else None

    def _check_room(self, request: Request) -> None:
        for thing in request.claims:
            if holder := self.holding(thing):
                raise Taken(
                    409,
                    f"The {thing.kind} {thing.name!r} has a job that is {holder.state}, and this "
                    "is not the same job. Wait for it, use another name, or stop it: "
                    f"burnish queue --cancel {holder.id}",
                )
        if len(self.active()) >= MAX_WAITING:
            raise ApiError(429, f"The queue is full, with {MAX_WAITING:,} jobs. Try later.")

    def _select(self, condition: str, *values: Any) -> list[Row]:
        rows = self._database.rows(f"SELECT * FROM jobs WHERE {condition} ORDER BY rowid", *values)
        return [
            Row(
                **row | {"places": json.loads(row["places"])},
                folder=JobFolder(self.folder / row["id"]),
            )
            for row in rows
        ]
