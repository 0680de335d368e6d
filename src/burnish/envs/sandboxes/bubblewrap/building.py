"""Builds an image from a Dockerfile, in a sandbox, with the host's system folders as its base."""

import asyncio
import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from burnish.config.text import read_text
from burnish.envs.sandboxes import archives
from burnish.envs.sandboxes.bubblewrap import layers
from burnish.envs.sandboxes.bubblewrap.context import Context
from burnish.envs.sandboxes.bubblewrap.dockerfile import Instruction, instructions
from burnish.envs.sandboxes.bubblewrap.layers import Layer
from burnish.envs.sandboxes.bubblewrap.layout import LOCAL
from burnish.envs.sandboxes.bubblewrap.machine import Machine
from burnish.envs.sandboxes.bubblewrap.runtime import Runtime
from burnish.envs.sandboxes.digests import entries_of, folder_digest
from burnish.envs.sandboxes.protocol import BadEnvironment, CopyError, Recipe
from burnish.envs.sandboxes.shell import check_variables
from burnish.errors import InputError, shorten

# The program that an official image is chosen for, which the host must have instead.
_TOOLS = {name: name for name in ("gcc", "node", "perl", "php", "ruby")} | {
    **{"python": "python3", "golang": "go", "rust": "cargo", "r-base": "R", "maven": "mvn"},
    **{"openjdk": "java", "eclipse-temurin": "java"},
}
# Harbor replaces an image's command, and the others only describe it.
_WITHOUT_EFFECT = ("CMD", "EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL")
_FLAGS = {"FROM": {"platform"}, "COPY": {"chmod", "chown", "link"}, "RUN": {"mount"}}
_ROOT = re.compile(r"(root|0)(:(root|0))?")
_FETCHED_OR_UNPACKED = re.compile(r"://|^git@|\.(tar(\.\w+)?|tgz|tbz2?|txz)$")
_OFFLINE = {"PIP_NO_INDEX": "1", "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_RETRIES": "0"}
_MEND = (
    "Correct it. If it needs the network, a package or to write in /usr, install that on the host, "
    'or use the "docker" or "podman" sandbox.'
)

_building: WeakValueDictionary[tuple[str, int], asyncio.Lock] = WeakValueDictionary()


async def built(machine: Machine, folder: Path, recipe: Recipe) -> Layer:
    modes = (f"{found.st_mode:o}" for path, found in entries_of(folder) if path.is_file())
    key = layers.key_of(machine, folder_digest(folder), *modes)
    async with _building.setdefault((key, id(asyncio.get_running_loop())), asyncio.Lock()):
        if not Layer.stored(key):
            with layers.making(key) as files:
                await _Build(recipe, folder, files).carry_out()
    return layers.made(key)


