"""Completions and their streamed chunks, as plain JSON values."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from burnish.messages import tool_calls_of
from burnish.types import Reply

Json = dict[str, Any]

EVENT_STREAM = "text/event-stream"
LAST_EVENT = b"data: [DONE]\n\n"


class Envelope:
    """What every part of one response has in common."""

    def __init__(self, model: str, chat: bool = True) -> None:
        self._kind = "chat.completion" if chat else "text_completion"
        self._chunk_kind = "chat.completion.chunk" if chat else "text_completion"
        id_ = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id_, "created": int(time.time()), "model": model}

    def whole(self, choices: Sequence[Json], usage: Json) -> Json:
        return {**self._head, "object": self._kind, "choices": list(choices), "usage": usage}

    def chunk(self, choice: Json) -> Json:
        return {**self._head, "object": self._chunk_kind, "choices": [choice]}

    def usage_chunk(self, usage: Json) -> Json:
        return {**self._head, "object": self._chunk_kind, "choices": [], "usage": usage}


def usage(prompt_tokens: int, completion_tokens: int, reasoning_tokens: int = 0) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


def chat_choice(reply: Reply, index: int = 0) -> Json:
    """A call that could not be read stays in the text, as the model wrote it."""
    calls = calls_of(reply)
    message: Json = {"role": "assistant", "content": reply.text or (None if calls else "")}
    message |= reasoning_fields(reply.thinking or "") | ({"tool_calls": calls} if calls else {})
    return {"index": index, "message": message, "logprobs": None, "finish_reason": ending(reply)}


def delta_choice(delta: Json, index: int = 0, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def opening_delta(index: int = 0) -> Json:
    return delta_choice({"role": "assistant", "content": ""}, index)


def closing_deltas(reply: Reply, index: int = 0, thought: int = 0, said: int = 0) -> Iterator[Json]:
    """The rest of a reply, after `thought` characters of its reasoning and `said` of its text."""
    if reasoning := (reply.thinking or "")[thought:]:
        yield delta_choice(reasoning_fields(reasoning), index)
    if text := reply.text[said:]:
        yield delta_choice({"content": text}, index)
    for place, call in enumerate(calls_of(reply)):
        yield delta_choice({"tool_calls": [{"index": place, **call}]}, index)
    yield delta_choice({}, index, ending(reply))


def chat_events(envelope: Envelope, replies: Sequence[Reply], usage: Json | None) -> bytes:
    """The whole stream, for replies that have ended. Pass `usage` if the request asks for it."""
    chunks = [
        envelope.chunk(choice)
        for index, reply in enumerate(replies)
        for choice in (opening_delta(index), *closing_deltas(reply, index))
    ]
    chunks += [envelope.usage_chunk(usage)] if usage else []
    return b"".join(map(event, chunks)) + LAST_EVENT


def event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % encoded(chunk)


def encoded(value: Json) -> bytes:
    """In ASCII: some clients end a line at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def reasoning_fields(text: str) -> Json:
    """Under both of the names that clients look for."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def calls_of(reply: Reply) -> list[Json]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for call in tool_calls_of(reply.message)
    ]


def ending(reply: Reply) -> str:
    is_call = reply.finish_reason == "stop" and "tool_calls" in reply.message
    return "tool_calls" if is_call else reply.finish_reason
