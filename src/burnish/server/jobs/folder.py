"""A job's folder: all that its process needs, and all that it says. The two share nothing else."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from burnish.client.wire import Failure, Order, Pulled
from burnish.experiments.sweeps.stored import SweepRecord
from burnish.runs.files import dump_redacted, replace_file
from burnish.runs.locks import Lock, is_locked, try_lock

_TICKET, _SECRETS, _OUTCOME = "ticket.json", "secrets.json", "outcome.json"
_LOCK, _STOP_MARKER = ".lock", ".stop"


class Ticket(BaseModel):
    """An order without its secrets, and what the server has settled about it."""

    order: Order
    name: str
    project: str | None = None  # where its files are laid out, within the server's folder
    home: str = ""  # the config's folder, within that
    published: dict[str, Pulled] = {}  # by id, as it was written
    sweep: SweepRecord | None = None
    secrets: list[str] = []  # their names
    notes: list[str] = []

    def digests(self) -> set[str]:
        project = getattr(self.order, "project", None)
        return {file.sha256 for file in project.files.values()} if project else set()


class Outcome(BaseModel):
    state: Literal["done", "failed", "cancelled"]
    result: dict[str, Any] | None = None
    error: Failure | None = None


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def data(self) -> Path:
        """The server's folder."""
        return self.path.parent.parent

    @property
    def output(self) -> Path:
        return self.path / "output.txt"

    @property
    def export(self) -> Path:
        return self.path / "export"

    def project(self, ticket: Ticket) -> Path:
        return self.data / ticket.project if ticket.project else self.path / "project"

    def create(self, ticket: Ticket, secrets: dict[str, str]) -> None:
        self.path.mkdir(0o700)
        replace_file(self.path / _TICKET, json.dumps(ticket.model_dump(mode="json")).encode())
        self.output.write_text("".join(f"{note}\n" for note in ticket.notes))
        if secrets:
            replace_file(self.path / _SECRETS, json.dumps(secrets).encode())

    def ticket(self) -> Ticket:
        return Ticket.model_validate(json.loads((self.path / _TICKET).read_bytes()))

    def secrets(self) -> dict[str, str]:
        with suppress(FileNotFoundError):
            return dict(json.loads((self.path / _SECRETS).read_bytes()))
        return {}

    def forget_secrets(self) -> None:
        (self.path / _SECRETS).unlink(missing_ok=True)

    def claim(self) -> Lock | None:
        """Its process holds this while it lives, so any later server can tell whether it does."""
        return try_lock(self.path / _LOCK)

    def is_claimed(self) -> bool:
        return is_locked(self.path / _LOCK)

    def ask_to_stop(self) -> None:
        (self.path / _STOP_MARKER).touch()

    def is_asked_to_stop(self) -> bool:
        return os.path.lexists(self.path / _STOP_MARKER)

    def outcome(self) -> Outcome | None:
        with suppress(OSError, ValueError):
            return Outcome.model_validate(json.loads((self.path / _OUTCOME).read_bytes()))
        return None

    def end(self, outcome: Outcome) -> None:
        replace_file(self.path / _OUTCOME, dump_redacted(outcome.model_dump()))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
