"""/v1/chat/completions. What a request leaves out is as in `burnish chat`."""

import json
from collections.abc import Sequence
from dataclasses import replace

from burnish.config.schema import TrainConfig
from burnish.errors import InputError, Unscored
from burnish.images import with_placeholders
from burnish.openai_api import responses
from burnish.openai_api.chat import ChatRequest
from burnish.openai_api.errors import ApiError
from burnish.openai_api.responses import Envelope, Json
from burnish.sampler.protocol import Request
from burnish.serving import grammars
from burnish.serving.choice import Choice, Order, tokens_of
from burnish.serving.drawing import Limits, each_choice, with_controls
from burnish.serving.served import Served
from burnish.serving.spelling import Speller
from burnish.serving.unfolding import Unfolding
from burnish.templates.chat import ChatTemplate, Prompt
from burnish.training import replies
from burnish.training.sampling import for_evaluation
from burnish.types import CLOSE_THINKING, Message, Reply, Sample, Token

_FOR_RANDOM_DRAWS = {"seed", "top_p", "top_k", "min_p"}


def order_chat(body: ChatRequest, model: Served, limits: Limits) -> Order:
    messages, tools = _with_system(body.conversation(), model.system), body.schemas()
    characters = sum(
        len(one["content"]) + len(json.dumps(one.get("tool_calls"))) for one in messages
    )
    limits.check_text(characters + len(json.dumps(tools)), "messages")
    if any(CLOSE_THINKING in stop for stop in body.stop or ()):
        cause = f"A stop sequence with {CLOSE_THINKING} would never act: only answers are searched."
        raise ApiError(400, cause, param="stop")
    try:
        template = model.template()
        prompt = template.prompt(messages, tools)
        shared = _request(body, model, template, prompt, limits)
    except InputError as error:
        raise ApiError(400, error.cause, param="messages") from None
    except Unscored as reason:
        raise ApiError(400, str(reason), param="messages") from None
    turn = sum(message["role"] == "assistant" for message in messages)
    choices = [
        ChatChoice(request, index, body, template, prompt, turn, limits.speller)
        for index, request in enumerate(each_choice(shared, body))
    ]
    return Order(Envelope(model.name), choices, [prompt.ids])


def _with_system(messages: list[Message], trained_with: str | None) -> list[Message]:
    """The request's own takes the place of the run's, and an empty one leaves none."""
    if messages[0]["role"] == "system":
        return messages if messages[0]["content"] or len(messages) == 1 else messages[1:]
    return [{"role": "system", "content": trained_with}, *messages] if trained_with else messages


def _request(
    body: ChatRequest, model: Served, template: ChatTemplate, prompt: Prompt, limits: Limits
) -> Request:
    usual, calls = for_evaluation(model.config, template), None
    longest = max(usual.max_tokens, TrainConfig().max_completion_tokens, body.min_tokens)
    room = limits.room(prompt.ids, body.longest_reply, longest, "messages")
    limits.check_ids(with_placeholders(prompt.ids), "messages")
    grammar = usual.grammar
    if required := body.required_tools():
        if prompt.prefill:
            cause = "A reply that the messages have begun cannot be made to call a tool."
            raise ApiError(400, cause, param="tool_choice")
        grammar, calls = grammars.for_call(required, model.config, template)
    elif body.response_format:
        grammar = grammars.for_answer(body.response_format, model.config, template)
    if calls is None:
        calls = replies.call_openings(template, prompt) if grammar else ()
    is_random = body.n > 1 or bool(_FOR_RANDOM_DRAWS & body.model_fields_set)
    usual = replace(usual, temperature=float(is_random), max_tokens=room, grammar=grammar)
    begun, gap = replies.start_of_reply(template, prompt)
    sampling = with_controls(usual, body, limits)
    return Request(prompt.ids, sampling, 0, model.adapter, begun, calls, gap, body.top_logprobs)


class ChatChoice(Choice):
    def __init__(
        self,
        request: Request,
        index: int,
        body: ChatRequest,
        template: ChatTemplate,
        prompt: Prompt,
        turn: int,
        speller: Speller,
    ) -> None:
        super().__init__(request, index)
        self._body, self._template, self._prompt = body, template, prompt
        self._turn, self._speller = turn, speller
        self._unfolding = Unfolding(template, prompt, request)

    def whole(self, sample: Sample) -> Json:
        choice = responses.chat_choice(self._reply(sample), self.index)
        return choice | self._details(tokens_of(sample))

    def opening(self) -> list[Json]:
        return [responses.opening_delta(self.index)]

    def _next(self, token: Token) -> list[Json]:
        reasoning, text = self._unfolding.add(token.id)
        delta = responses.reasoning_fields(reasoning) | ({"content": text} if text else {})
        details = self._details([token])
        return [responses.delta_choice(delta, self.index) | details] if delta or details else []

    def _last(self, sample: Sample, unseen: Sequence[Token]) -> list[Json]:
        reply = self._reply(sample)
        *rest, last = responses.closing_deltas(reply, self.index, *self._unfolding.shown(reply))
        return [*rest, last | (self._details(unseen) if unseen else {})]

    def _reply(self, sample: Sample) -> Reply:
        exchange = replies.read(self._template, self._prompt, sample, self._turn)
        self.reasoning_tokens = replies.thinking_tokens(self._template, exchange)
        reply = exchange.reply
        if self._body.parallel_tool_calls or "tool_calls" not in reply.message:
            return reply
        return replace(
            reply, message=reply.message | {"tool_calls": reply.message["tool_calls"][:1]}
        )

    def _details(self, tokens: Sequence[Token]) -> Json:
        details: Json = {}
        if self._body.logprobs:
            details["logprobs"] = {"content": list(map(self._logprobs, tokens)), "refusal": None}
        if self._body.return_token_ids:
            details["token_ids"] = [token.id for token in tokens]
        return details

    def _logprobs(self, token: Token) -> Json:
        def entry(id_: int, logprob: float) -> Json:
            speller = self._speller
            return {"token": speller.text(id_), "logprob": logprob, "bytes": speller.bytes(id_)}

        others = [entry(*one) for one in token.likeliest]
        return entry(token.id, token.logprob) | {"top_logprobs": others}
