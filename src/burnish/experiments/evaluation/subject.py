"""What is evaluated: the job that has the tasks and the settings, and the tuned adapter, if any."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burnish.config.rules import well_typed
from burnish.config.schema import Config, EvalConfig
from burnish.config.source import ConfigSource
from burnish.config.stored import stored_config
from burnish.envs.locating import locate
from burnish.errors import InputError, shorten
from burnish.experiments.evaluation.overrides import check_overrides
from burnish.experiments.evaluation.request import Request
from burnish.images.sight import Sight
from burnish.launch.tracking import catch_up
from burnish.runs.folder import Record, RunFolder
from burnish.runs.reference import TrainedAdapter, UnknownRun, find_adapter
from burnish.training.amending import check_unedited
from burnish.training.borrowing import adapter_named
from burnish.training.describing import LIMITS
from burnish.training.job import Job
from burnish.training.progress import Say

Target = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Mapping[str, Any]

PLACEMENT = ("device", "dtype", "kernel")
_HABITS = {
    **dict.fromkeys(("seed", "thinking", "trust_remote_code", "image_processor"), True),
    "train": set(LIMITS),
    "compute": {"backend", "quantization"},
}


@dataclass(frozen=True)
class Subject:
    source: ConfigSource  # for a run, its stored config
    tuned: TrainedAdapter | None = None
    name: str = ""  # of the tuned adapter
    run: RunFolder | None = None  # whose frozen tasks and code are used
    has_config: bool = True  # if not, `source` is made up, and its algorithm means nothing
    sight: Sight | None = None  # where the source's model cannot tell

    def config(self) -> Config:
        """A run's has every key filled in, also those that its algorithm ignores."""
        return well_typed(self.source.overridden()) if self.run else self.source.load()

    def open(self, say: Say) -> AbstractAsyncContextManager[Job]:
        if not self.run:
            return Job.new(self.source, RunFolder(Path()), say, sight=self.sight)
        config = self.config().model_dump(mode="json")
        return Job.frozen(self.run, self.run.manifest() | {"config": config})


def of_target(target: Target, overrides: Overrides, request: Request) -> Subject:
    """A config, a run, a checkpoint or an adapter's folder."""
    if isinstance(target, Mapping) or is_config(target):
        return _of_config(ConfigSource.read(target, overrides), request)
    name = os.fspath(target)
    if request.model and not request.url:
        raise InputError(
            f"--model would be ignored: {shorten(name)} is the model.",
            mend="Remove it. To score another model on the same tasks, give the config.",
        )
    catch_up(name)
    try:
        adapter = find_adapter(name)
    except UnknownRun as error:
        if not error.mend.startswith("Did"):
            error.mend += " For a base model, use `burnish env eval ENV --model MODEL`."
        raise
    if adapter.run:
        return _of_run(adapter.run, None if request.url else adapter, name, overrides, request)
    if "environment.id" in overrides and not request.url:
        return of_environment(overrides["environment.id"], overrides, replace(request, model=name))
    raise InputError(
        "The adapter belongs to no run, so there are no tasks to score it on.",
        where=name,
        mend=f"Name some: `burnish eval CONFIG --model {shorten(name)}`, or `burnish env eval ENV` "
        "with that --model.",
    )


def of_environment(id_: str | os.PathLike[str], overrides: Overrides, request: Request) -> Subject:
    """A run's adapter replies as in its run: with its limits, and thinking or not."""
    if os.fspath(id_).endswith(".toml"):
        return of_target(id_, overrides, request)
    if not request.model:
        mend = "Add --model, with a Hub id, a folder, a run, or the model's name at --url."
        raise InputError("There is no model to score.", mend=mend)
    adapter = None if request.url else adapter_named(request.model, Path())
    habits: Record = {}
    if adapter and adapter.run:
        config = stored_config(adapter.run.manifest()["config"])
        habits = config.model_dump(mode="json", include=_HABITS, exclude_none=True)  # type: ignore[arg-type]
    settings = {"model": request.model, "algorithm": "grpo", "environment": {"id": id_}}
    subject = _of_config(ConfigSource(habits | settings, overrides), request)
    # An endpoint's name is not for the Hub. A server that takes no images will say so.
    return replace(subject, has_config=False, sight="images" if request.url else None)


