"""What all kinds of sandbox share, given their own way to execute a script."""

import asyncio
import errno
import math
import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from burnish.envs.sandboxes import archives
from burnish.envs.sandboxes.capture import Capture
from burnish.envs.sandboxes.protocol import (
    DEFAULT_OUTPUT_BYTES,
    DEFAULT_SECONDS,
    BadEnvironment,
    CommandResult,
    CopyError,
    Cutoff,
    Recipe,
    SandboxError,
)
from burnish.errors import InputError, shorten

MAX_COMMAND_BYTES = 100_000  # Linux takes an argument of 128 KiB
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
COPY_SECONDS = 120.0
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_READ_ONLY = ("BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID")


@dataclass
class Execution:
    script: str
    stdin: bytes
    variables: Mapping[str, str]
    output: Capture
    cut_off: asyncio.Future[Cutoff] = field(
        default_factory=lambda: asyncio.get_running_loop().create_future()
    )

    def hear(self, chunk: bytes) -> None:
        self.output.add(chunk)
        if self.output.is_flooded:
            self.cut("output")

    def cut(self, limit: Cutoff) -> None:
        if not self.cut_off.done():
            self.cut_off.set_result(limit)


class ShellSandbox(ABC):
    """Commands take turns, since a limit that one of them meets ends all processes."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._turn = asyncio.Lock()
        self._running: Execution | None = None

    @classmethod
    @abstractmethod
    async def require(cls) -> None:
        """Raises InputError, with the way to install it, unless this machine can use it."""

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def end_processes(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None: ...

    @abstractmethod
    async def _execute(self, execution: Execution) -> int:
        """The exit status, as soon as bash has one. A broken sandbox raises SandboxError."""

    async def run(
        self,
        command: str,
        *,
        timeout: float = DEFAULT_SECONDS,
        max_output: int = DEFAULT_OUTPUT_BYTES,
        stdin: str | bytes = b"",
        variables: Mapping[str, str] | None = None,
    ) -> CommandResult:
        if not (0 < timeout < math.inf and max_output >= 0):
            raise InputError("A command needs a timeout above 0, and a max_output of 0 or more.")
        check_variables(variables or {})
        if problem := _unrunnable(command):  # a model's mistake, so it is told as bash would
            return CommandResult(f"bash: {problem}\n", 126)
        fed = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
        script = command.encode(errors="replace").decode()
        execution = Execution(script, fed, variables or {}, Capture(max_output))
        status, cut_off = await self._finish(execution, timeout)
        return CommandResult(execution.output.text(), status, cut_off, execution.output.omitted)

    async def copy_in(self, source: str | os.PathLike[str], target: str) -> None:
        path, place = Path(source).resolve(), PurePosixPath(target)
        folder, name = (place, ".") if path.is_dir() else (place.parent, place.name)
        try:
            archive = await asyncio.to_thread(archives.pack, path, name)
        except OSError as error:
            raise CopyError(f"Cannot read {error.filename}: {error.strerror}.") from None
        await self.extract(archive, str(folder))

    async def extract(self, archive: bytes, folder: str) -> None:
        quoted = shlex.quote(folder)
        script = f"mkdir -p -- {quoted} && tar -xpf - -C {quoted}"
        await self._copy(script, archive, Capture(2000), folder)

    async def copy_out(self, source: str, target: str | os.PathLike[str]) -> None:
        if os.path.lexists(target):
            raise CopyError(f"{target} exists.", mend="Name a path that does not.")
        path, archive = PurePosixPath(source), Capture(archives.MAX_BYTES)
        folder, name = (shlex.quote(str(part)) for part in (path.parent, path.name or "."))
        # A second name of a file is stored as a link, unless tar is GNU's and is told not to.
        script = (
            "tar --hard-dereference --version >/dev/null 2>&1 && whole=--hard-dereference\n"
            f"cd -- {folder} && ls -d -- {name} >/dev/null && tar $whole -cf - -- {name} 2>&-"
        )
        await self._copy(script, b"", archive, source)
        await asyncio.to_thread(archives.unpack, archive.kept(), Path(target))

    async def _copy(self, script: str, stdin: bytes, output: Capture, place: str) -> None:
        execution = Execution(script, stdin, {"PATH": SYSTEM_PATH}, output)
        status, cut_off = await self._finish(execution, COPY_SECONDS)
        if output.is_flooded:
            raise archives.too_large(place)
        if status != 0:
            why = f"it ran out of {cut_off}" if cut_off else shorten(output.text(), 300)
            raise CopyError(f"The copy failed: {why}", where=f"the sandbox's {shorten(place)}")

    async def _finish(
        self, execution: Execution, seconds: float
    ) -> tuple[int | None, Cutoff | None]:
        async with self._turn:
            self._running, executing = execution, asyncio.create_task(self._execute(execution))
            ends: list[asyncio.Future[object]] = [executing, execution.cut_off]  # type: ignore[list-item]
            try:
                await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._running = None
                if interrupted := not executing.done():
                    execution.cut("time")
                    executing.cancel()
                    await asyncio.wait([executing])
                    await self.end_processes()
            status = None if interrupted else executing.result()
            return (
                (None, execution.cut_off.result()) if execution.cut_off.done() else (status, None)
            )

    async def _make_workdir(self) -> None:
        """The last part of `start`, if the recipe names one."""
        if workdir := self.recipe.workdir:
            result = await self.run(f"mkdir -p -- {shlex.quote(workdir)}")
            if result.status != 0:
                cause = f"The working folder cannot be made: {shorten(result.output, 200)}"
                raise BadEnvironment(cause, mend="Choose another.")

    def _met(self, limit: Cutoff) -> None:
        """For a kind that watches a limit itself, to name it to the command that is running."""
        if self._running:
            self._running.cut(limit)


def host_fault(error: OSError) -> str:
    advice = " Raise `ulimit -n`, or open fewer sandboxes at once."
    return f"{error.strerror}.{advice if error.errno == errno.EMFILE else ''}"


def not_running() -> SandboxError:
    return SandboxError("The sandbox is not running.", mend="Use it within its `async with`.")


def check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        is_text = isinstance(name, str) and isinstance(value, str)
        if not (is_text and _VARIABLE.fullmatch(name)) or name in _READ_ONLY or "\0" in value:
            raise InputError(
                f"The variable {shorten(name)!r} cannot be set.",
                mend="Use a name that bash can export, and text without NUL as its value.",
            )


def _unrunnable(command: str) -> str | None:
    if "\0" in command:
        return "a command cannot hold a NUL byte"
    if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        return f"a command is limited to {MAX_COMMAND_BYTES:,} bytes"
    return None
