"""The runs in $BURNISH_RUNS, for whoever sits at this machine."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from burnish.config.launcher import PLATFORMS
from burnish.dashboard.platforms import Enquirer
from burnish.dashboard.site import Viewer
from burnish.dashboard.stamps import Stamp, stamp_of
from burnish.dashboard.wording import is_going
from burnish.errors import InputError, shorten
from burnish.hosting.pool import Pool
from burnish.launch.stopping import stop_and_wait
from burnish.launch.tracking import Tracker
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import (
    EVENTS_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    VERDICT_FILE,
    NotARun,
    RunFolder,
    has_run,
)
from burnish.runs.reference import all_runs
from burnish.runs.status import RunStatus, status_of, unreadable_status

# The folder itself changes whenever a file in it is added or replaced.
_WATCHED = (".", MANIFEST_FILE, EVENTS_FILE, METRICS_FILE, VERDICT_FILE)


class LocalSite:
    """A run that has ended is read once, and again only if its files change."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._enquirer = pool, Enquirer()
        self._ended: dict[str, tuple[Stamp, RunStatus]] = {}

    def viewer(self, request: Request) -> Viewer:
        return Viewer()

    def runs(self) -> list[RunStatus]:
        found = self._statuses(all_runs())
        for name in set(self._ended) - {status.name for status in found}:
            self._ended.pop(name, None)
        return sorted(found, key=lambda status: status.created or "")

    def status(self, name: str) -> RunStatus:
        """A run that cannot be read is failed, and says why."""
        for status in self._statuses([RunFolder.named(name)] if has_run(name) else []):
            return status
        raise ApiError(404, f"There is no run {shorten(name)!r}.")

    def cancel(self, viewer: Viewer, name: str) -> RunStatus:
        if is_going(self.status(name)):
            stop_and_wait(Tracker(RunFolder.named(name)))
        return self.status(name)

    async def chat(self, viewer: Viewer, body: dict[str, Any], base: bool) -> Response:
        return await self._pool.chat(body, base)

    def _statuses(self, runs: list[RunFolder]) -> list[RunStatus]:
        found = [self._status(run) for run in runs]
        away = [place for place, one in enumerate(found) if one and _is_on_a_platform(one)]
        if away and self._enquirer.ask_about(runs[place] for place in away):
            for place in away:
                found[place] = self._status(runs[place])
        return [status for status in found if status]

    def _status(self, run: RunFolder) -> RunStatus | None:
        stamp = stamp_of(run.path, _WATCHED)
        if (known := self._ended.get(run.name)) and known[0] == stamp:
            return known[1]
        try:
            status = status_of(run, self._enquirer.doubt_about(run))
        except NotARun:
            return None
        except InputError as error:
            return unreadable_status(run, error)
        if not is_going(status):
            self._ended[run.name] = stamp, status
        return status


def _is_on_a_platform(status: RunStatus) -> bool:
    return is_going(status) and status.launcher in PLATFORMS
