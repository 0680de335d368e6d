"""A policy that reads from a script: for replaying gold answers, and for checking rewards."""

from collections.abc import Sequence
from dataclasses import replace

from burnish.call_formats import TAGGED_JSON
from burnish.envs.episode import Fault, Question
from burnish.envs.host import Host
from burnish.envs.respondent import Respondent
from burnish.messages import call_id, continuation, make_reply, spell_out, tool_calls_of
from burnish.types import Message, Reply, Task


class Script(Respondent):
    """Gives its replies in order, and then repeats the last."""

    def __init__(self, replies: Sequence[Message], max_turns: int) -> None:
        self.replies = replies
        super().__init__(max_turns)

    def start(self) -> None:
        super().start()
        self.questions: list[Question] = []
        self.given: list[Reply] = []

    async def _reply(self, question: Question, turn: int) -> Reply:
        self.questions.append(question)
        message, prefill = self.replies[min(turn, len(self.replies) - 1)], question.prefill
        calls = [
            replace(
                call,
                id=call.id or call_id(turn, place),
                error=None if call.name else "The tool call could not be read.",
            )
            for place, call in enumerate(tool_calls_of(message))
        ]
        content = (
            prefill + continuation(prefill, message["content"]) if prefill else message["content"]
        )
        if not calls:  # they may be written out, as a model would
            content, calls = TAGGED_JSON.parse(content, question.tools, turn)
        # Without a tokenizer, each word stands in for a token.
        ids = tuple(range(len(spell_out(message).split()) + 1))
        self.given.append(make_reply(content, calls, prefill=prefill, ids=ids))
        return self.given[-1]


class _Heard(Exception):
    pass


class _Listener(Script):
    async def _reply(self, question: Question, turn: int) -> Reply:
        if turn + 1 < len(self.replies):
            return await super()._reply(question, turn)
        self.questions.append(question)
        raise _Heard


async def questions_for(
    host: Host, task: Task, replies: Sequence[Message] = ()
) -> tuple[list[Question], Fault | None]:
    """What is asked before each reply, or else just first, and the fault that cut this short.

    The episode is ended before its last reply, so that no scorer is called.
    """
    listener = _Listener(replies, max_turns=len(replies) + 1)
    try:
        ending = await host.play(task, listener)
    except _Heard:
        return listener.questions[: len(replies) or 1], None
    if isinstance(ending, Fault):
        return listener.questions, ending
    return listener.questions, None if listener.questions else NEVER_ASKED


NEVER_ASKED = Fault(
    "crash", "run() ended without asking the model anything. Call `await policy(messages)` in it."
)
