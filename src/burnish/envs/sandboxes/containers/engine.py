"""What is asked of an engine before there is a container: its abilities, and an image."""

import asyncio
import fcntl
import json
import os
import re
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from burnish.caching import cache_folder
from burnish.envs.sandboxes.capture import Capture
from burnish.envs.sandboxes.digests import folder_digest
from burnish.envs.sandboxes.processes import Process, Program
from burnish.envs.sandboxes.protocol import BadEnvironment, SandboxError
from burnish.errors import InputError, shorten
from burnish.redaction import redact

DEFAULT_IMAGE, DEFAULT_WORKDIR = "python:3.12-slim", "/app"
CALL_SECONDS = 60.0
_IMAGE_NAME = re.compile(r"\w[\w./:@-]*")
_NO_SUCH_IMAGE = re.compile(r"manifest|not found|not exist|access.*denied|unauthorized|reference")
_DOCKER_LIMITS = {"memory": "MemoryLimit", "swap": "SwapLimit", "pids": "PidsLimit"}
_CGROUPS = "Use cgroup v2, with the memory, pids and cpu controllers delegated to your user."


@dataclass(frozen=True)
class Abilities:
    limits: frozenset[str]
    cpus: int


@dataclass(frozen=True)
class Image:
    id: str
    user: str
    workdir: str
    variables: dict[str, str]
    volumes: list[str]


_abilities: dict[str, Abilities] = {}


class Engine:
    def __init__(self, name: str) -> None:
        self.name, self.title = name, name.title()
        if not (client := shutil.which(name)):
            package = "docker.io" if name == "docker" else name
            raise InputError(
                f"{self.title} is not installed: there is no `{name}` on the PATH.",
                mend=f"Install it (on Debian: apt install {package}), or choose another sandbox.",
            )
        self.client = client

    async def call(self, *arguments: str, seconds: float = CALL_SECONDS) -> tuple[int, str]:
        """The client's status and output."""
        try:
            async with asyncio.timeout(seconds):
                return await self._call(*arguments)
        except TimeoutError:
            cause = f"`{self.name} {arguments[0]}` did not answer in {seconds:g} s."
            raise SandboxError(cause, mend=f"Check the engine with `{self.name} info`.") from None

    async def abilities(self, afresh: bool = False) -> Abilities:
        """An engine drops a limit that it cannot keep with only a warning, so it is asked first."""
        if afresh or self.client not in _abilities:
            _abilities[self.client] = await self._ask_abilities()
        found = _abilities[self.client]
        if missing := sorted(set(_DOCKER_LIMITS) - found.limits):
            raise InputError(
                f"{self.title} cannot limit {' or '.join(missing)} here.", mend=_CGROUPS
            )
        return found

    async def cpus(self, wanted: float) -> float:
        found = await self.abilities()
        if "cpu" not in found.limits:
            raise InputError(f"{self.title} cannot limit cpus here.", mend=_CGROUPS)
        return min(wanted, found.cpus)  # Docker refuses more than there are

    async def image(self, source: str | Path, seconds: float) -> Image:
        """Builds or pulls it, unless the engine has it."""
        if isinstance(source, Path):
            name = f"localhost/burnish:{(await asyncio.to_thread(folder_digest, source))[:32]}"
        else:
            check_image_name(name := source)
        if found := await self._inspect(name):
            return found
        async with _only_one(f"{self.name} {name}"):
            if found := await self._inspect(name):
                return found
            try:
                async with asyncio.timeout(seconds):
                    await (
                        self._build(source, name) if isinstance(source, Path) else self._pull(name)
                    )
            except TimeoutError:
                raise too_slow(source, seconds) from None
        if found := await self._inspect(name):
            return found
        raise SandboxError(
            f"{self.title} does not have the image {name} that it has just made.",
            mend="Use a builder that stores its images in the engine.",
        )

    async def _ask_abilities(self) -> Abilities:
        status, said = await self.call("info", "--format", "{{json .}}")
        info = _object_in(said)
        if status or not info or info.get("ServerErrors"):
            why = " ".join(line for line in said.splitlines() if not line.startswith("{"))
            raise SandboxError(
                f"{self.title}'s engine cannot be reached. "
                + shorten(" ".join(info.get("ServerErrors") or [why]), 300),
                mend=f"Start it, and check that `{self.name} info` works for your user.",
            )
        if (host := info.get("host")) is None:
            keys = _DOCKER_LIMITS | {"cpu": "CpuCfsQuota"}
            return Abilities(frozenset(one for one in keys if info.get(keys[one])), info["NCPU"])
        if self.name != "podman":
            raise InputError(f"This `{self.name}` is Podman.", mend='Choose the "podman" sandbox.')
        return Abilities(frozenset([*(host.get("cgroupControllers") or ()), "swap"]), host["cpus"])

    async def _inspect(self, name: str) -> Image | None:
        status, said = await self.call("image", "inspect", "--format", "{{json .}}", name)
        if status or not (found := _object_in(said)):
            return None
        config = found.get("Config") or {}
        return Image(
            id=found["Id"],
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "/",
            variables=dict(one.partition("=")[::2] for one in config.get("Env") or ()),
            volumes=sorted(config.get("Volumes") or ()),
        )

    async def _build(self, folder: Path, tag: str) -> None:
        folder = folder.absolute()
        file = str(folder / "Dockerfile")
        status, said = await self._call(
            "build", "--force-rm", "--tag", tag, "--file", file, str(folder)
        )
        if status:
            await self.abilities(afresh=True)  # raises, if the fault is the engine's
            raise BadEnvironment(
                "The image cannot be built.",
                where=file,
                mend=f"Mend it until `{self.name} build` passes.",
                detail=str(redact(said))[-2000:],
            )

    async def _pull(self, name: str) -> None:
        status, said = await self._call("pull", "--quiet", _in_full(name))
        if status:
            await self.abilities(afresh=True)
            cause = f"The image {shorten(name)!r} cannot be pulled. {shorten(said[-400:], 400)}"
            if _NO_SUCH_IMAGE.search(re.sub(r"\S*://\S*", "", said)):
                raise BadEnvironment(cause, mend=f"Check its name, or use `{self.name} login`.")
            raise SandboxError(cause, mend=f"Check the network, or `{self.name} load` the image.")

    async def _call(self, *arguments: str) -> tuple[int, str]:
        @cache  # a second signal would cut its cleaning short
        def interrupt(process: Process) -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)

        said = Capture(2**20)
        with ExitStack() as stack:
            status = await Program([self.client, *arguments]).execute(
                b"", said.add, stack, interrupt
            )
        return status, said.text()


