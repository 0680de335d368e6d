"""The prompt of `burnish chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from burnish.api.chatting import Chat
from burnish.display.text import write
from burnish.errors import InputError, shorten


def converse(chat: Chat) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        for message in chat.messages:
            write(f"system: {shorten(message['content'], 200)}", sys.stderr)
        write("/new starts a new conversation. Ctrl-D leaves.", sys.stderr)
    for line in _typed_lines() if interactive else sys.stdin:
        text = line.strip().encode(errors="replace").decode()
        if text == "/new":
            chat.reset()
        elif text:
            try:
                _answer(chat, text)
            except InputError as error:
                if not interactive:
                    raise
                write(f"error: {error}", sys.stderr)


def _answer(chat: Chat, text: str) -> None:
    reply = chat.send(text, on_text=lambda piece: write(piece, sys.stdout, end=""))
    write("", sys.stdout)
    if reply.finish_reason == "length":
        write("(cut off: see --max-tokens)", sys.stderr)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() line editing)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> ")
    print()
