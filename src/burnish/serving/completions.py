"""/v1/completions, with the extensions of vLLM's that a trainer needs."""

import base64
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from burnish.errors import InputError
from burnish.openai_api.errors import ApiError
from burnish.openai_api.fields import Body, GenerationRequest, Likeliest, Neutral
from burnish.openai_api.responses import Envelope, Json
from burnish.sampler.protocol import Request
from burnish.sampler.text import TextStream, undecided
from burnish.serving import grammars
from burnish.serving.choice import Choice, Order, tokens_of
from burnish.serving.drawing import Limits, each_choice, with_controls
from burnish.serving.served import Served
from burnish.serving.spelling import Speller
from burnish.templates.decoding import UNFINISHED
from burnish.types import Ids, Sample, Sampling, Token

_USUAL_TOKENS = 16  # OpenAI's default


class Extensions(Body):
    return_allowed_tokens: Literal[0, 1] = 0


class CompletionRequest(GenerationRequest):
    NEUTRAL: ClassVar[Neutral] = {
        **GenerationRequest.NEUTRAL,
        "suffix": ("",),
        "spaces_between_special_tokens": (True,),
    }

    prompt: Annotated[list[Any], Field(min_length=1)]  # texts, or lists of ids
    logprobs: Likeliest | None = None
    prompt_logprobs: Likeliest | None = None
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    vllm_xargs: Extensions = Extensions()

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, given: Any) -> Any:
        prompts = [given] if _is_prompt(given) else given
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts)):
            raise ValueError("it must be text or token ids, or a list of either")
        return prompts

    @model_validator(mode="after")
    def _can_stream(self) -> Self:
        whole_only = self.prompt_logprobs is not None or self.vllm_xargs.return_allowed_tokens
        if self.stream and whole_only:
            cause = "prompt_logprobs and return_allowed_tokens cannot be streamed."
            raise ApiError(400, cause, param="stream")
        return self

    @property
    def replies(self) -> int:
        return self.n * len(self.prompt)


def order_completions(body: CompletionRequest, model: Served, limits: Limits) -> Order:
    grammar = None
    if body.response_format:
        config = model.config.updated(thinking=False)
        try:
            grammar = grammars.for_answer(body.response_format, config, model.template())
        except InputError as error:
            raise ApiError.of(error, "response_format") from None
    prompts = [_ids(prompt, body.add_special_tokens, limits) for prompt in body.prompt]
    choices: list[Choice] = []
    for prompt in prompts:
        room = limits.room(prompt, body.max_tokens, _USUAL_TOKENS, "prompt")
        limits.check_ids(prompt, "prompt")
        usual = Sampling(1.0, room, stop_ids=limits.end_ids, grammar=grammar)
        sampling = with_controls(usual, body, limits)
        likeliest = body.logprobs or 0
        shared = Request(prompt, sampling, adapter=model.adapter, likeliest=likeliest, is_raw=True)
        for request in each_choice(shared, body):
            choices.append(TextChoice(request, len(choices), body, limits))
    return Order(Envelope(model.name, chat=False), choices, prompts)


def prompt_logprobs(scored: Sequence[Token], speller: Speller) -> list[Json | None]:
    """The first token has none. A rank is known only among the likeliest."""

    def entries(token: Token) -> Json:
        ranks = {id_: rank for rank, (id_, _) in enumerate(token.likeliest, start=1)}
        return {
            str(id_): {
                "logprob": logprob,
                "rank": ranks.get(id_),
                "decoded_token": speller.text(id_),
            }
            for id_, logprob in ((token.id, token.logprob), *token.likeliest)
        }

    return [None, *map(entries, scored)]


class TextChoice(Choice):
    def __init__(
        self, request: Request, index: int, body: CompletionRequest, limits: Limits
    ) -> None:
        super().__init__(request, index)
        self._body, self._limits = body, limits
        self._decode = partial(limits.speller.decode, skip_special_tokens=body.skip_special_tokens)
        self._characters = TextStream(self._decode, request.prompt[-1:])
        self._held, self._said, self._offset = "", 0, 0

    def whole(self, sample: Sample) -> Json:
        choice = self._part(self._text(sample), tokens_of(sample), sample) | self._prompt_ids()
        if self._body.vllm_xargs.return_allowed_tokens:
            allowed = sample.allowed or [None] * len(sample.tokens)
            choice["allowed_tokens"] = [one and base64.b64encode(one).decode() for one in allowed]
        return choice

    def opening(self) -> list[Json]:
        return [self._part("", []) | self._prompt_ids()] if self._body.return_token_ids else []

    def _next(self, token: Token) -> list[Json]:
        sampling = self.request.sampling
        if token.id not in sampling.stop_ids:
            self._held += self._characters.add(token.id)
        sure = len(self._held) - undecided(self._held, sampling.stop_sequences)
        text, self._held, self._said = self._held[:sure], self._held[sure:], self._said + sure
        return [self._part(text, [token])]

    def _last(self, sample: Sample, unseen: Sequence[Token]) -> list[Json]:
        return [self._part(self._text(sample)[self._said :], unseen, sample)]

    def _text(self, sample: Sample) -> str:
        last = self.request.prompt[-1:]  # decoded alone, SentencePiece drops a leading space
        start, before = len(self._decode(last)), self._decode(last + sample.tokens[:-1])
        if sample.finish_reason == "stop" and not sample.stop_sequence:
            return before[start:]
        text = self._decode(last + sample.tokens)
        if stop := sample.stop_sequence:  # not an earlier one, which did not end the reply
            earliest = max(start, len(before.rstrip(UNFINISHED)) - len(stop) + 1)
            text = text[:earliest] + text[earliest:].partition(stop)[0]
        return text[start:]

    def _part(self, text: str, tokens: Sequence[Token], ended: Sample | None = None) -> Json:
        part: Json = {
            "index": self.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(tokens),
            "finish_reason": ended and ended.finish_reason,
            "stop_reason": ended and self._stop_reason(ended),
        }
        if self._body.return_token_ids:
            part["token_ids"] = [token.id for token in tokens]
        return part

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.request.prompt} if self._body.return_token_ids else {}

    def _stop_reason(self, sample: Sample) -> str | int | None:
        last = sample.tokens[-1]
        is_clients = last in self._body.stop_token_ids and last not in self._limits.end_ids
        return sample.stop_sequence or (last if is_clients else None)

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        spell = self._limits.speller.text
        texts = [spell(token.id) for token in tokens]
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        # Parts of characters are all spelled alike. The likeliest comes last, and so stays.
        ranked = (((one.id, one.logprob), *reversed(one.likeliest)) for one in tokens)
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "text_offset": offsets,
            "top_logprobs": [{spell(id_): logprob for id_, logprob in one} for one in ranked],
        }


def _is_prompt(given: Any) -> bool:
    is_ids = isinstance(given, list) and set(map(type, given)) <= {int}
    return is_ids or isinstance(given, str)


def _ids(prompt: str | list[int], add_special_tokens: bool, limits: Limits) -> Ids:
    if isinstance(prompt, str):
        limits.check_text(len(prompt), "prompt")
        tokenizer = limits.tokenizer
        begins = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        adds = add_special_tokens and not begins
        prompt = list(tokenizer.encode(prompt, add_special_tokens=adds, verbose=False))
    if not prompt:
        raise ApiError(400, "The prompt has no tokens.", param="prompt")
    return tuple(prompt)
