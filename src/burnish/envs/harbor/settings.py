"""The params of a Harbor environment."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationError

from burnish.config.section import Section, Text
from burnish.envs.params import check_params
from burnish.envs.sandboxes.opening import LEAST, MOST
from burnish.envs.sandboxes.protocol import DEFAULT_SECONDS, Kind, Recipe
from burnish.errors import InputError, shorten

SYSTEM = "You work in a Linux shell. Do the task with the bash tool, then say that you are done."
Seconds = Annotated[float, Field(gt=0, le=10**6)]


class Settings(Section):
    system: str = SYSTEM
    command_seconds: Seconds = DEFAULT_SECONDS
    agent_seconds: Seconds | None = None
    max_output: int = Field(default=4000, ge=16, le=10**6)
    compaction: bool = True
    length_recovery: bool = True
    require_solution: bool = True
    sandbox: Kind = "bubblewrap"
    concurrency: int = Field(default=64, ge=1, le=4096)
    network: bool = False
    host_variables: list[Text] = Field(default=[])
    memory_mb: int | None = Field(default=None, ge=LEAST["memory_mb"], le=MOST)
    disk_mb: int | None = Field(default=None, ge=LEAST["disk_mb"], le=MOST)
    processes: int = Field(default=Recipe.processes, ge=LEAST["processes"], le=MOST)

    @classmethod
    def of(cls, params: Mapping[str, Any]) -> "Settings":
        check_params(params, cls.model_fields)
        try:
            return cls.model_validate(params)
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"The param {problem['loc'][0]!r} cannot be {shorten(repr(problem['input']))}.",
                key=f"environment.params.{problem['loc'][0]}",
                mend=problem["msg"].replace("Input should", "It should") + ".",
            ) from None

    def of_gates(self) -> dict[str, Any]:
        """Those that could change whether a task passes."""
        of_the_model = {"system", "max_output", "compaction", "length_recovery", "concurrency"}
        return self.model_dump(exclude=of_the_model)
