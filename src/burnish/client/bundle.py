"""A tree of files, each known by its digest. Neither side trusts the other's paths."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from burnish.envs import published

MAX_FILES = 50_000
_LONGEST_PATH, _LONGEST_NAME = 1024, 255

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def _inside(path: str) -> str:
    names = path.split("/")
    if {*names} & {"", ".", "..", published.FOLDER} or "\0" in path:
        raise ValueError("a path must be relative, and stay within its folder")
    if len(path.encode()) > _LONGEST_PATH or any(len(n.encode()) > _LONGEST_NAME for n in names):
        raise ValueError(f"a path may have {_LONGEST_PATH:,} bytes, and a name {_LONGEST_NAME}")
    return path


InnerPath = Annotated[str, AfterValidator(_inside)]


class File(Strict):
    sha256: Digest
    executable: bool = False


class Bundle(Strict):
    files: dict[InnerPath, File] = Field(default={}, max_length=MAX_FILES)
    folders: list[InnerPath] = Field(default=[], max_length=MAX_FILES)  # that may be empty
    entry: InnerPath | None = None  # the file that it stands for, if not the whole folder

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        above = {up for path in (*self.files, *self.folders) for up in _parents(path)}
        if self.files.keys() & {*above, *self.folders}:
            raise ValueError("a path is both a file and a folder")
        if self.entry is not None and self.entry not in self.files:
            raise ValueError("the entry is not among the files")
        return self

    def digest(self) -> str:
        tree = self.model_dump() | {"folders": sorted({*self.folders})}
        return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()

    def write(self, into: Path, fetch: Callable[[str, Path], object]) -> None:
        """`into` is new, so no link can lead out of it. `fetch` puts a digest's bytes at a path."""
        for folder in ("", *self.folders):
            (into / folder).mkdir(parents=True, exist_ok=True)
        for name, file in self.files.items():
            (path := into / name).parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o777 if file.executable else 0o666, exist_ok=False)
            fetch(file.sha256, path)


def _parents(path: str) -> Iterator[str]:
    """pathlib would hold up the server for a second on a large tree."""
    while path := path.rpartition("/")[0]:
        yield path
