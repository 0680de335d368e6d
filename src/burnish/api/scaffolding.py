"""`burnish.setup_environment`."""

import os
from pathlib import Path
from typing import Literal, get_args

from burnish.envs.scaffolds.files import scaffold
from burnish.envs.scaffolds.shell import shell_scaffold
from burnish.errors import InputError, shorten, suggest

Kind = Literal["single-turn", "multi-turn", "tools", "shell"]


def setup_environment(folder: str | os.PathLike[str], *, kind: Kind = "single-turn") -> list[Path]:
    """Write an environment to start from, with its data and configs. Returns the files.

    Raises:
        InputError: One of the files is already there, or the folder cannot be written.
    """
    if kind not in get_args(Kind):
        raise InputError(f"There is no kind {shorten(kind)!r}.", mend=suggest(kind, get_args(Kind)))
    texts = shell_scaffold() if kind == "shell" else scaffold(kind)
    files = {Path(folder) / name: text for name, text in texts.items()}
    if taken := [path for path in files if os.path.lexists(path)]:
        raise InputError(
            f"{taken[0]} already exists, so nothing was written.", mend="Choose another folder."
        )
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            if text.startswith("#!"):
                path.chmod(path.stat().st_mode | 0o111)
    except OSError as error:
        cause = f"Cannot write the environment: {error.strerror}."
        raise InputError(cause, where=str(folder), mend="Choose another folder.") from None
    return list(files)
