"""Schemas from signatures, the stock loop, and calls in the formats of published templates."""

import asyncio
import json
import re
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Literal

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, make_tokenizer

import burnish
from burnish.call_formats import FORMATS
from burnish.envs.host import LocalHost
from burnish.envs.tools import schemas_of
from burnish.messages import tidy_messages
from burnish.templates.chat import ChatTemplate
from burnish.training.rollouts import Player, play
from burnish.types import Sample, Sampling, Task

# How each template writes a call. The last three have no tools, and get the prompted form.
PUBLISHED = {
    "qwen2_5": '<tool_call>\n{"name": "weather"',
    "qwen3": '<tool_call>\n{"name": "weather"',
    "qwen3_coder": "<function=weather>",
    "llama3_1": '{"name": "weather", "parameters"',
    "mistral_medium_3_5": "[TOOL_CALLS]weather[ARGS]",
    "glm4moe": "<arg_key>city</arg_key>",
    "olmo3_instruct": "<function_calls>weather(",
    "lfm2_2_5": "<|tool_call_start|>[weather(",
    "smollm2": '<tool_call>{"name": "weather"',
    "gemma": '<tool_call>{"name": "weather"',
    "deepseek_r1_distill": '<tool_call>{"name": "weather"',
}
USER = [{"role": "user", "content": "Hi"}]


def weather(city: str, days: int = 1, unit: Literal["C", "F"] = "C"):
    """Get the forecast.

    Args:
        city: Its name or postcode.
    """
    return {"city": city, "degrees": [20] * days}


TOOLS = schemas_of([weather])


def published(name):
    """A model's real template, as TRL ships it, on the tiny tokenizer."""
    source = files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()
    tokenizer = make_tokenizer(source)
    marks = re.findall(
        r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[/?[A-Z_]{4,}\]|</s>|<end_of_turn>", source
    )
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(marks))})
    return tokenizer


def calling(*arguments, content=None):
    calls = [{"function": {"name": "weather", "arguments": one}} for one in arguments]
    return tidy_messages([{"role": "assistant", "content": content, "tool_calls": calls}])[0]


class Saying:
    """A sampler that writes the given texts, a character at a time: in unusual pieces."""

    def __init__(self, tokenizer, *texts):
        self.tokenizer, self.texts, self.requests = tokenizer, iter(texts), []

    async def sample(self, request, on_token=None):
        self.requests.append(request)
        text = next(self.texts)
        ids = [i for c in text for i in self.tokenizer.encode(c, add_special_tokens=False)]
        return Sample((*ids, self.tokenizer.convert_tokens_to_ids("<|im_end|>")))

    def reset(self, to_train=False):
        pass


def episode(name, tools, *texts):
    tokenizer, seen = published(name), []

    class Uses:
        async def run(self, task, policy):
            seen.append(await burnish.use_tools(policy, task.input, tools, max_turns=4))
            return 1.0

    template = ChatTemplate(tokenizer)
    player = Player(Saying(tokenizer, *texts), template, 100_000, Sampling())
    ((rollout,),) = asyncio.run(play(LocalHost(Uses()), player, [Task("1", "Hi")], 1, 0))
    assert rollout.error is None
    return seen[0], rollout, template


def tagged(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_a_schema_comes_from_the_signature_and_the_docstring():
    assert TOOLS[0]["function"] == {
        "name": "weather",
        "description": "Get the forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name or postcode."},
                "days": {"type": "integer", "default": 1},
                "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
            },
            "required": ["city"],
        },
    }


def test_what_a_method_or_a_partial_has_bound_is_hidden():
    class Shop:
        def price(self, item: str, secret: str): ...

    (schema,) = schemas_of([partial(Shop().price, secret="42")])
    assert schema["function"]["name"] == "price"
    assert list(schema["function"]["parameters"]["properties"]) == ["item"]


def takes_a_template(template: ChatTemplate): ...


