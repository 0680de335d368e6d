"""Streams a chat reply: gives out only what the finished reply is sure to say."""

import re

from burnish.messages import make_reply
from burnish.sampler.protocol import Request
from burnish.sampler.text import TextStream, undecided
from burnish.templates.chat import ChatTemplate, Prompt
from burnish.types import CLOSE_THINKING, OPEN_THINKING, Reply

_START_OF_A_MARK = re.compile(r"(<[\w|]{0,20}|<\|python_tag\|>|\[[A-Z_]{0,20})\Z")


class Unfolding:
    def __init__(self, template: ChatTemplate, prompt: Prompt, request: Request) -> None:
        self._request, self._prefill = request, prompt.prefill
        after = prompt.ids[-1:] if prompt.begun or template.require_chat().gap else ()
        self._characters = TextStream(template.decode, after)
        self._call = template.require_chat().call_format.block if prompt.tools else None
        self._written = self._thought = self._said = ""

    def add(self, token: int) -> tuple[str, str]:
        """What may now be shown of the reasoning, and of the answer."""
        request = self._request
        if token not in request.sampling.stop_ids:
            self._written += self._characters.add(token)
        written = _without_start(self._written, *request.sampling.stop_sequences)
        written = _without_start(written, OPEN_THINKING, CLOSE_THINKING)
        if request.gap.startswith(written):
            return "", ""
        so_far = make_reply(
            request.begun + written.removeprefix(request.gap), prefill=self._prefill
        )
        reasoning, self._thought = _growth(self._thought, so_far.thinking or "")
        text, self._said = _growth(self._said, self._before_calls(so_far.text))
        return reasoning, text

    def shown(self, reply: Reply) -> tuple[int, int]:
        """How many characters of its reasoning, and of its answer, have been given out."""
        return _shown(self._thought, reply.thinking or ""), _shown(self._said, reply.text)

    def _before_calls(self, answer: str) -> str:
        """Spacing is held too, since it is dropped before reasoning and before a call."""
        if not self._call:
            return answer if answer.strip() else ""
        call = self._call.search(answer) or _START_OF_A_MARK.search(answer)
        return answer[: call.start() if call else None].rstrip()


def _without_start(text: str, *marks: str) -> str:
    return text[: len(text) - undecided(text, marks)]


def _shown(given: str, whole: str) -> int:
    return len(whole) - len(_growth(given, whole)[0])


def _growth(given: str, now: str) -> tuple[str, str]:
    """What is new, and all that has then been given.

    A closing tag with no opening one turns the answer into reasoning, and a new answer begins.
    """
    return ("", given) if given.startswith(now) else (now.removeprefix(given), now)
