"""Reward functions written for TRL: `f(prompts, completions, completion_ids, **columns)`."""

import asyncio
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from burnish.envs.data.dataset import Dataset
from burnish.envs.data.folder import data_files, split_files
from burnish.envs.data.names import Columns
from burnish.envs.data.reading import Reading
from burnish.envs.data.records import read_records
from burnish.envs.factory import named_parameters, takes_any_keyword
from burnish.envs.foreign.shared import RowTask, named_apart, row_of
from burnish.envs.single_turn import resolved
from burnish.envs.user_code import event_loop_hidden, source_code
from burnish.errors import InputError, Unscored, shorten, suggest
from burnish.types import Reply, Reward, Task

_BATCHES = ("prompts", "completions", "completion_ids")
_HELPERS = ("trainer_state", "log_metric", "log_extra")
_NOT_COLUMNS = ("prompt", "completion", "completion_ids")


@dataclass(frozen=True)
class TrainerState:
    """It never advances, so that the base and the tuned model are scored by the same reward."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    log_history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class TrlRewards:
    functions: dict[str, Callable[..., Any]]
    weights: list[float]
    path: Path

    @classmethod
    def declared_in(cls, module: ModuleType, path: Path) -> "TrlRewards | None":
        """By TRL's names, `reward_funcs` and `reward_weights`, or as a `reward` of its form."""
        declared = getattr(module, "reward_funcs", None)
        if declared is None:
            declared = getattr(module, "reward", None)
            if not callable(declared) or named_parameters(declared).keys().isdisjoint(_BATCHES):
                return None
        functions = list(declared) if isinstance(declared, list | tuple) else [declared]
        for function in functions or [declared]:
            if not callable(function):
                raise InputError(
                    f"reward_funcs has {shorten(repr(function))}, which is not a function.",
                    where=str(path),
                    mend="List one or more functions. To use a reward model, call it from one.",
                )
        weights = _weights(getattr(module, "reward_weights", None), len(functions), path)
        return cls(named_apart((_name(one), one) for one in functions), weights, path)

    def warnings(self) -> list[str]:
        if not any(b"trainer_state" in code for code in source_code(self.path)):
            return []
        return ["trainer_state stays at step 0, so a reward that follows a schedule will not move."]

    def read(self, folder: Path, input_column: str | None, output_column: str | None) -> Dataset:
        """The folder's tasks, each with its row under the names that the file has."""
        files = split_files(folder, data_files(folder)).values()
        readings = [Reading(file, Columns(input_column, output_column)) for file in files]
        rows = {one.place(number): row for one in readings for number, row in read_records(one)}
        if input_column is None and all("prompt" in row for row in rows.values()):
            input_column = "prompt"  # as in TRL, even beside the question that it was made from
        # As in a datasets.Dataset, every row has every column.
        blank = dict.fromkeys(name for row in rows.values() for name in row)
        dataset = Dataset.read(folder, input_column, output_column)
        self._check_columns([name for name in blank if name not in _NOT_COLUMNS])
        for tasks in dataset.splits.values():
            tasks[:] = [RowTask(**vars(task), row=blank | rows[task.where]) for task in tasks]
        return dataset

    async def score(self, task: Task, reply: Reply) -> Reward:
        logged: dict[str, float] = {}
        arguments = _arguments(task, reply)
        scoring = [
            asyncio.ensure_future(_score(name, function, deepcopy(arguments) | _helpers(logged)))
            for name, function in self.functions.items()
        ]
        try:
            scores = await asyncio.gather(*scoring)
        finally:
            for one in scoring:  # once one has failed, the rest are wasted
                one.cancel()
        parts = zip(self.functions, self.weights, scores, strict=True)
        applying = [(name, weight, score) for name, weight, score in parts if score is not None]
        if not applying:
            raise Unscored("Every reward function gave None, so none applies to this reply.")
        total = sum(weight * score for _, weight, score in applying)
        return Reward(total, logged | {name: score for name, _, score in applying})

    def _check_columns(self, columns: list[str]) -> None:
        for name, function in self.functions.items():
            for wanted, parameter in named_parameters(function).items():
                given = wanted in (*_BATCHES, *_HELPERS, *columns)
                if not given and parameter.default is parameter.empty:
                    raise InputError(
                        f"{name}() takes {wanted!r}, and the data has no such column to pass.",
                        where=str(self.path),
                        mend=shorten(suggest(wanted, [*_BATCHES, *columns]), 200),
                    )


def _weights(declared: Any, count: int, path: Path) -> list[float]:
    if declared is None:
        return [1.0] * count
    listed = declared if isinstance(declared, list | tuple) else []
    weights = [float(one) for one in listed if isinstance(one, int | float) and math.isfinite(one)]
    if len(weights) != count or len(listed) != count:
        raise InputError(
            f"reward_weights is {shorten(repr(declared))}, for {count} reward function(s).",
            where=str(path),
            mend="List one number for each function, or remove it to weigh each by 1.",
        )
    return weights


def _name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _arguments(task: Task, reply: Reply) -> dict[str, list[Any]]:
    """A batch of one."""
    row, text = row_of(task), reply.message["content"]
    prompt = row["prompt"] if isinstance(row.get("prompt"), str) else task.input
    return {name: [value] for name, value in row.items() if name not in _NOT_COLUMNS} | {
        "prompts": [prompt],
        "completions": [text if isinstance(prompt, str) else [reply.message]],
        "completion_ids": [list(reply._ids)],
    }


def _helpers(logged: dict[str, float]) -> dict[str, Any]:
    def log_extra(column: str, values: list[Any]) -> None:
        logged.update((column, value) for value in values if isinstance(value, int | float))

    def log_metric(name: str, value: float) -> None:
        logged[name] = value

    return {"trainer_state": TrainerState(), "log_extra": log_extra, "log_metric": log_metric}


async def _score(
    name: str, function: Callable[..., Any], offered: Mapping[str, Any]
) -> float | None:
    wanted = offered if takes_any_keyword(function) else named_parameters(function)
    try:
        with event_loop_hidden():
            result = function(**{key: offered[key] for key in wanted if key in offered})
        result = await resolved(result)
    except TypeError as error:
        if "string indices" in str(error) and isinstance(offered["completions"][0], str):
            error.add_note("As in TRL, completions are messages only where the prompts are.")
        raise
    try:
        (score,) = result
        return None if score is None or math.isnan(score) else float(score)
    except (TypeError, ValueError):
        gave = shorten(repr(result))
        raise Unscored(f"{name}() gave {gave}, not a list with a number for each reply.") from None
