"""Loads a Freesolo Flash folder: which rows it trains on, and what its factory is given."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.config.flash import IMPORTS_FLASH
from burnish.config.text import missing_file, read_text
from burnish.envs.data.reading import Reading
from burnish.envs.data.records import read_records
from burnish.envs.factory import Factory
from burnish.envs.foreign.flash_episode import Hooks, example_of
from burnish.envs.foreign.shared import RowTask, hold_out_games, row_of
from burnish.envs.loaded import Contents, LoadedEnvironment, contents_of
from burnish.envs.params import check_text_params
from burnish.envs.user_code import blaming, import_environment, source_code
from burnish.errors import InputError, shorten
from burnish.types import Policy, Reward, Task

CONTRACT_FILE = "TRAINING_CONTRACT.md"
MAX_CONTRACT_BYTES = 2**20
# Flash's loader reads these itself, whether or not the factory takes them.
FLASH_PARAMS = ("dataset_path", "contract_path", "split", "contract_text", "records")
_FIELDS = ("id", "input", "output", "metadata")
_DEV_NAMES = ("dev", "validation", "valid", "val", "eval")


def imports_flash(path: Path) -> bool:
    return any(map(IMPORTS_FLASH.search, source_code(path)))


def is_flash(environment: Any) -> bool:
    sdk = sys.modules.get("freesolo.environments")
    return sdk is not None and isinstance(environment, sdk.Environment)


def flash_arguments(folder: Path, params: Mapping[str, Any]) -> dict[str, Any]:
    """The params, with the paths that Flash would add."""
    texts = {name: params[name] for name in FLASH_PARAMS if name in params and name != "records"}
    check_text_params(texts, FLASH_PARAMS)
    if not isinstance(params.get("records", []), list):
        raise InputError(
            "The param 'records' is not a list of rows.",
            key="environment.params.records",
            mend='Write it as [{ input = "…", output = "…" }], or name a file with dataset_path.',
        )
    arguments = {k: v for k, v in params.items() if k not in ("records", "contract_text")}
    for name in ("dataset_path", "contract_path"):
        if params.get(name):
            if not (folder / params[name]).is_file():
                error = missing_file(folder / params[name], "file")
                error.where, error.key = "", f"environment.params.{name}"
                raise error
            arguments[name] = str(folder / params[name])
    if not params.get("contract_path"):
        arguments["contract_path"] = str(folder / CONTRACT_FILE)
    if not params.get("dataset_path") and "records" not in params:
        split = params.get("split", "").strip() or "train"
        if file := _split_file(folder, split):
            arguments["dataset_path"] = str(file)
        elif _split_file(folder, "train"):
            raise InputError(
                f"The split is {shorten(split)!r}, and there is no dataset/{shorten(split)}.jsonl.",
                key="environment.params.split",
                mend="Add that file, or remove the param to train on train.jsonl.",
            )
    return arguments


def from_flash(
    sdk: Any, factory: Factory, params: Mapping[str, Any], arguments: Mapping[str, Any]
) -> LoadedEnvironment:
    """`sdk` is what the factory returned for `arguments`."""
    contract, file = params.get("contract_text", ""), Path(arguments["contract_path"])
    if not contract and file.is_file():
        contract = read_text(file, "contract", MAX_CONTRACT_BYTES)
    environment = FlashEnvironment(Hooks(sdk, contract), factory, params, arguments)
    path = factory.path

    def contents() -> Contents:
        kind = "multi-turn" if environment.hooks.multi_turn else "single-turn"
        with blaming(path, "Reading the dataset"):
            found = contents_of(environment, str(path), f"{path.name} (Flash, {kind})")
        warnings = [*factory.warnings(params, FLASH_PARAMS), *environment.gold_failures[:1]]
        return replace(found, warnings=warnings)

    return LoadedEnvironment(environment, contents)


@dataclass
class FlashEnvironment:
    hooks: Hooks
    factory: Factory
    params: Mapping[str, Any]
    arguments: Mapping[str, Any]
    gold_failures: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._dev_hooks = self._hooks_for_dev()

    def tasks(self, split: str) -> Sequence[Task]:
        return self._splits.get(split, [])

    async def run(self, task: Task, policy: Policy) -> Reward:
        hooks = self._dev_hooks if task.id.startswith("dev/") else self.hooks
        return await hooks.play(row_of(task), policy)

    @property
    def _folder(self) -> Path:
        return self.factory.path.resolve().parent

    @cached_property
    def _dev_file(self) -> Path | None:
        files = filter(None, (_split_file(self._folder, name) for name in _DEV_NAMES))
        return next((file for file in files if not self._trains_on(file)), None)

    def _trains_on(self, file: Path | None) -> bool:
        given = self.arguments.get("dataset_path")
        return bool(file and given and file.samefile(given))

    def _hooks_for_dev(self) -> Hooks:
        """A factory that reads the rows may reshape or index them, so it reads the dev rows too."""
        if self._dev_file is None:
            return self.hooks
        changes = {"dataset_path": str(self._dev_file)}
        if "split" in self.factory.named or "split" in self.params:
            changes["split"] = self._dev_file.stem
        if not any(map(self.factory.accepts, changes)):
            return self.hooks
        # From a second import, because the factory may keep what it reads in its module.
        again = Factory(import_environment(self.factory.path).load_environment, self.factory.path)
        return replace(self.hooks, sdk=again.call({**self.arguments, **changes}, FLASH_PARAMS))

    @cached_property
    def _splits(self) -> dict[str, list[Task]]:
        train = list(self._as_tasks(self._train_rows(), self.hooks, ""))
        if self._dev_file is None:
            train, dev = hold_out_games(train)
        else:
            dev = list(self._as_tasks(self._dev_rows(self._dev_file), self._dev_hooks, "dev/"))
        return {"train": train, "dev": dev}

    def _dev_rows(self, file: Path) -> Path | list[Any]:
        """The dev instance's own rows, unless they are the same whatever file it is given."""
        own, usual = _own_rows(self._dev_hooks.sdk), _own_rows(self.hooks.sdk)
        if isinstance(own, list) and isinstance(usual, list):
            return file if set(map(repr, own)) == set(map(repr, usual)) else own
        return file

    def _train_rows(self) -> Path | list[Any]:
        """Rows that the params ask for come first, then the environment's own, then train.jsonl."""
        if "records" in self.params:
            return list(self.params["records"])
        file, own = self.arguments.get("dataset_path"), _own_rows(self.hooks.sdk)
        usual = self._trains_on(_split_file(self._folder, "train"))
        if file and (own is None or not usual):
            return Path(file)
        if own is None:
            raise InputError(
                "The Flash environment has no rows.",
                where=str(self.factory.path),
                mend="Add dataset/train.jsonl, or set its `dataset` attribute.",
            )
        return own

    def _as_tasks(self, rows: Path | list[Any], hooks: Hooks, prefix: str) -> Iterator[Task]:
        placed = _read(rows) if isinstance(rows, Path) else _numbered(rows, self.factory.path)
        if not placed:
            raise InputError(
                "The Flash environment's dataset is empty.",
                where=str(rows if isinstance(rows, Path) else self.factory.path),
                mend="Add rows, or loosen the filter that removed them.",
            )
        for index, (place, item) in enumerate(placed):
            row = _record(item, place) | {"id": f"example_{index:06d}"}
            example = example_of(row)
            gold = self._gold(hooks, example_of(row), place)
            metadata = {k: v for k, v in row.items() if k not in _FIELDS} | example.metadata
            yield RowTask(prefix + row["id"], example.input, gold, metadata, _place=place, row=row)

    def _gold(self, hooks: Hooks, example: Any, place: str) -> Any:
        try:
            messages = [dict(message) for message in hooks.call("sft_completion", example) or ()]
        except Exception as error:  # only SFT calls it in Flash, so it must not stop GRPO
            self.gold_failures.append(
                f"sft_completion raised {type(error).__name__}: {shorten(error)} ({place}). "
                "Rows for which it raises have no gold answer."
            )
            return None
        if not messages:
            return example.output
        if len(messages) == 1 and messages[0].keys() == {"role", "content"}:
            return messages[0]["content"] or None
        return messages


