"""Files cross a sandbox's wall as tar archives, and those that come out are not trusted."""

import io
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from burnish.envs.sandboxes.protocol import CopyError
from burnish.errors import shorten

MAX_BYTES, MAX_FILES = 256 * 2**20, 50_000
_LIMIT = f"A copy is limited to {MAX_BYTES // 2**20} MB and {MAX_FILES:,} files."


def pack(
    source: Path,
    top: str,
    mode: int | None = None,
    wanted: Callable[[Path], bool] = lambda _: True,
) -> bytes:
    """`source` is named `top` in it. Links stay links, so they cannot reach the host."""
    buffer, files = io.BytesIO(), 0
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        waiting = [(source, top)]
        while waiting:
            path, name = waiting.pop()
            if path.is_dir() and not path.is_symlink():
                waiting += [(one, f"{name}/{one.name}") for one in sorted(path.iterdir())]
            member = archive.gettarinfo(path, name)
            if name == "." or not wanted(path):  # the folder that it lands in keeps its own mode
                continue
            if not member or member.isdev():
                raise CopyError(f"{path} is not a file, a folder or a link.")
            if (files := files + 1) > MAX_FILES or buffer.tell() + member.size > MAX_BYTES:
                raise CopyError(_LIMIT, where=str(path))
            member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
            member.mode = member.mode & 0o777 if mode is None else mode
            if member.isfile():
                with path.open("rb") as file:
                    archive.addfile(member, file)
            else:
                archive.addfile(member)
    return buffer.getvalue()


def unpack(data: bytes, target: Path) -> None:
    """The archive's one file or folder becomes `target`."""
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            members = _checked(archive)
            target.parent.mkdir(parents=True, exist_ok=True)
            for member in members:
                _write(archive, member, target.joinpath(*PurePosixPath(member.name).parts[1:]))
    except (tarfile.TarError, OSError, ValueError) as error:
        raise CopyError(f"The copy failed: {shorten(error, 200)}", where=str(target)) from None


def too_large(source: str) -> CopyError:
    return CopyError(_LIMIT, where=source)


def _checked(archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    members, size = [], 0
    for member in archive:
        members.append(member)
        path, size = PurePosixPath(member.name), size + member.size
        if len(members) > MAX_FILES or size > MAX_BYTES:  # a sparse file can claim any size
            raise too_large(shorten(path))
        if path.is_absolute() or ".." in path.parts or not (member.isfile() or member.isdir()):
            raise CopyError(f"{shorten(path)} is not a plain file or folder, so none was copied.")
    return members


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if source := archive.extractfile(member):
        with path.open("xb") as file:
            shutil.copyfileobj(source, file)
        if member.mode & 0o100:
            path.chmod(path.stat().st_mode | 0o100)
    else:
        path.mkdir()
