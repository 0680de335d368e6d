"""One server: its address, what it has loaded, and whether it answers."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import httpx2

from burnish.config.schema import SAMPLER_KEY
from burnish.config.servers import authorization
from burnish.errors import RunError, shorten
from burnish.sampler.remote import wire

SILENCE_SECONDS = 60.0  # after which a server that does not answer is taken to hang
_LOADING_SECONDS, _UNLOADING_SECONDS, _BUSY_SECONDS = 300.0, 10.0, 1.0
_AT_ONCE = 256  # each takes a connection


class Unavailable(RunError):
    """The request may yet succeed, here or on another replica."""


class Place(Protocol):
    """Where a server is to be found."""

    key: str
    is_local: bool

    async def find(self) -> str:
        """Its URL. Asked at first, and again whenever it has stopped answering."""


class Replica:
    def __init__(self, place: Place) -> None:
        self._place, self.url = place, ""
        self.base: dict[str, Any] = {}  # its entry in /v1/models
        self.open_requests = 0
        self._client = httpx2.AsyncClient(
            headers=authorization(place.key),
            limits=httpx2.Limits(max_connections=None),
            trust_env=not place.is_local,  # a proxy could not reach it
        )
        self._room, self._loading = asyncio.Semaphore(_AT_ONCE), asyncio.Lock()
        self._loaded: set[str] = set()

    async def connect(self) -> None:
        self.url = (await self._place.find()).rstrip("/").removesuffix("/completions")
        await self.check()

    async def check(self) -> None:
        """That it answers, and has not come back with another model."""
        response = await self._ask("models", None, SILENCE_SECONDS)
        try:
            listed = response.json()["data"]
            base = next(one for one in listed if one["id"] and not one.get("parent"))
        except (LookupError, TypeError, ValueError, StopIteration):
            mend = "Check that the address ends in /v1."
            raise self._failed(f"lists no model: {_quoted(response)}", mend) from None
        if self.base and self.base["id"] != base["id"]:
            raise self._unavailable(f"now serves {shorten(base['id'])}")
        self.base = base

    async def complete(self, body: wire.Body, adapter: Path | None) -> Any:
        """`adapter` is the folder of the body's model, unless that is the base."""
        name = body["model"]
        async with self._room:
            if adapter:
                await self._load(name, adapter)
            response = await self._ask("completions", body, None)
        if response.status_code == 404:
            self._loaded.discard(name)
            raise self._unavailable(f"has lost {name}")
        if not response.is_success:
            raise self._failed(f"refused a request: {_quoted(response)}", "Read its log.")
        with suppress(ValueError):
            return response.json()

    async def unload(self, name: str) -> None:
        """A server that cannot be reached has most likely forgotten it."""
        async with self._loading:
            self._loaded.discard(name)
            with suppress(RunError):
                await self._ask("unload_lora_adapter", wire.unloading(name), _UNLOADING_SECONDS)

    async def close(self) -> None:
        await self._client.aclose()

    async def _load(self, name: str, folder: Path) -> None:
        if name in self._loaded:
            return
        async with self._loading:
            if name in self._loaded:
                return
            body = wire.loading(name, folder)
            response = await self._ask("load_lora_adapter", body, _LOADING_SECONDS)
            if not (response.is_success or "already" in response.text):
                raise self._failed(
                    f"did not load an adapter: {_quoted(response)}",
                    f"It must find {folder.parent} under that same path. Start burnish serve with "
                    "--adapters and that folder or one above it. Start vLLM with --enable-lora, "
                    "a --max-lora-rank that is high enough, and "
                    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
                )
            self._loaded.add(name)

    async def _ask(
        self, route: str, body: wire.Body | None, seconds: float | None
    ) -> httpx2.Response:
        timeout = httpx2.Timeout(seconds, connect=SILENCE_SECONDS)
        while True:
            try:
                response = await self._client.request(
                    "POST" if body else "GET", f"{self.url}/{route}", json=body, timeout=timeout
                )
            except httpx2.RequestError as error:
                reason = shorten(str(error) or type(error).__name__)
                raise self._unavailable(f"cannot be reached: {reason}") from None
            if response.status_code != 429:
                break
            await asyncio.sleep(_BUSY_SECONDS)
        if response.status_code == 401:  # not quoted: the body may spell out part of the key
            raise self._failed("refused the key (HTTP 401)", f"Set {SAMPLER_KEY}.")
        is_refusal = response.status_code == 500 and route == "load_lora_adapter"  # as vLLM's are
        if response.status_code == 408 or (response.is_server_error and not is_refusal):
            raise self._unavailable(f"answered {_quoted(response)}")
        return response

    def _unavailable(self, trouble: str) -> Unavailable:
        mend = "Check that it is up. The same command then resumes the run."
        return Unavailable(f"The sampler at {self.url} {trouble}.", key="sampler", mend=mend)

    def _failed(self, trouble: str, mend: str) -> RunError:
        return RunError(f"The sampler at {self.url} {trouble}.", key="sampler", mend=mend)


def _quoted(response: httpx2.Response) -> str:
    return f"HTTP {response.status_code}, {shorten(response.text, 300)!r}"
