"""Lets a config that was written for Freesolo Flash run here."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from burnish.errors import InputError, shorten

IMPORTS_FLASH = re.compile(rb"^\s*(?:from|import)\s+freesolo\b", re.MULTILINE)

_SERVICE_KEYS = {
    "project": "project names a project on Flash's service, and is not used.",
    "gpu": "[gpu] rents hardware on Flash's service, and is not used. [compute] picks a device.",
}
# [train] keys, with the values by which Flash's configs leave them out.
_IDLE: dict[str, tuple[Any, ...]] = {
    "kl_penalty_coef": (0,),
    "thinking_length_penalty_coef": (0,),
    "entropy_quantile": (1,),
    "stop_sequences": ([], ""),
    "structured_outputs": ({}, "", "none", False),
    "teacher_model": ("",),
    "init_from_adapter": ("",),
}
_HOSTED_TEACHERS = ("glm-5.3", "kimi-k3", "deepseek-v4.1-flash-1017")
_UNFILLED_IDS = ("", "github:OWNER/REPO@REF:environment.py")  # as `flash env setup` leaves it
_PUBLISHED_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*/\w[\w.-]*", re.ASCII)


def adopt_flash(settings: dict[str, Any], folder: Path, nearby: Sequence[str]) -> list[str]:
    """Rewrites `settings` in Burnish's terms, and returns a note on each change.

    `nearby` are the places, relative to the config's `folder`, where its environment.py may be.
    """
    notes = [note for key, note in _SERVICE_KEYS.items() if settings.pop(key, None) is not None]
    notes += _use_local_environment(settings, folder, nearby, surely_flash=bool(notes))
    train = settings.get("train")
    train = train if isinstance(train, dict) else {}
    _drop_idle(train)
    if isinstance(stop := train.get("stop_sequences"), str):
        train["stop_sequences"] = [stop]
    if notes:
        _apply_flash_conventions(settings, train)
        _refuse_hosted_teacher(train)
        notes += _translate(train, settings["algorithm"], folder)
    return notes


def _use_local_environment(
    settings: dict[str, Any], folder: Path, nearby: Sequence[str], surely_flash: bool
) -> Iterator[str]:
    """Flash's ids name an upload of the folder that the config is in, so that folder stands in."""
    section = settings.get("environment", {})
    id_ = section.get("id", "") if isinstance(section, dict) else None
    if not isinstance(id_, str) or not (id_ in _UNFILLED_IDS or _is_published(id_, folder)):
        return
    for place in nearby:
        code = folder / place / "environment.py"
        if os.access(code, os.R_OK) and (surely_flash or IMPORTS_FLASH.search(code.read_bytes())):
            settings["environment"] = section | {"id": place}
            unfilled = id_ in _UNFILLED_IDS
            state = "not filled in" if unfilled else f"{id_!r}, which is on Flash's hub"
            yield f"environment.id is {state}, so {code.resolve()} is used."
            return
    if surely_flash and id_ not in _UNFILLED_IDS:
        raise InputError(
            f"{shorten(id_)!r} is not a folder here, and Burnish cannot read Flash's hub.",
            key="environment.id",
            mend="Set it to the folder that has environment.py. `flash env pull` downloads one.",
        )


def _is_published(id_: str, folder: Path) -> bool:
    """`org/project/name`, unless it starts like a path that is here, if perhaps a mistyped one."""
    first = folder / id_.partition("/")[0]
    return bool(_PUBLISHED_ID.fullmatch(id_)) and not os.path.exists(first)  # noqa: PTH110


def _apply_flash_conventions(settings: dict[str, Any], train: dict[str, Any]) -> None:
    settings.setdefault("thinking", False)
    if isinstance(algorithm := settings.setdefault("algorithm", "sft"), str):
        settings["algorithm"] = algorithm.lower()
    for limit in ("max_steps", "max_examples"):
        if train.get(limit) == 0:  # no limit
            del train[limit]
    if isinstance(stops := train.get("stop_sequences"), list):
        train["stop_sequences"] = [stop for stop in stops if stop != ""]


def _translate(train: dict[str, Any], algorithm: Any, folder: Path) -> Iterator[str]:
    """The keys that Burnish has too, with another meaning or another form."""
    if algorithm == "opd" and train.pop("kl_penalty_coef", None) is not None:
        yield (
            "kl_penalty_coef scales the distillation loss in Flash's opd, and is not used. "
            "In Burnish's own configs it anchors to the starting adapter."
        )
    start = train.get("init_from_adapter")
    if isinstance(start, str) and not os.path.exists(folder / start):  # noqa: PTH110
        run, _, checkpoint = start.strip().rpartition("/")
        if run and "/" not in run and checkpoint == "final":
            train["init_from_adapter"] = run
            yield f"init_from_adapter is read as the result of the run {shorten(run)!r} here."


def _refuse_hosted_teacher(train: dict[str, Any]) -> None:
    teacher = str(train.get("teacher_model")).strip()
    if teacher.lower() in _HOSTED_TEACHERS and "teacher_url" not in train:
        raise InputError(
            f"{teacher!r} is a teacher on Flash's service, which Burnish cannot use.",
            key="train.teacher_model",
            mend="Name a hub model, a folder or a run, or set teacher_url to a server that has it.",
        )


def _drop_idle(train: dict[str, Any]) -> None:
    for name, idle in _IDLE.items():
        if name in train and train[name] in idle:
            del train[name]
