"""An environment that a user's Python file defines, in whichever form."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from burnish.envs.data.dataset import Dataset
from burnish.envs.data.raw_text import unused_with_raw_text
from burnish.envs.factory import Factory
from burnish.envs.foreign import flash
from burnish.envs.foreign.trl import TrlRewards
from burnish.envs.foreign.verifiers import classic, tasksets
from burnish.envs.loaded import Contents, LoadedEnvironment, contents_of
from burnish.envs.params import DATA_PARAMS, check_text_params
from burnish.envs.single_turn import Scorer, SingleTurn
from burnish.envs.user_code import blaming, event_loop_hidden, import_environment
from burnish.errors import InputError
from burnish.types import Reply, Task

# Reads the folder's data, given the names of the input and output columns.
Reader = Callable[[Path, str | None, str | None], Dataset]


def from_code(path: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    module = import_environment(path)
    if callable(factory := getattr(module, "load_environment", None)):
        return _from_factory(Factory(factory, path), params)
    if trl := TrlRewards.declared_in(module, path):
        return _from_scorer(trl.score, trl.read, path, params, trl.warnings())
    reward: Any = getattr(module, "reward", None)
    if not _takes_two_arguments(reward):
        if tasksets.has_taskset(module):
            return tasksets.from_taskset(module, params)
        raise InputError(
            f"{path.name} defines neither reward(task, reply) nor load_environment().",
            where=str(path),
            mend="Add `def reward(task, reply) -> float`, taking exactly those two arguments, "
            "or list functions written for TRL as `reward_funcs = […]`.",
        )

    def score(task: Task, reply: Reply) -> Any:
        with event_loop_hidden():
            return reward(task, reply.text)

    return _from_scorer(score, Dataset.read, path, params)


def _from_factory(factory: Factory, params: Mapping[str, Any]) -> LoadedEnvironment:
    path = factory.path
    for_flash = flash.imports_flash(path)
    if classic.imports_verifiers(path):
        built = classic.built_by(factory, params)
        if classic.is_verifiers(built):  # or else it only borrows, and gets all of its params
            return classic.from_classic(built, factory, params)
    environment: Any = None if for_flash else factory.call(params)
    if classic.is_verifiers(environment):  # another package built it
        return classic.from_classic(environment, factory, params)
    # Where only that call imported Flash's SDK, it is repeated with Flash's arguments.
    if for_flash or flash.is_flash(environment):
        arguments = flash.flash_arguments(path.resolve().parent, params)
        environment = factory.call(arguments, flash.FLASH_PARAMS)
        if flash.is_flash(environment):
            return flash.from_flash(environment, factory, params, arguments)
    with blaming(path, "load_environment()"):
        # Every worker asks for the tasks, since run() may rely on what tasks() sets up.
        contents = contents_of(
            environment, str(path), path.name, warnings=list(factory.warnings(params))
        )
    return LoadedEnvironment(environment, lambda: contents)


def _from_scorer(
    score: Scorer, read: Reader, path: Path, params: Mapping[str, Any], warnings: Sequence[str] = ()
) -> LoadedEnvironment:
    if "reward" in params:
        raise InputError(
            f"params.reward would be ignored, because {path.name} has its own reward().",
            key="environment.params.reward",
            mend="Remove one of the two.",
        )
    check_text_params(params, DATA_PARAMS)
    dataset = cache(lambda: read(path.parent, params.get("input"), params.get("output")))
    environment = SingleTurn(lambda split: dataset().tasks(split), score, params.get("system"))

    def contents() -> Contents:
        if dataset().is_raw_text:
            raise unused_with_raw_text(path.name, where=str(path))
        return contents_of(
            environment,
            str(path),
            f"{dataset().describe()}, scored by {path.name}",
            system=environment.system,
            warnings=[*dataset().warnings(), *warnings],
        )

    return LoadedEnvironment(environment, contents)


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True