def check_image_name(name: str) -> None:
    if not _IMAGE_NAME.fullmatch(name):
        raise BadEnvironment(
            f"{shorten(name)!r} is not the name of an image.",
            mend="Give a name such as 'ubuntu:24.04', or the Path of a Dockerfile's folder.",
        )


def too_slow(source: str | Path, seconds: float) -> BadEnvironment:
    cause = f"The image took more than {seconds:g} s to build or pull."
    return BadEnvironment(cause, where=str(source), mend="Allow it longer.")


def _in_full(name: str) -> str:
    """As Docker reads a name. Podman has no default registry."""
    first, slash, _ = name.partition("/")
    has_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return name if has_registry else f"docker.io/{name}"


def _object_in(said: str) -> dict[str, Any]:
    """Warnings may surround it, and Podman spreads it over many lines."""
    for start in re.finditer(r"(?m)^\[?\s*(?=\{)", said):
        with suppress(ValueError):
            return dict(json.JSONDecoder().raw_decode(said, start.end())[0])
    return {}


@asynccontextmanager
async def _only_one(key: str) -> AsyncIterator[None]:
    """Among all the tasks and processes that share the cache."""
    path = cache_folder("locks") / sha256(key.encode()).hexdigest()[:32]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("w")
    except OSError as error:
        raise SandboxError(
            f"Cannot write {path}: {error.strerror}.", mend="Set XDG_CACHE_HOME to another folder."
        ) from None
    with file:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.05)
        yield
