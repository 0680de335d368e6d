"""What goes wrong while an environment loads, as findings."""

from collections.abc import Iterator

from burnish.checker.findings import Finding
from burnish.envs.loaded import Contents
from burnish.envs.params import UnknownParam, UnreadParam
from burnish.errors import EmptyPrompt, InputError
from burnish.messages import MalformedMessage

_CHECKS = {
    UnknownParam: "unknown-param",
    MalformedMessage: "malformed-message",
    EmptyPrompt: "empty-prompt",
}


def finding_for(error: InputError) -> Finding:
    return Finding(
        check=_CHECKS.get(type(error), "crash" if error.detail else "bad-data"),
        severity="fail",
        message=error.cause,
        mend=error.mend,
        task=error.where or None,
        detail=error.detail,
    )


def find_unread_params(contents: Contents) -> Iterator[Finding]:
    """The loader's other warnings are passed on as they are."""
    for warning in contents.warnings:
        if isinstance(warning, UnreadParam):
            mend = "Correct its name, or remove it."
            yield Finding(check="unknown-param", severity="warn", message=warning, mend=mend)
        else:
            yield Finding(check="note", severity="info", message=warning)
