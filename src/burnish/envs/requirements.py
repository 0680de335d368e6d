"""Checks that the packages and secrets that an environment lists are there, before a run."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from burnish.envs.git_address import has_credentials
from burnish.errors import InputError, shorten
from burnish.redaction import protect

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def check_requirements(pip: Sequence[str], secrets: Sequence[str]) -> None:
    """Reports all that is lacking at once. It installs nothing, and never shows a secret."""
    protect(secrets)
    unmet = {line: why for line in pip if (why := next(_shortfalls(_parsed(line)), None))}
    unset = [name for name in dict.fromkeys(secrets) if not os.environ.get(_variable(name))]
    if not unmet and not unset:
        return
    causes = [*unmet.values(), *(f"the secret {name} is not set" for name in unset)]
    commands = [f"pip install {shlex.join(unmet)}"] if unmet else []
    commands += ["export " + " ".join(f"{name}=…" for name in unset)] if unset else []
    raise InputError(
        "\n    ".join(["The environment needs what this machine lacks:", *causes]),
        key="environment.pip" if unmet else "environment.secrets",
        mend="Run " + ", and ".join(f"`{command}`" for command in commands) + ".",
    )


def _parsed(line: str) -> Requirement:
    if has_credentials(line):
        raise InputError(
            "A requirement's URL holds a password or token, which would be stored with the run.",
            key="environment.pip",
            mend="Install the package yourself, and list only its name.",
        )
    try:
        return Requirement(line)
    except InvalidRequirement:
        raise InputError(
            f"{shorten(line)!r} is not a requirement that can be checked.",
            key="environment.pip",
            mend='Write one package in each entry: "name", "name>=1.2" or "name @ URL".',
        ) from None


def _shortfalls(wanted: Requirement, extra: str = "") -> Iterator[str]:
    if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
        return
    try:
        installed = metadata.distribution(wanted.name)
    except metadata.PackageNotFoundError:
        yield f"{wanted.name} is not installed"
        return
    if not wanted.specifier.contains(installed.version, prereleases=True):
        yield f"{wanted.name} is {installed.version}, not {wanted.specifier}"
    # One level of extras is enough to notice that one was never installed.
    for name in () if extra else sorted(wanted.extras):
        for line in installed.requires or ():
            for why in _shortfalls(Requirement(line), name):
                yield f"{wanted.name}[{name}] is incomplete: {why}"


def _variable(name: str) -> str:
    if not _VARIABLE.fullmatch(name):  # it may be the secret itself, so it is not repeated
        raise InputError(
            "An entry of secrets is not the name of an environment variable.",
            key="environment.secrets",
            mend='List names only, such as "JUDGE_API_KEY", and export their values in your shell.',
        )
    return name
