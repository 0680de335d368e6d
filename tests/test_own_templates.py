"""Chat templates that a config names, and models that have none."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from test_templates import chat, gold_turns, sentencepiece
from tiny import END, make_tokenizer
from transformers import AutoTokenizer

import burnish
from burnish.errors import InputError
from burnish.messages import tidy_schemas
from burnish.templates.chat import ChatTemplate
from burnish.templates.choosing import BUILT_IN, read_template
from burnish.types import Sample


@pytest.fixture(scope="module", params=["bytes", "gpt2"])
def plain(request):
    if request.param == "bytes":
        return ChatTemplate(make_tokenizer(None), written=BUILT_IN["plain"])
    found = try_to_load_from_cache("distilbert/distilgpt2", "tokenizer.json")
    if not isinstance(found, str):
        pytest.skip("distilbert/distilgpt2 is not downloaded")
    tokenizer = AutoTokenizer.from_pretrained(Path(found).parent)
    return ChatTemplate(tokenizer, written=BUILT_IN["plain"])


def sampled(template, prompt, text):
    ids = template.tokenizer.encode(text, add_special_tokens=False)
    return template.read(prompt, Sample((*ids, template.tokenizer.eos_token_id)))


@pytest.mark.parametrize("reply", ["yes", " yes", "\nyes", "\n\n  yes\n", ": 1"])
def test_a_plain_reply_is_read_back_as_it_was_trained(plain, reply):
    (turn,) = gold_turns(plain, chat("one", reply))
    tokenizer = plain.tokenizer
    text = f"{tokenizer.bos_token}User: one\n\nAssistant: {reply}{tokenizer.eos_token}"
    assert list(turn.ids) == tokenizer.encode(text, add_special_tokens=False)
    assert plain.decode(turn.prompt).endswith("Assistant:")
    assert plain.read(plain.prompt(chat("one")), turn.sample).reply.text == reply


def test_sentencepiece_loses_only_the_templates_own_space():
    template = ChatTemplate(sentencepiece(), written=BUILT_IN["plain"].replace(":", "/"))
    for reply in ("yes", " yes"):
        (turn,) = gold_turns(template, chat("one", reply))
        assert template.read(template.prompt(chat("one")), turn.sample).reply.text == reply


@pytest.mark.parametrize("written", [" yes", "yes", "\nyes"])
def test_plain_turns_keep_their_ids(plain, written):
    first = sampled(plain, plain.prompt(chat("one")), written)
    following = plain.prompt(chat("one", first.reply.text, "two"), history=[first]).ids
    kept = (*first.prompt.ids, *first.tokens, plain.tokenizer.eos_token_id)
    assert following[: len(kept)] == kept
    assert plain.decode(following[len(kept) :]) == "\n\nUser: two\n\nAssistant:"


def test_a_plain_prefill_follows_the_space(plain):
    prompt = plain.prompt(chat("one", "It is"))
    assert prompt.text.endswith("Assistant: It is")
    reply = sampled(plain, prompt, " so").reply
    assert (reply.text, reply.message["content"]) == (" so", "It is so")


def test_plain_prompts_for_tools(plain):
    tools = tidy_schemas([{"name": "add", "parameters": {}}])
    prompt = plain.prompt(chat("one"), tools)
    first = sampled(plain, prompt, ' <tool_call>{"name":"add","arguments":{"a":1}}</tool_call>')
    assert [(call.name, call.arguments) for call in first.reply.tool_calls] == [("add", {"a": 1})]
    messages = [*chat("one"), first.reply.message, {"role": "tool", "content": "2"}]
    following = plain.prompt(messages, tools, [first])
    assert following.ids[: len(prompt.ids) + len(first.tokens)] == prompt.ids + first.tokens
    assert following.text.endswith("User: <tool_response>2</tool_response>\n\nAssistant:")


def test_chatml_needs_its_tokens_and_stops_at_its_own():
    tokenizer = make_tokenizer(None)
    with pytest.raises(InputError, match="which the model lacks"):
        ChatTemplate(tokenizer, written=BUILT_IN["chatml"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    chatml = ChatTemplate(tokenizer, written=BUILT_IN["chatml"])
    (turn,) = gold_turns(chatml, chat("one", "yes"))
    assert chatml.decode(turn.ids) == (
        "<|bos|><|im_start|>user\none<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>"
    )
    assert chatml.stop_ids == (END, turn.ids[-1])
    with pytest.raises(InputError, match='"chatml", whose tokens'):
        ChatTemplate(tokenizer).prompt(chat("one"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n{% for m in messages %}", "not valid Jinja, at line 2"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("Hello", "does not write a reply"),
        ("{{ messages[1].content if messages[1] }}", "does not write the user's message"),
        (" \n", "is empty"),
        ('{"chat_template": "{{ messages }}"}', "is JSON"),
    ],
)
def test_a_broken_template_says_what_is_wrong(tmp_path, text, cause):
    (tmp_path / "my.jinja").write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        ChatTemplate(make_tokenizer(), written=read_template("my.jinja", tmp_path))
    assert raised.value.key == "chat_template" or raised.value.where.endswith("my.jinja")


@pytest.mark.parametrize(("name", "told"), [("chatlm", "'chatml'"), ("{{ x }}" * 99, "to a file")])
def test_a_name_that_is_neither_file_nor_built_in_is_refused(tmp_path, name, told):
    with pytest.raises(InputError, match=told):
        read_template(name, tmp_path)


def use_base_model(project):
    project.model = shutil.copytree(project.model, project.folder / "base")
    (project.model / "chat_template.jinja").unlink()
    project.configure()


def test_a_base_model_is_given_the_choices_and_then_trains(project):
    use_base_model(project)
    with pytest.raises(InputError, match=r'(?s)no chat template.*"plain".*my.jinja.*"text"'):
        burnish.train(project.config)
    assert not project.run.exists()
    own = project.write("my.jinja", BUILT_IN["plain"].replace("\n\n", "\n"))
    project.config.write_text('chat_template = "my.jinja"\n' + project.config.read_text())
    verdict = burnish.train(project.config)
    assert verdict.tuned.loss < verdict.base.loss
    assert json.loads((project.run / "run.json").read_text())["chat_template"] == own.read_text()
