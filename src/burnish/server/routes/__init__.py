"""Thin: each route names the role that it needs, and calls a part of the team."""

from typing import Annotated

from fastapi import Depends, Query, Request

from burnish.dashboard.site import Viewer
from burnish.server.gate import at_least
from burnish.server.team import Team


async def _team(request: Request) -> Team:
    team: Team = request.app.state.team
    return team


Here = Annotated[Team, Depends(_team)]
Reader = Annotated[Viewer, Depends(at_least("read-only"))]
Member = Annotated[Viewer, Depends(at_least("member"))]
Admin = Annotated[Viewer, Depends(at_least("admin"))]
Offset = Annotated[int, Query(ge=0, lt=2**40, description="`after`, from the last answer.")]
