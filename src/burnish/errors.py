"""Errors meant for people: each names the cause, the place and the mend."""

import difflib
import os
import traceback
from collections.abc import Iterable
from pathlib import Path

from burnish.redaction import redact

_ASYNCIO = Path(traceback.__file__).with_name("asyncio")
_NOT_THEIRS = (f"{Path(__file__).parent}{os.sep}", f"{_ASYNCIO}{os.sep}", "<frozen", "<string>")
_TRACEBACK_FRAMES = 8


class BurnishError(Exception):
    """Base of the errors that Burnish raises on purpose."""

    exit_status = 1

    def __init__(
        self, cause: str, *, mend: str = "", where: str = "", key: str = "", detail: str = ""
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.mend = mend
        self.where = where
        self.key = key  # the config key at fault; whoever read the config turns it into `where`
        self.detail = detail

    def __str__(self) -> str:
        lines = [self.cause]
        if place := self.where or self.key:
            lines.append(f"  in:  {place}")
        if self.mend:
            lines.append(f"  fix: {self.mend}")
        if self.detail:
            lines += ["", self.detail.rstrip()]
        return "\n".join(lines)


class InputError(BurnishError):
    """Bad usage, config or data. Nothing was trained."""

    exit_status = 2


class EmptyPrompt(InputError):
    """Its own class, so that the checker can report it by name."""


class RunError(BurnishError):
    """A run started and did not end with a usable adapter."""


class Unscored(Exception):
    """Ends an episode without a score. Its text is the whole reason: no traceback is shown."""


def suggest(word: str, options: Iterable[str]) -> str:
    """The mend for a name that is not among the options."""
    options = sorted(options)
    nearest = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of: {', '.join(options)}."


def shorten(value: object, limit: int = 80) -> str:
    """One line of at most `limit` characters, so that a huge value cannot flood a message."""
    text = " ".join(redact(str(value)[: 20 * limit]).split())  # half a secret would not be known
    return text if len(text) <= limit else text[: limit - 1] + "…"


def user_traceback(error: BaseException) -> str:
    """The traceback of an error in the user's code, without the frames that called that code."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link:
        link.stack, link = _theirs(link.stack), link.__cause__ or link.__context__
    return str(redact("".join(report.format())))[-4000:]


def user_frames(stack: Iterable[traceback.FrameSummary]) -> str:
    """Where the user's code was when it was stopped."""
    frames = _theirs(stack).format()
    return "".join(["It was here (most recent call last):\n", *frames]) if frames else ""


def _theirs(stack: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    """Their own first frames say the most, even where a library's go on for long."""
    frames = [frame for frame in stack if not frame.filename.startswith(_NOT_THEIRS)]
    half = _TRACEBACK_FRAMES // 2
    return traceback.StackSummary.from_list(frames[:half] + frames[half:][-half:])