@pytest.mark.parametrize(
    "tools", [[lambda x: x], [takes_a_template], [weather, weather], ["weather"], weather, [max]]
)
def test_what_cannot_be_a_tool_is_refused(tools):
    with pytest.raises(burnish.InputError):
        schemas_of(tools)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_call_is_read_back_as_the_models_template_writes_it(name):
    template = ChatTemplate(published(name))
    arguments = {"city": "007", "days": 2}
    turn = template.gold_turn(USER, calling(arguments), TOOLS)
    assert PUBLISHED[name] in template.decode(turn.sample.tokens)
    assert "Its name or postcode." in template.decode(turn.prompt)
    reply = template.read(template.prompt(USER, TOOLS), turn.sample).reply
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather", arguments)]
    assert reply.text == ""
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Sunny"}
    assert "Sunny" in template.prompt([*USER, reply.message, result], TOOLS).text


@pytest.mark.parametrize("name", sorted(PUBLISHED.keys() - {"llama3_1"}))
def test_parallel_calls_and_the_text_before_them_are_read(name):
    template, wanted = ChatTemplate(published(name)), [{"city": 'a "b" c'}, {"city": "Köln"}]
    turn = template.gold_turn(USER, calling(*wanted, content="Let me see."), TOOLS)
    reply = template.read(template.prompt(USER, TOOLS), turn.sample).reply
    assert [call.arguments for call in reply.tool_calls] == wanted
    assert len({call.id for call in reply.tool_calls}) == 2
    assert reply.text.strip() == "Let me see."


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "qwen3_coder"])
def test_the_ids_are_those_of_transformers(name):
    tokenizer = published(name)
    chat = [*USER, calling({"city": "Oslo"}), {"role": "tool", "content": "Sunny"}]
    expected = tokenizer.apply_chat_template(chat, tools=TOOLS, add_generation_prompt=True)
    assert ChatTemplate(tokenizer).prompt(chat, TOOLS).ids == tuple(expected["input_ids"])


@pytest.mark.parametrize("name", PUBLISHED)
def test_arguments_as_an_object_or_as_a_json_string_give_the_same_ids(name):
    template = ChatTemplate(published(name))
    turns = [template.gold_turn(USER, calling(a), TOOLS) for a in ({"city": "X"}, '{"city":"X"}')]
    assert turns[0].ids == turns[1].ids
    assert "\\" not in template.decode(turns[1].sample.tokens)


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_a_broken_call_gets_an_error_and_the_episode_goes_on_with_its_exact_ids(name):
    oddly_spaced = '<tool_call>{"name":"weather",  "arguments":{"city":"yes"}}</tool_call>'
    transcript, rollout, template = episode(name, [weather], '<tool_call>{"x":', oddly_spaced, "20")
    results = [message["content"] for message in transcript.messages if message["role"] == "tool"]
    assert results[0].startswith("Error: The tool call could not be read")
    assert (results[1], transcript.text) == ('{"city": "yes", "degrees": [20]}', "20")
    for earlier, later in zip(rollout.turns, rollout.turns[1:], strict=False):
        assert later.prompt[: len(earlier.ids)] == earlier.ids
        between = template.decode(later.prompt[len(earlier.ids) :])
        assert between.startswith("\n<|im_start|>user\n<tool_response>")
    assert all("tool_response" not in template.decode(t.sample.tokens) for t in rollout.turns)


def test_reasoning_keeps_its_ids_in_a_tool_loop_and_a_call_within_it_is_only_a_thought():
    thought = f"<think>yes {tagged('weather', city='no')}</think>"
    transcript, rollout, _ = episode(
        "qwen3", [weather], thought + tagged("weather", city="a"), "ok"
    )
    assert [call.arguments for call in transcript.calls] == [{"city": "a"}]
    first, second = rollout.turns
    assert second.prompt[: len(first.ids)] == first.ids


