"""What the rollout driver tells the sampler of a reply's start, and reads from its tokens."""

from bisect import bisect_right
from dataclasses import replace
from typing import TYPE_CHECKING

from burnish.messages import tidy_messages
from burnish.sampler.text import AnswerStream
from burnish.templates.rendering import GREETING, opened_thinking
from burnish.templates.tokens import BREAK
from burnish.types import CLOSE_THINKING, OPEN_THINKING, Ids, Sample, split_thinking

if TYPE_CHECKING:
    from burnish.templates.chat import ChatTemplate, Exchange, Prompt


def start_of_reply(template: "ChatTemplate", prompt: "Prompt") -> tuple[str, str]:
    """The part of the reply that is in the prompt, and any spacing that is left to the model."""
    gap = template.require_chat().gap
    prefill = prompt.begun.replace(BREAK, "").removeprefix(gap)
    return opened_thinking(prompt.before_reply) + prefill, "" if prefill else gap


def call_openings(template: "ChatTemplate", prompt: "Prompt") -> tuple[str, ...]:
    """How the template writes a call of each offered tool, up to the end of the tool's name."""
    if not prompt.tools:
        return ()
    probe = "Xk7tool"
    call = {"role": "assistant", "tool_calls": [{"name": probe, "arguments": {}}]}
    asked, reply = tidy_messages([GREETING, call])
    written = template.decode(template.gold_turn([asked], reply, prompt.tools).sample.tokens)
    opening = split_thinking(written)[1].partition(probe)[0].lstrip()
    return tuple(opening + tool["function"]["name"] for tool in prompt.tools)


def read(template: "ChatTemplate", prompt: "Prompt", sample: Sample, turn: int) -> "Exchange":
    """Where a stop sequence has cut the text, the ids that later turns reuse are cut too."""
    if not (stop := sample.stop_sequence):
        return template.read(prompt, sample, turn)

    def spelled(tokens: Ids) -> str:
        return template.read(prompt, Sample(tokens, finish_reason="length")).written

    tokens, whole = sample.tokens[:-1], spelled(sample.tokens)
    # Not an earlier one, which was in the reasoning or in an unfinished structure.
    answer_start = len(whole) - len(AnswerStream(*start_of_reply(template, prompt)).add(whole))
    earliest = len(spelled(tokens).rstrip("\ufffd")) - len(stop) + 1
    start = max(answer_start, earliest)
    kept = whole[:start] + whole[start:].partition(stop)[0]
    while not kept.startswith(shared := spelled(tokens)):
        tokens = tokens[:-1]
    tokens += template.encode_rest(kept[len(shared) :])
    exchange = template.read(prompt, Sample((*tokens, template.stop_ids[0])), turn)
    return replace(exchange, reply=replace(exchange.reply, _ids=sample.tokens))


def thinking_tokens(template: "ChatTemplate", exchange: "Exchange") -> int:
    """How many sampled tokens are reasoning. Its tags do not count."""
    if exchange.reply.thinking is None:
        return 0
    tokens, (before, _) = exchange.tokens, start_of_reply(template, exchange.prompt)
    text = template.decode(tokens)
    if CLOSE_THINKING in before and CLOSE_THINKING not in text:
        return 0

    def within(characters: int) -> int:
        counts = range(1, len(tokens) + 1)
        return bisect_right(counts, characters, key=lambda n: len(template.decode(tokens[:n])))

    opens = text.lstrip().startswith(OPEN_THINKING)
    first = within(text.index(OPEN_THINKING) + len(OPEN_THINKING)) if opens else 0
    last = within(text.rindex(CLOSE_THINKING)) if CLOSE_THINKING in text else len(tokens)
    return last - first
