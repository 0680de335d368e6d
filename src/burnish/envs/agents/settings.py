"""What becomes of an agent's own settings. Tokens are trained as the run's settings drew them."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from burnish.errors import shorten
from burnish.types import Reply

if TYPE_CHECKING:
    from burnish.openai_api.chat import ChatRequest

MODEL = "policy"
REFUSED = ("logprobs", "return_token_ids", "ignore_eos", "stop_token_ids", "cache_salt")
_RUNS_OWN = {
    "temperature": "train.temperature and eval.temperature",
    "top_p": "train.top_p",
    "top_k": "train.top_k",
    "min_p": "train.min_p",
    "max_tokens": "train.max_completion_tokens",
    "max_completion_tokens": "train.max_completion_tokens",
    "min_tokens": "train.min_completion_tokens",
    "seed": "seed",
}


@lru_cache(maxsize=256)
def warn_once(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def overruled(request: "ChatRequest") -> Iterator[str]:
    """A warning for each setting that does not act as it would elsewhere."""
    if request.model != MODEL:
        yield f"The agent asks for {shorten(request.model)!r}, and the model in training answers."
    for name, keys in _RUNS_OWN.items():
        if name in request.model_fields_set:
            yield f"The agent's {name} is not used. Replies follow the config's {keys}."
    if request.response_format and request.response_format.type != "text":
        yield "The agent's response_format is not enforced. Only train.structured_outputs is."
    if request.tool_choice not in ("auto", "none"):
        yield "The agent's tool_choice is not enforced: the model may reply without a call."
    if not request.parallel_tool_calls:
        yield "The agent's parallel_tool_calls is not enforced: a reply may have several calls."


def cut_at(stops: Sequence[str], reply: Reply) -> Reply:
    """The reply up to its first stop sequence, where the run's own have not ended it there."""
    found = [(reply.text.index(stop), stop) for stop in stops if stop in reply.text]
    if not found:
        return reply
    place, stop = min(found)
    warn_once(
        f"A reply was cut at the agent's stop {stop!r}, but what follows is still sampled and "
        "trained. Add it to train.stop_sequences."
    )
    text = reply.text[:place]
    message = {"role": "assistant", "content": text}
    return replace(reply, text=text, message=message, tool_calls=(), finish_reason="stop")
