"""A model's chat template and tokenizer: the one place where messages become ids."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from burnish.errors import InputError, shorten
from burnish.types import (
    CLOSE_THINKING,
    OPEN_THINKING,
    Ids,
    Message,
    Reply,
    Sample,
    Turn,
    split_thinking,
)

# A Unicode noncharacter. Put inside a special token that a message spells out, it makes the
# tokenizer read that as ordinary text, so that no message can end its own turn.
_BREAK = "\ufdd0"
_PROBE = "Zq9probe"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_GREETING = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class Encoded:
    text: str
    ids: Ids


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int] = (), now: datetime | None = None
    ) -> None:
        """Some templates write the date. `now` fixes it, so that it cannot change within a run."""
        self._tokenizer, stamp = tokenizer, (now or datetime.now()).strftime
        self._source = _CLOCK.sub(lambda call: repr(stamp(call[2])), tokenizer.get_chat_template())
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special and len(token.content) > 1}
        self._special = _any_of(special - {OPEN_THINKING, CLOSE_THINKING})
        self._end_of_turn, self._end_token = self._find_end_of_turn()
        ends = {*stop_ids, tokenizer.eos_token_id, *self._encode(self._end_token)[-1:]}
        self.stop_ids: Ids = tuple(sorted(ends - {None}))

    @classmethod
    def load(
        cls, folder: Path, stop_ids: Collection[int], now: datetime | None = None
    ) -> "ChatTemplate":
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each tokenizer format fails in its own way
            raise InputError(
                f"Cannot load the model's tokenizer: {shorten(error, 200)}",
                where=str(folder),
                mend="Use a model that has a tokenizer.json.",
            ) from None
        if not getattr(tokenizer, "chat_template", None):
            raise InputError(
                "The model has no chat template.",
                key="model",
                mend="Use its Instruct version, or put a chat_template.jinja in its folder.",
            )
        return cls(tokenizer, stop_ids, now)

    def largest_id(self) -> int:
        """Of those in use. Some models have no embedding for their tokenizer's padding token."""
        vocabulary = self._tokenizer.get_vocab().items()
        ordinary = max(id_ for token, id_ in vocabulary if not self._special.fullmatch(token))
        return int(max(ordinary, *self.stop_ids, *self.prompt([_GREETING]).ids))

    def prompt(self, messages: Sequence[Message], history: Sequence[Encoded] = ()) -> Encoded:
        """The context for the next reply. What `history` already holds keeps its exact ids."""
        text = self._render(messages, for_reply=True)
        for earlier in reversed(history):
            if text.startswith(earlier.text):
                return Encoded(text, earlier.ids + self._encode_rest(text[len(earlier.text) :]))
        return Encoded(text, self._encode(text))

    def reply(self, prompt: Encoded, sample: Sample) -> tuple[Reply, list[Encoded]]:
        """The reply as an environment sees it, and what it adds to `prompt`'s history."""
        stopped = sample.finish_reason == "stop"
        tokens = sample.tokens[:-1] if stopped else sample.tokens
        written = self.decode(tokens)
        content = _opened_thinking(prompt.text) + written
        thinking, answer = split_thinking(content)
        reply = Reply(
            text=answer,
            thinking=thinking,
            finish_reason=sample.finish_reason,
            message={"role": "assistant", "content": content},
        )
        # Decoded alone, SentencePiece drops a leading space, which a template may put back.
        last = prompt.ids[-1:]
        in_context = self.decode(last + tokens).removeprefix(self.decode(last))
        return reply, [
            Encoded(prompt.text + self._defuse(spelling), prompt.ids + tokens)
            for spelling in dict.fromkeys([written, in_context])
        ]

    def gold_turns(self, messages: Sequence[Message]) -> tuple[Turn, ...]:
        """Each assistant message with its end of turn, after the prompt that sampling would use."""
        return tuple(
            self._gold_turn(messages[:index], message)
            for index, message in enumerate(messages)
            if index and message["role"] == "assistant" and message.get("weight", 1)
        )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _gold_turn(self, before: Sequence[Message], message: Message) -> Turn:
        prompt = self.prompt(before)
        text = (
            self._written_after(before, prompt.text, message)
            or self._written_after([_GREETING], self._render([_GREETING], for_reply=True), message)
            or self._defuse(message["content"]) + self._end_of_turn
        )
        if _opened_thinking(prompt.text):
            text = re.sub(rf"\A\s*{OPEN_THINKING}\s*", "", text)
            if CLOSE_THINKING not in text:
                text = f"{CLOSE_THINKING}\n\n{text}"
        ids = self._encode(prompt.text + text)
        splits_cleanly = ids[: len(prompt.ids)] == prompt.ids
        tokens = ids[len(prompt.ids) :] if splits_cleanly else self._encode_rest(text)
        return Turn(prompt.ids, Sample(tokens), message["content"])

    def _written_after(self, before: Sequence[Message], prompt: str, reply: Message) -> str | None:
        """The reply as the template writes it, unless that changes the prompt or the reasoning."""
        whole = self._render([*before, reply], for_reply=False)
        text, ended, _ = whole[len(prompt) :].partition(self._end_token)
        lost_thinking = CLOSE_THINKING in reply["content"] and CLOSE_THINKING not in text
        return text + ended if whole.startswith(prompt) and ended and not lost_thinking else None

    def _render(self, messages: Sequence[Message], for_reply: bool) -> str:
        defused = [
            {k: self._defuse(v) if isinstance(v, str) else v for k, v in message.items()}
            for message in messages
        ]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    defused,
                    tokenize=False,
                    add_generation_prompt=for_reply,
                    chat_template=self._source,
                )
            )
        except TemplateError as error:
            raise InputError(
                f"The model's chat template rejects the conversation: {shorten(error, 160)}",
                key="model",
                mend="Change the messages to suit it, or choose another model.",
            ) from None

    def _defuse(self, text: str) -> str:
        return self._special.sub(lambda token: token[0][0] + _BREAK + token[0][1:], text)

    def _encode(self, text: str) -> Ids:
        first, *others = text.split(_BREAK)
        # The template writes any beginning-of-text token itself.
        ids = tuple(self._tokenizer.encode(first, add_special_tokens=False, verbose=False))
        return ids + tuple(token for other in others for token in self._encode_rest(other))

    def _encode_rest(self, text: str) -> Ids:
        """Encodes text that follows other text: SentencePiece would open it with a space."""
        # Older ones add a space after a special token too, and a newline may merge with the text.
        for anchor in ("\n", self._end_token):
            head, ids = self._encode(anchor), self._encode(anchor + text)
            if ids[: len(head)] == head:
                break
        return ids[len(head) :]

    def _find_end_of_turn(self) -> tuple[str, str]:
        """What the template writes after a reply, and the special token with which that ends."""
        chat = [_GREETING, {"role": "assistant", "content": _PROBE}]
        _, shown, tail = self._render(chat, for_reply=False).rpartition(_PROBE)
        added = _any_of({token.content for token in self._tokenizer.added_tokens_decoder.values()})
        token = next((match for match in added.finditer(tail) if match[0].strip()), None)
        if shown and token:
            return tail[: token.end()], token[0]
        if not shown or not self._tokenizer.eos_token:
            raise InputError(
                "The model's chat template does not write a reply and a token that ends it.",
                key="model",
                mend="Correct the template, or choose another model.",
            )
        return self._tokenizer.eos_token, self._tokenizer.eos_token


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _opened_thinking(prompt: str) -> str:
    """The opening tag, with its spacing, if the prompt ends with one."""
    opened = prompt.rstrip().endswith(OPEN_THINKING)
    return prompt[prompt.rindex(OPEN_THINKING) :] if opened else ""
