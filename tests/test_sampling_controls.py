"""Truncation, stop sequences and structured outputs, from the draw to a whole run."""

import asyncio
import json
import random
import re
import shutil
import socket
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from test_tools import PUBLISHED, published
from tiny import CHATML, END, OTHER_END, assert_close, example, make_tokenizer, sample_all
from transformers import (
    AutoTokenizer,
    LlamaTokenizer,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import burnish
from burnish.api.chatting import Chat
from burnish.config.source import ConfigSource
from burnish.config.stored import stored_config
from burnish.envs.episode import Question
from burnish.errors import InputError, Unscored
from burnish.learner.learner import Learner
from burnish.messages import tidy_messages, tidy_schemas
from burnish.model.blueprint import Blueprint
from burnish.model.distribution import log_distribution, pack, unpack
from burnish.sampler.drawing import draw
from burnish.sampler.engine import LocalSampler
from burnish.sampler.generation import Generation
from burnish.sampler.guide import Guide
from burnish.sampler.protocol import Request
from burnish.sampler.text import TextStream
from burnish.templates.chat import ChatTemplate
from burnish.templates.choosing import BUILT_IN
from burnish.training.rollouts import Player, RecordingPolicy
from burnish.training.sampling import for_evaluation, for_training
from burnish.types import Mask, Sampling

SCHEMA = {
    "type": "object",
    "properties": {
        "z": {"enum": ["é", "no"]},
        "a": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["z", "a"],
    "additionalProperties": False,
}
ASKED = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADDING = {"name": "add", "arguments": {"a": 1}}
YES_OR_NO = {"choice": ["yes", "no"]}


def configured(thinking=None, **train):
    settings = {"model": "m", "algorithm": "grpo", "environment": {"id": "data"}, "train": train}
    return ConfigSource.read(settings | {"thinking": thinking}, {}).load()


def fits_schema(text):
    value = json.loads(text)
    return list(value) == ["z", "a"] and value["z"] in ("é", "no") and value["a"] in range(10)


class Refused(Exception):
    pass


class Scripted:
    """A sampler with the real bookkeeping, whose model insists on the given pieces."""

    def __init__(self, tokenizer, pieces):
        self.tokenizer, self.width = tokenizer, len(tokenizer) + 30
        encode = partial(tokenizer.encode, add_special_tokens=False)
        self.tokens = [token for piece in pieces for token in encode(piece)]

    async def sample(self, request, on_token=None):
        generation = Generation(request, on_token, Guide(request, self.tokenizer, self.width))
        for token in [*self.tokens, self.tokenizer.eos_token_id]:
            allowed = unpack(generation.allowed, self.width)
            assert not generation.allowed or request.calls or not allowed[-30:].any()
            if not allowed[token]:
                raise Refused(self.tokenizer.decode([token]))
            generation.add(token, 0.0)
            if generation.finish_reason:
                break
        return generation.sample()


@pytest.fixture(scope="module")
def tokenizer():
    made = make_tokenizer()
    made.add_tokens(["EN", "D!", ">no", "<b>"])
    made.add_special_tokens({"additional_special_tokens": ["[INST]"]})
    return made


def scripted(tokenizer, *pieces, opened=False, thinking=None, written=None, **train):
    template = ChatTemplate(tokenizer, thinking=opened or None, written=written)
    sampling = for_training(configured(thinking, **train), template)
    return Player(Scripted(tokenizer, pieces), template, 10_000, sampling)


def answer(player, messages=ASKED, tools=()):
    policy = RecordingPolicy(player, 0)
    reply = asyncio.run(policy.answer(Question(messages, list(tools))))
    return reply, policy.turns[0]


@pytest.mark.parametrize(
    "limits",
    [
        {"top_p": 0.3},
        {"top_p": 0.95},
        {"top_k": 7},
        {"top_k": 9999},
        {"min_p": 0.1},
        {"top_k": 200, "top_p": 0.8, "min_p": 0.02},
    ],
)
def test_truncation_keeps_what_transformers_keeps(limits):
    torch.manual_seed(0)
    logits = torch.randn(12, 3000) * torch.linspace(0.2, 6, 12)[:, None]
    sampling = Sampling(0.7, min_tokens=1, stop_ids=(int(logits[-1].argmax()),), **limits)
    expected = (logits / 0.7).index_fill(1, torch.tensor(sampling.stop_ids), -torch.inf)
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in limits.items():
        expected = warpers[name](value)(None, expected)
    batch = [Generation(Request((5,), sampling, seed)) for seed in range(12)]
    tokens, logprobs, _ = draw(logits, batch)
    kept = np.stack([unpack(one.allowed, 3000) for one in batch])
    assert (kept == expected.isfinite().numpy()).all()
    assert_close(logprobs, expected.log_softmax(-1)[range(12), tokens])


@pytest.mark.parametrize("width", [2, 3, 20])
def test_top_p_replays_with_ratio_one_however_the_vocabulary_is_padded(width):
    logits = torch.tensor([[0.5, 0.3, 0.2] + [0.9] * 17]).log()
    generation = Generation(Request((5,), Sampling(top_p=0.7)))
    (token,), (logprob,), _ = draw(logits[:, :3].clone(), [generation])
    replayed = log_distribution(logits[:, :width], [1.0], [Mask((), generation.allowed)])[0]
    assert_close(replayed.exp(), [0.625, 0.375] + [0] * (width - 2))
    assert float(replayed[token]) == pytest.approx(float(logprob))


def test_an_allowed_set_is_small_and_evaluation_is_not_truncated(tiny):
    few = np.arange(152_000) % 5000 == 0
    assert len(pack(few)) < 300 and len(pack(~few)) < 300
    config = configured(top_p=0.5, top_k=3, min_p=0.1)
    assert for_evaluation(config, tiny.template) == Sampling(0.0, stop_ids=tiny.template.stop_ids)


@pytest.mark.parametrize(
    ("pieces", "stops", "text", "unsampled"),
    [
        (["a", "EN", "D!", "z"], ["END"], "a", 1),
        (["a", "EN", "D!", "z"], ["!", "ND"], "aE", 1),
        (["EN", "a", "EN"], ["END"], "ENaEN", -1),
        (["é日", "本", "z"], ["本"], "é日", 1),
        (["<think>END</think>\n\n", "yes", "\n", "z"], ["END", "\n"], "yes", 1),
    ],
)
def test_a_stop_sequence_cuts_the_text_streamed_or_not(tokenizer, pieces, stops, text, unsampled):
    player = scripted(tokenizer, *pieces, stop_sequences=stops, min_completion_tokens=50)
    reply, turn = answer(player)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert turn.sample.tokens == (*player.sampler.tokens, END)[: -1 - unsampled or None]
    streamed = []
    assert Chat(player, None).send("Hi", on_text=streamed.append).text == text
    assert "".join(streamed) == reply.message["content"]


def test_a_later_turn_has_the_sampled_ids_without_the_stop_text(tokenizer):
    player = scripted(tokenizer, "a", "b", "EN", "D!", stop_sequences=["ND"])
    policy = RecordingPolicy(player, 0)
    first = asyncio.run(policy.answer(Question(ASKED, [])))
    messages = [*ASKED, first.message, *ASKED]
    asyncio.run(policy.answer(Question(messages, [])))
    assert tokenizer.decode(policy.turns[1].prompt) == player.template.prompt(messages).text
    kept = policy.turns[0].ids[:-2]  # with "a" and "b" apart, which the tokenizer would merge
    assert first.text == "abE" and policy.turns[1].prompt[: len(kept)] == kept


def test_following_the_text_decodes_only_a_few_tokens_at_a_time(tokenizer):
    rng, sizes = random.Random(0), []
    stray = tokenizer.encode("é", add_special_tokens=False)[1]
    tokens = [rng.randrange(300) for _ in range(1000)] + [stray] * 99 + tokenizer.encode("日本")
    stream = TextStream(lambda ids: sizes.append(len(ids)) or tokenizer.decode(ids))
    assert "".join(map(stream.add, tokens)) == tokenizer.decode(tokens)
    assert max(sizes) <= 32


@pytest.mark.parametrize(
    ("pieces", "opened", "count"),
    [
        (["<think>xyz</think>no"], False, 3),
        (["xyzw</think>no"], True, 4),
        (["xy"], True, 2),
        (["no"], False, 0),
    ],
)
def test_thinking_tokens_are_counted_closed_or_not(tokenizer, pieces, opened, count):
    player = scripted(tokenizer, *"".join(pieces), opened=opened)
    assert answer(player)[1].thinking_tokens == count


@pytest.mark.parametrize(
    ("structure", "valid"),
    [
        ({"json": SCHEMA}, fits_schema),
        ({"regex": r"\d{2}/[a-c]+"}, re.compile("[0-9]{2}/[a-c]+").fullmatch),
        ({"choice": ["yes", 'a "日"\n']}, ["yes", 'a "日"\n'].__contains__),
    ],
)
def test_replies_follow_the_structure_and_end_with_any_stop_token(tiny, structure, valid):
    template = ChatTemplate(tiny.template.tokenizer, (OTHER_END,))
    config = configured(structured_outputs=structure, temperature=3.0, min_completion_tokens=20)
    sampler = LocalSampler(tiny.model, tiny.compute(), tokenizer=template.tokenizer)
    requests = [Request((5, 6), for_training(config, template), seed) for seed in range(16)]
    samples = [turn.sample for turn in sample_all(sampler, requests)]
    assert all(valid(template.decode(sample.tokens[:-1])) for sample in samples)
    assert {sample.tokens[-1] for sample in samples} == {END, OTHER_END}
    assert "regex" not in structure or min(len(sample.tokens) for sample in samples) > 20


def test_the_learner_and_peft_normalise_over_the_samplers_tokens(tiny, tmp_path):
    adapter = tiny.adapter()
    controls = [
        {"structured_outputs": {"json": SCHEMA}, "top_p": 0.9},
        {"structured_outputs": YES_OR_NO, "min_completion_tokens": 8},
        {"top_k": 5, "min_p": 0.1},
        {"stop_sequences": ["a", "b"]},
    ]
    configs = [configured(temperature=0.8, max_completion_tokens=24, **one) for one in controls]
    requests = [Request((5, 6), for_training(one, tiny.template), 1, adapter) for one in configs]
    sampler = LocalSampler(tiny.model, tiny.compute(), tokenizer=tiny.template.tokenizer)
    turns = sample_all(sampler, requests)
    assert [bool(turn.sample.allowed) for turn in turns] == [True, True, True, False]
    learner, examples = Learner(tiny.model, adapter, tiny.compute()), list(map(example, turns))
    reference, plain = tiny.reference(adapter, tmp_path), []
    for turn, learned in zip(turns, learner.logprobs(examples, adapter), strict=True):
        tokens = turn.sample.tokens
        logits = reference(torch.tensor([turn.ids])).logits[0, len(turn.prompt) - 1 : -1] / 0.8
        kept = np.stack([unpack(turn.mask(i).allowed, logits.shape[1]) for i in range(len(tokens))])
        logprobs = logits.masked_fill(~torch.from_numpy(kept), -torch.inf).log_softmax(-1)
        plain.append(logprobs[range(len(tokens)), tokens])
        assert_close(learned, turn.sample.logprobs)
        assert_close(plain[-1], turn.sample.logprobs)
    torch.cat(plain).mean().neg().backward()
    learner.backward(examples, lambda targets: -targets.logprobs)
    expected = {n.replace(".default", ""): w.grad for n, w in reference.named_parameters()}
    for name, weight in learner.weights.items():
        (theirs,) = (grad for key, grad in expected.items() if name in key)
        assert_close(weight.grad, theirs)


@pytest.mark.parametrize(
    ("pieces", "options", "outcome"),
    [
        (["so</think>", "\n\n", "no"], {"opened": True}, "no"),
        (["<think>so</think>", "yes"], {"thinking": True}, "yes"),
        (["\n<think>so</think>", "yes"], {"thinking": True}, "yes"),
        (["\n\n"], {"thinking": True}, "refused \n"),
        (["yes"], {"thinking": True}, "yes"),
        (["<think>"], {"thinking": False}, "refused <"),
        (["<think>"], {}, "refused <"),
        (["so"], {"opened": True}, "refused <|end|>"),
        (["ye"], {}, "refused <|end|>"),
        (["so</think>", "x"], {"opened": True}, "refused x"),
        (["so</think", ">no"], {"opened": True}, "refused >no"),
        (["so</think>", "<think>"], {"opened": True, "thinking": True}, "refused <"),
        ([*"<b>"], {"structured_outputs": {"regex": "<b>"}}, "<b>"),
        (["<|start|>"], {"structured_outputs": {"regex": ".*"}}, "refused <|start|>"),
        (["[INST]"], {"structured_outputs": {"regex": ".*"}}, "refused [INST]"),
        (['{\n  "a": [1, 2]\n}'], {"structured_outputs": "json"}, '{\n  "a": [1, 2]\n}'),
        (["{", "\n", "\n"], {"structured_outputs": "json"}, "refused \n"),
        (["{", " ", " "], {"structured_outputs": "json"}, "refused  "),
        (["a-a-a"], {"structured_outputs": {"regex": "a(-a)+"}, "stop_sequences": ["-"]}, "a-a"),
    ],
)
def test_what_a_grammar_lets_pass(tokenizer, pieces, options, outcome):
    player = scripted(tokenizer, *pieces, **{"structured_outputs": YES_OR_NO} | options)
    try:
        text = answer(player)[0].text
    except Refused as token:
        text = f"refused {token}"
    assert text == outcome


def test_a_prefill_is_the_start_of_the_answer(tokenizer):
    def after(prefill, rest, **options):
        player = scripted(tokenizer, rest, structured_outputs=YES_OR_NO, **options)
        return answer(player, [*ASKED, {"role": "assistant", "content": prefill}])[0].text

    assert after("y", "es") == after("y", "es", opened=True) == "es"
    assert after("<think>so", " on</think>\nno") == "no"
    with pytest.raises(Refused):
        after("y", "no")
    with pytest.raises(Unscored, match="prefill 'maybe' does not fit"):
        after("maybe", "")


def test_a_turn_with_tools_calls_one_or_follows_the_structure(tokenizer):
    tools = tidy_schemas([{"name": "add"}])

    def saying(text):
        return answer(scripted(tokenizer, text, structured_outputs=YES_OR_NO), tools=tools)[0]

    (call,) = saying('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>').tool_calls
    assert (call.name, call.arguments, saying("yes").text) == ("add", {"a": 1}, "yes")
    for text in ("maybe", '<tool_call>{"name": "other"', "<tool_call>"):
        with pytest.raises(Refused):
            saying(text)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_call_passes_the_grammar_as_each_published_template_writes_it(name):
    tools = tidy_schemas([{"name": "add", "description": "Adds.", "parameters": PARAMETERS}])
    (call,) = tidy_messages([{"role": "assistant", "tool_calls": [ADDING]}])
    player = scripted(published(name), structured_outputs=YES_OR_NO)
    player.sampler.tokens = player.template.gold_turn(ASKED, call, tools).sample.tokens
    assert [one.arguments for one in answer(player, tools=tools)[0].tool_calls] == [{"a": 1}]


def test_the_space_after_a_plain_prompt_is_no_part_of_the_answer(tokenizer):
    plain, streamed = partial(scripted, tokenizer, written=BUILT_IN["plain"]), []
    assert answer(plain(" yes", structured_outputs=YES_OR_NO))[0].text == "yes"
    reply = Chat(plain(" no way", stop_sequences=[" "]), None).send("Hi", on_text=streamed.append)
    assert reply.text == "".join(streamed) == "no"


def test_sentencepiece_keeps_its_spaces_and_its_characters_in_bytes():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁ab", "▁a", "▁b"]
    vocabulary = {piece: place for place, piece in enumerate(pieces)}
    made = LlamaTokenizer(vocabulary, [("▁", "a"), ("▁", "b")])
    made.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    for text, options in (
        ("a 日", {"stop_sequences": ["本 b"]}),
        ("a 日本", {"stop_sequences": [" b"]}),
        ("a 日本 b a", {"structured_outputs": {"regex": " ?a .. b a"}}),
    ):
        streamed = []
        reply = Chat(scripted(made, "a 日本 b a", **options), None).send(
            "a", on_text=streamed.append
        )
        assert reply.text == "".join(streamed) == text


def test_one_requests_dead_end_leaves_the_others_alone(tiny):
    sampler = LocalSampler(tiny.model, tiny.compute(), tokenizer=tiny.template.tokenizer)
    good = for_training(configured(structured_outputs=YES_OR_NO), tiny.template)
    endless = replace(good, stop_ids=())

    async def ask():
        asking = (sampler.sample(Request((5,), one)) for one in (endless, Sampling(1.0, 9), good))
        return await asyncio.gather(*asking, return_exceptions=True)

    failed, free, chosen = asyncio.run(ask())
    assert isinstance(failed, Unscored) and len(free.tokens) == 9
    assert tiny.template.decode(chosen.tokens[:-1]) in YES_OR_NO["choice"]


@pytest.mark.parametrize(
    "form",
    [SCHEMA, json.dumps(SCHEMA), {"json": SCHEMA}, {"schema": json.dumps(SCHEMA, indent=1)}],
)
def test_every_form_of_a_schema_is_stored_alike_and_in_order(form):
    config = configured(structured_outputs=form)
    stored = json.loads(json.dumps(config.model_dump(mode="json"), sort_keys=True))
    assert stored["train"]["structured_outputs"]["json"] == json.dumps(SCHEMA)
    assert stored_config(stored).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("structure", "complaint"),
    [
        ({"regx": "a"}, "Did you mean 'regex'"),
        ({"regex": "a", "choice": ["a"]}, "sets regex and choice"),
        ({"json": SCHEMA, "whitespace_pattern": " "}, "whitespace_pattern is not supported"),
        ({"grammar": "root ::= x"}, "grammar is not supported"),
        ({"json": "{"}, "not a JSON object"),
        ({"json": {"typ": "object"}}, "any JSON value would pass"),
        ({"json": {"type": "text"}}, "Invalid type"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#"}}, "no text matches"),
        ({"json_object": False}, "json_object cannot be False"),
        ({"choice": []}, "choice cannot be"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": "("}, "unclosed group"),
    ],
)
def test_a_bad_structure_is_refused_before_sampling(tiny, structure, complaint):
    with pytest.raises(InputError, match=complaint) as raised:
        for_training(configured(structured_outputs=structure), tiny.template)
    assert raised.value.key.startswith("train.structured_outputs")


def test_a_schema_fetches_nothing(tiny, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for place in (address, (tmp_path / "schema.json").as_uri()):
            with pytest.raises(InputError, match="cannot be used"):
                for_training(configured(structured_outputs={"$ref": place}), tiny.template)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_real_tokenizer_follows_a_schema_and_a_long_list():
    real = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = '{"z": "é", "a": 7}'
    player = scripted(real, text, structured_outputs=SCHEMA)
    assert answer(player)[0].text == text
    with pytest.raises(Refused, match="yes"):
        answer(replace(player, sampler=Scripted(real, ['{"z": "', "yes"])))
    many = {"choice": [f"label {n}" for n in range(10_000)]}
    assert answer(scripted(real, "label 9999", structured_outputs=many))[0].text == "label 9999"


def test_a_run_trains_evaluates_and_chats_under_its_controls(project):
    project.reward("float(reply.count('a'))")
    train = """max_steps = 2\ntop_p = 0.9\nmask_truncated = true\nstop_sequences = ["!"]
    structured_outputs = { regex = "[ac]{2}(!x)?" }"""
    project.configure("grpo", train, rest='[compute]\ndtype = "float32"')
    burnish.train(project.config, quiet=True, skip_check=True)
    assert all(s["logprob_mismatch"] < 1e-4 and s["grad_norm"] > 0 for s in project.lines())
    replies = [one["reply"] for n in ("base", "step-2") for one in project.lines(f"eval/{n}.jsonl")]
    replies.append(burnish.chat("job", temperature=1.0).send("Hi").text)
    assert all(re.fullmatch("[ac]{2}", reply) for reply in replies)
    with pytest.raises(InputError, match=r"train\.structured_outputs\.regex was"):
        burnish.train(project.config, overrides={"train.structured_outputs.regex": "a"}, quiet=True)


def test_chat_uses_the_template_of_a_run_or_of_a_bare_adapter(project):
    template = project.write("own.jinja", "Listen. " + CHATML)
    overrides = {"chat_template": "own.jinja", "train.structured_outputs": YES_OR_NO}
    burnish.train(project.config, overrides=overrides, quiet=True)
    assert {one["reply"] for one in project.lines("eval/base.jsonl")} <= {"yes", "no"}
    bare = shutil.copytree(project.run / "adapter", project.folder / "bare")
    (bare / "chat_template.jinja").write_text("Bare. " + CHATML)
    template.unlink()
    for name, start in (("job", "Listen."), (bare, "Bare.")):
        assert burnish.chat(name)._player.template.prompt(ASKED).text.startswith(start)


def test_chat_loads_the_model_as_its_run_did_and_a_bare_adapter_trusts_nothing(
    project, monkeypatch
):
    chosen = {"trust_remote_code": True, "compute.backend": "general", "eval.max_examples": 0}
    chosen |= {"compute.quantization": "8bit", "train.max_steps": 1}
    burnish.train(project.config, overrides=chosen, quiet=True)
    bare = shutil.copytree(project.run / "adapter", project.folder / "bare")
    loaded, load = [], Blueprint.load
    monkeypatch.setattr(Blueprint, "load", lambda *given: loaded.append(given[0]) or load(*given))
    assert all(burnish.chat(name, max_tokens=2).send("Hi").finish_reason for name in ("job", bare))
    choices = [(one.backend, one.quantization, one.source.trusted) for one in loaded]
    assert choices == [("general", "8bit", True), ("tuned", None, False)]
