"""The runs in $BURNISH_RUNS, for whoever sits at this machine."""

from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response

from burnish.api.runs import list_runs
from burnish.dashboard.site import Viewer
from burnish.errors import shorten
from burnish.launch.stopping import stop_and_wait
from burnish.launch.tracking import Tracker
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder, is_run_name
from burnish.runs.status import RunStatus, status_of

if TYPE_CHECKING:
    from burnish.hosting.pool import Pool


class LocalSite:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool

    def viewer(self, request: Request) -> Viewer:
        return Viewer()

    def runs(self) -> list[RunStatus]:
        return list_runs()

    def status(self, name: str) -> RunStatus:
        if not (is_run_name(name) and RunFolder.named(name).exists()):
            raise ApiError(404, f"There is no run {shorten(name)!r}.")
        return status_of(RunFolder.named(name))

    def cancel(self, viewer: Viewer, name: str) -> RunStatus:
        stop_and_wait(Tracker(RunFolder.named(self.status(name).name)))
        return self.status(name)

    async def chat(self, viewer: Viewer, body: dict[str, Any], base: bool) -> Response:
        return await self._pool.chat(body, base)
