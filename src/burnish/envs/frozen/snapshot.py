"""Chooses which files make up the copy of an environment's code."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from burnish.envs.loaded import Usage
from burnish.errors import InputError
from burnish.redaction import secrets

MAX_BYTES, MAX_FILES = 256 * 2**20, 5000
LEVELS_ABOVE = 2
COPY_RULES = (
    "A run loads a copy of the environment's folder. The copy has no hidden files, files with "
    f"secrets or virtual environments, and from the {LEVELS_ABOVE} folders above only what was "
    "read while loading. Keep what the code needs in its folder, find it from "
    "Path(__file__).parent, pass secrets as environment variables, and start a new run."
)

_GENERATED = ("__pycache__", "node_modules")
# What marks a virtual environment, a conda environment and a run.
_MARKS = ("pyvenv.cfg", "conda-meta", "run.json")
_SECRET_LIKE = (
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.env", "credentials*"),
    *("id_rsa*", "id_ecdsa*", "id_ed25519*"),
    *("secrets*.json", "secrets*.toml", "secrets*.yaml", "secrets*.yml"),
)
_SHOWN = 5


class Snapshot:
    """Paths are the originals'. Each keeps its place relative to `root`."""

    def __init__(self, target: Path, usage: Usage, destination: Path | None = None) -> None:
        self.target = target.resolve()
        self.home = self.target.parent
        self.copies: list[Path] = []  # files, and folders that are empty
        self.links: list[Path] = []
        self.bytes = 0
        # The folder that is being written, and the runs folder around it.
        self._runs = [destination.resolve(), destination.resolve().parent] if destination else []
        self._secrets = {os.fsencode(value): name for value, name in secrets().items()}
        self._withheld: list[Path] = []
        self._unreadable: list[Path] = []

        self._reach = self.home.parents[:LEVELS_ABOVE][-1] if self.home.parents else self.home
        used = {self.target, *map(self._placed, usage.files)}
        self._beyond = sorted(path for path in used if not path.is_relative_to(self._reach))
        roots = {self._placed(root) for root in usage.import_roots} - {self.home}
        self.import_roots = sorted(root for root in roots if root.is_relative_to(self._reach))

        self._seen = used - {*self._beyond}
        for path in sorted(self._seen, key=_code_and_small_first):
            self._add_needed(path)
        self.needed = [*self.copies, *self.links]
        self.root = Path(os.path.commonpath([self.home, *self.import_roots, *self.needed]))
        # These cannot be linked whole, so their entries are decided one by one.
        self._entered = {folder for path in self.needed + self._runs for folder in path.parents}
        # The rest of a package may be imported or read in an episode.
        packages = (path.parent for path in self.needed if path.name == "__init__.py")
        for folder in (self.home, *(one for one in packages if one.parent in self.import_roots)):
            self._fill(folder)

    def name(self, path: Path) -> str:
        """As the user knows it."""
        return os.path.relpath(path, self.home)

    def warnings(self) -> Iterator[str]:
        limits = f"{MAX_BYTES // 2**20} MB and {MAX_FILES:,} files"
        for paths, text in (
            (self.links, f"Not frozen, but linked, because a run's copy is limited to {limits}"),
            (self._withheld, "Left out of the run's copy, as hidden or likely to hold a secret"),
            (self._unreadable, "Left out of the run's copy, as unreadable, or a loop of links"),
        ):
            if paths:
                yield f"{text}: {listed(map(self.name, paths))}."
        yield from read_from_outside(self._beyond)

    def _placed(self, name: str) -> Path:
        """A link within reach stays where the code looks for it."""
        return Path(name) if Path(name).is_relative_to(self._reach) else Path(name).resolve()

    def _add_needed(self, path: Path) -> None:
        parts = Path(self.name(path)).parts
        hidden = any(part.startswith(".") and part != ".." for part in parts)
        if (hidden or any(map(_is_secret_name, parts[:-1]))) and path != self.target:
            self._withheld.append(path)
        elif is_code(path):
            self._refuse_secrets(path)
            self.copies.append(path)
            self.bytes += _size(path)
        else:
            self._add(path)

    def _refuse_secrets(self, path: Path) -> None:
        if not os.access(path, os.R_OK):
            cause, mend = "can no longer be read", "Restore it, and try again."
        elif name := self._secret_in(path):
            cause = f"holds the value of {name}, which would be stored with the run"
            mend = f"Take it out, and read os.environ[{name!r}] instead."
        elif is_secret_like(path):
            cause = "is named like a file of secrets, and would be stored with the run"
            mend = "Pass secrets as environment variables. If the file has none, rename it."
        else:
            return
        raise InputError(f"{path.name} {cause}.", where=str(path), mend=mend)

    def _fill(self, folder: Path) -> None:
        if folder in self._seen:
            return
        self._seen.add(folder)
        entries = [entry for entry in self._entries(folder) if entry not in self._seen]
        for entry in sorted(entries, key=_code_and_small_first):
            if entry in self._entered:
                self._fill(entry)
            else:
                self._add(entry)

    def _add(self, entry: Path) -> None:
        """Copies the whole of it, or else links to it."""
        paths, size = [], 0
        for path in self._walk(entry, (entry.parent.resolve(),)):
            paths.append(path)
            size += _size(path)
            if self.bytes + size > MAX_BYTES or len(self.copies) + len(paths) > MAX_FILES:
                self.links.append(entry)
                return
        for path in paths:
            if self._secret_in(path):
                self._withheld.append(path)
            else:
                self.copies.append(path)
                self.bytes += _size(path)

    def _walk(self, path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if is_secret_like(path):
            self._withheld.append(path)
        elif not os.access(path, os.R_OK | (os.X_OK if _is_folder(path) else 0)):
            self._unreadable.append(path)
        elif path.is_file():
            yield path
        elif not path.is_dir() or any(one.is_relative_to(path.resolve()) for one in above):
            self._unreadable.append(path)
        elif all(entry.name.startswith(".") for entry in path.iterdir()):
            yield path
        else:
            for entry in self._entries(path):
                yield from self._walk(entry, (*above, path.resolve()))

    def _entries(self, folder: Path) -> Iterator[Path]:
        for entry in sorted(folder.glob("*")):
            if not (is_left_out(entry) or (_is_folder(entry) and entry.resolve() in self._runs)):
                yield entry

    def _secret_in(self, path: Path) -> str | None:
        content = path.read_bytes() if self._secrets and path.is_file() else b""
        return next((name for value, name in self._secrets.items() if value in content), None)


def read_from_outside(paths: Iterable[Path]) -> Iterator[str]:
    if names := listed(map(str, paths)):
        yield (
            f"Not frozen, because the code reads it from outside the run's copy: {names}. "
            "Keep it in the environment's folder, and find it from Path(__file__).parent."
        )


def listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = f" and {len(ordered) - _SHOWN:,} more" if len(ordered) > _SHOWN else ""
    return ", ".join(ordered[:_SHOWN]) + more


def is_code(path: Path) -> bool:
    return path.suffix == ".py"


def is_left_out(entry: Path) -> bool:
    """Whether it is hidden or generated, and so no part of an environment."""
    is_marked = _is_folder(entry) and any(os.path.lexists(entry / mark) for mark in _MARKS)
    return is_marked or entry.name.startswith(".") or entry.name in _GENERATED


def is_secret_like(path: Path) -> bool:
    return _is_secret_name(path.name) or _is_secret_name(Path(os.path.realpath(path)).name)


def _is_secret_name(name: str) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in _SECRET_LIKE)


def _code_and_small_first(path: Path) -> tuple[bool, bool, int, Path]:
    return not is_code(path), _is_folder(path), _size(path), path


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (false, not an error, where it is not permitted)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size if path.is_file() else 0
    except OSError:
        return 0
