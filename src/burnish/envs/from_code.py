"""An environment that a user's Python file defines, in whichever form."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from burnish.envs.data.dataset import Dataset
from burnish.envs.loaded import Contents, LoadedEnvironment, contents_of
from burnish.envs.params import DATA_PARAMS, check_params, check_text_params
from burnish.envs.single_turn import Scorer, SingleTurn
from burnish.envs.user_code import blaming, code_digest, import_environment
from burnish.errors import InputError


def from_code(path: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    module = import_environment(path)
    if callable(factory := getattr(module, "load_environment", None)):
        return _from_factory(factory, path, params)
    reward: Any = getattr(module, "reward", None)
    if not _takes_two_arguments(reward):
        raise InputError(
            f"{path.name} defines neither reward(task, reply) nor load_environment().",
            where=str(path),
            mend="Add `def reward(task, reply) -> float`, taking exactly those two arguments.",
        )
    return _from_scorer(lambda task, reply: reward(task, reply.text), path, params)


def _from_factory(
    factory: Callable[..., Any], path: Path, params: Mapping[str, Any]
) -> LoadedEnvironment:
    accepted = inspect.signature(factory).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in accepted.values()):
        check_params(params, accepted)
    with blaming(path, "load_environment()"):
        environment = factory(**params)
        # Every worker asks for the tasks, since run() may rely on what tasks() sets up.
        contents = contents_of(environment, str(path), path.name, code_digest=code_digest(path))
    return LoadedEnvironment(environment, lambda: contents)


def _from_scorer(score: Scorer, path: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    if "reward" in params:
        raise InputError(
            f"params.reward would be ignored, because {path.name} has its own reward().",
            key="environment.params.reward",
            mend="Remove one of the two.",
        )
    check_text_params(params, DATA_PARAMS)
    dataset = cache(lambda: Dataset.read(path.parent, params.get("input"), params.get("output")))
    environment = SingleTurn(lambda split: dataset().tasks(split), score, params.get("system"))

    def contents() -> Contents:
        return contents_of(
            environment,
            str(path),
            f"{dataset().describe()}, scored by {path.name}",
            code_digest=code_digest(path),
            system=environment.system,
            warnings=list(dataset().warnings()),
        )

    return LoadedEnvironment(environment, contents)


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True
