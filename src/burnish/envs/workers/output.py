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

_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def relay_output(pipe: int, resources: ExitStack) -> None:
    """Through sys.stderr, what a worker prints reaches a notebook, and spares the live panel."""
    loop, decoder = asyncio.get_running_loop(), codecs.getincrementaldecoder("utf-8")("replace")

    def relay() -> None:
        with suppress(OSError, UnicodeError):
            if data := os.read(pipe, 2**16):
                sys.stderr.write(decoder.decode(data))
            else:
                loop.remove_reader(pipe)

    os.set_blocking(pipe, False)
    loop.add_reader(pipe, relay)
    resources.callback(loop.remove_reader, pipe)
    resources.callback(relay)


def dumped_stack(file: IO[bytes]) -> str:
    """Of the thread that faulthandler wrote last: the one that crashed, or else the main one."""
    file.seek(0)
    thread = file.read().decode(errors="replace").rpartition("most recent call first")[2]
    found = reversed(_DUMPED_FRAME.findall(thread))
    return user_frames(
        [traceback.FrameSummary(path, int(line), name) for path, line, name in found]
    )
