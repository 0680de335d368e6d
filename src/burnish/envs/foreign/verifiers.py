"""Loads an environment of the verifiers library: what its id names, and its rows as tasks."""

import importlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from burnish.envs.factory import Factory
from burnish.envs.foreign.shared import RowTask, hold_out_games
from burnish.envs.foreign.verifiers_episode import Rollouts, classes_of
from burnish.envs.loaded import Contents, LoadedEnvironment, contents_of
from burnish.envs.params import check_text_params
from burnish.envs.user_code import CODE_FILE, blaming, source_code
from burnish.errors import InputError, shorten, suggest
from burnish.types import Task

_PREFIX, _KEY = "verifiers:", "environment.id"
_OWN_PARAMS = ("output",)
_IMPORTS = re.compile(rb"^\s*(?:from|import) +verifiers\b", re.MULTILINE)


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
    if not (callable(function := getattr(module, "load_environment", None)) and module.__file__):
        refuse_v1(*vars(module).values())
        mend = "Name the environment's package. For a folder, install it first."
        raise InputError(f"{name} has no load_environment().", key=_KEY, mend=mend)
    factory = Factory(function, Path(module.__file__))
    return from_verifiers(built_by(factory, params), factory, params)


def built_by(factory: Factory, params: Mapping[str, Any]) -> Any:
    """The factory gets `output` only if it names it."""
    import datasets

    datasets.disable_progress_bars()  # every worker would write its own into the log
    return factory.call(
        {k: v for k, v in params.items() if k in factory.named or k not in _OWN_PARAMS}
    )


def imports_verifiers(path: Path) -> bool:
    return any(_IMPORTS.search(code) for code in source_code(path))


def is_verifiers(environment: Any) -> bool:
    return bool(classes_of(environment))


def refuse_v1(*found: Any) -> None:
    kinds = (one if isinstance(one, type) else type(one) for one in found)
    if any(base.__module__.startswith("verifiers.v1.") for kind in kinds for base in kind.__mro__):
        raise InputError(
            "The environment is written for verifiers.v1, which Burnish does not run.",
            key=_KEY,
            mend="Use a release of it whose load_environment() gives a verifiers.Environment.",
        )


def from_verifiers(
    environment: Any, factory: Factory, params: Mapping[str, Any]
) -> LoadedEnvironment:
    refuse_v1(environment)
    path, place = factory.path, str(factory.path)
    name = path.parent.name if path.name in ("__init__.py", CODE_FILE) else path.stem
    column = None if "output" in factory.named else params.get("output")
    check_text_params({"output": column or ""}, _OWN_PARAMS)
    rollouts = Rollouts(environment, place)
    with blaming(place, "Building the dataset"):  # in every worker: a rubric may rely on it
        given = {
            "dataset": environment.build_dataset(),
            "eval_dataset": environment.build_eval_dataset(),
        }

    def contents() -> Contents:
        train, dev = (list(_tasks(rows, source, column)) for source, rows in given.items())
        if not (train or dev):
            raise InputError("The datasets are empty.", where=place, mend="Check the params.")
        warnings = list(factory.warnings(params, _OWN_PARAMS))
        if not train:
            warnings.append("It has only an eval_dataset, so most of that is trained on.")
        if not (train and dev):
            train, dev = hold_out_games(train or dev)
        rollouts.splits = {"train": train, "dev": dev}
        description = f"{name} (verifiers {metadata.version('verifiers')})"
        return contents_of(rollouts, place, description, warnings=warnings)

    return LoadedEnvironment(rollouts, contents)


def _tasks(rows: Any, source: str, column: str | None) -> Iterator[Task]:
    """An `answer` is often no reply, but a seed or an index. So it is gold only if it is named."""
    if rows and column and column not in rows.column_names:
        raise InputError(
            f"The {source} has no column {shorten(column)!r}.",
            key="environment.params.output",
            mend=suggest(column, rows.column_names),
        )
    for number, row in enumerate(rows or (), start=1):
        others = {
            name: value for name, value in row.items() if name not in ("prompt", "example_id")
        }
        gold, place = row[column] if column else None, f"{source}, row {number}"
        yield RowTask(f"{source}-{number}", row["prompt"], gold, others, _place=place, row=row)
