"""Where Burnish keeps what belongs to this machine, and not to a run."""

import os
from pathlib import Path


def cache_folder(part: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "burnish", part).absolute()
