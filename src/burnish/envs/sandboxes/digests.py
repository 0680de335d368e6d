"""A folder's identity: its names, contents, links and which files are executable."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from burnish.envs.sandboxes.protocol import BadEnvironment

MAX_BYTES, MAX_FILES = 2**30, 50_000


def entries_of(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """In a fixed order, and without following links."""
    waiting, files, size = [folder], 0, 0
    while waiting:
        for path in sorted(waiting.pop().iterdir()):
            if path.name == ".git" and path.parent == folder:
                continue
            found = path.lstat()
            files, size = files + 1, size + found.st_size
            if files > MAX_FILES or size > MAX_BYTES:
                raise BadEnvironment(
                    f"The folder is over the limit of 1 GB and {MAX_FILES:,} files.",
                    where=str(folder),
                    mend="Put the large files in an image.",
                )
            if stat.S_ISDIR(found.st_mode):
                waiting.append(path)
            yield path, found


def folder_digest(folder: Path) -> str:
    """The files are read again only if one has changed its size or time."""
    try:
        entries = list(entries_of(folder))
        stamp = hash(tuple((p, s.st_mode, s.st_size, s.st_ctime_ns) for p, s in entries))
        if (known := _known.get(folder)) is None or known[0] != stamp:
            known = _known[folder] = stamp, _read(folder, entries)
    except OSError as error:
        cause = f"Cannot read {error.filename}: {error.strerror}."
        raise BadEnvironment(cause, mend="Check its path and permissions.") from None
    return known[1]


_known: dict[Path, tuple[int, str]] = {}


def _read(folder: Path, entries: list[tuple[Path, os.stat_result]]) -> str:
    digest = hashlib.sha256()
    for path, found in entries:
        if stat.S_ISREG(found.st_mode):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
            what = f"{'program' if found.st_mode & stat.S_IXUSR else 'file'} {content}"
        elif stat.S_ISLNK(found.st_mode):
            what = f"link {path.readlink()}"
        elif stat.S_ISDIR(found.st_mode):
            what = "folder"
        else:
            raise BadEnvironment(f"{path} is not a file, a folder or a link.", mend="Remove it.")
        digest.update(os.fsencode(f"{path.relative_to(folder)}\0{what}\0"))
    return digest.hexdigest()
