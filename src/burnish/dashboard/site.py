"""What the pages ask of whoever serves them: `burnish ui`, or the team server."""

from dataclasses import dataclass
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response

from burnish.runs.status import RunStatus


@dataclass(frozen=True)
class Viewer:
    name: str | None = None  # None where nobody logs in
    role: str = "admin"  # or "member", or "read-only"

    @property
    def may_act(self) -> bool:
        return self.role != "read-only"

    def may_change(self, owner: str | None) -> bool:
        return self.role == "admin" or (self.may_act and owner == self.name)


class Site(Protocol):
    """A refusal is an `ApiError`. All but `chat` may block."""

    def viewer(self, request: Request) -> Viewer:
        """Every route but the static files asks this first."""

    def runs(self) -> list[RunStatus]:
        """Oldest first. One that waits in the server's queue may have no folder yet."""

    def status(self, name: str) -> RunStatus: ...

    def cancel(self, viewer: Viewer, name: str) -> RunStatus: ...

    async def chat(self, viewer: Viewer, body: dict[str, Any], base: bool) -> Response:
        """OpenAI's chat completion, whose `model` is NAME or NAME/step-N; or that run's base."""
