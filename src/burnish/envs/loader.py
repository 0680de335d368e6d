"""Builds an environment from its spec: an id and params."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.config.schema import EnvironmentConfig
from burnish.config.text import missing_file
from burnish.envs.builtin import BUILT_IN
from burnish.envs.dataset import Dataset
from burnish.envs.rewards import STOCK_REWARDS, gold_answer, stock_reader
from burnish.envs.single_turn import SingleTurn
from burnish.envs.user_code import blaming, code_digest, import_environment
from burnish.errors import InputError, shorten, suggest
from burnish.types import Environment, Task, is_structured

CODE_FILE = "environment.py"
MAX_CHOICES = 1000
_DATA_PARAMS = ("system", "input", "output")


@dataclass(frozen=True)
class LoadedEnvironment:
    environment: Environment
    train: list[Task]
    dev: list[Task]
    description: str
    dataset: Dataset = field(default_factory=Dataset)
    code_digest: str | None = None
    reward_chosen: bool = True  # false where exact match is only the default
    warnings: list[str] = field(default_factory=list)


def load_environment(spec: EnvironmentConfig, root: Path) -> LoadedEnvironment:
    if spec.id in BUILT_IN and not (root / spec.id).exists():
        _check_params(spec.params, ())
        return _with_tasks(BUILT_IN[spec.id](), spec.id, f"{spec.id} (built in)")
    if spec.id.startswith("github:") or "://" in spec.id:
        raise InputError(
            "This version reads environments only from this machine.",
            key="environment.id",
            mend="Clone or download it, and name the folder.",
        )
    path = root / os.path.expanduser(spec.id)  # noqa: PTH111 (it leaves an unknown ~user alone)
    if not os.path.exists(path):  # noqa: PTH110 (false, not an error, for a name that is too long)
        error = missing_file(path, "data file or folder", key="environment.id")
        if (hint := suggest(spec.id, BUILT_IN)).startswith("Did"):
            error.mend = hint
        raise error
    if path.suffix == ".py":
        return _from_code(path, spec.params)
    if (path / CODE_FILE).is_file():
        return _from_code(path / CODE_FILE, spec.params)
    return _from_data(path, spec.params)


def _from_data(path: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    dataset = _read_dataset(path, params, (*_DATA_PARAMS, "reward"))
    name = params.get("reward", "exact")
    if name not in STOCK_REWARDS:
        raise InputError(
            f"There is no stock reward {shorten(name)!r}.",
            key="environment.params.reward",
            mend=suggest(name, STOCK_REWARDS),
        )
    tasks = dataset.splits["train"] + dataset.splits["dev"]
    answers = ["" if task.output is None else gold_answer(task.output) for task in tasks]
    if name == "choice" and len(set(answers)) > MAX_CHOICES:
        raise InputError(
            f"The rows have {len(set(answers)):,} answers, and 'choice' takes {MAX_CHOICES:,}.",
            key="environment.params.reward",
            mend="Use 'exact'.",
        )
    read = stock_reader(name, answers)
    for task, answer in zip(tasks, answers, strict=True):
        if not answer.strip():
            raise InputError(
                "The row has no answer to learn from or to score against.",
                where=dataset.place(task),
                mend='Add an "output", name its column with params = { output = "…" }, or score '
                f"replies yourself with reward(task, reply) in {CODE_FILE}.",
            )
        if read(answer) is None:
            raise InputError(
                f"The {name!r} reward finds no single answer in the row's {shorten(answer)!r}.",
                where=dataset.place(task),
                mend="Correct the row, or choose another reward.",
            )

    def reward(task: Task, reply: str) -> float:
        return float(read(reply) == read(gold_answer(task.output)))

    environment = SingleTurn(dataset.splits, reward, params.get("system"))
    chosen = "reward" in params
    return _with_tasks(
        environment,
        path,
        f"{dataset.describe()}, scored by the {name!r} reward",
        dataset=dataset,
        reward_chosen=chosen,
        warnings=[*dataset.warnings(), *([] if chosen else _better_rewards(path, answers))],
    )


def _better_rewards(path: Path, answers: list[str]) -> Iterator[str]:
    """Signs that exact match, the default, is not what the user meant."""
    folder = path if path.is_dir() else path.parent
    if (folder / CODE_FILE).is_file():
        yield f"{CODE_FILE} is not used, because the id names a file. Name its folder to use it."
    elif (folder / "reward.py").is_file():
        yield f"reward.py is not used. A reward function belongs in {CODE_FILE}."
    if all(map(is_structured, answers)):
        yield 'The answers are JSON, but are matched as text. Add reward = "json" to params.'


def _from_code(path: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    module = import_environment(path)
    if callable(factory := getattr(module, "load_environment", None)):
        accepted = inspect.signature(factory).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in accepted.values()):
            _check_params(params, accepted)
        with blaming(path, "load_environment()"):
            environment = factory(**params)
            return _with_tasks(environment, path, path.name, code_digest=code_digest(path))
    reward: Any = getattr(module, "reward", None)
    if not _takes_two_arguments(reward):
        raise InputError(
            f"{path.name} defines neither reward(task, reply) nor load_environment().",
            where=str(path),
            mend="Add `def reward(task, reply) -> float`, taking exactly those two arguments.",
        )
    if "reward" in params:
        raise InputError(
            f"params.reward would be ignored, because {path.name} has its own reward().",
            key="environment.params.reward",
            mend="Remove one of the two.",
        )
    dataset = _read_dataset(path.parent, params, _DATA_PARAMS)
    environment = SingleTurn(dataset.splits, reward, params.get("system"))
    return _with_tasks(
        environment,
        path,
        f"{dataset.describe()}, scored by {path.name}",
        dataset=dataset,
        code_digest=code_digest(path),
        warnings=list(dataset.warnings()),
    )


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True


def _read_dataset(path: Path, params: Mapping[str, Any], accepted: Collection[str]) -> Dataset:
    _check_params(params, accepted)
    for name, value in params.items():
        if not isinstance(value, str):
            raise InputError(
                f"The param {name!r} cannot be {shorten(repr(value))}.",
                key=f"environment.params.{name}",
                mend="It should be text, in quotes.",
            )
    return Dataset.read(path, params.get("input"), params.get("output"))


def _check_params(params: Mapping[str, Any], accepted: Collection[str]) -> None:
    for name in params:
        if name not in accepted:
            raise InputError(
                f"The environment has no param {shorten(name)!r}.",
                key=f"environment.params.{name}",
                mend=suggest(name, accepted) if accepted else "It takes none.",
            )


def _with_tasks(
    environment: Any, place: Path | str, description: str, **details: Any
) -> LoadedEnvironment:
    mend = "Return an object with tasks(split), giving burnish.Task objects, and async run()."
    if not all(callable(getattr(environment, method, None)) for method in ("tasks", "run")):
        raise InputError("load_environment() gave no environment.", where=str(place), mend=mend)
    train, dev = (list(environment.tasks(split) or ()) for split in ("train", "dev"))
    if not train or not all(isinstance(task, Task) for task in train + dev):
        cause = "tasks() gave something other than tasks." if train else "tasks('train') is empty."
        raise InputError(cause, where=str(place), mend=mend)
    return LoadedEnvironment(environment, train, dev, description, **details)
