"""What `serve` was asked for: the base model, and each run under its name. Loads no torch."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from burnish.api.trained import Trained, checked_compute
from burnish.config.schema import ComputeConfig
from burnish.errors import InputError, shorten, suggest
from burnish.runs.folder import ADAPTER_CONFIG, has_run

T = TypeVar("T")

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_KEYS = [f"compute.{key}" for key in ("device", "dtype", "kernel", "backend", "quantization")]


@dataclass(frozen=True)
class Lineup:
    model: str  # as it was given, which is also its name
    revision: str | None
    trusted: bool
    wanted: ComputeConfig
    runs: Mapping[str, Trained]

    @classmethod
    def of(
        cls, given: Sequence[str], revision: str | None, trusted: bool, overrides: Mapping[str, Any]
    ) -> "Lineup":
        models = [one for one in given if _is_model(one, revision)]
        found = [Trained.find(one) for one in given if one not in models]
        if not given or len(models) > 1:
            cause = f"A server has one base model, and {' and '.join(models) or 'none'} was given."
            raise InputError(cause, mend="Name some runs, or one model, or both.")
        model = models[0] if models else found[0].model
        runs: dict[str, Trained] = {}
        for trained in found:
            check_belongs(trained, model)
            if (name := _name_of(trained)) in (model, *runs):
                cause, where = f"Two models would be served as {name!r}.", str(trained.folder)
                raise InputError(cause, where=where, mend="Leave one out, or rename its folder.")
            runs[name] = trained
        if not (revision or _is_folder(model)):
            revision = _agreed({one.revision for one in found} - {None}, "revision", "--revision")
        trusted = trusted or any(one.config.trust_remote_code for one in found)
        return cls(model, revision, trusted, _wanted(found, overrides), runs)

    @property
    def names(self) -> list[str]:
        return [*self.runs, self.model]


def check_belongs(trained: Trained, model: str) -> None:
    """By the last part of its name, since a model may be copied to a folder or another machine."""
    own = Path(model).expanduser().resolve().name if _is_folder(model) else model
    names = {Path(one).name.lower() for one in (model, own)}
    if not names & {Path(trained.model).name.lower(), trained.revision}:
        raise InputError(
            f"The adapter was trained on {shorten(trained.model, 200)}, and the base is {model}.",
            where=str(trained.folder),
            mend="Serve it on its own model, or correct its base_model_name_or_path.",
        )


def _is_model(given: str, revision: str | None) -> bool:
    """A bare word is a Hub id only with a revision, or a misspelt run would start a download."""
    first, slash, rest = given.partition("/")
    starts_with_run = has_run(first)
    if _is_folder(given) and (slash or not starts_with_run):
        folder = Path(given).expanduser()
        return (folder / "config.json").is_file() and not (folder / ADAPTER_CONFIG).exists()
    if starts_with_run or _is_folder(first) or re.fullmatch(r"step-\d+", rest):
        return False
    return bool(_HUB_ID.fullmatch(given) and (slash or revision))


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 (never an error)


def _name_of(trained: Trained) -> str:
    run, folder = trained.run, trained.folder.resolve()
    if run is None:
        return Path(os.path.abspath(trained.folder)).name  # noqa: PTH100 (a link keeps its name)
    return run.name if folder == run.adapter.resolve() else f"{run.name}/{folder.name}"


def _wanted(runs: Sequence[Trained], overrides: Mapping[str, Any]) -> ComputeConfig:
    for key in overrides:
        if key not in _KEYS:
            cause = f"{shorten(key)} does not act on a server."
            raise InputError(cause, where="--set", mend=suggest(key, _KEYS))
    settings = {key.removeprefix("compute."): value for key, value in overrides.items()}
    if settings.get("quantization") == "none":  # TOML has no null
        settings["quantization"] = None
    if "quantization" not in settings:
        kinds = {one.wanted.quantization for one in runs}
        settings["quantization"] = _agreed(kinds, "quantization", "--set compute.quantization")
    if any(one.wanted.backend == "general" for one in runs):
        settings.setdefault("backend", "general")
    return checked_compute(settings)


def _agreed(values: set[T], what: str, flag: str) -> T | None:
    if len(values) > 1:
        listed = " and ".join(sorted(str(one or "none") for one in values))
        cause = f"The runs differ in their base model's {what}: {listed}."
        raise InputError(cause, mend=f"Serve them apart, or choose one with {flag}.")
    return next(iter(values), None)
