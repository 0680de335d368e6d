"""`burnish.open_sandbox`."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import get_args

from burnish.envs.sandboxes.protocol import Kind, Recipe, Sandbox, SandboxError
from burnish.envs.sandboxes.shell import ShellSandbox, check_variables, host_fault
from burnish.errors import InputError, shorten, suggest
from burnish.open_files import allow_many_open_files

LEAST = {"memory_mb": 16, "disk_mb": 1, "processes": 8}
MOST = 10**7
_CLASSES = {
    "bubblewrap": ("bubblewrap.sandbox", "Bubblewrap"),
    "docker": ("containers", "Docker"),
    "podman": ("containers", "Podman"),
    "modal": ("modal", "Modal"),
}


@asynccontextmanager
async def open_sandbox(
    kind: Kind = "bubblewrap",
    *,
    image: str | os.PathLike[str] | None = None,
    workdir: str | None = None,
    variables: Mapping[str, str] | None = None,
    network: bool = False,
    memory_mb: int = Recipe.memory_mb,
    disk_mb: int = Recipe.disk_mb,
    processes: int = Recipe.processes,
) -> AsyncIterator[Sandbox]:
    """A place to run what a model wrote, which is gone when the block ends.

        async with open_sandbox() as box:
            result = await box.run("python3 -", stdin=code, timeout=10)

    Args:
        kind: "bubblewrap", "docker", "podman" or "modal".
        image: A `Path` to a folder with a Dockerfile. Except for bubblewrap, also an image's name.
        workdir: Where commands start. By default the image's, or else /app.
        variables: Its environment. It gets none of the host's.
        network: Allow it. Under bubblewrap that is the host's own, its loopback included.
        memory_mb: For all its processes together.
        disk_mb: For all that it writes.
        processes: The most at once, threads included.

    Raises:
        InputError: That kind is not installed, or an argument or the image cannot be honoured.
        RunError: The sandbox failed. An episode that lets this pass is unscored.
    """
    recipe = Recipe(
        image=Path(image) if isinstance(image, os.PathLike) else image,
        workdir=workdir,
        variables=variables or {},
        network=network,
        memory_mb=memory_mb,
        disk_mb=disk_mb,
        processes=processes,
    )
    async with running(kind, recipe) as sandbox:
        yield sandbox


@asynccontextmanager
async def running(kind: Kind, recipe: Recipe) -> AsyncIterator[Sandbox]:
    _check(recipe)
    sandbox: Sandbox = _class_of(kind)(recipe)
    allow_many_open_files()
    try:
        try:
            await sandbox.start()
        except OSError as error:
            raise SandboxError(f"The sandbox did not start. {host_fault(error)}") from None
        yield sandbox
    finally:
        await asyncio.shield(sandbox.stop())


async def require(kind: Kind) -> None:
    """Raises InputError, with the way to install it, unless this machine can use that kind."""
    await _class_of(kind).require()


def _class_of(kind: str) -> type[ShellSandbox]:
    if kind not in _CLASSES:
        raise InputError(
            f"There is no sandbox {shorten(kind)!r}.", mend=suggest(str(kind), get_args(Kind))
        )
    module, name = _CLASSES[kind]
    found: type[ShellSandbox] = getattr(import_module(f"{__package__}.{module}"), name)
    return found


def _check(recipe: Recipe) -> None:
    check_variables(recipe.variables)
    for name, least in LEAST.items():
        if type(value := getattr(recipe, name)) is not int or not least <= value <= MOST:
            cause = f"{name} cannot be {shorten(repr(value))}."
            raise InputError(cause, mend=f"Use a whole number, from {least} to {MOST:,}.")
    if recipe.workdir is not None and not recipe.workdir.startswith("/"):
        cause = f"The working folder {shorten(recipe.workdir)!r} is not absolute."
        raise InputError(cause, mend="Start it with /.")
    if isinstance(recipe.image, Path) and not (recipe.image / "Dockerfile").is_file():
        raise InputError("There is no Dockerfile.", where=str(recipe.image), mend="Add one.")
