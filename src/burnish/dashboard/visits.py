"""What routes depend on. Who is asking is settled before anything else is looked at."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import Request
from starlette.responses import HTMLResponse

from burnish.dashboard.rendering import render
from burnish.dashboard.site import Site, Viewer
from burnish.dashboard.wording import is_going
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder
from burnish.runs.status import RunStatus


async def _site(request: Request) -> Site:
    site: Site = request.app.state.dashboard_site
    return site


TheSite = Annotated[Site, Depends(_site)]


def _viewer(request: Request, site: TheSite) -> Viewer:
    return site.viewer(request)


AnyViewer = Annotated[Viewer, Depends(_viewer)]


async def _actor(viewer: AnyViewer) -> Viewer:
    if not viewer.may_act:
        raise ApiError(403, "A read-only key can only look.")
    return viewer


Actor = Annotated[Viewer, Depends(_actor)]


@dataclass(frozen=True)
class RunVisit:
    viewer: Viewer
    run: RunStatus
    folder: RunFolder | None  # a run that waits in a server's queue has none yet

    def render(self, tab: str, **values: Any) -> HTMLResponse:
        usual = {"run": self.run, "tab": tab, "live": is_going(self.run)}
        return render(f"{tab.replace('-', '_')}.html", self.viewer, 200, **usual | values)


def folder_of(run: RunStatus) -> RunFolder | None:
    folder = RunFolder.named(run.name)
    return folder if folder.exists() else None


def _visit(viewer: AnyViewer, site: TheSite, name: str) -> RunVisit:
    run = site.status(name)
    return RunVisit(viewer, run, folder_of(run))


Visit = Annotated[RunVisit, Depends(_visit)]
