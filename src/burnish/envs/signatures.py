"""Reads a tool's schema from its signature and docstring, and checks arguments against it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import docstring_parser
from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from burnish.errors import InputError, shorten
from burnish.types import Schema

_MEND = "A tool is a function with named arguments, of types that JSON can hold."


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"The tool {shorten(repr(function))} is not a function.", mend=_MEND)
        named: Any = function.func if isinstance(function, partial) else function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self._function = function
        try:
            self._arguments = _arguments_adapter(function)
            parameters = self._arguments.json_schema(schema_generator=_Untitled)
        except (PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = f"The tool {self.name!r} cannot be described: {shorten(error, 120)}"
            raise InputError(cause, mend=_MEND) from None
        if parameters.get("type") != "object" or not self.name.isidentifier():
            raise InputError(f"The tool {self.name!r} or an argument has no name.", mend=_MEND)
        self.schema = _schema(self.name, inspect.getdoc(named) or "", parameters)

    def call(self, arguments: dict[str, Any]) -> Any:
        try:
            checked = self._arguments.validate_python(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise TypeError("; ".join(problems)) from None
        return self._function(**checked)


def _arguments_adapter(function: Callable[..., Any]) -> TypeAdapter[dict[str, Any]]:
    """Of a stand-in, so that any callable works, and what a partial has bound stays hidden."""
    signature = inspect.signature(function)
    bound = function.keywords if isinstance(function, partial) else {}
    free = [one for one in signature.parameters.values() if one.name not in bound]

    def stand_in(**arguments: Any) -> dict[str, Any]:
        return arguments

    source = function.func if isinstance(function, partial) else function
    stand_in.__module__ = getattr(source, "__module__", "")  # where quoted types are looked up
    stand_in.__annotations__ = {p.name: p.annotation for p in free if p.annotation is not p.empty}
    by_name = [
        p.replace(kind=p.KEYWORD_ONLY) if p.kind is p.POSITIONAL_OR_KEYWORD else p for p in free
    ]
    vars(stand_in)["__signature__"] = inspect.Signature(by_name)
    return TypeAdapter(cast(Any, stand_in), config=ConfigDict(coerce_numbers_to_str=True))


def _schema(name: str, docstring: str, parameters: dict[str, Any]) -> Schema:
    parsed = docstring_parser.parse(docstring)
    for documented in parsed.params:
        if documented.description and documented.arg_name in parameters["properties"]:
            parameters["properties"][documented.arg_name]["description"] = documented.description
    parameters.pop("additionalProperties", None)  # every prompt would pay for its tokens
    description = (parsed.description or "").strip()
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


class _Untitled(GenerateJsonSchema):
    """Writes schemas as models saw them in training: no titles, and in the signature's order."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value
