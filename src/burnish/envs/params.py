"""Checks the params that a config passes to an environment."""

from collections.abc import Collection, Mapping
from typing import Any

from burnish.errors import InputError, shorten, suggest

DATA_PARAMS = ("system", "input", "output")


class UnknownParam(InputError):
    """Its own class, so that the checker can report it as a finding."""


class UnreadParam(str):
    """A warning of a param that seems to do nothing, which the checker reports by name."""


def check_params(params: Mapping[str, Any], accepted: Collection[str]) -> None:
    for name in params:
        if name not in accepted:
            raise unknown_param(name, accepted)


def unknown_param(name: str, accepted: Collection[str]) -> UnknownParam:
    return UnknownParam(
        f"The environment has no param {shorten(name)!r}.",
        key=f"environment.params.{name}",
        mend=suggest(name, accepted) if accepted else "It takes none.",
    )


def check_text_params(params: Mapping[str, Any], accepted: Collection[str]) -> None:
    check_params(params, accepted)
    for name, value in params.items():
        if not isinstance(value, str):
            raise InputError(
                f"The param {name!r} cannot be {shorten(repr(value))}.",
                key=f"environment.params.{name}",
                mend="It should be text, in quotes.",
            )
