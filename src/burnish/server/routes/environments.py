from fastapi import APIRouter, Request
from starlette.responses import FileResponse

from burnish.client.bundle import Digest
from burnish.client.wire import Digests, PublishedEnvironment, Pulled, Push
from burnish.openai_api.errors import ApiError
from burnish.server.routes import Here, Member, Reader

router = APIRouter(prefix="/api", tags=["environments"])
BYTES = "application/octet-stream"
_RAW_BODY = {
    "requestBody": {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}
}


@router.post("/files/missing")
def find_missing_files(_: Member, team: Here, asked: Digests) -> Digests:
    return Digests(digests=team.files.missing(asked.digests))


@router.put("/files/{digest}", openapi_extra=_RAW_BODY)
async def upload_file(_: Member, team: Here, digest: Digest, request: Request) -> dict[str, str]:
    await team.files.receive(digest, request.stream())
    return {"sha256": digest}


@router.get("/files/{digest}", response_class=FileResponse)
def download_file(_: Reader, team: Here, digest: Digest) -> FileResponse:
    if not (path := team.files.folder / digest).is_file():
        raise ApiError(404, "The server has no file with that digest.")
    return FileResponse(path, media_type=BYTES, filename=digest)


@router.get("/environments")
def list_environments(_: Reader, team: Here) -> list[PublishedEnvironment]:
    return team.environments.listed()


@router.post("/environments")
def push_environment(viewer: Member, team: Here, push: Push) -> PublishedEnvironment:
    return team.environments.publish(viewer.name or "", push)


@router.get("/environments/{id:path}")
def pull_environment(viewer: Reader, team: Here, id: str) -> Pulled:
    return team.environments.find(id, viewer.name or "")
