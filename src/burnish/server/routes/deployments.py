from datetime import datetime
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from burnish.client.wire import Deployment, DeployRequest
from burnish.hosting.pool import CHAT, COMPLETION
from burnish.openai_api.guards import read_json
from burnish.server.routes import Here, Member, Reader

router = APIRouter(tags=["deployments"])
_WITH_A_MODEL = {
    "type": "object",
    "required": ["model"],
    "properties": {"model": {"type": "string"}},
}
OPENAI_BODY = {"requestBody": {"content": {"application/json": {"schema": _WITH_A_MODEL}}}}


@router.get("/api/deployments")
async def list_deployments(_: Reader, team: Here) -> list[Deployment]:
    return team.deployments.listed()


@router.post("/api/deployments")
async def deploy(viewer: Member, team: Here, request: DeployRequest) -> Deployment:
    """Answers once the model has loaded."""
    return await team.deployments.deploy(request, viewer)


@router.delete("/api/deployments/{name:path}")
async def undeploy(viewer: Member, team: Here, name: str) -> None:
    team.deployments.undeploy(name, viewer)


@router.get("/v1/models")
async def list_models(_: Reader, team: Here) -> dict[str, Any]:
    return {"object": "list", "data": [*map(_card, team.deployments.listed())]}


@router.get("/v1/models/{name:path}")
async def show_model(_: Reader, team: Here, name: str) -> dict[str, Any]:
    return _card(team.deployments.find(name))


@router.post(f"/v1{CHAT}", openapi_extra=OPENAI_BODY)
async def complete_chat(_: Reader, team: Here, request: Request) -> Response:
    """It takes what `burnish serve` does."""
    return await team.deployments.answer(CHAT, await read_json(request))


@router.post(f"/v1{COMPLETION}", openapi_extra=OPENAI_BODY)
async def complete_text(_: Reader, team: Here, request: Request) -> Response:
    return await team.deployments.answer(COMPLETION, await read_json(request))


def _card(one: Deployment) -> dict[str, Any]:
    created = int(datetime.fromisoformat(one.created).timestamp())
    about = {"owned_by": one.owner, "root": one.run, "parent": one.base}
    return {"id": one.name, "object": "model", "created": created} | about
