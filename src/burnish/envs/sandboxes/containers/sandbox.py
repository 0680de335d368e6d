"""A container that `run` holds open, and that each command enters with `exec`."""

import asyncio
import math
import secrets
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from typing import ClassVar

from burnish.envs.sandboxes.capture import MAX_BYTES, Capture
from burnish.envs.sandboxes.containers import framing
from burnish.envs.sandboxes.containers.disk import DU, DiskWatch, du_bytes
from burnish.envs.sandboxes.containers.engine import DEFAULT_IMAGE, DEFAULT_WORKDIR, Engine
from burnish.envs.sandboxes.held import HOLDER, HeldSandbox
from burnish.envs.sandboxes.processes import Program
from burnish.envs.sandboxes.protocol import KILLED, BadEnvironment, CopyError, Recipe, SandboxError
from burnish.envs.sandboxes.shell import COPY_SECONDS, SYSTEM_PATH, Execution, not_running
from burnish.errors import InputError, shorten

ROOT = "0:0"
# What package managers and `su` need, and KILL for the holder to end other users' processes.
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
PROXIES = [
    name
    for scheme in ("http", "https", "ftp", "all", "no")
    for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
]
# Among the host's processes, its `kill -1` would end them all.
_FIRST = '[ $$ = 1 ] || { echo "It has no process ids of its own."; exit 1; }'


class _AsRoot(Execution):
    """Whatever the image's USER is."""


