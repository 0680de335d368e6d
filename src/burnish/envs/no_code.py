"""An environment made of data and a stock reward."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from burnish.envs.data.dataset import Dataset
from burnish.envs.data.raw_text import unused_with_raw_text
from burnish.envs.episode import NO_ANSWER
from burnish.envs.frozen.tasks import SPLITS, stored_tasks, tasks_file
from burnish.envs.loaded import Contents, LoadedEnvironment, Usage, contents_of
from burnish.envs.params import DATA_PARAMS, check_text_params
from burnish.envs.rewards.maths import math_answer, require_math_verify
from burnish.envs.rewards.stock import (
    STOCK_REWARDS,
    gold_answer,
    same_answer,
    same_calls,
    stock_reader,
)
from burnish.envs.single_turn import SingleTurn
from burnish.envs.user_code import CODE_FILE
from burnish.errors import InputError, Unscored, shorten, suggest
from burnish.messages import gold_messages, tool_calls_of
from burnish.types import Reply, Task, ToolCall, is_structured

MAX_CHOICES = 1000


def from_data(
    path: Path, params: Mapping[str, Any], needs_answers: bool = True
) -> LoadedEnvironment:
    return _with_stock_reward(partial(Dataset.read, path), path, params, needs_answers)


def from_hub(
    id: str, commit: str, params: Mapping[str, Any], needs_answers: bool = True
) -> LoadedEnvironment:
    return _with_stock_reward(partial(Dataset.from_hub, id, commit), id, params, needs_answers)


def from_run(folder: Path, params: Mapping[str, Any]) -> LoadedEnvironment:
    """From the tasks that a run has stored, which were checked then. Only 'choice' reads them."""

    def tasks(split: str) -> list[Task]:
        return stored_tasks(tasks_file(folder, split)) if split in SPLITS else []

    answers = (
        gold_answer(task.output)
        for split in SPLITS
        for task in tasks(split)
        if gold_messages(task.output) and not _gold_calls(task)
    )
    environment = _scored(tasks, answers, params)
    describe = partial(contents_of, environment, str(folder), "the run's tasks")
    return LoadedEnvironment(environment, partial(describe, system=environment.system))


def _with_stock_reward(
    read_columns: Callable[[str | None, str | None], Dataset],
    source: Path | str,
    params: Mapping[str, Any],
    needs_answers: bool,
) -> LoadedEnvironment:
    check_text_params(params, (*DATA_PARAMS, "reward"))
    name, chosen = params.get("reward", "exact"), "reward" in params
    if name not in STOCK_REWARDS:
        raise InputError(
            f"There is no stock reward {shorten(name)!r}.",
            key="environment.params.reward",
            mend=suggest(name, STOCK_REWARDS),
        )
    dataset = cache(lambda: read_columns(params.get("input"), params.get("output")))
    answers = cache(
        lambda: [] if dataset().is_raw_text else _checked_answers(dataset(), name, needs_answers)
    )
    # 'math' runs in workers, and all but one of them can score without reading the data.
    environment = _scored(
        lambda split: dataset().tasks(split), () if name == "math" else answers(), params
    )

    @cache
    def contents() -> Contents:
        if dataset().is_raw_text:
            for param in params:
                raise unused_with_raw_text(f"params.{param}", key=f"environment.params.{param}")
        gold = answers()
        kind = "as raw text" if dataset().is_raw_text else f"scored by the {name!r} reward"
        return contents_of(
            environment,
            str(source),
            f"{dataset().describe()}, {kind}",
            system=environment.system,
            reward_chosen=chosen,
            warnings=[*dataset().warnings(), *([] if chosen else _better_rewards(source, gold))],
            usage=Usage(dataset().files),
        )

    return LoadedEnvironment(environment, contents)


def _scored(
    tasks: Callable[[str], Sequence[Task]], answers: Iterable[str], params: Mapping[str, Any]
) -> SingleTurn:
    reward: Callable[[Task, str], float]
    if (name := params.get("reward", "exact")) == "math":
        require_math_verify()
        reward = math_answer
    else:
        reward = partial(same_answer, stock_reader(name, answers))

    def score(task: Task, reply: Reply) -> float:
        if not gold_messages(task.output):
            raise Unscored(NO_ANSWER.text)
        if (wanted := _gold_calls(task)) or reply.tool_calls:
            return same_calls(reply.tool_calls, wanted)
        return reward(task, reply.text)

    return SingleTurn(tasks, score, params.get("system"))


def _checked_answers(dataset: Dataset, name: str, needed: bool) -> list[str]:
    """The gold texts, in each of which the reward must find an answer."""
    tasks = dataset.tasks("train") + dataset.tasks("dev")
    tasks = [task for task in tasks if not _gold_calls(task)]
    tasks = [task for task in tasks if needed or gold_messages(task.output)]
    answers = [gold_answer(task.output) for task in tasks]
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
                where=task.where,
                mend='Add an "output", name its column with params = { output = "…" }, or score '
                f"replies yourself with reward(task, reply) in {CODE_FILE}.",
            )
        if read(answer) is None:
            raise InputError(
                f"The {name!r} reward finds no single answer in the row's {shorten(answer)!r}.",
                where=task.where,
                mend="Correct the row, or choose another reward.",
            )
    return answers


def _gold_calls(task: Task) -> list[ToolCall]:
    structured = isinstance(task.output, list | dict)
    return tool_calls_of(gold_messages(task.output)[-1]) if structured else []


def _better_rewards(source: Path | str, answers: list[str]) -> Iterator[str]:
    """Signs that exact match, the default, is not what the user meant."""
    if isinstance(source, Path):
        folder = source if source.is_dir() else source.parent
        if (folder / CODE_FILE).is_file():
            yield (
                f"{CODE_FILE} is not used, because the id names a file. Name its folder to use it."
            )
        elif (folder / "reward.py").is_file():
            yield f"reward.py is not used. A reward function belongs in {CODE_FILE}."
    if answers and all(map(is_structured, answers)):
        yield 'The answers are JSON, but are matched as text. Add reward = "json" to params.'
