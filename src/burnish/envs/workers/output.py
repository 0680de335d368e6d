"""What a worker writes besides its messages: prints, and its stack when it is in trouble."""

import asyncio
import codecs
import os
import re
import sys
import traceback
from contextlib import ExitStack, suppress
from typing import IO

from burnish.errors import user_frames
from burnish.redaction import redact

_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_LONGEST_LINE, _LONGEST_SECRET = 2**16, 2**13


def relay_output(pipe: int, resources: ExitStack) -> None:
    """Through sys.stderr, what a worker prints reaches a notebook, and spares the live panel."""
    loop, decoder = asyncio.get_running_loop(), codecs.getincrementaldecoder("utf-8")("replace")
    pending = ""  # the start of a line, which may end in half of a secret

    def show(text: str) -> None:
        with suppress(OSError, UnicodeError):
            sys.stderr.write(text)

    def relay() -> None:
        nonlocal pending
        with suppress(OSError):
            if not (data := os.read(pipe, 2**16)):
                loop.remove_reader(pipe)
            text = redact(pending + decoder.decode(data))
            cut = max(text.rfind("\n"), text.rfind("\r")) + 1
            if len(text) - cut > _LONGEST_LINE:
                cut = len(text) - _LONGEST_SECRET
            show(text[:cut])
            pending = text[cut:]

    os.set_blocking(pipe, False)
    loop.add_reader(pipe, relay)
    resources.callback(loop.remove_reader, pipe)
    resources.callback(lambda: show(pending))
    resources.callback(relay)


def dumped_stack(file: IO[bytes]) -> str:
    """Of the thread that faulthandler wrote last: the one that crashed, or else the main one."""
    file.seek(0)
    thread = file.read().decode(errors="replace").rpartition("most recent call first")[2]
    found = reversed(_DUMPED_FRAME.findall(thread))
    return user_frames(
        [traceback.FrameSummary(path, int(line), name) for path, line, name in found]
    )
