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
_CHUNK_BYTES = 2**20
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
        """A background process may still hold the output's pipe. It stays open for `lifetime`."""
        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            with ExitStack() as theirs:
                pipe = stack.enter_context(ExitStack())
                heard, written = _pipe(pipe, theirs)
                fed, feeding = _pipe(theirs, feed := stack.enter_context(ExitStack()))
                process = self.spawn(fed, written)

            def is_drained() -> bool:
                with suppress(BlockingIOError):
                    if not (chunk := os.read(heard, _CHUNK_BYTES)):
                        loop.remove_reader(heard)
                        return True
                    hear(chunk)
                return False

            _feed(feeding, stdin, feed)
            os.set_blocking(heard, False)
            loop.add_reader(heard, is_drained)
            stack.callback(loop.remove_reader, heard)
            try:
                return await exit_of(process)
            except asyncio.CancelledError:
                await end(process, interrupt)
                raise
            finally:
                if not (is_drained() or is_drained()):
                    lifetime.push(pipe.pop_all())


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


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    reader.callback(os.close, ends[0])
    writer.callback(os.close, ends[1])
    with suppress(OSError):  # a command of another user may open it again, as /dev/stdout
        os.fchmod(ends[0], 0o666)
    return ends


def _feed(pipe: int, data: bytes, closing: ExitStack) -> None:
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

    if data:
        os.set_blocking(pipe, False)
        loop.add_writer(pipe, write)
        closing.callback(loop.remove_writer, pipe)
    else:
        closing.close()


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
