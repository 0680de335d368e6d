"""Finds what an environment's id names, without running any of the user's code."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.config.text import missing_file
from burnish.envs import git
from burnish.envs.builtin import BUILT_IN
from burnish.envs.data import hub
from burnish.envs.foreign import reasoning_gym
from burnish.envs.foreign.verifiers import sources as verifiers
from burnish.envs.git_address import git_address
from burnish.envs.loader import HARBOR, Kind, Spec
from burnish.envs.published import TEAM, published_place
from burnish.envs.user_code import CODE_FILE
from burnish.errors import InputError, suggest


def locate(id_: str, params: Mapping[str, Any], root: Path, commit: str | None = None) -> Spec:
    """`root` is where relative paths start, and `commit` is the one that a run is pinned to."""

    def spec(kind: Kind, target: str | Path, name: str, commit: str | None = None) -> Spec:
        return Spec(kind, str(target), dict(params), commit, _run_name(name))

    path = _place(id_, root)
    if _exists(path):
        return spec(*_code_or_data(path), _name_of(path.resolve(), path.is_dir()))
    if id_ in BUILT_IN:
        return spec("built in", id_, id_)
    if id_.startswith(HARBOR):
        return spec("harbor", *_harbor_tasks(id_.removeprefix(HARBOR), root, commit))
    if task := reasoning_gym.task_name(id_):
        return spec("reasoning-gym", task, task)
    if found := verifiers.named_by(id_, root):
        if isinstance(found, Path):
            return spec("code", found, _name_of(found.resolve(), is_folder=False))
        return spec("verifiers", found, found)
    if address := git_address(id_):
        snapshot, commit = git.snapshot(address, commit)
        path = git.place_in(snapshot, address)
        name = _name_of(Path(address.repository_name, address.path), path.is_dir())
        return spec(*_code_or_data(path), name, commit)
    missing = _missing(id_, path)
    # `data/bookngs` has the form of a hub id, but beside a folder called data it is a slip.
    if not hub.is_hub_id(id_) or _exists(root / id_.partition("/")[0]):
        raise missing
    try:
        return spec("hub", id_, id_.rpartition("/")[2], hub.pin(id_, commit))
    except InputError as error:
        error.cause = f"{missing.cause} {error.cause}"
        raise


def _harbor_tasks(place: str, root: Path, commit: str | None) -> tuple[Path, str, str | None]:
    """(their folder, its name, its commit)"""
    path = _place(place, root).absolute()
    if not _exists(path) and (address := git_address(place)):
        snapshot, commit = git.snapshot(address, commit)
        path, named = git.place_in(snapshot, address), Path(address.repository_name, address.path)
    else:
        named, commit = Path(os.path.realpath(path)), None
    if not os.path.isdir(path):  # noqa: PTH112
        raise missing_file(path, "folder of Harbor tasks", key="environment.id")
    return path, named.name, commit


def _place(id_: str, root: Path) -> Path:
    path = root / os.path.expanduser(id_)  # noqa: PTH111 (it leaves an unknown ~user alone)
    return published_place(id_, root) if id_.startswith(TEAM) and not _exists(path) else path


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (false, not an error, for a name that is too long)


def _code_or_data(path: Path) -> tuple[Kind, Path]:
    if (path / CODE_FILE).is_file():
        return "code", path / CODE_FILE
    return "code" if path.suffix == ".py" and path.is_file() else "data", path


def _missing(id_: str, path: Path) -> InputError:
    error = missing_file(path, "data file or folder", key="environment.id")
    if (hint := suggest(id_, BUILT_IN)).startswith("Did"):
        error.mend = hint
    return error


def _name_of(path: Path, is_folder: bool) -> str:
    if path.name == CODE_FILE:
        return path.parent.name
    return path.name if is_folder else path.stem


def _run_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:100] or "run"
