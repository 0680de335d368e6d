"""From the fields that chat and text completions share to the sampler's requests."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from burnish.openai_api.errors import ApiError
from burnish.openai_api.fields import GenerationRequest
from burnish.sampler.grammar import Grammar, vocabulary_of
from burnish.sampler.protocol import Request
from burnish.serving.spelling import Speller
from burnish.training.schedule import derive_seed
from burnish.types import Ids, Sampling

_MOST_CHARACTERS_A_TOKEN = 32


@dataclass(frozen=True)
class Limits:
    """What all the served models have in common."""

    tokenizer: Any
    speller: Speller
    end_ids: Ids  # that the model itself lists, whatever its chat template writes
    vocabulary: int
    context: int

    def check_text(self, characters: int, param: str) -> None:
        """Refuses what cannot fit, without the wait to tokenise it."""
        if characters > _MOST_CHARACTERS_A_TOKEN * self.context:
            raise self._too_long(f"the prompt has {characters} characters", param)

    def check_ids(self, ids: Ids | list[int], param: str) -> None:
        if wrong := [one for one in ids if not 0 <= one < self.vocabulary]:
            cause = f"The token id {wrong[0]} is outside the vocabulary of {self.vocabulary}."
            raise ApiError(400, cause, param=param)

    def room(self, prompt: Ids, asked: int | None, default: int, param: str) -> int:
        """The longest reply. A default is cut to fit, but not what a client asks for."""
        room = self.context - len(prompt)
        if (asked or 1) > room:
            need = f"the prompt has {len(prompt)} and the reply needs {asked or 1}"
            raise self._too_long(need, param)
        return asked or min(default, room)

    def _too_long(self, need: str, param: str) -> ApiError:
        # Clients look for these words, which are OpenAI's and vLLM's.
        cause = f"This model's maximum context length is {self.context} tokens, but {need}."
        return ApiError(400, cause, param=param, code="context_length_exceeded")


def with_controls(usual: Sampling, body: GenerationRequest, limits: Limits) -> Sampling:
    """`usual` is for what the request leaves out. Its length and grammar are final."""
    limits.check_ids(body.stop_token_ids, "stop_token_ids")
    if body.min_tokens > usual.max_tokens:
        cause = f"min_tokens is more than the longest reply, of {usual.max_tokens} tokens."
        raise ApiError(400, cause, param="min_tokens")
    if body.ignore_eos and usual.grammar:
        cause = "A structured reply must be able to end, so ignore_eos cannot be used."
        raise ApiError(400, cause, param="ignore_eos")
    stop_ids = tuple(sorted({*(() if body.ignore_eos else usual.stop_ids), *body.stop_token_ids}))
    if body.min_tokens and len(stop_ids) >= limits.vocabulary:
        raise ApiError(400, "Every token is a stop token.", param="stop_token_ids")
    if usual.grammar:  # compiled here, so that the sampler finds it ready and no other reply waits
        vocabulary_of(limits.tokenizer, stop_ids).matcher(Grammar.read(usual.grammar))
    return replace(
        usual,
        temperature=usual.temperature if body.temperature is None else body.temperature,
        min_tokens=body.min_tokens,
        stop_ids=stop_ids,
        top_p=body.top_p,
        top_k=body.top_k if body.top_k > 0 else None,
        min_p=body.min_p,
        stop_sequences=usual.stop_sequences if body.stop is None else tuple(body.stop),
    )


def each_choice(request: Request, body: GenerationRequest) -> Iterator[Request]:
    """The first takes the seed as it is, and so draws what training would draw with it."""
    seed = secrets.randbits(56) if body.seed is None else body.seed % 2**64
    for place in range(body.n):
        own = derive_seed(seed, place) if place else seed
        yield replace(request, seed=own, cache_salt=body.cache_salt or "")
