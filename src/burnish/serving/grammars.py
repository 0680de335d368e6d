"""Grammars for a request's response_format, and for a tool call that it demands."""

import json
import re
from collections.abc import Sequence

from burnish.config.schema import Config
from burnish.config.structure import StructureConfig
from burnish.errors import InputError
from burnish.messages import tidy_messages
from burnish.openai_api.errors import ApiError
from burnish.openai_api.fields import NamedSchema, ResponseFormat
from burnish.sampler.grammar import Grammar
from burnish.templates.chat import ChatTemplate, Prompt
from burnish.templates.rendering import GREETING
from burnish.training.replies import call_openings
from burnish.training.sampling import for_evaluation
from burnish.types import Schema, split_thinking

_PROBE_NAME, _PROBE_ARGUMENTS = "Xk7tool", {"Xk7key": "value"}
_QUOTED_GRAMMAR = " 1 | %llguidance"  # how its errors go on, in terms that no client wrote
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def for_answer(wanted: ResponseFormat, config: Config, template: ChatTemplate) -> str | None:
    structure = wanted.structure()
    return _checked(structure, config, template, "response_format").written() if structure else None


def for_call(
    tools: Sequence[Schema], config: Config, template: ChatTemplate
) -> tuple[str, tuple[str, ...]]:
    """The grammar of a reply that calls one of the tools, and the openings that it lets pass.

    Where the template writes arguments as JSON, they follow the tool's schema. Otherwise the
    call is free once it has named its tool.
    """
    call = {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}
    asked, reply = tidy_messages([GREETING, {"role": "assistant", "tool_calls": [call]}])
    written = template.decode(template.gold_turn([asked], reply, tools).sample.tokens[:-1])
    before, is_json, after = (
        split_thinking(written)[1].strip().partition(json.dumps(_PROBE_ARGUMENTS))
    )
    if not is_json or _PROBE_NAME not in before:
        openings = call_openings(template, Prompt("", (), tools))
        choice = StructureConfig.model_validate({"choice": list(openings)})
        return _checked(choice, config, template, "tools").written(), openings
    calls, rules = [], []
    for place, tool in enumerate(tools):
        arguments = _checked(_arguments_of(tool), config, template, "tools")
        opening, closing = (
            _literal(text, template, tool["function"]["name"]) for text in (before, after)
        )
        calls.append(f"{opening} arguments_{place} {closing}")
        rules.append(f"arguments_{place}: {arguments.answer}")
    return arguments._replace(answer="\n".join([" | ".join(calls), *rules])).written(), ()


def _arguments_of(tool: Schema) -> StructureConfig:
    schema = (tool["function"].get("parameters") or _NO_ARGUMENTS) | {"type": "object"}
    named = NamedSchema.model_validate({"schema": schema})
    structure = ResponseFormat(type="json_schema", json_schema=named).structure()
    assert structure
    return structure


def _literal(text: str, template: ChatTemplate, name: str) -> str:
    """In a grammar, text cannot match a special token: that has to be named by its id."""
    added = template.tokenizer.get_added_vocab()
    pieces = re.split(r"(<[^<>]+>|\[[^\[\]]+\])", text)
    return " ".join(
        f"<[{added[piece]}]>" if piece in added else json.dumps(piece.replace(_PROBE_NAME, name))
        for piece in pieces
        if piece
    )


def _checked(
    structure: StructureConfig, config: Config, template: ChatTemplate, param: str
) -> Grammar:
    train = config.train.updated(structured_outputs=structure)
    try:
        return Grammar.read(for_evaluation(config.updated(train=train), template).grammar or "")
    except InputError as error:
        cause = error.cause.replace("structured_outputs", param).partition(_QUOTED_GRAMMAR)[0]
        raise ApiError(400, cause, param=param) from None
