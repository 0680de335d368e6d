"""Notes which of the user's files an environment imports and reads while it loads."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from burnish.envs.loaded import Usage

_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND
_IMPORT = re.compile(rb"^[ \t]*(?:from +(\w[\w.]*) +)?import +([\w., ]+)", re.MULTILINE)
_INSTALLED = ("site-packages", "dist-packages", "__pycache__", ".egg-info", ".dist-info")
_SYSTEM = ("/dev", "/etc", "/lib", "/proc", "/sys", "/usr/lib", "/usr/share", "/private/etc")


class Watcher:
    """One for a process, because an audit hook cannot be removed."""

    def __init__(self, target: Path) -> None:
        self._home = target.resolve().parent
        python = (sys.prefix, sys.base_prefix, sysconfig.get_path("stdlib"))
        places = {Path(__file__).parents[2], *map(Path, (*python, *_SYSTEM))}
        places |= {place.resolve() for place in places}
        # Python's prefix may be /usr, and the user's code in /usr/src.
        self._foreign = tuple(f"{one}/" for one in places if not self._home.is_relative_to(one))
        self._heard: set[str] = set()
        self._listening = True
        sys.addaudithook(self._hear)

    def stop(self) -> Usage:
        self._listening = False
        found = {path for path in self._heard if self._is_theirs(path)}
        modules = {name: _file_of(module) for name, module in list(sys.modules.items())}
        modules = {name: path for name, path in modules.items() if self._is_theirs(path)}
        modules |= self._imported_later([*found, *modules.values()])
        roots = {root for name, path in modules.items() for root in _import_root(name, Path(path))}
        return Usage(sorted({*found, *modules.values()}), sorted(roots))

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._listening:
            return
        with suppress(TypeError, ValueError, AttributeError, OSError):  # a descriptor, say
            if event == "exec":  # a module's source is not opened if its bytecode is cached
                self._heard.add(_absolute(arguments[0].co_filename))
            elif event in ("sqlite3.connect", "ctypes.dlopen") or (
                event == "open" and not arguments[2] & _WRITING
            ):
                self._heard.add(_absolute(arguments[0]))

    def _imported_later(self, waiting: list[str]) -> dict[str, str]:
        """Modules that an import within a function names, which may first run in an episode."""
        modules: dict[str, str] = {}
        for path in (path for path in waiting if path.endswith(".py")):
            for name, file in _named_in(Path(path)):
                if name not in sys.modules and name not in modules and self._is_theirs(file):
                    modules[name] = file
                    waiting.append(file)
        return modules

    def _is_theirs(self, path: str) -> bool:
        if path.startswith(self._foreign) or not os.path.isfile(path):  # noqa: PTH113 (no error)
            return False
        parts = Path(os.path.relpath(path, self._home)).parts
        if any(part.endswith(_INSTALLED) for part in parts):
            return False
        # What is hidden outside the folder is a library's cache or settings.
        hidden = any(part.startswith(".") for part in parts if part not in ("..", ".env"))
        return parts[0] != ".." or not hidden


def _named_in(code: Path) -> Iterator[tuple[str, str]]:
    """(module, a file that may be it), for each level of each import. Nothing is imported."""
    with suppress(OSError):
        for package, names in _IMPORT.findall(code.read_bytes()):
            for name in re.findall(rb"(?:^|,) *(\w[\w.]*)", names):
                top, *rest = b".".join(filter(None, (package, name))).decode().split(".")
                if not (spec := PathFinder.find_spec(top)):
                    continue
                yield top, _absolute(spec.origin or "")
                for folder in spec.submodule_search_locations or ():
                    for parts in (rest[: depth + 1] for depth in range(len(rest))):
                        for ending in (".py", "/__init__.py"):
                            yield ".".join([top, *parts]), _absolute(Path(folder, *parts)) + ending


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (a link is copied where it is)


def _file_of(module: Any) -> str:
    with suppress(AttributeError, KeyError, TypeError):  # getattr would wake a lazy module
        return _absolute(object.__getattribute__(module, "__dict__")["__file__"])
    return ""


def _import_root(name: str, path: Path) -> Iterator[str]:
    """The folder on sys.path that gave the module its name, unless the name was made up."""
    stem = path.name.partition(".")[0]
    parts = path.parent.parts if stem == "__init__" else (*path.parent.parts, stem)
    names = tuple(name.split("."))
    if parts[-len(names) :] == names:
        yield str(Path(*parts[: -len(names)]))