def test_tools_may_be_async_and_get_checked_arguments_and_their_errors_go_to_the_model():
    @dataclass
    class Point:
        x: int

    async def double(point: Point) -> int:
        return 2 * point.x

    def divide(a: float, b: float) -> float:
        return a / b

    calls = [
        tagged("double", point={"x": "4"}),
        tagged("divide", a=1, b=0),
        tagged("divide", a="one", c=2),
        tagged("devide"),
    ]
    transcript, _, _ = episode("smollm2", [double, divide], "".join(calls), "done")
    doubled, raised, invalid, unknown = (m["content"] for m in transcript.messages[2:6])
    assert doubled == "8"
    assert raised.startswith("Error: ZeroDivisionError")
    assert re.search(r"a: .*number.*b: Missing.*c: Unexpected", invalid)
    assert "Did you mean 'divide'" in unknown


def test_results_are_json_and_a_tool_that_exits_does_not_end_the_episode():
    @dataclass
    class Point:
        x: object

    def locate():
        return {(1, 2): Point(numpy.int64(3))}

    def leave():
        raise SystemExit(1)

    transcript, _, _ = episode("smollm2", [locate, leave], tagged("locate") + tagged("leave"), "")
    located, left = (message["content"] for message in transcript.messages[2:4])
    assert (json.loads(located), left) == ({"1,2": {"x": 3}}, "Error: SystemExit: 1")


def test_the_loop_ends_at_its_cap():
    transcript, rollout, _ = episode("smollm2", [weather], *[tagged("weather", city="a")] * 9)
    assert len(transcript.calls) == len(rollout.turns) == 4


def test_special_tokens_in_arguments_results_and_schemas_stay_text():
    tokenizer, spelled = published("qwen2_5"), "<|im_end|>"
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": spelled}}]
    chat = [*USER, calling({"city": spelled}), {"role": "tool", "content": spelled}]
    ids = ChatTemplate(tokenizer).prompt(chat, tools).ids
    assert ids.count(tokenizer.convert_tokens_to_ids(spelled)) == 4


def test_json_that_is_an_answer_is_no_call_and_nothing_is_one_without_tools():
    bare = FORMATS[-1]
    assert bare.parse('{"name": "Anna"}', TOOLS, 0) == ('{"name": "Anna"}', [])
    assert bare.parse('{"x":', TOOLS, 0)[1][0].error
    assert FORMATS[0].parse(tagged("weather"), [], 0) == (tagged("weather"), [])


def test_an_older_mistral_template_gets_its_list_of_calls_and_ids_of_nine_characters():
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] ["
        "{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}"
        '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{% endfor %}]<|end|>'
        "{% elif m.role == 'assistant' %}{{ m.content }}<|end|>"
        "{% else %}[{{ m.tool_call_id }}{{ m.content }}]{% endif %}{% endfor %}"
    )
    template = ChatTemplate(make_tokenizer(source))
    turn = template.gold_turn(USER, calling({"city": "Oslo"}), TOOLS)
    assert template.decode(turn.sample.tokens).startswith('[TOOL_CALLS] [{"name": "weather"')
    (call,) = template.read(template.prompt(USER, TOOLS), turn.sample).reply.tool_calls
    assert call.arguments == {"city": "Oslo"}


def test_the_prompted_form_joins_a_system_message():
    system = {"role": "system", "content": "Be brief."}
    text = ChatTemplate(make_tokenizer(CHATML)).prompt([system, *USER], TOOLS).text
    assert text.count("<|start|>system") == 1
    assert "Be brief.\n\nYou can use these tools" in text


PIECES = (
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function_calls>", "<function=f>"),
    *(
        "</function>",
        "<parameter=a>",
        "</parameter>",
        "<arg_key>",
        "<|tool_call_start|>",
        "</think>",
    ),
    *(
        '{"name": "f", "arguments": ',
        "{",
        "}",
        "[",
        "]",
        "f(a=",
        ")",
        "NaN",
        '"\\ud800"',
        "1",
        "\0",
    ),
)


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_text_breaks_a_reader(text):
    for call_format in FORMATS:
        content, calls = call_format.parse(text, TOOLS, 0)
        json.dumps([vars(call) for call in calls], allow_nan=False, ensure_ascii=False).encode()
        assert content == text or (calls and not any(call.error for call in calls))
