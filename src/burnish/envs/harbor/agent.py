"""The shell agent: a model with a bash tool, in a conversation that is kept within its context."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from burnish.envs.harbor.settings import Settings
from burnish.envs.sandboxes.protocol import CommandResult, Sandbox
from burnish.envs.tools import ERROR_PREFIX
from burnish.errors import shorten
from burnish.messages import as_messages, with_system
from burnish.types import Message, Policy, Reply, ToolCall

TOOL_NAME = "bash"
TOOL = {
    "name": TOOL_NAME,
    "description": "Run a command in a new shell. Files persist.",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string"}},
        "required": ["command"],
    },
}
COUNTED = (
    *("commands", "command_timeouts", "outputs_cut", "bad_calls"),
    *("compactions", "empty_summaries", "length_recoveries"),
    *("out_of_turns", "out_of_time", "out_of_tokens"),
)
SUMMARISE = "Your context is full. Without calling a tool, sum up what you found and did so far."
SO_FAR = "Your summary of the work so far:"
BE_BRIEF = "Your last reply was too long, and was dropped. Be brief, and call the tool."
_SUMMARISE_TOKENS = 48  # kept free, so that the request for a summary always fits
_SHORT_RESULT, _REMEMBERED_COMMANDS = 200, 5


class Agent:
    """One episode. `sandbox` gives it one when it first needs it."""

    def __init__(
        self,
        instruction: str,
        policy: Policy,
        sandbox: Callable[[], Awaitable[Sandbox]],
        settings: Settings,
        seconds: float | None,
    ) -> None:
        """Only commands use up its `seconds`: how long a reply takes depends on its batch."""
        self._policy: Any = policy  # Burnish's own, which takes a private argument
        self._sandbox, self._settings, self._seconds = sandbox, settings, seconds or math.inf
        self._opening = with_system(as_messages(instruction), settings.system)
        self._seen: list[Message] = []  # the last prompt that was answered
        self._commands: list[str] = []
        self.counts = Counter(dict.fromkeys(COUNTED, 0))

    async def work(self) -> None:
        """Until it replies without a call, or runs out of something."""
        latest, is_correcting = self._opening, False
        while self._seconds > 0:
            reply = await self._ask(latest, is_correcting)
            if reply._limit:
                self.counts["out_of_turns" if reply._limit == "turns" else "out_of_tokens"] = 1
                return
            if _is_cut_before_a_call(reply):
                if is_correcting or not self._settings.length_recovery:
                    self.counts["out_of_tokens"] = 1
                    return
                self.counts["length_recoveries"] += 1
                latest, is_correcting = [], True
            elif reply.tool_calls:
                results = [await self._result(call) for call in reply.tool_calls]
                latest, is_correcting = [reply.message, *results], False
            else:
                return
        self.counts["out_of_time"] = 1

    async def _ask(self, latest: list[Message], is_correcting: bool) -> Reply:
        """About the last prompt and what has followed it, compacted if that does not fit."""

        async def attempt(messages: list[Message], spare_tokens: int) -> Reply:
            messages = _adding(messages, BE_BRIEF) if is_correcting else messages
            reply: Reply = await self._policy(messages, [TOOL], spare_tokens)
            if not reply._limit:
                self._seen = messages
            return reply

        if not (self._settings.compaction and self._seen):
            return await attempt([*self._seen, *latest], 0)
        if (reply := await attempt([*self._seen, *latest], _SUMMARISE_TOKENS))._limit != "context":
            return reply
        summary: Reply = await self._policy(_adding(self._seen, SUMMARISE), [TOOL])
        if summary._limit:
            return summary
        self.counts["compactions"] += 1
        afresh = _adding(self._opening, f"{SO_FAR}\n{summary.text.strip() or self._in_its_place()}")
        # The summary could not cover the latest results, since they are what did not fit.
        for kept in (latest, list(map(_shortened, latest))):
            if (reply := await attempt([*afresh, *kept], _SUMMARISE_TOKENS))._limit != "context":
                return reply
        return await attempt(afresh, 0)

    def _in_its_place(self) -> str:
        """A model that has not learned to sum up just calls the tool again."""
        self.counts["empty_summaries"] += 1
        last = self._commands[-_REMEMBERED_COMMANDS:]
        return "\n".join(["Your last commands were:", *map(shorten, last)])

    async def _result(self, call: ToolCall) -> Message:
        if problem := _problem_with(call):
            self.counts["bad_calls"] += 1
            text = ERROR_PREFIX + problem
        elif self._seconds > 0:
            text = await self._run(call.arguments["command"])
        else:
            text = f"{ERROR_PREFIX}There is no time left."
        return {"role": "tool", "tool_call_id": call.id, "content": text}

    async def _run(self, command: str) -> str:
        sandbox, started = await self._sandbox(), time.monotonic()
        seconds = min(self._settings.command_seconds, self._seconds)
        result = await sandbox.run(command, timeout=seconds, max_output=self._settings.max_output)
        self._seconds -= time.monotonic() - started
        self._commands.append(command)
        self.counts["commands"] += 1
        self.counts["command_timeouts"] += result.cut_off == "time"
        self.counts["outputs_cut"] += bool(result.omitted_bytes)
        return _told(result)


def _is_cut_before_a_call(reply: Reply) -> bool:
    return reply.finish_reason == "length" and all(call.error for call in reply.tool_calls)


def _problem_with(call: ToolCall) -> str | None:
    if call.error:
        return call.error
    if call.name != TOOL_NAME:
        return f"There is no tool {shorten(call.name)!r}. Use {TOOL_NAME}."
    if not isinstance(call.arguments.get("command"), str):
        return f'{TOOL_NAME} takes a "command", as text.'
    return None


def _told(result: CommandResult) -> str:
    if result.cut_off:
        ending = f"[ended, with all other processes, at the limit on {result.cut_off}]"
    else:
        ending = f"[exit status {result.status}]" if result.status else ""
    return "\n".join(filter(None, [result.output.rstrip("\n"), ending])) or "[no output]"


def _adding(messages: list[Message], text: str) -> list[Message]:
    """To the last message, because some templates refuse a user's after a user's or a tool's."""
    *earlier, last = messages
    return [*earlier, last | {"content": f"{last['content']}\n\n{text}"}]


def _shortened(message: Message) -> Message:
    text, half = message["content"], _SHORT_RESULT // 2
    if message["role"] != "tool" or len(text) <= _SHORT_RESULT:
        return message
    return message | {"content": f"{text[:half]}\n[… left out …]\n{text[-half:]}"}
