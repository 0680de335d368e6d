"""Ids such as `team:ada/bookings@3f2a91c0d4e7`, which a team server lays out beside a config."""

import json
import re
from contextlib import suppress
from pathlib import Path

from burnish.errors import InputError, shorten
from burnish.invocation import command

TEAM = "team:"
FOLDER = ".published"
INDEX_FILE = f"{FOLDER}/ids.json"  # each id as it was written, with its path from the config


def published_name(id_: str) -> str | None:
    """None for any other kind of id."""
    found = re.fullmatch(rf"(?:harbor:)?{TEAM}(?:[^/]*/)?([^@]+)(?:@.*)?", id_)
    return found[1] if found else None


def published_place(id_: str, root: Path) -> Path:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return Path(root, json.loads((root / INDEX_FILE).read_bytes())[id_])
    raise InputError(
        f"{shorten(id_)!r} is on a team server, and this command runs here.",
        key="environment.id",
        mend=f"Fetch it with `{command('env', 'pull', shorten(id_))}`, and name that folder.",
    )
