"""What every sandbox does, and what it is made from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from burnish.errors import InputError, RunError, Unscored

Kind = Literal["bubblewrap", "docker", "podman", "modal"]
Cutoff = Literal["time", "memory", "disk", "output"]

DEFAULT_SECONDS, DEFAULT_OUTPUT_BYTES = 60.0, 16_000
KILLED = 137  # as a shell reports SIGKILL


class SandboxError(RunError, Unscored):
    """The sandbox failed, whatever ran in it. Its episode is unscored."""


class BadEnvironment(InputError):
    """The image cannot be built, or cannot be honoured by this kind of sandbox."""


class CopyError(RunError):
    """The sandbox works, but the files could not be copied."""


@dataclass(frozen=True)
class CommandResult:
    """`output` has stdout and stderr together. A command that was `cut_off` has no `status`."""

    output: str
    status: int | None
    cut_off: Cutoff | None = None  # the limit for which it was ended
    omitted_bytes: int = 0  # from the middle of the output


@dataclass(frozen=True, kw_only=True)
class Recipe:
    image: str | Path | None = None  # a name in a registry, or a folder with a Dockerfile
    workdir: str | None = None  # by default the image's
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    network: bool = False
    memory_mb: int = 1024
    disk_mb: int = 512
    processes: int = 256
    cpus: float | None = None
    build_seconds: float = 600.0


class Sandbox(Protocol):
    """Files and background processes last from one command to the next, until it stops."""

    async def start(self) -> None: ...

    async def run(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_SECONDS,
        max_output: int = DEFAULT_OUTPUT_BYTES,
        stdin: str | bytes = b"",
        variables: Mapping[str, str] | None = None,
    ) -> CommandResult:
        """Runs it in a new bash, in the working folder. A cut-off ends every process."""

    async def copy_in(self, source: str | os.PathLike[str], target: str) -> None:
        """A file of the host becomes `target`. A folder's contents are added to `target`."""

    async def copy_out(self, source: str, target: str | os.PathLike[str]) -> None:
        """The reverse, for plain files and folders. `target` must not exist."""

    async def end_processes(self) -> None:
        """Ends all that commands have left running, and keeps the files."""

    async def stop(self) -> None:
        """Leaves nothing behind. It may be called at any time, and more than once."""
