"""What a run keeps a copy of, from outside its environment: adapters, functions and manifests."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from burnish.errors import shorten
from burnish.runs.folder import Record, RunFolder, has_run
from burnish.runs.reference import TrainedAdapter, find_adapter
from burnish.templates.choosing import TEMPLATE_FILE, read_template

if TYPE_CHECKING:
    from burnish.training.problems import Problem

BORROWED, START = "borrowed", "start"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


@dataclass
class Borrowed:
    """Files by their name in the run: where they are now, which for a frozen run is in it."""

    files: dict[str, Path] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files.values())

    def add_adapter(self, name: str, folder: Path) -> None:
        self.files |= {f"{name}/{file}": folder / file for file in ADAPTER_FILES}

    def are_alike(self, *adapters: str) -> bool:
        """Whether they have the same weights, or are all absent."""
        files = (self.files.get(f"{name}/{ADAPTER_FILES[1]}") for name in adapters)
        return len({file and _digest(file) for file in files}) == 1

    def freeze(self, into: RunFolder) -> Record:
        for name, origin in self.files.items():
            copy = into.path / BORROWED / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin, copy)
        return {
            name: {"origin": str(origin.absolute()), "digest": _digest(copy_in(into, name))}
            for name, origin in self.files.items()
        }


def copy_in(run: RunFolder, name: str) -> Path:
    return run.path.absolute() / BORROWED / name


def changed_origins(manifest: Record) -> list[Path]:
    digests = {Path(file["origin"]): file["digest"] for file in manifest.get(BORROWED, {}).values()}
    return [path for path, digest in digests.items() if _digest(path) not in (None, digest)]


def changed_copies(run: RunFolder, manifest: Record) -> Iterator[Path]:
    for name, file in manifest.get(BORROWED, {}).items():
        if _digest(copy_in(run, name)) != file["digest"]:
            yield copy_in(run, name)


def adapter_named(reference: str, root: Path) -> TrainedAdapter | None:
    """A run by its name, or else a run or an adapter by its path from the config's folder."""
    name = reference.partition("/step-")[0]
    if has_run(name):
        return find_adapter(reference)
    path = (root / os.path.expanduser(reference)).absolute()  # noqa: PTH111 (it allows any ~user)
    is_adapter = os.path.isfile(path / ADAPTER_FILES[0])  # noqa: PTH113 (and any length)
    is_run = RunFolder(Path(str(path).rpartition("/step-")[0] or path)).exists()
    return find_adapter(str(path)) if is_adapter or is_run else None


def template_of(adapter: TrainedAdapter) -> str | None:
    """That it was trained with, in place of its model's."""
    has_one = (adapter.folder / TEMPLATE_FILE).is_file()
    return read_template(TEMPLATE_FILE, adapter.folder) if has_one else None


def weights_digest(adapter: Path) -> str:
    """Without its config, which names a folder of the machine that trained it."""
    return (_digest(adapter / ADAPTER_FILES[1]) or "")[:16]  # loading it says what is wrong


def system_of(adapter: TrainedAdapter) -> str | None:
    return adapter.run.manifest().get("system") if adapter.run else None


def unshown(system: str | None, problems: Sequence["Problem"], more: str | None = None) -> str:
    """The start of a system prompt, if neither these problems nor `more` have it."""
    shown = (more or "", *(problem.opening.messages[0]["content"] for problem in problems))
    return shorten(system, 60) if system and not any(system in text for text in shown) else ""


def _digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
