"""`train.structured_outputs`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from burnish.config.section import Section, Text


class StructureConfig(Section):
    """What an answer must look like: exactly one of these."""

    json_schema: dict[str, Any] | Annotated[str, Field(min_length=1)] | None = None
    json_object: Literal[True] | None = None
    regex: Text | None = None
    choice: Annotated[list[Text], Field(min_length=1, max_length=10_000)] | None = None
