from importlib.metadata import version

from fastapi import APIRouter

from burnish.client.wire import Caller, Key, KeyRequest
from burnish.server.routes import Admin, Here, Reader

router = APIRouter(prefix="/api", tags=["keys"])
_VERSION = version("burnish")


@router.get("/me")
def whose_key(viewer: Reader, team: Here) -> Caller:
    limit = team.settings.max_upload_bytes
    about = {"user": viewer.name, "role": viewer.role}
    return Caller.model_validate(about | {"version": _VERSION, "max_upload_bytes": limit})


@router.get("/keys")
def list_keys(_: Admin, team: Here) -> list[Key]:
    return team.keys.listed()


@router.post("/keys")
def create_key(_: Admin, team: Here, request: KeyRequest) -> Key:
    return team.keys.create(request.user, request.role)


@router.delete("/keys/{id}")
def revoke_key(_: Admin, team: Here, id: str) -> Key:
    return team.keys.revoke(id)
