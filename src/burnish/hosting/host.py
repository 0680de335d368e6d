"""One base model in a `burnish serve` process, with the adapters that it has been given."""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from burnish.api.trained import Trained
from burnish.errors import shorten
from burnish.openai_api.errors import ApiError
from burnish.sampler.remote.places import OwnServer
from burnish.training.borrowing import ADAPTER_FILES

_SPARE_ADAPTERS = 8  # that stay loaded after a chat


@dataclass(frozen=True)
class Base:
    """All that adapters must agree on to share a process."""

    model: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Adapter:
    base: Base
    folder: Path
    token: str  # its name in that process, which changes with its weights

    @classmethod
    def find(cls, reference: str | Path) -> "Adapter":
        trained = Trained.find(reference)
        folder, wanted = trained.folder.absolute(), trained.wanted
        options = [
            *[f"--revision={trained.revision}"] * bool(trained.revision),
            *["--trust-remote-code"] * trained.config.trust_remote_code,
            *[f"--set=compute.quantization={wanted.quantization}"] * bool(wanted.quantization),
            *["--set=compute.backend=general"] * (wanted.backend == "general"),
        ]
        changed = 0
        with suppress(OSError):  # loading it says what is missing
            changed = (folder / ADAPTER_FILES[1]).stat().st_mtime_ns
        token = hashlib.sha256(os.fsencode(f"{folder} {changed}")).hexdigest()[:32]
        return cls(Base(trained.model, tuple(options)), folder, token)


class Host:
    def __init__(self, base: Base, log: Path, variables: Mapping[str, str]) -> None:
        self._base = base
        arguments = [*base.options, "--adapters=/", "--", base.model]  # no other has its key
        self._server = OwnServer(arguments, log, variables, self._unstarted)
        self._http = httpx2.AsyncClient(
            headers={
                "Authorization": f"Bearer {self._server.key}",
                "Content-Type": "application/json",
            },
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
        )
        self._url, self._turn = "", asyncio.Lock()
        self._loaded: list[str] = []  # the last used last
        self.users, self.last_used = 0, time.monotonic()

    def has(self, adapter: Adapter) -> bool:
        return self._server.is_alive() and adapter.token in self._loaded

    async def prepare(self, adapter: Adapter, kept: Collection[str]) -> None:
        """Starts the process if it is not alive, and loads the adapter if it is not there."""
        if not self.has(adapter):
            async with self._turn:
                if not (self._url and self._server.is_alive()):
                    self._url, self._loaded = "", []
                    self._url = await self._server.find()
                if not self.has(adapter):
                    await self._load(adapter, kept)
        self._loaded.sort(key=adapter.token.__eq__)

    @asynccontextmanager
    async def asking(self, route: str, body: bytes) -> AsyncIterator[httpx2.Response]:
        try:
            async with self._http.stream("POST", self._url + route, content=body) as response:
                yield response
        except httpx2.TransportError:
            cause = "The model's process ended. The next request starts it again."
            raise ApiError(502, cause) from None

    async def close(self) -> None:
        self._server.stop()
        await self._http.aclose()

    async def _load(self, adapter: Adapter, kept: Collection[str]) -> None:
        spare = [token for token in self._loaded if token not in kept]
        for token in spare[: max(len(spare) + 1 - _SPARE_ADAPTERS, 0)]:
            self._loaded.remove(token)
            await self._order("/unload_lora_adapter", lora_name=token)
        place = str(adapter.folder)
        await self._order("/load_lora_adapter", lora_name=adapter.token, lora_path=place)
        self._loaded.append(adapter.token)

    async def _order(self, route: str, **fields: str) -> None:
        async with self.asking(route, json.dumps(fields).encode()) as response:
            await response.aread()
        if response.is_error:
            raise ApiError(409, response.json()["error"]["message"])

    def _unstarted(self, output: str) -> ApiError:
        reason = output.rpartition("error: ")[2].strip() or "Its process was killed."
        return ApiError(503, f"{shorten(self._base.model, 200)} did not load. {reason[-1000:]}")