class _Build(Runtime):
    def __init__(self, recipe: Recipe, folder: Path, files: Path) -> None:
        super().__init__(replace(recipe, workdir=None, variables={}, network=False))
        self._dockerfile, self._context, self._files = folder / "Dockerfile", Context(folder), files
        self._text = read_text(self._dockerfile, "Docker", 2**20)
        self._shell = ["/bin/sh", "-c"]
        self._arguments: dict[str, str] = {}
        self._before_from: dict[str, str] | None = None  # the ARGs above it, once it has passed
        self._steps: dict[str, Callable[[Instruction], Awaitable[None]]] = {
            **{"FROM": self._from, "ARG": self._arg, "ENV": self._env, "SHELL": self._set_shell},
            **{"WORKDIR": self._workdir, "VOLUME": self._volume, "USER": self._user},
            **{"COPY": self._add, "ADD": self._add, "RUN": self._run},
        }

    async def start(self) -> None:
        bare = layers.bare(Machine.find())
        own_local = bool(re.search(rf"(?m)^(?!\s*(#|ENV|SHELL|CMD)).*{LOCAL}\b", self._text))
        settings = replace(bare.settings, own_local=own_local)
        await self._start_over(replace(bare, settings=settings), self._files)

    async def carry_out(self) -> None:
        listed = list(instructions(self._text, str(self._dockerfile)))
        for instruction in listed:
            self._check(instruction)
        if next((one.name for one in listed if one.name != "ARG"), None) != "FROM":
            cause, where = "The Dockerfile does not start with FROM.", str(self._dockerfile)
            raise BadEnvironment(cause, where=where, mend="Add it, such as `FROM debian`.")
        try:
            await self.start()
            async with asyncio.timeout(self.recipe.build_seconds):
                for instruction in (one for one in listed if one.name in self._steps):
                    await self._steps[instruction.name](instruction)
                    await self._settle(instruction)
            await self._export()
        except TimeoutError:
            cause = f"The build took more than {self.recipe.build_seconds:g} s."
            raise BadEnvironment(cause, where=instruction.where, mend="Allow it longer.") from None
        finally:
            await self.stop()
        layers.seal(self._files, self.settings)

    async def _settle(self, instruction: Instruction) -> None:
        if instruction.name == "RUN":
            await self.end_processes()
        try:
            check_variables(self._variables)
        except InputError as error:
            raise BadEnvironment(error.cause, where=instruction.where, mend=error.mend) from None

    def _check(self, instruction: Instruction) -> None:
        name, flags = instruction.name, instruction.flags
        if name == "ENTRYPOINT" and instruction.as_list() == []:
            return
        if name not in (*self._steps, *_WITHOUT_EFFECT):
            raise instruction.refusal(f"the instruction {shorten(name)}", "Remove it.")
        for flag in flags.keys() - _FLAGS.get("COPY" if name == "ADD" else name, set()):
            raise instruction.refusal(f"{name} --{shorten(flag)}")
        if "type=cache" not in flags.get("mount", "type=cache"):
            raise instruction.refusal(f"RUN --mount={shorten(flags['mount'])}")
        if not _ROOT.fullmatch(flags.get("chown", "root")):
            raise instruction.refusal(f"{name} --chown, since it has only one user")
        if not re.fullmatch(r"0?[0-7]{3}", flags.get("chmod", "644")):
            raise instruction.refusal(f"{name} --chmod={shorten(flags['chmod'])}")
        if not instruction.text:
            raise instruction.refusal(f"{name} with nothing after it", "Complete it.")

    @property
    def _variables(self) -> dict[str, str]:
        return self._arguments | self.settings.variables

    def _words(self, instruction: Instruction) -> list[str]:
        if (listed := instruction.as_list()) is None:
            return instruction.words(self._variables)
        return [instruction.expand(word, self._variables) for word in listed]

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.settings.workdir, path))

    async def _from(self, instruction: Instruction) -> None:
        if self._before_from is not None:
            raise instruction.refusal("a second FROM")
        image = self._words(instruction)[0]
        self._before_from, self._arguments = self._arguments, {}
        tool = _TOOLS.get(re.split("[:@]", image.partition("@")[0].rpartition("/")[2])[0])
        if tool and (await self.run(f"command -v {tool}")).status != 0:
            what = f"FROM {shorten(image)}, since the host has no {tool} in /usr"
            raise instruction.refusal(what, f'Install {tool}, or use the "docker" sandbox.')

    async def _arg(self, instruction: Instruction) -> None:
        for word in instruction.words(self._variables):
            name, has_value, value = word.partition("=")
            if has_value or name in (self._before_from or {}):
                self._arguments[name] = value if has_value else (self._before_from or {})[name]

    async def _env(self, instruction: Instruction) -> None:
        words = instruction.words(self._variables)
        pairs = words if "=" in words[0] else [f"{words[0]}={' '.join(words[1:])}"]
        if not all(pair.find("=") > 0 for pair in pairs):
            raise instruction.refusal("this ENV", "Write each part as NAME=value.")
        added = dict(pair.split("=", 1) for pair in pairs)
        self.settings = replace(self.settings, variables=self.settings.variables | added)

    async def _set_shell(self, instruction: Instruction) -> None:
        if not (shell := instruction.as_list()):
            raise instruction.refusal("this SHELL", 'Write it like ["/bin/bash", "-c"].')
        self._shell = shell

    async def _workdir(self, instruction: Instruction) -> None:
        workdir = self._absolute(" ".join(instruction.words(self._variables)))
        await self._must_run(instruction, shlex.join(["/bin/mkdir", "-p", workdir]))
        self.settings = replace(self.settings, workdir=workdir)

    async def _volume(self, instruction: Instruction) -> None:
        folders = map(self._absolute, self._words(instruction))
        await self._must_run(instruction, shlex.join(["/bin/mkdir", "-p", *folders]))

    async def _user(self, instruction: Instruction) -> None:
        if not _ROOT.fullmatch(user := self._words(instruction)[0]):
            raise instruction.refusal(
                f"USER {shorten(user)}, since it has only one user", "Remove it."
            )

    async def _run(self, instruction: Instruction) -> None:
        text, heredocs = instruction.text, instruction.heredocs
        if heredocs and re.fullmatch(r"<<-?\s*\S+", text):
            text = heredocs[0].text
            if text.startswith("#!"):
                script = (
                    'f=$(mktemp) && cat >"$f" && chmod +x "$f" && trap \'rm "$f"\' EXIT && "$f"'
                )
                return await self._must_run(instruction, script, text)
        else:
            text += "".join(f"\n{one.text}{one.name}" for one in heredocs)
        command = instruction.as_list() or [*self._shell, text]
        return await self._must_run(instruction, f"exec {shlex.join(command)}")

    async def _add(self, instruction: Instruction) -> None:
        *sources, written = self._words(instruction)
        if not sources:
            raise instruction.refusal(f"this {instruction.name}", "Name a source and a target.")
        target, chmod = self._absolute(written), instruction.flags.get("chmod")
        into_folder = written.endswith(("/", "/.")) or written == "." or len(sources) > 1
        into_folder = into_folder or (await self.run(f"[ -d {shlex.quote(target)} ]")).status == 0
        for heredoc in instruction.heredocs:
            text = heredoc.text
            text = text if heredoc.is_literal else instruction.expand(text, self._variables)
            file = shlex.quote(f"{target}/{heredoc.name}" if into_folder else target)
            script = f"/usr/bin/install -D -m {chmod or 644} /dev/stdin {file}"
            await self._must_run(instruction, script, text)
        for source in (one for one in sources if not (instruction.heredocs and one[:2] == "<<")):
            for path in self._sources(instruction, source):
                if path.is_dir() or into_folder:
                    folder, name = target, "." if path.is_dir() else path.name
                else:
                    folder, name = posixpath.split(target)
                try:
                    mode = int(chmod, 8) if chmod else None
                    archive = archives.pack(path.resolve(), name, mode, self._context.includes)
                    await self.extract(archive, folder)
                except CopyError as error:
                    raise _failed(instruction, error.cause) from None

    def _sources(self, instruction: Instruction, source: str) -> list[Path]:
        if instruction.name == "ADD" and _FETCHED_OR_UNPACKED.search(source):
            raise instruction.refusal(
                f"ADD of {shorten(source)}", "Use COPY, and RUN to unpack it."
            )
        if not (found := self._context.find(source)):
            raise BadEnvironment(
                f"{instruction.name} finds no {shorten(source)!r} in the Dockerfile's folder.",
                where=instruction.where,
                mend="Correct the name, and check .dockerignore.",
            )
        return found

    async def _must_run(self, instruction: Instruction, command: str, stdin: str = "") -> None:
        variables, seconds = _OFFLINE | self._variables, 2 * self.recipe.build_seconds
        result = await self.run(
            command, timeout=seconds, max_output=2000, stdin=stdin, variables=variables
        )
        if result.status != 0:
            raise _failed(instruction, result.output, result.cut_off)


def _failed(instruction: Instruction, output: str, cut_off: str | None = None) -> BadEnvironment:
    outcome = f"ran out of {cut_off}" if cut_off else "failed"
    cause = f"`{instruction.name} {shorten(instruction.text, 60)}` {outcome}."
    return BadEnvironment(cause, where=instruction.where, mend=_MEND, detail=output)
