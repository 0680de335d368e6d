"""Streamed replies and forced calls, under the templates of published models."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tools import PUBLISHED, TOOLS, USER, calling, published
from tiny import make_tokenizer

from burnish.config.schema import Config
from burnish.model.distribution import unpack
from burnish.openai_api.chat import ChatRequest
from burnish.sampler.guide import Guide
from burnish.serving.chats import order_chat
from burnish.serving.drawing import Limits
from burnish.serving.served import Served
from burnish.serving.spelling import Speller
from burnish.templates.chat import ChatTemplate
from burnish.templates.choosing import BUILT_IN
from burnish.types import Sample, Token


@cache
def template_of(name, thinking=None):
    tokenizer = make_tokenizer(BUILT_IN[name]) if name in BUILT_IN else published(name)
    return ChatTemplate(tokenizer, thinking=thinking)


def choice_for(template, messages=USER, thinking=False, **fields):
    tokenizer, ends = template.tokenizer, template.stop_ids
    limits = Limits(tokenizer, Speller(tokenizer, ends), ends, len(tokenizer), 10_000)
    model = Served("m", "", None, Config.model_construct(thinking=thinking), None, lambda: template)
    body = ChatRequest.read({"model": "m", "messages": messages, **fields})
    return order_chat(body, model, limits).choices[0]


def shown(choice, template, tokens):
    """The message, which must be what its stream adds up to, and the stream's deltas."""
    guide = Guide(choice.request, template.tokenizer, len(template.tokenizer))
    drawn, stop, chunks = [], None, []
    for token in tokens:
        drawn.append(token)
        if token not in template.stop_ids and (stop := guide.add(token)):
            break
        chunks += choice.chunks(Token(token, 0.0))
    reason = "stop" if stop or drawn[-1] in template.stop_ids else "length"
    sample = Sample(tuple(drawn), (0.0,) * len(drawn), (), reason, (), stop)
    deltas = [chunk["delta"] for chunk in chunks + choice.chunks(sample)]
    message = choice.whole(sample)["message"]
    for field in ("content", "reasoning_content"):
        assert "".join(one.get(field, "") for one in deltas) == (message.get(field) or "")
    calls = [call["function"] for one in deltas for call in one.get("tool_calls", ())]
    assert calls == [call["function"] for call in message.get("tool_calls", ())]
    return message, deltas


def test_a_stop_sequence_across_tokens_is_never_streamed():
    template = template_of("plain")
    tokens = template.encode_rest(" a yes!z")  # "yes" is one token
    message, _ = shown(choice_for(template, stop=" ye"), template, tokens)
    assert message["content"] == "a"


_PIECES = [" ", "\n", "ab", "é€", "EN", "D", "<", "[", "<tool_call>", "</tool_call>", "<think>"]
_CALL = '<tool_call>{"name": "weather", "arguments": {}}</tool_call>'
_TEXTS = st.lists(st.sampled_from([*_PIECES, _CALL]), max_size=5).map("".join)


@settings(max_examples=150)
@given(
    st.sampled_from([("plain", None), ("plain", True), ("smollm2", None), ("smollm2", True)]),
    st.none() | _TEXTS,
    _TEXTS,
    st.sampled_from([{}, {"stop": "END"}, {"tools": TOOLS}]),
    st.sampled_from([None, "So"]),
    st.integers(0, 3),
)
def test_a_stream_adds_up_to_the_whole_reply(kind, reasoning, answer, fields, prefill, cut):
    template = template_of(*kind)
    messages = [*USER, {"role": "assistant", "content": prefill}] if prefill else USER
    text = answer if prefill or reasoning is None else f"<think>{reasoning}</think>{answer}"
    tokens = (*template.encode_rest(text), template.stop_ids[0])
    shown(choice_for(template, messages, **fields), template, tokens[: max(1, len(tokens) - cut)])


def test_a_closing_tag_that_nothing_opened_loses_no_text():
    template = template_of("plain")
    choice, tokens = choice_for(template), template.encode_rest(" Hm</think>No")
    news = [
        *(Token(one, 0.0) for one in tokens),
        Sample(tokens, (0.0,) * len(tokens), (), "length"),
    ]
    deltas = [chunk["delta"] for one in news for chunk in choice.chunks(one)]
    assert "".join(one.get("content", "") for one in deltas) == "HmNo"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_forced_call_is_the_templates_own_and_is_not_streamed_as_text(name):
    template = template_of(name, False)
    width = len(template.tokenizer)
    choice = choice_for(template, tools=TOOLS, tool_choice="required")
    tokens = template.gold_turn(USER, calling({"city": "Oslo"}), TOOLS).sample.tokens
    guide = Guide(choice.request, template.tokenizer, width)
    assert not unpack(guide.allowed(0), width)[
        [*template.encode_rest("H"), *template.stop_ids]
    ].any()
    for place, token in enumerate(tokens):
        assert unpack(guide.allowed(place), width)[token], template.decode(tokens[: place + 1])
        guide.add(token)
    message, _ = shown(choice, template, tokens)
    assert message["content"] is None
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
