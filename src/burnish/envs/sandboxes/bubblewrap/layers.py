"""Images as folders in the cache: the bare one, and those that are built on it."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from burnish.caching import cache_folder
from burnish.envs.sandboxes.bubblewrap.layout import PRELOAD, RESOLVER, TOOLS, shared_with_host
from burnish.envs.sandboxes.bubblewrap.machine import Machine
from burnish.envs.sandboxes.bubblewrap.shell_server import ORDERS
from burnish.envs.sandboxes.protocol import SandboxError
from burnish.envs.sandboxes.shell import SYSTEM_PATH

_VERSION = 1  # of the way in which images are built
_ABANDONED_SECONDS = 24 * 3600
_SETTINGS_FILE, _FILES = "image.json", "files"
_FOLDERS = (
    *("dev", "home", "media", "mnt", "opt", "proc", "root", "run", "srv", "tmp"),
    *("var/cache", "var/lib", "var/log", "var/tmp"),
)
_LOCAL_FOLDERS = ("src", "local/bin", "local/etc", "local/lib", "local/sbin", "local/share")
_TEXTS = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/profile": "",
    PRELOAD: "",
    RESOLVER: "",
}
_STAND_IN = "installers.sh"
_STAND_IN_TEXT = Path(__file__).with_name(_STAND_IN).read_text()
_INSTALLERS = ("apt-get", "apt", "apk", "dnf", "yum", "microdnf", "pip", "pip3", "python")
_VARIABLES = {
    "PATH": f"{TOOLS}:{SYSTEM_PATH}",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "TAR_OPTIONS": "--no-same-owner",
}


@dataclass(frozen=True)
class Settings:
    variables: dict[str, str]
    workdir: str
    own_local: bool = False  # whether /usr/local is the image's, or the host's


@dataclass(frozen=True)
class Layer:
    files: Path
    settings: Settings

    @classmethod
    def stored(cls, key: str) -> "Layer | None":
        folder = cache_folder("images") / key
        with suppress(OSError, ValueError, TypeError):
            return cls(
                folder / _FILES, Settings(**json.loads((folder / _SETTINGS_FILE).read_text()))
            )
        return None


def key_of(machine: Machine, *parts: str) -> str:
    return hashlib.sha256(repr([_basis(), machine.user, *parts]).encode()).hexdigest()[:32]


@contextmanager
def making(key: str) -> Iterator[Path]:
    """A folder to fill, and to `seal`. Of processes that race to make it, the first wins."""
    shelf = cache_folder("images")
    try:
        (partial := shelf / "partial").mkdir(parents=True, exist_ok=True)
        _sweep(partial)
        with tempfile.TemporaryDirectory(dir=partial) as scratch:
            (files := Path(scratch, "image", _FILES)).mkdir(parents=True)
            files.parent.chmod(0o700)  # a build may have left a setuid file
            yield files
            if not Layer.stored(key):
                shutil.rmtree(shelf / key, ignore_errors=True)
                with suppress(OSError):
                    files.parent.rename(shelf / key)
    except OSError as error:
        raise SandboxError(
            f"Cannot keep the sandbox's image in {shelf}: {error.strerror}.",
            mend="Free some space there, or set XDG_CACHE_HOME to another folder.",
        ) from None


def _sweep(partial: Path) -> None:
    """Removes what killed builds have left."""
    for folder in partial.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


def seal(files: Path, settings: Settings) -> None:
    files.with_name(_SETTINGS_FILE).write_text(json.dumps(asdict(settings)))


def made(key: str) -> Layer:
    if layer := Layer.stored(key):
        return layer
    folder = cache_folder("images") / key
    raise SandboxError("The sandbox's image is damaged.", where=str(folder), mend="Remove it.")


def bare(machine: Machine) -> Layer:
    """Little more than the places where the host's system folders are mounted."""
    key = key_of(machine)
    if not Layer.stored(key):
        with making(key) as files:
            _fill(files, machine.user)
            seal(files, Settings(_VARIABLES, "/"))
    return made(key)


def _fill(files: Path, owner: int | None) -> None:
    shared = shared_with_host()
    folders = [*_FOLDERS, *(f"usr/{name}" for name in _LOCAL_FOLDERS), TOOLS, ORDERS, "etc"]
    for name in (*folders, *filter(os.path.isdir, shared)):
        (files / name.lstrip("/")).mkdir(parents=True, exist_ok=True)
    texts = _TEXTS | dict.fromkeys(filter(os.path.isfile, shared), "")
    for name, text in texts.items():
        (file := files / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    tools = files / TOOLS.lstrip("/")
    (tools / _STAND_IN).write_text(_STAND_IN_TEXT)
    for name in _INSTALLERS:
        (tools / name).symlink_to(_STAND_IN)
    for path in (files, *files.rglob("*")):
        is_run = path.is_dir() or path.parent == tools
        path.chmod(0o1777 if path.name == "tmp" else 0o755 if is_run else 0o644)
        if owner:
            os.lchown(path, owner, owner)


@cache
def _basis() -> list[object]:
    """Machines that share a cache may have different system folders."""
    return [_VERSION, shared_with_host(), _STAND_IN_TEXT]