def _split_file(folder: Path, split: str) -> Path | None:
    names = (f"{place}{split}{end}" for place in ("dataset/", "") for end in (".jsonl", ".json"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _own_rows(sdk: Any) -> Path | list[Any] | None:
    """An empty dataset is an answer too: the file must not replace rows that a filter removed."""
    rows = getattr(sdk, "dataset", None)
    rows = getattr(sdk, "examples", None) if rows is None else rows
    if isinstance(rows, str | Path):
        return Path(rows)
    return None if rows is None else list(getattr(rows, "examples", rows))


def _read(file: Path) -> list[tuple[str, Any]]:
    from freesolo.datasets.records import load_records

    try:
        rows = load_records(file)
    except ValueError:  # Burnish's reader copes with more encodings, or else names the line
        reading = Reading(file)
        return [(reading.place(number), row) for number, row in read_records(reading)]
    if file.suffix != ".jsonl":
        return _numbered(rows, file)
    with file.open(encoding="utf-8") as text:
        lines = [number for number, line in enumerate(text, start=1) if line.strip()]
    return [(f"{file}:{line}", row) for line, row in zip(lines, rows, strict=True)]


def _numbered(rows: list[Any], source: Path) -> list[tuple[str, Any]]:
    return [(f"{source}, row {number}", row) for number, row in enumerate(rows, start=1)]


def _record(item: Any, place: str) -> dict[str, Any]:
    if hasattr(item, "record"):  # a TaskExample, whose fields may not all be in its record
        fields = {"input": item.input, "output": item.output, "metadata": item.metadata or None}
        item = {k: v for k, v in fields.items() if v is not None} | dict(item.record or {})
    if not isinstance(item, Mapping) or item.get("input") is None:
        raise InputError(
            f"The row has no input: {shorten(repr(item))}",
            where=place,
            mend='Flash rows are {"input": …, "output": …, "metadata": {…}}.',
        )
    return dict(item)