class Container(HeldSandbox):
    client: ClassVar[str]
    run_options: ClassVar[tuple[str, ...]]
    exec_options: ClassVar[tuple[str, ...]] = ()

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.name, self._has_started = f"burnish-{secrets.token_hex(8)}", False
        self._clients: set[asyncio.Task[int]] = set()
        self._disk = DiskWatch(recipe.disk_mb, self._size, self._on_full, self._is_busy)

    @classmethod
    async def require(cls) -> None:
        try:
            await Engine(cls.client).abilities(afresh=True)
        except SandboxError as error:
            raise InputError(error.cause, mend=error.mend) from None

    async def start(self) -> None:
        recipe = self.recipe
        check_cpus(recipe)
        self._engine = engine = Engine(self.client)
        await engine.abilities()
        cpus = recipe.cpus and await engine.cpus(recipe.cpus)
        source = DEFAULT_IMAGE if recipe.image is None else recipe.image
        self._image = image = await engine.image(source, recipe.build_seconds)
        self._workdir = recipe.workdir or (image.workdir if recipe.image else DEFAULT_WORKDIR)
        holder = [self._image.id, *framing.BASH[1:], _FIRST + HOLDER]
        try:
            async with self._holding(
                Program([engine.client, "run", *self._options(cpus), *holder])
            ):
                pass
        except SandboxError as error:
            if "executable file" not in error.cause:
                raise
            raise BadEnvironment(error.cause, where=str(source), mend=framing.NEEDS) from None
        self._has_started = True
        status, said = await self._as_root(framing.PREPARE, self._workdir, image.user)
        if status == framing.REFUSED:
            cause = f"The image cannot be used. {shorten(said, 200)}"
            raise BadEnvironment(cause, where=str(source), mend=framing.NEEDS)
        if status:
            raise self._failure(shorten(said, 300), started=False)
        self._disk.start(await self._size())

    async def stop(self) -> None:
        holder = self._holder
        await self._disk.stop()
        await super().stop()
        for client in (clients := list(self._clients)):
            client.cancel()
        await asyncio.gather(*clients, return_exceptions=True)
        if holder and holder.returncode:  # then its --rm may not have acted
            status, said = await self._engine.call("rm", "--force", "--volumes", self.name)
            is_gone = not status or "no such" in said.lower() or "in progress" in said
            if self._has_started and not is_gone:
                raise SandboxError(
                    f"The container could not be removed. {shorten(said, 300)}",
                    mend=f"Run `{self.client} rm --force {self.name}` when the engine works.",
                )

    async def extract(self, archive: bytes, folder: str) -> None:
        """The files are the image's user's, or root's where that user cannot write."""
        try:
            await super().extract(archive, folder)
        except CopyError:
            if not self._image.user:
                raise
            script = "mkdir -p -- {0} && tar -xpf - -C {0}".format(shlex.quote(folder))
            execution = _AsRoot(script, archive, {"PATH": SYSTEM_PATH}, Capture(0))
            if await self._finish(execution, COPY_SECONDS) != (0, None):
                raise

    def _options(self, cpus: float | None) -> Iterator[str]:
        recipe = self.recipe
        yield from ("--interactive", "--rm", "--name", self.name, "--label", "burnish")
        yield from ("--pull", "never", "--log-driver", "none", "--no-healthcheck", "--init=false")
        yield from ("--entrypoint", framing.BASH[0], "--user", ROOT, "--workdir", "/")
        yield from ("--hostname", "sandbox", "--ipc", "private")
        yield from ("--security-opt", "no-new-privileges", "--cap-drop", "ALL")
        for capability in CAPABILITIES:
            yield from ("--cap-add", capability)
        yield from () if recipe.network else ("--network", "none")
        yield from ("--memory", f"{recipe.memory_mb}m", "--memory-swap", f"{recipe.memory_mb}m")
        yield from ("--pids-limit", str(recipe.processes + framing.OWN_PROCESSES))
        yield from ("--ulimit", f"fsize={recipe.disk_mb * 2**20}", "--ulimit", "core=0")
        yield from ("--cpus", f"{cpus:.3f}") if cpus else ()
        yield from self.run_options

    def _entry(self, execution: Execution, stack: ExitStack) -> Program:
        user = ROOT if isinstance(execution, _AsRoot) else self._image.user or ROOT
        options = ["--interactive", "--user", user, *self.exec_options]
        return Program([self._engine.client, "exec", *options, self.name, *framing.LAUNCHER])

    async def _execute(self, execution: Execution) -> int:
        """Processes in the background may leave none to start a command with."""
        if not self._holder:
            raise not_running()
        frame, status = await self._attempt(execution)
        if not frame.has_begun:
            await self.end_processes()  # raises, if the container has gone
            frame, status = await self._attempt(execution)
        if frame.has_begun and not frame.ended.cancelled():
            return status
        await self._ask("0")
        if frame.was_killed(status):
            return KILLED
        raise frame.failure(self._engine.title, status)

    async def _attempt(self, execution: Execution) -> tuple[framing.Frame, int]:
        """With the command's status if it has one, and otherwise the client's."""
        frame, given = framing.Frame(execution), self._image.variables
        ours = (*PROXIES, "HOME")  # as the container has them, they are blank or root's
        variables = {name: given[name] for name in ours if name in given}
        variables |= self.recipe.variables
        request = frame.request(self._workdir, variables, await self._disk.file_bytes(), ours)
        self._clients.add(client := asyncio.create_task(self._converse(execution, frame, request)))
        client.add_done_callback(self._clients.discard)
        try:
            await asyncio.wait([client, frame.ended], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            client.cancel()
            await asyncio.wait([client])
            raise
        finally:
            frame.close()
        if not frame.ended.cancelled():
            return frame, frame.ended.result()
        if client.cancelled():
            raise not_running()
        return frame, client.result()

    async def _converse(self, execution: Execution, frame: framing.Frame, request: bytes) -> int:
        """Lasts as long as anything that the command started can write to it."""
        late = 0

        def hear(chunk: bytes) -> None:
            nonlocal late
            late += len(chunk) * frame.ended.done()
            frame.hear(chunk)
            if late > MAX_BYTES:  # reading it would keep the host busy
                late = 0
                self._met("output")
                self._kill_all()

        with ExitStack() as stack:
            program = self._entry(execution, stack)
            return await program.execute(request, hear, stack, lambda _: self._kill_all())

    async def _as_root(self, script: str, *arguments: str) -> tuple[int, str]:
        return await self._engine.call("exec", self.name, *framing.BASH, script, "bash", *arguments)

    async def _size(self) -> int:
        """The engine does not count volumes."""
        asked = ("container", "inspect", "--size", "--format", "{{json .SizeRw}}", self.name)
        status, said = await self._engine.call(*asked)
        sizes = [line for line in said.splitlines() if line.isdigit() or line == "null"]
        if status or not sizes:
            raise SandboxError(f"{self._engine.title} gave no size. {shorten(said, 300)}")
        size = 0 if sizes[0] == "null" else int(sizes[0])
        if self._image.volumes:
            size += du_bytes((await self._as_root(DU, *self._image.volumes))[1])
        return size

    async def _is_busy(self) -> bool:
        return bool(self._running) or await self._ask("0") == "some"

    async def _on_full(self) -> None:
        self._met("disk")
        self._kill_all()

    def _failure(self, said: str, started: bool) -> SandboxError:
        error = super()._failure(said, started)
        error.mend = f"Check that `{self.client} run` works for your user, with this image."
        return error


class Docker(Container):
    client = "docker"
    # The client fills in those that are not given, from its own configuration.
    run_options = tuple(f"--env={name}=" for name in PROXIES)


class Podman(Container):
    client = "podman"
    exec_options = ("--detach-keys=",)  # it looks for them in any input, such as an archive
    run_options = (
        *("--http-proxy=false", "--env-host=false", "--systemd=false"),
        *("--pid=private", "--uts=private"),
    )


def check_cpus(recipe: Recipe) -> None:
    if recipe.cpus is not None and not 0.01 <= recipe.cpus < math.inf:
        raise InputError(f"cpus cannot be {recipe.cpus}.", mend="Use a number from 0.01.")
