"""Chooses the files of this machine that go to the server, as a run's own copy would."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from burnish.client.bundle import MAX_FILES, Bundle, File
from burnish.config.text import unreadable
from burnish.envs.frozen.snapshot import is_code, is_left_out, is_secret_like, listed
from burnish.envs.harbor import task_file
from burnish.envs.user_code import CODE_FILE
from burnish.errors import InputError
from burnish.redaction import secrets
from burnish.runs.folder import runs_root
from burnish.training.progress import size

_CHUNK_BYTES = 2**20


class TooLarge(InputError):
    pass


@dataclass
class Parcel:
    """Files by their absolute paths, each with its content or the file that has it."""

    files: dict[Path, File] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)
    sources: dict[str, Path | bytes] = field(default_factory=dict)  # by digest

    def add(self, other: "Parcel") -> None:
        self.files |= other.files
        self.folders |= other.folders
        self.sources |= other.sources

    def put(self, path: Path, content: bytes) -> None:
        self.files[path] = File(sha256=(digest := hashlib.sha256(content).hexdigest()))
        self.sources[digest] = content

    def bundle(self, name_of: Mapping[Path, str], entry: Path | None) -> Bundle:
        return Bundle(
            files={name_of[path]: file for path, file in sorted(self.files.items())},
            folders=sorted(name_of[path] for path in self.folders if name_of[path] != "."),
            entry=name_of[entry] if entry else None,
        )

    def names(self, root: Path, top: str = "") -> dict[Path, str]:
        paths = (*self.files, *self.folders)
        return {path: str(top / path.relative_to(root)) for path in paths}


class Packer:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._secrets = {os.fsencode(value): name for value, name in secrets().items()}
        self._withheld: list[str] = []
        self._skipped: list[str] = []
        self._linked: list[str] = []

    def pack(self, path: Path, has_tasks: bool = False) -> Parcel:
        """Harbor's tasks are taken whole. The size is known before anything is read."""
        found, total = [], 0
        try:
            for one, is_needed in self._walk(path, (), has_tasks, is_whole=not path.is_dir()):
                found.append((one, is_needed))
                total += one.stat().st_size if one.is_file() else 0
                if total > self._max_bytes or len(found) > MAX_FILES:
                    raise self._too_large(path)
            parcel = Parcel()
            for one, is_needed in found:
                self._add(one, is_needed, parcel)
        except OSError as error:
            raise unreadable(Path(error.filename or path), "local", error) from None
        return parcel

    def warnings(self) -> Iterator[str]:
        if self._withheld:
            yield f"Not sent, as likely to hold a secret: {listed(self._withheld)}."
        if self._skipped:
            yield f"Not sent, as neither a file nor a folder, or a loop: {listed(self._skipped)}."
        if self._linked:
            yield f"Sent without the files beside it, as a link's target: {listed(self._linked)}."

    def _walk(
        self, path: Path, above: tuple[Path, ...], has_tasks: bool, is_whole: bool
    ) -> Iterator[tuple[Path, bool]]:
        """Files and empty folders, each with whether nothing of it may be left out."""
        if not _is_text(path.name):
            raise InputError("A file's name is not UTF-8.", where=str(path), mend="Rename it.")
        if is_whole and above and path.is_symlink():
            mend = "Replace it with a copy, or keep the tasks in git or on the server."
            raise InputError("A link within a task cannot be sent.", where=str(path), mend=mend)
        if above and not is_whole and is_secret_like(path):
            self._withheld.append(path.name)
        elif path.is_file():
            yield path, is_whole or is_code(path)
        elif not path.is_dir() or any(one.is_relative_to(path.resolve()) for one in above):
            self._skipped.append(path.name)
        else:
            is_whole = is_whole or (has_tasks and (path / task_file.NAME).is_file())
            entries = [one for one in sorted(path.iterdir()) if is_whole or _is_wanted(one)]
            if not entries:
                yield path, False
            for entry in entries:
                yield from self._walk(entry, (*above, path.resolve()), has_tasks, is_whole)

    def _add(self, path: Path, is_needed: bool, parcel: Parcel) -> None:
        if path.is_dir():
            return parcel.folders.add(path)
        digest, secret = self._read(path)
        if secret and is_needed:
            raise InputError(
                f"{path.name} holds the value of {secret}, which the whole team could read.",
                where=str(path),
                mend="Take it out, and list the variable in environment.secrets.",
            )
        if secret:
            return self._withheld.append(path.name)
        if path.name == CODE_FILE and path.resolve().parent != path.parent.resolve():
            self._linked.append(str(path.resolve()))  # a local run imports from that folder
        parcel.files[path] = File(sha256=digest, executable=bool(path.stat().st_mode & 0o100))
        parcel.sources[digest] = path
        return None

    def _read(self, path: Path) -> tuple[str, str | None]:
        """Its digest, and the name of any secret in it."""
        digest, tail, overlap = hashlib.sha256(), b"", max(map(len, self._secrets), default=1)
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                tail = tail[-overlap:] + chunk
                for name in (name for value, name in self._secrets.items() if value in tail):
                    return "", name
        return digest.hexdigest(), None

    def _too_large(self, path: Path) -> TooLarge:
        return TooLarge(
            f"The server takes {size(self._max_bytes)} and {MAX_FILES:,} files at a time, and "
            "this has more.",
            where=str(path),
            mend="Keep in it only what the environment needs. Or put it on the server, and give "
            "its absolute path there.",
        )


def _is_wanted(entry: Path) -> bool:
    return not (is_left_out(entry) or os.path.realpath(entry) == os.path.realpath(runs_root()))


def _is_text(name: str) -> bool:
    return name == name.encode(errors="replace").decode()
