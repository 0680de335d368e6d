"""Streamed replies and forced calls, under the templates of published models."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tools import PUBLISHED, TOOLS, USER, calling, published
from tiny import CHATML, END, SPECIAL, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from burnish.config.schema import Config
from burnish.model.distribution import unpack
from burnish.openai_api.chat import ChatRequest
from burnish.sampler.generation import Generation
from burnish.sampler.grammar import vocabulary_of
from burnish.sampler.guide import Guide
from burnish.serving.chats import order_chat
from burnish.serving.completions import CompletionRequest, order_completions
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


@cache
def sentencepiece():
    """As Mistral's does, it spells line breaks and rare characters in byte tokens."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab"]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaces, first_space = decoders.Replace("▁", " "), decoders.Strip(" ", 1, 0)
    steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), first_space]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    marks = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "chat_template": CHATML}
    return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks))


def choice_for(template, messages=USER, thinking=False, **fields):
    tokenizer, ends = template.tokenizer, template.stop_ids
    limits = Limits(tokenizer, Speller(tokenizer, ends), ends, len(tokenizer), 10_000)
    model = Served("m", "", None, Config.model_construct(thinking=thinking), None, lambda: template)
    if "prompt" in fields:
        body = CompletionRequest.read({"model": "m", **fields})
        return order_completions(body, model, limits).choices[0]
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


def drawn(choice, template, tokens):
    """The chunks and the whole, for a reply that lasts until the tokens or the request end it."""
    chunks, guide = [], Guide(choice.request, template.tokenizer, len(template.tokenizer))
    generation = Generation(choice.request, lambda one: chunks.extend(choice.chunks(one)), guide)
    for token in tokens:
        if not generation.has_ended:
            generation.add(token, 0.0)
    return chunks + choice.chunks(generation.sample()), choice.whole(generation.sample())


@pytest.mark.parametrize(
    ("prompt", "written", "stop", "expected"),
    [
        ("a😀", "\n€ b!", None, "\n€ b"),
        ("a", "b\n😀€", None, "b\n😀\ufffd"),
        ("a😀", "€\nab", "\n", "€"),
        ("a", " ab ab!", " a", ""),
        ("a", "<think>a</think>b!", "</think>", "<think>a"),
    ],
)
def test_a_completion_is_its_tokens_text_up_to_any_stop(prompt, written, stop, expected):
    template = sentencepiece()
    choice = choice_for(template, prompt=prompt, stop=stop, max_tokens=99)
    chunks, whole = drawn(choice, template, template.encode_rest(written)[:-1])
    assert "".join(one["text"] for one in chunks) == whole["text"] == expected


def test_a_chat_that_is_cut_within_a_character_is_streamed_once():
    template = sentencepiece()
    chunks, whole = drawn(choice_for(template), template, template.encode_rest("ab\n😀€")[:-1])
    streamed = "".join(one["delta"].get("content", "") for one in chunks)
    assert streamed == whole["message"]["content"] == "ab\n😀\ufffd"


def test_stop_ids_of_a_requests_own_act_and_need_no_new_vocabulary():
    template = template_of("plain")
    usual, (own,) = vocabulary_of(template.tokenizer, template.stop_ids), template.encode_rest("x")
    shape = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    choice = choice_for(template, prompt="a", response_format=shape, stop_token_ids=[own])
    assert vocabulary_of(template.tokenizer, choice.request.sampling.stop_ids) is usual
    guide, may_end = Guide(choice.request, template.tokenizer, len(template.tokenizer)), []
    for token in template.encode_rest('"a"'):
        guide.add(token)
        may_end.append(unpack(guide.allowed(0), len(template.tokenizer))[[own, END]].tolist())
    assert may_end == [[False, False], [False, False], [True, True]]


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
