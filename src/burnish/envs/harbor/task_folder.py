"""One task's folder: its instruction, its sandbox, its tests and its solution."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from burnish.config.text import read_text
from burnish.envs.harbor import task_file
from burnish.envs.harbor.settings import Settings
from burnish.envs.harbor.task_file import TaskFile
from burnish.envs.sandboxes.digests import entries_of
from burnish.envs.sandboxes.protocol import BadEnvironment, Recipe

INSTRUCTION, TEST_SCRIPT, SOLVE_SCRIPT = "instruction.md", "tests/test.sh", "solution/solve.sh"
SCRIPT_SECONDS = 600.0  # for tests, as in Harbor, and for the oracle
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)
_FROM_THE_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    settings: Settings

    @cached_property
    def file(self) -> TaskFile:
        return TaskFile.read(self.path)

    def text(self, name: str) -> str:
        return read_text(self.path / name, Path(name).stem, 2**20)

    def instruction(self) -> str:
        """Without the comments by which benchmarks mark their files."""
        if not (text := _CANARY.sub("", self.text(INSTRUCTION)).strip()):
            raise self._refusal("The instruction is empty.", "Write one.", INSTRUCTION)
        return text

    @property
    def has_solution(self) -> bool:
        return (self.path / SOLVE_SCRIPT).is_file()

    def check(self) -> None:
        """Refuses all that can be seen to be wrong without a sandbox."""
        for path, _ in entries_of(self.path):
            if path.is_symlink() and not self._holds(path):
                cause = f"{path.relative_to(self.path)} is a link that leaves its folder."
                raise self._refusal(cause, "Put the file itself there.")
        compose = [name for name in _COMPOSE_FILES if (self.path / "environment" / name).exists()]
        if keys := ", ".join([*self.file.unsupported(), *compose]):
            raise self._refusal(f"Burnish cannot honour {keys}.", "Remove it.", task_file.NAME)
        if not (self.path / TEST_SCRIPT).is_file():
            raise self._refusal(f"There is no {TEST_SCRIPT}.", "Add one.")
        for script in (TEST_SCRIPT, SOLVE_SCRIPT):
            if _has_windows_lines(self.path / script):
                cause = f"{script} has Windows line ends, which bash cannot run."
                raise self._refusal(cause, "Save it with LF, or run dos2unix on it.", script)
        self.instruction()
        self.recipe()
        self.variables(self.file.verifier.env)

    def recipe(self) -> Recipe:
        wanted, settings = self.file.environment, self.settings
        memory_mb = settings.memory_mb or wanted.memory_mb or Recipe.memory_mb
        disk_mb = wanted.storage_mb or Recipe.disk_mb
        if is_bubblewrap := settings.sandbox == "bubblewrap":
            disk_mb = min(disk_mb, memory_mb)  # its files are in memory, and tasks ask for 10 GB
        return Recipe(
            image=self._image(is_bubblewrap),
            workdir=wanted.workdir,
            variables=self.variables(wanted.env),
            network=settings.network and self._may_use_network(),
            memory_mb=memory_mb,
            disk_mb=settings.disk_mb or disk_mb,
            processes=settings.processes,
            cpus=wanted.cpus,
            build_seconds=wanted.build_timeout_sec,
        )

    def variables(self, table: Mapping[str, str]) -> dict[str, str]:
        """`${NAME}` is the host's, but only if the user has said so: tasks come from anywhere."""
        resolved = dict(table)
        for key, value in table.items():
            if wanted := _FROM_THE_HOST.fullmatch(value):
                name, default = wanted.groups()
                is_allowed = name in self.settings.host_variables
                if (found := os.environ.get(name, default) if is_allowed else default) is None:
                    mend = f'Set it, and add host_variables = ["{name}"] to params.'
                    raise self._refusal(f"The task wants the host's {name}.", mend, task_file.NAME)
                resolved[key] = found
        return resolved

    def _holds(self, link: Path) -> bool:
        """Each of the task's folders is copied alone, and an absolute link would not move."""
        home = self.path.joinpath(*link.relative_to(self.path).parent.parts[:1]).resolve()
        return not link.readlink().is_absolute() and Path(os.path.realpath(link)).is_relative_to(
            home
        )

    def _image(self, is_bubblewrap: bool) -> str | Path:
        folder, named = self.path / "environment", self.file.environment.docker_image
        has_dockerfile = (folder / "Dockerfile").is_file()
        if named and not (is_bubblewrap and has_dockerfile):
            return named
        if not has_dockerfile:
            cause = "There is no environment/Dockerfile, and no docker_image."
            raise self._refusal(cause, "Add one of them.")
        return folder

    def _may_use_network(self) -> bool:
        if (modes := self.file.network_modes) not in ({"public"}, {"no-network"}):
            raise self._refusal(
                "Burnish cannot honour a network_mode that is an allowlist, or differs by phase.",
                "Remove params.network, to run it without a network.",
                task_file.NAME,
            )
        return modes == {"public"}

    def _refusal(self, cause: str, mend: str, name: str = "") -> BadEnvironment:
        return BadEnvironment(cause, where=str(self.path / name), mend=mend)


def _has_windows_lines(script: Path) -> bool:
    if not script.is_file():
        return False
    with script.open("rb") as file:
        return file.readline(4096).endswith(b"\r\n")
