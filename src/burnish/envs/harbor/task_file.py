"""A task's `task.toml`. As in Harbor, keys that it does not know are passed over."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from burnish.config.text import read_text
from burnish.envs.sandboxes.protocol import BadEnvironment
from burnish.errors import shorten

NAME = "task.toml"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMG])\s*", re.IGNORECASE)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}

Positive = Annotated[float, Field(gt=0)]
NetworkMode = Literal["no-network", "public", "allowlist"]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Solution(_Table):
    env: dict[str, str] = {}


class Phase(_Table):
    timeout_sec: Positive | None = None
    user: str | int | None = None
    network_mode: NetworkMode | None = None


class Verifier(Phase):
    env: dict[str, str] = {}
    environment_mode: str | None = None
    environment: Any = None
    collect: Any = None


class Environment(_Table):
    docker_image: str | None = None
    build_timeout_sec: Positive = 600.0
    workdir: str | None = None
    env: dict[str, str] = {}
    cpus: Positive | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    network_mode: NetworkMode = "public"
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: Any = None
    skills_dir: Any = None
    healthcheck: Any = None

    @model_validator(mode="before")
    @classmethod
    def _with_older_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        older: dict[str, Any] = {}
        for key in table.keys() & {"memory", "storage"}:
            if not (size := _SIZE.fullmatch(str(table[key]))):
                raise ValueError(f'{key} should be a size, like "2G"')
            older[f"{key}_mb"] = int(float(size[1]) * _MEGABYTES[size[2].upper()])
        if table.get("allow_internet") is False:
            older["network_mode"] = "no-network"
        return older | table


class TaskFile(_Table):
    agent: Phase = Phase()
    verifier: Verifier = Verifier()
    environment: Environment = Environment()
    solution: Solution = Solution()
    steps: Any = None

    @classmethod
    def read(cls, folder: Path) -> "TaskFile":
        path = folder / NAME
        try:
            return cls.model_validate(tomllib.loads(read_text(path, "task", 2**20)))
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))} is wrong: {problem['msg']}."
        except (ValueError, RecursionError) as error:
            cause = f"{NAME} is not valid TOML: {shorten(error, 160)}."
        raise BadEnvironment(cause, where=str(path), mend="Correct it.")

    @property
    def network_modes(self) -> set[NetworkMode]:
        phases = (self.agent, self.verifier)
        return {phase.network_mode or self.environment.network_mode for phase in phases}

    def unsupported(self) -> Iterator[str]:
        """The keys that no sandbox of Burnish honours."""
        environment, verifier = self.environment, self.verifier
        if self.steps:
            yield "steps"
        if environment.os.lower() != "linux":
            yield "environment.os"
        for key in ("gpus", "tpu", "mcp_servers", "skills_dir", "healthcheck"):
            if getattr(environment, key):
                yield f"environment.{key}"
        for key, phase in (("agent", self.agent), ("verifier", verifier)):
            if phase.user not in (None, "root", 0, "0"):
                yield f"{key}.user"
        if verifier.environment is not None or verifier.environment_mode == "separate":
            yield "verifier.environment"
        if verifier.collect:
            yield "verifier.collect"
