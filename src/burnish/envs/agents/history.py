"""Recognises the model's replies in the history that a client sends back."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from burnish.messages import tool_calls_of
from burnish.types import Message, Reply, split_thinking


class History:
    """Clients trim a reply, and drop or respell its reasoning. Its ids need it as it was."""

    def __init__(self) -> None:
        self._replies: dict[bytes, list[Reply]] = defaultdict(list)  # by the messages before them

    def add(self, asked: Sequence[Message], reply: Reply) -> None:
        before = b""
        for message in asked:
            before = _chained(before, message)
        self._replies[before].append(reply)

    def restored(self, messages: Sequence[Message]) -> list[Message]:
        """From the first message that the agent has rewritten, they stay as they are."""
        restored, before = [], b""
        for message in messages:
            if echoed := [one for one in self._replies.get(before, ()) if _echoes(message, one)]:
                message = message | {"content": echoed[-1].message["content"]}
            restored.append(message)
            before = _chained(before, message)
        return restored


def _echoes(message: Message, reply: Reply) -> bool:
    thinking, text = split_thinking(message["content"])
    return (
        message["role"] == "assistant"
        and text.strip() == reply.text.strip()
        and thinking in (None, reply.thinking)
        and _calls(message) == _calls(reply.message)
    )


def _calls(message: Message) -> list[tuple[str, dict[str, Any]]]:
    return [(call.name, call.arguments) for call in tool_calls_of(message)]


def _chained(before: bytes, message: Message) -> bytes:
    said = json.dumps([message["role"], message["content"], _calls(message)], sort_keys=True)
    return hashlib.sha256(before + said.encode()).digest()
