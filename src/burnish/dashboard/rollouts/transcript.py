"""Chat messages as templates/conversation.html lays them out. Any JSON value is accepted."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from burnish.dashboard.rollouts.episodes import Episode
from burnish.images.parts import without_image_data
from burnish.messages import is_message
from burnish.types import as_text, split_thinking

BETWEEN_TEXTS = "\0"  # so that no phrase is found across two


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[tuple[str, str], ...]  # text is not quoted, so that code stays readable


@dataclass(frozen=True)
class Entry:
    role: str
    text: str
    thinking: str | None = None
    calls: tuple[Call, ...] = ()
    turn: int | None = None  # counted from 0, if the model sampled it in this episode

    def __str__(self) -> str:
        """What a search looks through."""
        called = [text for call in self.calls for pair in call.arguments for text in pair]
        names = [call.name for call in self.calls]
        return BETWEEN_TEXTS.join(filter(None, [self.thinking, self.text, *names, *called]))


@dataclass(frozen=True)
class Transcript:
    opening: list[Entry]  # before the first reply; not stored for a single turn
    rest: list[Entry]
    rewritten: list[Entry]  # the conversation at the last turn, if it lacks a reply as sampled


def entries_of(messages: Any, role: str = "user") -> list[Entry]:
    """Anything but messages is taken as what `role` said."""
    if isinstance(messages, list | tuple) and messages and all(map(is_message, messages)):
        return [_entry(message) for message in messages]
    return [_entry({"role": role, "content": messages})]


def transcript_of(episode: Episode) -> Transcript:
    """Every sampled reply is in it, whatever the environment did to the history."""
    messages, turns = episode.messages or [], episode.turns
    stored = [_entry(message) for message in messages]
    places = [place for place, entry in enumerate(stored) if entry.role == "assistant"]
    places = places[-len(turns) :] if turns else []
    if not turns or [_spelled_out(messages[at]) for at in places] != [one.text for one in turns]:
        replies = (_entry({"role": "assistant", "content": turn.text}) for turn in turns)
        return Transcript([], [replace(one, turn=n) for n, one in enumerate(replies)], stored)
    for turn, place in enumerate(places):
        stored[place] = replace(stored[place], turn=turn)
    return Transcript(stored[: places[0]], stored[places[0] :], [])


def _entry(message: dict[str, Any]) -> Entry:
    role = as_text(message.get("role", message.get("from", "message")))
    text, thinking = _text(message.get("content", message.get("value"))), None
    if role == "assistant":
        thinking, text = split_thinking(text)
        thinking = _text(message.get("reasoning_content")) or thinking
    calls = (Call(name, _arguments(arguments)) for name, arguments in _calls(message))
    return Entry(role, text, thinking, tuple(calls))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    content = without_image_data(content)
    if isinstance(content, list) and content:
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    return "" if content is None else as_text(content)


def _calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    listed = message.get("tool_calls")
    calls = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    functions = [one["function"] if isinstance(one.get("function"), dict) else one for one in calls]
    return [(as_text(one.get("name", "")), one.get("arguments", {})) for one in functions]


def _arguments(given: Any) -> tuple[tuple[str, str], ...]:
    with suppress(ValueError, RecursionError):
        given = json.loads(given) if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, dict) else [("arguments", given)]
    return tuple((name, as_text(value)) for name, value in pairs)


def _spelled_out(message: dict[str, Any]) -> str:
    """As `messages.spell_out` wrote its turn's text, though this message may be malformed."""
    calls = (f"{name}({as_text(arguments)})" for name, arguments in _calls(message))
    return "\n".join(filter(None, [_text(message.get("content")), *calls]))
