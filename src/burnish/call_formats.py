"""The ways in which models write tool calls, and how to read each."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.errors import shorten
from burnish.messages import call_id
from burnish.types import CLOSE_THINKING, Schema, ToolCall, split_thinking

Call = tuple[str, dict[str, Any]]
# Reads the calls in one marked block, or raises ValueError. It may need the tools' types.
Reader = Callable[[str, Sequence[Schema]], list[Call]]

_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEYED_ARGUMENT = re.compile(
    r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL
)
_MARKED_NAME = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class CallFormat:
    name: str
    block: re.Pattern[str]  # finds each block of calls, closed or not, and captures its inside
    read: Reader

    def parse(self, text: str, tools: Sequence[Schema], turn: int) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and the calls. Those in the reasoning are only thoughts."""
        if not tools or not split_thinking(text)[1]:
            return text, []
        reasoning, closing, answer = text.rpartition(CLOSE_THINKING)
        calls: list[ToolCall] = []
        for block in self.block.finditer(answer):
            try:
                for name, arguments in self.read(block[1].strip(), tools):
                    json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
                    calls.append(ToolCall(call_id(turn, len(calls)), name, arguments))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
                problem = f"The tool call could not be read: {shorten(error)}"
                calls.append(ToolCall(call_id(turn, len(calls)), "", {}, problem))
        if not calls or any(call.error for call in calls):
            return text, calls
        return (reasoning + closing + self.block.sub("", answer)).rstrip(), calls


def _read_json(text: str, tools: Sequence[Schema]) -> list[Call]:
    value = json.loads(text, strict=False)  # models write line breaks in code as they are
    return [_json_call(call) for call in (value if isinstance(value, list) and value else [value])]


def _json_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it needs a "name" and "arguments"')
    return value["name"], _object(value.get("arguments", value.get("parameters", {})))


def _object(arguments: Any) -> dict[str, Any]:
    arguments = json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    return arguments


def _read_bare_json(text: str, tools: Sequence[Schema]) -> list[Call]:
    """With no mark around a call, other JSON is just an answer."""
    value, end = json.JSONDecoder(strict=False).raw_decode(text)
    if "name" not in value or not value.keys() & {"parameters", "arguments"}:
        return []
    rest = text[end:].lstrip("; \n")
    return [_json_call(value), *(_read_bare_json(rest, tools) if rest.startswith("{") else [])]


def _read_marked(text: str, tools: Sequence[Schema]) -> list[Call]:
    named = _MARKED_NAME.fullmatch(text)
    return [(named[1], _object(named[2]))] if named else _read_json(text, tools)


def _read_xml(text: str, tools: Sequence[Schema]) -> list[Call]:
    if not (function := _XML_FUNCTION.fullmatch(text)):
        raise ValueError("it needs <function=name>…</function>")
    return [_tagged_call(function[1], function[2], _XML_ARGUMENT, tools)]


def _read_keyed(text: str, tools: Sequence[Schema]) -> list[Call]:
    name, mark, rest = text.partition("<arg_key>")
    if not re.fullmatch(r"[\w.-]+\s*", name):
        raise ValueError("it needs to start with the tool's name")
    return [_tagged_call(name.strip(), mark + rest, _KEYED_ARGUMENT, tools)]


def _tagged_call(name: str, text: str, argument: re.Pattern[str], tools: Sequence[Schema]) -> Call:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    properties = (functions.get(name, {}).get("parameters") or {}).get("properties", {})
    arguments, place = {}, 0
    while found := argument.match(text, place):
        arguments[found[1]], place = _typed(found[2], properties.get(found[1], {})), found.end()
    if text[place:].strip():
        raise ValueError("an argument is not closed")
    return name, arguments


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """Between tags, only the schema tells the text 007 from a number."""
    if any("string" in option.get("type", "") for option in schema.get("anyOf", [schema])):
        return text
    try:
        return _literal(ast.parse(text.strip(), mode="eval").body)
    except (ValueError, SyntaxError):
        return text


def _read_python(text: str, tools: Sequence[Schema]) -> list[Call]:
    calls = []
    for statement in ast.parse(text or "pass").body:
        value = getattr(statement, "value", None)
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
                raise ValueError("it needs the form name(argument=value)")
            arguments = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
            calls.append((ast.unparse(call.func), arguments))
    return calls


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_JsonWords().visit(node))


def _between(opening: str, closing: str) -> re.Pattern[str]:
    opening, closing = re.escape(opening), re.escape(closing)
    return re.compile(rf"{opening}(.*?)(?:{closing}|(?={opening})|\Z)", re.DOTALL)


_TOOL_CALL_TAGS = _between("<tool_call>", "</tool_call>")
TAGGED_JSON = CallFormat("JSON in tags", _TOOL_CALL_TAGS, _read_json)
FORMATS = (
    TAGGED_JSON,
    CallFormat("XML", _TOOL_CALL_TAGS, _read_xml),
    CallFormat("keys and values in tags", _TOOL_CALL_TAGS, _read_keyed),
    CallFormat("Mistral's", _between("[TOOL_CALLS]", "[/TOOL_CALLS]"), _read_marked),
    CallFormat("Python", _between("<function_calls>", "</function_calls>"), _read_python),
    CallFormat("Python", _between("<|tool_call_start|>", "<|tool_call_end|>"), _read_python),
    CallFormat(
        "bare JSON", re.compile(r"\A\s*(?:<\|python_tag\|>)?(\{.*)", re.DOTALL), _read_bare_json
    ),
)
