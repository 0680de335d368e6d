"""A running bubblewrap sandbox, over an image that exists."""

import asyncio
import json
import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path

from burnish.envs.sandboxes.bubblewrap import layout, seccomp, shell_server
from burnish.envs.sandboxes.bubblewrap.layers import Layer
from burnish.envs.sandboxes.bubblewrap.machine import Machine
from burnish.envs.sandboxes.bubblewrap.memory import watching
from burnish.envs.sandboxes.bubblewrap.shell_server import ShellServer
from burnish.envs.sandboxes.capture import Capture
from burnish.envs.sandboxes.held import HeldSandbox
from burnish.envs.sandboxes.processes import Program, Strays, readable
from burnish.envs.sandboxes.protocol import Recipe, SandboxError
from burnish.envs.sandboxes.shell import Execution, host_fault, not_running
from burnish.errors import InputError, shorten

_PATH = {"PATH": "/usr/bin:/bin"}
_NAMESPACES = (
    "It needs user namespaces, with the right to mount in them. In a container, or under Ubuntu's "
    "AppArmor rule, allow them as docs/sandboxes.md describes, or choose another sandbox."
)


class Runtime(HeldSandbox):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._server: ShellServer | None = None
        self._retired: list[ShellServer] = []  # whose processes on the host may not have ended
        self._strays = Strays()
        self._lifetime.callback(self._strays.close)

    @classmethod
    async def require(cls) -> None:
        trial = cls(Recipe())
        try:
            await trial.start()
        except SandboxError as error:
            cause = f"bubblewrap does not work here. {error.cause}"
            raise InputError(cause, where=error.where, mend=error.mend) from None
        finally:
            await trial.stop()

    async def _start_over(self, layer: Layer, export: Path | None = None) -> None:
        """With `export`, this is a build."""
        self._machine, self.settings = Machine.find(), layer.settings
        recipe = self.recipe
        table = layout.mounts(recipe, self.settings.own_local, bool(export))
        with ExitStack() as ours, ExitStack() as theirs:
            (told, telling), (waiting, _releasing) = _pipe(ours, theirs), _pipe(theirs, ours)
            fstab = _in_memory(table.encode(), theirs)
            command = [self._machine.bwrap, "--info-fd", str(telling)]
            command += ["--userns-block-fd", str(waiting)]
            command += layout.outer(self._machine, recipe, layer.files, export, fstab)
            # It gets both ends, since dying of a broken pipe would leave its child waiting.
            async with self._holding(Program(command, {}, (told, telling, waiting, fstab))):
                theirs.close()
                if said := await _read_object(told):
                    self._adopt(json.loads(said)["child-pid"])
                ours.close()
        loop = asyncio.get_running_loop()

        def on_excess() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._met, "memory")
            self._kill_all()

        limit = recipe.memory_mb * 2**20
        self._lifetime.enter_context(watching(self._place / "root/proc", limit, on_excess))

    def _adopt(self, pid: int) -> None:
        """Maps the users of its first process, and keeps hold of it, since an id can be reused."""
        try:
            folder = os.open(f"/proc/{pid}", os.O_PATH)
            self._lifetime.callback(os.close, folder)
            self._place = Path(f"/proc/{os.getpid()}/fd/{folder}")
            other = f"{user} {user} 1\n" if (user := self._machine.user) else ""
            (self._place / "setgroups").write_text("allow" if other else "deny")
            (self._place / "uid_map").write_text(f"0 {os.geteuid()} 1\n{other}")
            (self._place / "gid_map").write_text(f"0 {os.getegid()} 1\n{other}")
        except OSError as error:
            raise self._failure(f"Its users cannot be mapped: {error.strerror}.", False) from None

    async def end_processes(self) -> None:
        self._retire_server()
        await super().end_processes()
        self._retired = [server for server in self._retired if not server.has_ended]

    async def stop(self) -> None:
        self._retire_server()
        await asyncio.gather(super().stop(), *(server.wait() for server in self._retired))

    async def _ask(self, signal_: str) -> str:
        for server in self._retired:
            server.wake()
        return await super()._ask(signal_)

    async def _execute(self, execution: Execution) -> int:
        """Processes in the background may have killed the server, or left it unable to fork."""
        if not self._holder:
            raise not_running()
        self._strays.drain()
        workdir = self.recipe.workdir or self.settings.workdir
        variables = {**self.settings.variables, **self.recipe.variables, **execution.variables}
        try:
            for _ in range(2):
                server = self._usable_server()
                status = await server.execute(execution, workdir, variables, self._strays)
                if status is not None:
                    if not server.is_usable:
                        await self._ask("0")  # raises, if the whole sandbox has gone
                    return status
                await self.end_processes()
            why = shorten(server.complaint, 300)
        except OSError as error:
            await self._ask("0")
            why = host_fault(error)
        raise SandboxError(f"A command could not start in the sandbox. {why}")

    def _usable_server(self) -> ShellServer:
        if self._server and self._server.is_usable:
            return self._server
        self._retire_server()
        most = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        wanted = self.recipe.processes + shell_server.OWN_PROCESSES
        with ExitStack() as stack:
            filter_ = _in_memory(seccomp.program(), stack)
            command = [
                *layout.entry(self._machine, self._place, self.recipe.network),
                *("prlimit", f"--nproc={wanted if most < 0 else min(wanted, most)}", "--core=0"),
                *layout.inner(filter_),
            ]
            orders = Path(f"{self._place}/root{shell_server.ORDERS}")
            self._server = ShellServer(Program(command, _PATH, [filter_]), orders)
        return self._server

    def _retire_server(self) -> None:
        if server := self._server:
            self._server = None
            server.close()
            self._retired.append(server)

    async def _export(self) -> None:
        """Copies the sandbox's files to the folder that it was started with."""
        await self.end_processes()
        entry = layout.entry(self._machine, self._place, self.recipe.network, as_owner=True)
        copy = ["cp", "-a", "--no-preserve=xattr", f"{layout.FILES}/.", layout.EXPORT]
        program, said = Program([*entry, *copy], _PATH), Capture(1000)
        if await program.execute(b"", said.add, self._lifetime, lambda _: self._kill_all()):
            raise SandboxError(f"The image could not be stored. {said.text()}")

    def _failure(self, said: str, started: bool) -> SandboxError:
        error = super()._failure(said, started)
        error.mend = "" if started else _NAMESPACES
        return error


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    reader.callback(os.close, ends[0])
    writer.callback(os.close, ends[1])
    return ends


def _in_memory(data: bytes, stack: ExitStack) -> int:
    file = os.memfd_create("burnish")
    stack.callback(os.close, file)
    os.pwrite(file, data, 0)
    return file


async def _read_object(pipe: int) -> bytes:
    """Empty, if the pipe closes first."""
    said = b""
    while not said.rstrip().endswith(b"}"):
        await readable(pipe)
        if not (chunk := os.read(pipe, 4096)):
            return b""
        said += chunk
    return said
