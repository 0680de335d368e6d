"""How the user started Burnish, so that a hint names a command that will work for them."""

import shlex
import shutil
import sys
from pathlib import Path

_as_told: list[str] = []


def command(*arguments: object) -> str:
    return shlex.join([*(_as_told or _executable()), *map(str, arguments)])


def hint_for_another_machine() -> None:
    """A server's job speaks to someone whose Burnish is elsewhere."""
    _as_told[:] = ["burnish"]


def hint_with(option: str) -> None:
    _as_told[:] = [*_executable(), option]


def from_here(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _executable() -> list[str]:
    main = sys.modules["__main__"]
    if getattr(main.__spec__, "name", None) == "burnish.__main__":
        return [_as_typed(sys.orig_argv[0]), "-m", "burnish"]
    if hasattr(main, "main") and getattr(main.main, "__module__", None) == "burnish.cli.main":
        return [_as_typed(sys.argv[0])]
    script = Path(sys.executable).with_name("burnish")  # from Python, whose shell may not have it
    if script.exists():
        return [_as_typed(str(from_here(script)))]
    return [_as_typed(sys.executable), "-m", "burnish"]


def _as_typed(path: str) -> str:
    """A shell passes on the whole path of a command that it found by name."""
    name = Path(path).name
    return name if shutil.which(name) == path else path
