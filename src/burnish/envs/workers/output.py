"""What a worker writes besides its messages: prints, and its stack when it is in trouble."""

import codecs
import os
import re
import selectors
import socket
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from typing import IO

from burnish.errors import user_frames
from burnish.redaction import redact

_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_LONGEST_LINE, _LONGEST_SECRET = 2**16, 2**13


def relay_output(pipe: int, resources: ExitStack) -> None:
    """Through sys.stderr, what a worker prints reaches a notebook, and spares the live panel.

    It has a thread, or the worker would stall on a full pipe while an update holds the event loop.
    """
    stopping, stop = map(resources.enter_context, socket.socketpair())
    thread = threading.Thread(target=_relay, args=(pipe, stopping), daemon=True)
    thread.start()
    resources.callback(thread.join)
    resources.callback(stop.shutdown, socket.SHUT_WR)  # the worker's children may keep the pipe


def _relay(pipe: int, stopping: socket.socket) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pending = ""  # the start of a line, which may end in half of a secret
    ready: list[object] = []
    with selectors.PollSelector() as selector:
        for source in (pipe, stopping.fileno()):
            selector.register(source, selectors.EVENT_READ)
        while stopping.fileno() not in ready:
            ready = [key.fd for key, _ in selector.select()]
            if pipe not in ready or not (data := os.read(pipe, 2**16)):
                break
            text = redact(pending + decoder.decode(data))
            cut = max(text.rfind("\n"), text.rfind("\r")) + 1
            if len(text) - cut > _LONGEST_LINE:
                cut = len(text) - _LONGEST_SECRET
            _show(text[:cut])
            pending = text[cut:]
    _show(pending)


def _show(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text)


def dumped_stack(file: IO[bytes]) -> str:
    """Of the thread that faulthandler wrote last: the one that crashed, or else the main one."""
    file.seek(0)
    thread = file.read().decode(errors="replace").rpartition("most recent call first")[2]
    found = reversed(_DUMPED_FRAME.findall(thread))
    return user_frames(
        [traceback.FrameSummary(path, int(line), name) for path, line, name in found]
    )
