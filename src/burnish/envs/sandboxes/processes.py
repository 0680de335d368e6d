"""Starts the host's processes for a sandbox, and talks to them without blocking."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from burnish.envs.sandboxes.protocol import SandboxError

Process = subprocess.Popen[bytes]
MAX_STRAYS = 16
_CHUNK_BYTES, _LINE_BYTES = 2**20, 4096
_NUDGE_SECONDS, _PATIENCE_SECONDS = 0.02, 10.0


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    variables: Mapping[str, str] | None = None  # by default the host's
    passed: Collection[int] = ()

    def spawn(self, stdin: int, output: int) -> Process:
        """In a group of its own, which a terminal's Ctrl-C does not reach."""
        try:
            return subprocess.Popen(
                self.command,
                env=self.variables,
                stdin=stdin,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=tuple(self.passed),
                process_group=0,
            )
        except OSError as error:
            raise SandboxError(f"Cannot start {self.command[0]}: {error.strerror}.") from None

    async def execute(
        self,
        stdin: bytes,
        hear: Callable[[bytes], None],
        lifetime: ExitStack,
        interrupt: Callable[[Process], None] = Process.kill,
    ) -> int:
        with ExitStack() as stack:
            with ExitStack() as theirs:
                heard, written = os.pipe()
                theirs.callback(os.close, written)
                stack.enter_context(
                    listening(heard, hear, lambda pipe: lifetime.callback(os.close, pipe))
                )
                fed, feeding = os.pipe()
                theirs.callback(os.close, fed)
                stack.enter_context(_feeding(feeding, stdin))
                process = self.spawn(fed, written)
            try:
                return await exit_of(process)
            except asyncio.CancelledError:
                await end(process, interrupt)
                raise


class Lines:
    """What a process writes. Of a very long line, only the end is kept."""

    def __init__(self, process: Process) -> None:
        assert process.stdout
        self._pipe, self._heard = process.stdout, b""

    async def next(self) -> str | None:
        while b"\n" not in self._heard:
            if self._pipe.closed:
                return None
            await readable(self._pipe.fileno())
            if not (chunk := os.read(self._pipe.fileno(), _LINE_BYTES)):
                return None
            self._heard = self._heard[-_LINE_BYTES:] + chunk
        line, _, self._heard = self._heard.partition(b"\n")
        return line.decode(errors="replace")


class Strays:
    """The pipes of background processes, which would die of writing to one that was closed."""

    def __init__(self) -> None:
        self._pipes: list[int] = []

    def keep(self, pipe: int) -> None:
        self._pipes.append(pipe)
        if len(self._pipes) > MAX_STRAYS:
            os.close(self._pipes.pop(0))

    def drain(self) -> None:
        """Now and then, and not all the time, so that a flood costs the host nothing."""
        for pipe in list(self._pipes):
            with suppress(BlockingIOError):
                if not os.read(pipe, _CHUNK_BYTES):
                    self._pipes.remove(pipe)
                    os.close(pipe)

    def close(self) -> None:
        while self._pipes:
            os.close(self._pipes.pop())


@contextmanager
def listening(
    pipe: int, hear: Callable[[bytes], None], keep: Callable[[int], object]
) -> Iterator[None]:
    """Takes over the pipe, and then leaves it to `keep` if a background process still has it."""
    loop = asyncio.get_running_loop()

    def is_drained() -> bool:
        with suppress(BlockingIOError):
            if not (chunk := os.read(pipe, _CHUNK_BYTES)):
                loop.remove_reader(pipe)
                return True
            hear(chunk)
        return False

    os.set_blocking(pipe, False)
    loop.add_reader(pipe, is_drained)
    try:
        yield
    finally:
        loop.remove_reader(pipe)
        if is_drained() or is_drained():
            os.close(pipe)
        else:
            keep(pipe)


async def exit_of(process: Process) -> int:
    """As a shell would give it. asyncio's own wait would last until every pipe has closed."""
    with _exit_watch(process) as watch:
        while (status := process.poll()) is None:
            await (asyncio.sleep(0.005) if watch is None else readable(watch))
    return status if status >= 0 else 128 - status


async def end(process: Process, nudge: Callable[[Process], None]) -> None:
    """Kills it only as a last resort, since it may have a child to wait for."""
    given_up = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None:
        (nudge if time.monotonic() < given_up else Process.kill)(process)
        with suppress(TimeoutError):
            async with asyncio.timeout(_NUDGE_SECONDS):
                await exit_of(process)


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


@contextmanager
def _feeding(pipe: int, data: bytes) -> Iterator[None]:
    """Takes over the pipe, and closes it when all is written."""
    loop, rest = asyncio.get_running_loop(), memoryview(data)

    def write() -> None:
        nonlocal rest
        try:
            rest = rest[os.write(pipe, rest[:_CHUNK_BYTES]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            rest = rest[:0]
        if not rest:
            closing.close()

    with ExitStack() as closing:
        closing.callback(os.close, pipe)
        os.set_blocking(pipe, False)
        loop.add_writer(pipe, write)
        closing.callback(loop.remove_writer, pipe)
        yield


@contextmanager
def _exit_watch(process: Process) -> Iterator[int | None]:
    """A descriptor that is readable once it has ended, where the system has such a thing."""
    with ExitStack() as stack:
        watch = None
        if process.returncode is None:
            with suppress(AttributeError, OSError):
                watch = os.pidfd_open(process.pid)
                stack.callback(os.close, watch)
        yield watch
