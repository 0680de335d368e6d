"""Imports a user's environment.py, with its sibling modules."""

import hashlib
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from burnish.errors import BurnishError, InputError, shorten, user_traceback

CODE_FILE = "environment.py"
_MODULE = "burnish_environment"
_on_path: list[str] = []
_siblings: list[str] = []


@contextmanager
def blaming(path: Path | str, doing: str) -> Iterator[None]:
    """Reports what the user's code raises as their error, with their traceback."""
    try:
        yield
    except BurnishError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{doing} raised {type(error).__name__}: {shorten(error)}",
            where=str(path),
            mend="Correct the code shown below.",
            detail=user_traceback(error),
        ) from None


def import_environment(path: Path) -> ModuleType:
    """Reads the file afresh every time, so that a notebook sees edits."""
    _forget_last_import()
    folder = path.resolve().parent
    sys.path.insert(0, str(folder))
    _on_path.append(str(folder))
    importlib.invalidate_caches()
    known = {name.partition(".")[0] for name in sys.modules}
    _siblings.extend({entry.stem for entry in folder.iterdir()} - known)
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(folder / path.name)
    with blaming(path, f"Importing {path.name}"):
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module


def code_digest(path: Path) -> str:
    """Of the environment that was imported last, with the siblings that it has imported."""
    digest = hashlib.sha256(path.read_bytes())
    for _, file in sorted(_imported_siblings().items()):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _imported_siblings() -> dict[str, Path]:
    files = {
        name: str(getattr(module, "__file__", ""))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _siblings
    }
    return {name: Path(file) for name, file in files.items() if file.startswith(tuple(_on_path))}


def _forget_last_import() -> None:
    for name in _imported_siblings():
        del sys.modules[name]
    for folder in _on_path:
        with suppress(ValueError):
            sys.path.remove(folder)
    _on_path.clear()
    _siblings.clear()
