"""Published environments. A version is the digest of its files, so it cannot change."""

import re
from typing import Any

from burnish.client.bundle import Bundle
from burnish.client.wire import PublishedEnvironment, Pulled, Push
from burnish.envs.published import TEAM
from burnish.errors import InputError, shorten
from burnish.runs.folder import now
from burnish.server.database import Database
from burnish.server.files import Files

_ID = re.compile(rf"(?:{TEAM})?(?:([\w.-]+)/)?([\w.-]+)(?:@([0-9a-f]{{6,64}}))?", re.ASCII)
_SHOWN_DIGITS = 12
_FIELDS = "owner, name, version, pushed, files, bytes"


class Environments:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files = database, files

    def publish(self, owner: str, push: Push) -> PublishedEnvironment:
        """A version that is there already becomes the latest again."""
        if not push.bundle.files:
            raise InputError("The environment has no files.", mend="Check the folder.")
        row = {"owner": owner, "name": push.name, "version": push.bundle.digest(), "pushed": now()}
        sizes = {"files": len(push.bundle.files), "bytes": self._files.size_of(push.bundle)}
        stored = push.bundle.model_dump_json()
        self._database.insert("environments", replace=True, **row, **sizes, bundle=stored)
        return _published(row | sizes)

    def listed(self) -> list[PublishedEnvironment]:
        query = f"SELECT {_FIELDS} FROM environments ORDER BY owner, name, rowid DESC"
        return [*map(_published, self._database.rows(query))]

    def find(self, id_: str, asker: str) -> Pulled:
        """By default the asker's own, and its latest version."""
        parts = _ID.fullmatch(id_)
        query = (
            "SELECT * FROM environments WHERE owner = ? AND name = ? AND version LIKE ? "
            "ORDER BY rowid DESC LIMIT 1"
        )
        if not (
            parts
            and (
                row := self._database.row(query, parts[1] or asker, parts[2], f"{parts[3] or ''}%")
            )
        ):
            mend = "`burnish env list` shows the ids."
            raise InputError(f"The server has no environment {shorten(id_)!r}.", mend=mend)
        return Pulled(environment=_published(row), bundle=Bundle.model_validate_json(row["bundle"]))

    def digests(self) -> set[str]:
        found: set[str] = set()
        for key in self._database.rows("SELECT rowid FROM environments"):
            query = "SELECT bundle FROM environments WHERE rowid = ?"
            for row in self._database.rows(query, key["rowid"]):  # one at a time: they are large
                bundle = Bundle.model_validate_json(row["bundle"])
                found.update(file.sha256 for file in bundle.files.values())
        return found


def _published(row: dict[str, Any]) -> PublishedEnvironment:
    id_ = f"{TEAM}{row['owner']}/{row['name']}@{row['version'][:_SHOWN_DIGITS]}"
    return PublishedEnvironment(id=id_, **row)
