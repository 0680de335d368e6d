"""What an id such as `verifiers:gsm8k` names."""

import importlib
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.envs.factory import Factory
from burnish.envs.foreign.verifiers import classic, tasksets
from burnish.envs.loaded import LoadedEnvironment
from burnish.envs.user_code import CODE_FILE, blaming
from burnish.errors import InputError, shorten

_PREFIX, _KEY = "verifiers:", "environment.id"


def named_by(id_: str, root: Path) -> Path | str | None:
    """The file or the installed module of an id such as `verifiers:gsm8k`. None for other ids."""
    if not id_.startswith(_PREFIX):
        return None
    if importlib.util.find_spec("verifiers") is None:
        mend = "pip install 'burnish[verifiers]'"
        raise InputError("verifiers is not installed.", key=_KEY, mend=mend)
    name = id_.removeprefix(_PREFIX)
    path = root / os.path.expanduser(name)  # noqa: PTH111 (it leaves an unknown ~user alone)
    module = path.name.replace("-", "_")  # as verifiers reads owner/some-name
    for file in (path, path / f"{module}.py", path / CODE_FILE) if name else ():
        if file.suffix == ".py" and os.path.isfile(file):  # noqa: PTH113 (never an error)
            return file
    if name and module.isidentifier() and importlib.util.find_spec(module):
        return module
    raise InputError(
        f"{shorten(name)!r} is neither an installed verifiers environment nor a file of one.",
        key=_KEY,
        mend="Install its package, or give the path of its .py file. Burnish downloads nothing.",
    )


def from_installed(name: str, params: Mapping[str, Any]) -> LoadedEnvironment:
    with blaming(name, f"Importing {name}"):
        module = importlib.import_module(name)
    if callable(function := getattr(module, "load_environment", None)) and module.__file__:
        factory = Factory(function, Path(module.__file__))
        return classic.from_classic(classic.built_by(factory, params), factory, params)
    if tasksets.has_taskset(module):
        return tasksets.from_taskset(module, params)
    raise InputError(
        f"{name} has no load_environment() and no Taskset.",
        key=_KEY,
        mend="Name the environment's package. For a folder, install it first.",
    )
