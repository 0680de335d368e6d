"""`train.structured_outputs`, in its own form and in Flash's shorthands."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from burnish.config.section import Section, Text
from burnish.errors import InputError, shorten, suggest

KEY = "train.structured_outputs"
_KINDS = ("json", "json_object", "regex", "choice")
_OTHER_NAMES = {"json_schema": "json", "schema": "json", "choices": "choice"}
# A schema with none of these at its top would let any JSON value pass.
_SHAPING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_UNSUPPORTED = {
    "grammar": "Use json, regex or choice.",
    "structural_tag": "Use json, regex or choice.",
    "whitespace_pattern": 'Put "x-guidance": {"whitespace_pattern": …} in the schema.',
    "disable_any_whitespace": 'Put "x-guidance": {"whitespace_flexible": false} in the schema.',
    "disable_additional_properties": 'Put "additionalProperties": false in the schema\'s objects.',
}


class StructureConfig(Section):
    """What an answer must look like: exactly one of these."""

    model_config = ConfigDict(serialize_by_alias=True)

    # Kept as text, since the order of its properties is the order in which they are written.
    json_schema: str | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: Text | None = None
    choice: Annotated[list[Text], Field(min_length=1, max_length=10_000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, given: Any) -> Any:
        if isinstance(given, str):
            any_object = given.strip().lower() in ("json", "json_object")
            given = {"json_object": True} if any_object else _object(given, KEY)
        if not isinstance(given, dict):
            return given
        kind, value = _constraint(given)
        return {kind: _schema_text(value) if kind == "json" else value}


def _constraint(table: dict[str, Any]) -> tuple[str, Any]:
    for name, mend in _UNSUPPORTED.items():
        if table.get(name):
            raise InputError(f"{KEY}.{name} is not supported.", key=f"{KEY}.{name}", mend=mend)
    names = [name for name in table if table[name] is not None and name not in _UNSUPPORTED]
    unknown = [name for name in names if _OTHER_NAMES.get(name, name) not in _KINDS]
    if unknown == names and _SHAPING & table.keys():
        return "json", {name: table[name] for name in table if name not in _UNSUPPORTED}
    if unknown:
        key = shorten(f"{KEY}.{unknown[0]}")
        raise InputError(f"Unknown key {key!r}.", key=key, mend=suggest(str(unknown[0]), _KINDS))
    if len(names) != 1:
        cause = f"{KEY} sets {' and '.join(names) or 'nothing'}."
        raise InputError(cause, key=KEY, mend=f"Set exactly one of: {', '.join(_KINDS)}.")
    return _OTHER_NAMES.get(names[0], names[0]), table[names[0]]


def _schema_text(given: Any) -> str:
    schema = _object(given, f"{KEY}.json")
    if not _SHAPING & schema.keys():
        raise InputError(
            "The schema says nothing of the answer's shape, so any JSON value would pass.",
            key=f"{KEY}.json",
            mend='Give it a "type", or use json_object = true.',
        )
    return json.dumps(schema)


def _object(given: Any, key: str) -> dict[str, Any]:
    try:
        value = json.loads(given) if isinstance(given, str) else given
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        problem = shorten(error)
    else:
        if isinstance(value, dict):
            return value
        problem = f"it is {shorten(repr(value))}"
    raise InputError(
        f"{key} is not a JSON object: {problem}.",
        key=key,
        mend="""Write the schema as a table, or as text like '{"type": "object"}'.""",
    )
