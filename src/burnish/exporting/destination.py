"""The folder that an export goes to: it appears whole or not at all, and replaces nothing."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from burnish.errors import BurnishError, InputError, shorten
from burnish.runs.files import staged
from burnish.training.progress import size

_SMALL_FILES_BYTES = 50_000_000


def checked_destination(to: str | os.PathLike[str]) -> Path:
    if not os.fspath(to):
        raise InputError("The folder's name is empty.", where="--to", mend="Name a new folder.")
    path = Path(os.path.realpath(os.path.expanduser(to)))  # noqa: PTH111 (never an error)
    try:
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise _taken(path)
        parent = _nearest(path.parent)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    if path.is_mount() or path == Path.cwd():
        cause = "An export takes its folder's place, and this one cannot be replaced."
        raise InputError(cause, where=str(path), mend="Name a new folder inside it.")
    if not parent.is_dir():
        raise _unwritable(path, f"{parent} is not a folder")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise _unwritable(path, f"{parent} is read-only")
    return path


def check_room(path: Path, weight_bytes: int) -> None:
    needed, free = weight_bytes + _SMALL_FILES_BYTES, shutil.disk_usage(_nearest(path)).free
    if needed > free:
        raise InputError(
            f"The export needs about {size(needed)}, and its disk has {size(free)} free.",
            where=str(path),
            mend="Free some space, or choose another folder or a narrower --dtype.",
        )


@contextmanager
def filling(path: Path) -> Iterator[Path]:
    try:
        with staged(path) as folder:
            yield folder
            if path.is_dir():  # it may have been made private
                shutil.copymode(path, folder)
    except (OSError, SafetensorError) as error:
        if getattr(error, "errno", None) in (errno.EEXIST, errno.ENOTEMPTY):
            raise _taken(path) from None
        raise BurnishError(
            f"Cannot write the export: {shorten(error, 200)}. Nothing of it is left.",
            where=str(path),
            mend="Free some disk space, or check the permissions. Then try again.",
        ) from None


def _nearest(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if one.exists())


def _taken(path: Path) -> InputError:
    return InputError(
        "There is already something where the export should go.",
        where=str(path),
        mend="Name a new or an empty folder. What is there has been left as it is.",
    )


def _unwritable(path: Path, reason: str | None) -> InputError:
    return InputError(f"Cannot export there: {reason}.", where=str(path), mend="Choose another.")
