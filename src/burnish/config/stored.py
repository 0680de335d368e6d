"""Reads a config that a run stored. A key that is ever renamed gets its migration here."""

from typing import Any

from pydantic import ValidationError

from burnish.config.schema import Config
from burnish.errors import InputError, shorten
from burnish.redaction import protect


def stored_config(settings: Any) -> Config:
    """A setting that is not understood is refused, since it may change what is trained."""
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        key = shorten(".".join(map(str, error.errors()[0]["loc"])) or "config")
        raise InputError(
            f"This version of Burnish does not understand the run's {key}.",
            where="the run's run.json",
            mend="If a newer Burnish made the run, upgrade. If the file was edited, undo that.",
        ) from None
    protect(config.secrets)
    return config
