"""A task of reasoning-gym, generated from a seed and scored by its own scorer."""

import dataclasses
import importlib.util
import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from functools import cache, partial
from typing import Any

from burnish.envs.data.dataset import input_hash
from burnish.envs.foreign.shared import RowTask, row_of
from burnish.envs.loaded import Contents, LoadedEnvironment, contents_of
from burnish.envs.params import check_params, check_text_params
from burnish.envs.single_turn import SingleTurn
from burnish.errors import InputError, shorten, suggest
from burnish.types import Reply, Task

SYSTEM = (
    "Reply with the answer alone. If you work it out first, end with the answer between "
    "<answer> and </answer>."
)
DEFAULT_SIZE, DEV_SIZE, MAX_SIZE = 1000, 200, 10**6
# An item is drawn from the seed plus its index, so neighbouring seeds share nearly all of them.
_DEV_SEED_OFFSET = 2**30
_DEV_SHARE_OF_REPEATS = 0.2


def task_name(id_: str) -> str | None:
    """The task that an id such as `reasoning-gym:chain_sum` names. None for other ids."""
    library, _, name = id_.partition(":")
    if library.replace("_", "-") != "reasoning-gym":
        return None
    if not name:
        mend = 'Write it like "reasoning-gym:basic_arithmetic".'
        raise InputError("The id names no reasoning-gym task.", key="environment.id", mend=mend)
    if importlib.util.find_spec("reasoning_gym") is None:
        mend = "pip install 'burnish[reasoning-gym]'"
        raise InputError("reasoning-gym is not installed.", key="environment.id", mend=mend)
    return name


def from_reasoning_gym(name: str, params: Mapping[str, Any]) -> LoadedEnvironment:
    from importlib import metadata

    from reasoning_gym.factory import DATASETS

    if name not in DATASETS:
        raise InputError(
            f"reasoning-gym has no task {shorten(name)!r}.",
            key="environment.id",
            mend=suggest(name, DATASETS),
        )
    generator_class, config_class = DATASETS[name]
    config = _config(config_class, params)
    with _blaming_params(name):
        generator = generator_class(config=config)

    @cache
    def splits() -> dict[str, list[Task]]:
        seed, size = config.seed + _DEV_SEED_OFFSET, min(config.size, DEV_SIZE)
        with _blaming_params(name):
            held_out = generator_class(config=dataclasses.replace(config, seed=seed, size=size))
            return _disjoint(_tasks(generator, "train"), _tasks(held_out, "dev"))

    environment = SingleTurn(
        lambda split: splits().get(split, []),
        partial(_score, generator),
        params.get("system", SYSTEM) or None,
    )

    def contents() -> Contents:
        warnings = []
        if (distinct := len(splits()["train"])) < config.size / 2:
            warnings.append(f"{config.size:,} draws gave only {distinct:,} questions to train on.")
        return contents_of(
            environment,
            f"reasoning-gym:{name}",
            f"{name} (reasoning-gym {metadata.version('reasoning-gym')})",
            system=environment.system,
            warnings=warnings,
        )

    return LoadedEnvironment(environment, contents)


def _config(config_class: Any, params: Mapping[str, Any]) -> Any:
    from pydantic import TypeAdapter, ValidationError

    check_params(params, [field.name for field in dataclasses.fields(config_class)] + ["system"])
    settings = {"seed": 0, "size": DEFAULT_SIZE} | dict(params)
    check_text_params({"system": settings.pop("system", "")}, ["system"])
    try:  # it also turns TOML's lists and text into the tuples and enums that are expected
        config = TypeAdapter(config_class).validate_python(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"][:1]))
        raise InputError(
            f"The param {param!r} cannot be {shorten(repr(problem['input']))}.",
            key=f"environment.params.{param}",
            mend=problem["msg"].replace("Input should", "It should") + ".",
        ) from None
    for param, low, high in (("size", 1, MAX_SIZE), ("seed", 0, _DEV_SEED_OFFSET)):
        if not low <= getattr(config, param) <= high:
            raise InputError(
                f"The param {param!r} cannot be {getattr(config, param)}.",
                key=f"environment.params.{param}",
                mend=f"It should be from {low} to {high:,}.",
            )
    return config


@contextmanager
def _blaming_params(name: str) -> Iterator[None]:
    try:
        with redirect_stdout(io.StringIO()):  # some generators print their progress
            yield
    except Exception as error:
        raise InputError(
            f"reasoning-gym cannot make {name} with these params: {shorten(error, 200)}",
            key="environment.params",
            mend=f"Correct them. reasoning-gym's config class for {name} lists their ranges.",
        ) from None


def _tasks(generator: Any, split: str) -> dict[str, Task]:
    """By question, so that each is there once. Some tasks have no gold answer, only a checker."""
    tasks: dict[str, Task] = {}
    for index, entry in enumerate(generator):
        task = RowTask(f"{split}-{index}", entry["question"], entry["answer"], row=entry)
        tasks.setdefault(entry["question"], task)
    return tasks


def _disjoint(train: dict[str, Task], dev: dict[str, Task]) -> dict[str, list[Task]]:
    """Different seeds can still draw the same question, which then goes to one side only."""
    for question in [question for question in dev if question in train]:
        held_out = input_hash(dev[question], "dev") < _DEV_SHARE_OF_REPEATS and len(train) > 1
        del (train if held_out else dev)[question]
    return {"train": list(train.values()), "dev": list(dev.values())}


def _score(generator: Any, task: Task, reply: Reply) -> float:
    before, closed, _ = reply.text.rpartition("</answer>")
    answer = (before.rpartition("<answer>")[2] if closed else reply.text).strip()
    gold = task.output
    if isinstance(gold, str) and answer == gold.strip():
        answer = gold
    try:
        score = float(generator.score_answer(answer, deepcopy(row_of(task))))
    except Exception:
        if answer == gold:
            raise
        return 0.0  # some scorers raise on what they cannot parse, which is a wrong answer
    # The library's fallback pays for containing the gold: where 4 is right, 14 would earn 0.5.
    contains_gold = isinstance(gold, str) and gold in answer and gold != answer
    return 0.0 if contains_gold and math.isclose(score, len(gold) / len(answer)) else score
