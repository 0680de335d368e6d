"""Adapters that are served by name. Each is a copy, which nothing done to its run can alter."""

import asyncio
import secrets
import shutil
from pathlib import Path
from typing import Any

from starlette.responses import Response

from burnish.client.wire import Deployment, DeployRequest
from burnish.dashboard.site import Viewer
from burnish.errors import BurnishError, shorten
from burnish.hosting.host import Adapter
from burnish.hosting.pool import Pool
from burnish.openai_api.errors import ApiError
from burnish.runs.files import staged
from burnish.runs.folder import MANIFEST_FILE, RunFolder, now
from burnish.server.database import Database
from burnish.server.lookup import existing_run
from burnish.server.owners import Owners, Thing, require_owner
from burnish.training.borrowing import ADAPTER_FILES

MAX_DEPLOYMENTS = 200


class Deployments:
    """It lives on the event loop, as its pool does."""

    def __init__(self, database: Database, owners: Owners, pool: Pool, folder: Path) -> None:
        self._database, self._owners, self._pool, self._folder = database, owners, pool, folder
        self._turn = asyncio.Lock()
        self._errors: dict[str, str] = {}
        folder.mkdir(exist_ok=True)
        rows = self._rows()
        for stray in {path.name for path in folder.iterdir()} - {row["folder"] for row in rows}:
            shutil.rmtree(folder / stray, ignore_errors=True)
        for row in rows:
            try:
                pool.kept[row["name"]] = Adapter.find(folder / row["folder"] / "adapter")
            except BurnishError as error:
                self._errors[row["name"]] = f"{error.cause} Deploy it again."

    async def keep_loaded(self) -> None:
        """After a restart, and after a model's process has died."""
        for name, adapter in [*self._pool.kept.items()]:
            if self._pool.kept.get(name) is adapter and name not in self._errors:
                try:
                    await self._load(adapter)
                except ApiError as error:
                    if self._pool.kept.get(name) is adapter:  # or else its folder has just gone
                        self._errors[name] = str(error)

    def listed(self) -> list[Deployment]:
        return [*map(self._shown, self._rows())]

    def find(self, name: str) -> Deployment:
        return self._shown(self._row(name))

    async def deploy(self, request: DeployRequest, viewer: Viewer) -> Deployment:
        """One of the same name goes on answering until this one has loaded."""
        run, name = existing_run(request.run, with_step=True), request.name or request.run
        self._owners.require(viewer, Thing("run", run.name))
        self._owners.require(viewer, Thing("run", request.name or run.name), "Use another --name.")
        async with self._turn:
            rows = self._rows()
            earlier = next((row for row in rows if row["name"] == name), None)
            if earlier:
                require_owner(viewer, earlier["owner"], f"The deployment {name!r}")
            elif len(rows) >= MAX_DEPLOYMENTS:
                raise ApiError(409, f"There are {MAX_DEPLOYMENTS} deployments. Undeploy one first.")
            copy = self._folder / secrets.token_hex(6)
            try:
                adapter = await asyncio.to_thread(_copied, run, request.run, copy)
                await self._load(adapter)
            except BaseException:
                shutil.rmtree(copy, ignore_errors=True)
                raise
            owner = earlier["owner"] if earlier else self._owners.of_run(run.name) or viewer.name
            row = {"name": name, "run": request.run, "base": adapter.base.model, "owner": owner}
            self._database.insert(
                "deployments", replace=True, **row, folder=copy.name, created=now()
            )
            self._pool.kept[name] = adapter
            self._drop(earlier)
        return self.find(name)

    def undeploy(self, name: str, viewer: Viewer) -> None:
        require_owner(viewer, (row := self._row(name))["owner"], f"The deployment {name!r}")
        self._database.rows("DELETE FROM deployments WHERE name = ?", name)
        self._pool.kept.pop(name, None)
        self._drop(row)

    async def answer(self, route: str, body: Any) -> Response:
        name = body.get("model") if isinstance(body, dict) else None
        if not isinstance(name, str):
            raise ApiError(400, "'model' must name a deployment.", param="model")
        if not (adapter := self._pool.kept.get(name)):
            raise ApiError(503, self.find(name).error or "", param="model")
        response = await self._pool.answer(route, body, adapter)
        self._errors.pop(name, None)
        return response

    async def _load(self, adapter: Adapter) -> None:
        async with self._pool.serving(adapter):
            pass

    def _drop(self, row: dict[str, Any] | None) -> None:
        if row:
            self._errors.pop(row["name"], None)
            shutil.rmtree(self._folder / row["folder"], ignore_errors=True)

    def _rows(self) -> list[dict[str, Any]]:
        return self._database.rows("SELECT * FROM deployments ORDER BY name")

    def _row(self, name: str) -> dict[str, Any]:
        if not (row := self._database.row("SELECT * FROM deployments WHERE name = ?", name)):
            cause = (
                f"Nothing is deployed as {shorten(name)!r}. `burnish deployments` lists what is."
            )
            raise ApiError(404, cause, param="model", code="model_not_found")
        return row

    def _shown(self, row: dict[str, Any]) -> Deployment:
        adapter, error = self._pool.kept.get(row["name"]), self._errors.get(row["name"])
        if adapter and self._pool.is_loaded(adapter):
            return Deployment(**row, state="ready")
        return Deployment(**row, state="failed" if error else "loading", error=error)


def _copied(run: RunFolder, reference: str, to: Path) -> Adapter:
    """With the manifest, which has the run's system message, template and stop sequences."""
    original = Adapter.find(reference)
    with staged(to) as folder:
        shutil.copyfile(run.path / MANIFEST_FILE, folder / MANIFEST_FILE)
        (folder / "adapter").mkdir()
        for name in ADAPTER_FILES:
            shutil.copyfile(original.folder / name, folder / "adapter" / name)
    return Adapter.find(to / "adapter")
