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

SILENCE_SECONDS = 30.0  # a server that twice does not answer in this time is taken to hang
_LOADING_SECONDS, _UNLOADING_SECONDS, _BUSY_SECONDS = 300.0, 10.0, 1.0
_AT_ONCE = 256  # each takes a connection
_IDENTITY = ("id", "root", "quantization")  # of the model that passed the probe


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
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._loads: dict[str, asyncio.Task[None]] = {}  # of each adapter that it may hold

    async def connect(self) -> None:
        """While it was away, it may have lost adapters, or missed their unloading."""
        self.url = (await self._place.find()).rstrip("/").removesuffix("/completions")
        await self.check()
        await asyncio.gather(*map(self.unload, self._loads))

    async def check(self) -> None:
        """That it answers, and has not come back with another model."""
        try:
            response = await self._ask("models", None, SILENCE_SECONDS)
        except Unavailable:  # a long update may have held up this process past the deadline
            response = await self._ask("models", None, SILENCE_SECONDS)
        try:
            listed = response.json()["data"]
            base = next(one for one in listed if one["id"] and not one.get("parent"))
        except (LookupError, TypeError, ValueError, StopIteration):
            mend = "Check that the address ends in /v1."
            raise self._failed(f"lists no model: {_quoted(response)}", mend) from None
        for key in _IDENTITY if self.base else ():
            if base.get(key) != self.base.get(key):
                raise self._unavailable(
                    f"now serves another model, whose {key} is {shorten(base.get(key))}"
                )
        self.base = base

    async def complete(self, body: wire.Body, adapter: Path | None) -> Any:
        """`adapter` is the folder of the body's model, unless that is the base."""
        name = body["model"]
        async with self._room:
            if adapter:
                await asyncio.shield(self._loading(name, adapter))
            response = await self._ask("completions", body, None)
        if response.status_code == 404:
            if (load := self._loads.get(name)) and load.done():
                del self._loads[name]
            raise self._unavailable(f"has lost {name}")
        if not response.is_success:
            raise self._failed(f"refused a request: {_quoted(response)}", "Read its log.")
        with suppress(ValueError):
            return response.json()

    async def unload(self, name: str) -> None:
        """If the server cannot be reached, `connect` tries again."""
        if load := self._loads.get(name):  # it must not overtake that
            await asyncio.wait([load], timeout=_UNLOADING_SECONDS)
        with suppress(RunError):
            await self._ask("unload_lora_adapter", wire.unloading(name), _UNLOADING_SECONDS)
            self._loads.pop(name, None)

    async def close(self) -> None:
        await self._client.aclose()

    def _loading(self, name: str, folder: Path) -> asyncio.Task[None]:
        """Requests share it. It outlives those that are cancelled, as the server's work does."""
        load = self._loads.get(name)
        if load is None or (load.done() and load.exception()):
            load = self._loads[name] = asyncio.create_task(self._load(name, folder))
            load.add_done_callback(lambda _: load.cancelled() or load.exception())  # none may wait
        return load

    async def _load(self, name: str, folder: Path) -> None:
        body = wire.loading(name, folder)
        response = await self._ask("load_lora_adapter", body, _LOADING_SECONDS)
        if not (response.is_success or "has already been" in response.text):
            raise self._failed(
                f"did not load an adapter: {_quoted(response)}",
                f"It must find {folder.parent} under that same path. Start burnish serve with "
                "--adapters and that folder or one above it. Start vLLM with --enable-lora, "
                "a --max-lora-rank that is high enough, and "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True.",
            )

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
