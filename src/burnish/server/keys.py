"""Keys, and the browser sessions that stand in for them. Only hashes of either are stored."""

import hashlib
import secrets
import time

from burnish.client.wire import Key, Role
from burnish.dashboard.site import Viewer
from burnish.errors import shorten
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import now
from burnish.server.database import Database

PREFIX, SESSION_SECONDS = "burnish_", 30 * 86400


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, user: str, role: Role) -> Key:
        secret = PREFIX + secrets.token_hex(24)
        key = Key(id=secrets.token_hex(4), user=user, role=role, created=now())
        self._database.insert("keys", digest=_hashed(secret), **key.model_dump(exclude={"key"}))
        return key.model_copy(update={"key": secret})

    def listed(self) -> list[Key]:
        return [Key(**row) for row in self._database.rows("SELECT * FROM keys ORDER BY rowid")]

    def admins(self) -> list[Key]:
        return [key for key in self.listed() if key.role == "admin" and not key.revoked]

    def revoke(self, id_: str) -> Key:
        with self._database.transaction():
            if [key.id for key in self.admins()] == [id_]:
                raise ApiError(409, "This is the last admin's key. Create another first.")
            query = "UPDATE keys SET revoked = coalesce(revoked, ?) WHERE id = ?"
            self._database.rows(query, now(), id_)
            if not (row := self._database.row("SELECT * FROM keys WHERE id = ?", id_)):
                raise ApiError(404, f"No key has the id {shorten(id_, 8)!r}.")
        return Key(**row)

    def holder(self, secret: str) -> Viewer | None:
        return self._viewer("digest = ?", _hashed(secret))

    def open_session(self, secret: str) -> str | None:
        """Its token, if the key is good."""
        query = "SELECT id FROM keys WHERE digest = ? AND revoked IS NULL"
        if not (key := self._database.row(query, _hashed(secret))):
            return None
        token, expires = secrets.token_urlsafe(32), time.time() + SESSION_SECONDS
        with self._database.transaction():
            self._database.rows("DELETE FROM sessions WHERE expires < ?", time.time())
            self._database.insert("sessions", digest=_hashed(token), key=key["id"], expires=expires)
        return token

    def visitor(self, token: str) -> Viewer | None:
        session = "id = (SELECT key FROM sessions WHERE digest = ? AND expires > ?)"
        return self._viewer(session, _hashed(token), time.time())

    def close_session(self, token: str) -> None:
        self._database.rows("DELETE FROM sessions WHERE digest = ?", _hashed(token))

    def _viewer(self, condition: str, *values: object) -> Viewer | None:
        query = f"SELECT user, role FROM keys WHERE revoked IS NULL AND {condition}"
        row = self._database.row(query, *values)
        return Viewer(row["user"], row["role"]) if row else None


def _hashed(secret: str) -> str:
    """A secret of 192 random bits needs no salt, and no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
