"""Finds what an environment's id names, and loads it. Only loading runs the user's code."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from burnish.config.text import missing_file
from burnish.envs.builtin import BUILT_IN
from burnish.envs.from_code import from_code
from burnish.envs.loaded import LoadedEnvironment, contents_of
from burnish.envs.no_code import from_data
from burnish.envs.params import check_params
from burnish.envs.user_code import CODE_FILE
from burnish.errors import suggest


@dataclass(frozen=True)
class Spec:
    """All that a process needs to load an environment."""

    kind: Literal["built in", "data", "code"]
    target: str  # a name or a path
    params: dict[str, Any]
    commit: str | None = None  # of a source that was fetched

    @property
    def needs_workers(self) -> bool:
        """Whether it runs code that is not Burnish's own, and so might hang or crash."""
        return self.kind == "code"


def locate(id_: str, params: Mapping[str, Any], root: Path, commit: str | None = None) -> Spec:
    """`root` is where relative paths start, and `commit` is the one that a run is pinned to."""
    if id_ in BUILT_IN and not (root / id_).exists():
        return Spec("built in", id_, dict(params))
    path = root / os.path.expanduser(id_)  # noqa: PTH111 (it leaves an unknown ~user alone)
    if not os.path.exists(path):  # noqa: PTH110 (false, not an error, for a name that is too long)
        error = missing_file(path, "data file or folder", key="environment.id")
        if (hint := suggest(id_, BUILT_IN)).startswith("Did"):
            error.mend = hint
        raise error
    if (path / CODE_FILE).is_file():
        path /= CODE_FILE
    return Spec("code" if path.suffix == ".py" else "data", str(path), dict(params))


def load_environment(spec: Spec) -> LoadedEnvironment:
    if spec.kind == "code":
        return from_code(Path(spec.target), spec.params)
    if spec.kind == "data":
        return from_data(Path(spec.target), spec.params)
    check_params(spec.params, ())
    environment = BUILT_IN[spec.target]()
    description = f"{spec.target} (built in)"
    return LoadedEnvironment(environment, lambda: contents_of(environment, "", description))
