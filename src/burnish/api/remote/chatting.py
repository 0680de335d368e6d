"""`chat`, on the server."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from burnish.api.chatting import Chat
from burnish.client.connection import PATIENT, Connection, route
from burnish.client.login import Login
from burnish.client.wire import RunSettings
from burnish.errors import RunError
from burnish.types import Message, Reply


class ServerChat(Chat):
    def __init__(
        self, login: Login, run: str, system: str | None, temperature: float, max_tokens: int | None
    ) -> None:
        with Connection(login) as server:
            path = route("runs", run.partition("/")[0], "settings")
            trained_with = server.call("GET", path, RunSettings).system
        self._login = login
        self._fields = {"model": run, "temperature": temperature, "max_tokens": max_tokens}
        self._begin(trained_with if system is None else system)

    def send(self, text: str, *, on_text: Callable[[str], None] | None = None) -> Reply:
        asked = [*self.messages, {"role": "user", "content": text}]
        said, reason = {"reasoning_content": "", "content": ""}, None
        for choice in self._choices(asked):
            reason = choice["finish_reason"] or reason
            for part in said:
                if piece := choice["delta"].get(part):
                    if on_text:
                        is_first = part == "content" and not said[part]
                        on_text("\n\n" * bool(is_first and said["reasoning_content"]) + piece)
                    said[part] += piece
        if reason is None:
            raise RunError("The server's reply broke off.", mend="Send the message again.")
        thinking = said["reasoning_content"] or None
        message: Message = {"role": "assistant", "content": said["content"]}
        message |= {"reasoning_content": thinking} if thinking else {}
        self.messages = [*asked, message]
        return Reply(text=said["content"], thinking=thinking, finish_reason=reason, message=message)

    def _choices(self, messages: list[Message]) -> Iterator[dict[str, Any]]:
        if messages[0]["role"] != "system":  # or the server would add the run's own
            messages = [{"role": "system", "content": ""}, *messages]
        body = json.dumps(self._fields | {"messages": messages, "stream": True})
        options = {"content": body, "headers": {"Content-Type": "application/json"}}
        with (
            Connection(self._login) as server,
            server.stream("POST", route("chat"), timeout=PATIENT, **options) as response,
        ):
            pending = b""
            for piece in response.iter_bytes():  # iter_lines would also split at U+2028
                *lines, pending = (pending + piece).split(b"\n")
                for line in (line for line in lines if line.startswith(b"data: {")):
                    event = server.parsed(dict[str, Any], line.removeprefix(b"data: "))
                    if "error" in event:
                        raise RunError(event["error"]["message"])
                    yield from event["choices"]
