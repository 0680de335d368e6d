"""Checks that Modal knows the user, and has the volume and the secrets that a run needs."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

from burnish.config.launcher import LauncherConfig
from burnish.config.schema import Config
from burnish.envs.sandboxes.modal import modal_sdk
from burnish.errors import InputError, shorten
from burnish.launch.modal.service import Absent, ask
from burnish.runs.folder import Record

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def check_names(settings: LauncherConfig) -> None:
    """A bad one is not shown, since it may be a secret's value."""
    for key, names in (("volume", [settings.volume]), ("secrets", settings.secrets)):
        if not all(map(_NAME.fullmatch, names)):
            raise InputError(
                f"launcher.{key} has a name that Modal does not allow.",
                key=f"launcher.{key}",
                mend="Use up to 64 letters, digits, dots, dashes and underscores.",
            )


def check_sdk() -> None:
    """One that was installed for other work may be too old to find an app by its id."""
    wanted = map(Requirement, metadata.requires("burnish") or ())
    allowed = next(one.specifier for one in wanted if one.name == "modal")
    if not allowed.contains(found := modal_sdk().__version__, prereleases=True):
        cause = f"The modal launcher needs modal{allowed}, and this machine has {found}."
        raise InputError(cause, key="launcher.kind", mend="Run `pip install 'burnish[modal]'`.")


def whereabouts() -> Record:
    async def look() -> Record:
        workspace = await modal_sdk().Workspace.from_context().hydrate.aio()
        environment = await modal_sdk().Environment.from_context().hydrate.aio()
        return {"workspace": workspace.name, "environment": environment.name}

    return ask("find your workspace and environment", look)


def provide_volume(name: str) -> None:
    volume = modal_sdk().Volume.from_name(name, create_if_missing=True)
    ask(f"provide the volume {name}", volume.hydrate.aio)


def check_secrets(config: Config) -> None:
    """Only names are ever read."""
    names = config.launcher.secrets
    for name in names:
        try:
            ask("find a secret", modal_sdk().Secret.from_name(name).hydrate.aio)
        except Absent:
            raise InputError(
                f"Modal has no secret called {shorten(name)!r} in this environment.",
                key="launcher.secrets",
                mend="`modal secret list` shows those that it has, "
                "and `modal secret create NAME VARIABLE=…` makes one.",
            ) from None
    needed = needed_variables(config) | dict.fromkeys(
        _hub_tokens(config), "a gated or private model"
    )
    if lacking := [one for one in needed if not any(_sets(name, one) for name in names)]:
        causes = [f"{variable}, for {needed[variable]}" for variable in lacking]
        values = " ".join(f"{variable}=…" for variable in lacking)
        raise InputError(
            "\n    ".join(["No secret in launcher.secrets sets what the run needs:", *causes]),
            key="launcher.secrets",
            mend=f"Run `modal secret create NAME {values}`, and list NAME there. "
            "Your shell's variables are not sent to Modal.",
        )


def needed_variables(config: Config) -> dict[str, str]:
    """Each with what needs it. A server needs its key there if it has one here."""
    return config.needed_variables({name for name, value in os.environ.items() if value})


def _sets(name: str, variable: str) -> bool:
    sdk = modal_sdk()

    async def look() -> Any:
        try:
            return await sdk.Secret.from_name(name, required_keys=[variable]).hydrate.aio()
        except (sdk.exception.NotFoundError, sdk.exception.InvalidError):
            return None

    return ask("look into a secret", look) is not None


def _hub_tokens(config: Config) -> Iterator[str]:
    """If the Hub serves a model only to this machine's token. The check stage finds any other."""
    import huggingface_hub as hub

    models = {config.model: config.revision, config.train.teacher_model or "": None}
    for model, revision in models.items():
        if _HUB_ID.fullmatch(model) and hub.get_token():
            url = hub.hf_hub_url(model, "config.json", revision=revision)
            if _serves(url, token=False) is False and _serves(url, token=True):
                yield "HF_TOKEN"


def _serves(url: str, token: bool) -> bool | None:
    from huggingface_hub import errors, get_hf_file_metadata

    try:
        get_hf_file_metadata(url, token=token)
    except (errors.GatedRepoError, errors.RepositoryNotFoundError):
        return False
    except Exception:  # the Hub's client passes on its HTTP library's errors as they are
        return None
    return True
