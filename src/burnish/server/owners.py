"""Whose a run or a sweep is. A job claims its names, and what it made stays its owner's."""

from contextlib import suppress
from dataclasses import dataclass

from burnish.dashboard.site import Viewer
from burnish.errors import InputError
from burnish.experiments.sweeps.stored import StoredSweep
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder
from burnish.server.database import Database


@dataclass(frozen=True)
class Thing:
    kind: str  # "run" or "sweep"
    name: str

    @classmethod
    def of(cls, claim: str) -> "Thing":
        return cls(*claim.split(":", 1))

    @property
    def claim(self) -> str:
        return f"{self.kind}:{self.name}"

    def deed(self) -> str | None:
        """None unless it exists. A later run of the same name has another."""
        if self.kind == "sweep":
            return self.claim if StoredSweep.named(self.name).exists() else None
        if not (run := RunFolder.named(self.name)).exists():
            return None
        with suppress(InputError, KeyError):
            return deed_of(self.name, run.manifest()["created"])
        return deed_of(self.name, None)


def deed_of(run: str, created: str | None) -> str:
    return f"run:{run}/{created}"


class Owners:
    def __init__(self, database: Database) -> None:
        self._database = database

    def everything(self) -> dict[str, str]:
        """By deed, and by claim."""
        claimed = "SELECT thing, owner AS user FROM claims JOIN jobs ON job = id"
        rows = self._database.rows(claimed) + self._database.rows("SELECT * FROM owners")
        return {row["thing"]: row["user"] for row in rows}

    def of(self, thing: Thing) -> str | None:
        owned = "SELECT user FROM owners WHERE thing = ?"
        claimed = "SELECT owner AS user FROM claims JOIN jobs ON job = id WHERE thing = ?"
        # The claim first, since it is given up in the transaction that records the deed.
        claim = self._database.row(claimed, thing.claim)
        row = self._database.row(owned, thing.deed()) or claim
        return row["user"] if row else None

    def of_run(self, name: str) -> str | None:
        return self.of(Thing("run", name))

    def require(self, viewer: Viewer, thing: Thing, mend: str = "") -> None:
        """A name that nothing has is anyone's. What was not made here is only an admin's."""
        if (owner := self.of(thing)) or thing.deed():
            require_owner(viewer, owner, f"The {thing.kind} {thing.name!r}", mend)

    def record(self, thing: Thing, user: str) -> None:
        if deed := thing.deed():
            self._database.rows("INSERT OR IGNORE INTO owners VALUES (?, ?)", deed, user)

    def forget(self, deed: str | None) -> None:
        self._database.rows("DELETE FROM owners WHERE thing = ?", deed)


def require_owner(viewer: Viewer, owner: str | None, what: str, mend: str = "") -> None:
    if not viewer.may_change(owner):
        whose = f"is {owner}'s, and only they or" if owner else "has no owner, so only"
        raise ApiError(403, f"{what} {whose} an admin may change it. {mend}".rstrip())