def is_config(target: str | os.PathLike[str]) -> bool:
    return os.fspath(target).endswith(".toml") or os.path.isfile(target)  # noqa: PTH113 (no error)


def _of_config(source: ConfigSource, request: Request) -> Subject:
    check_overrides(source.overrides, request, None)
    chosen: Record = {}
    adapter = None
    if request.model and not request.url:
        adapter = adapter_named(request.model, Path())
        chosen = {
            "model": adapter.model if adapter else _from_anywhere(request.model),
            "revision": adapter and adapter.revision,
            "train.init_from_adapter": None,
        }
    stated = source.settings.get("eval")
    stated = stated if isinstance(stated, Mapping) else {}
    source = replace(source, overrides=chosen | _turned_on(stated) | {**source.overrides})
    with source.locating_errors():
        added = _added(source.load(), source.overrides, "temperature" in stated, request)
    source = replace(source, overrides={**source.overrides} | added)
    return Subject(source, adapter, request.model or "")


def _of_run(
    run: RunFolder,
    adapter: TrainedAdapter | None,
    name: str,
    overrides: Overrides,
    request: Request,
) -> Subject:
    check_unedited(run, manifest := run.manifest())
    config, stated = stored_config(manifest["config"]), manifest["requested"].get("eval", {})
    check_overrides(overrides, request, config)
    chosen = _turned_on(stated)
    if any(f"compute.{key}" in overrides for key in (*PLACEMENT, "backend", "quantization")):
        chosen |= {
            f"compute.{key}": "auto" for key in PLACEMENT
        }  # each was chosen to suit the rest
    subject = Subject(ConfigSource(manifest["config"], chosen | {**overrides}), adapter, name, run)
    with subject.source.locating_errors():
        added = _added(subject.config(), overrides, "temperature" in stated, request)
    return replace(
        subject, source=replace(subject.source, overrides=chosen | {**overrides} | added)
    )


def _turned_on(stated: Mapping[str, Any]) -> Record:
    """A config may turn off the evaluation in training, and still be evaluated."""
    is_off = stated.get("max_examples") == 0
    return {"eval.max_examples": EvalConfig().max_examples} if is_off else {}


def _added(config: Config, overrides: Overrides, has_temperature: bool, request: Request) -> Record:
    """The config keys that the request's options stand for."""
    added: Record = {}
    if request.samples > 1 and not config.eval.temperature:
        if has_temperature or "eval.temperature" in overrides:
            raise InputError(
                f"At temperature 0, all {request.samples} samples of a task would be the same.",
                key="eval.temperature",
                mend="Raise it, as with --set eval.temperature=1, or remove --samples.",
            )
        added["eval.temperature"] = config.train.temperature
    taken = {name.lower() for name in config.eval.environments}
    for id_ in map(_from_anywhere, request.also):
        try:
            name = re.sub(r"[^A-Za-z0-9-]+", "_", locate(id_, {}, Path()).name).strip("_-")[:40]
        except InputError as error:
            error.where = f"--also {shorten(id_)}"
            raise
        if (name := name or "also").lower() in taken:
            cause = f"Two further environments would be called {name!r}."
            mend = "Give it a name, with --set eval.environments.NAME.id=…."
            raise InputError(cause, where=f"--also {shorten(id_)}", mend=mend)
        taken.add(name.lower())
        added[f"eval.environments.{name}.id"] = id_
    return added


def _from_anywhere(name: str) -> str:
    """A path on the command line starts here, and one in a config at that file."""
    return os.path.abspath(name) if os.path.exists(name) else name  # noqa: PTH100, PTH110
