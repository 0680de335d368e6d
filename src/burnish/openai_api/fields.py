"""What all request bodies share: a field acts, or it is refused."""

from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from burnish.config.structure import StructureConfig
from burnish.errors import InputError, shorten, suggest
from burnish.openai_api.errors import ApiError

MAX_CHOICES, MAX_LIKELIEST, MAX_STOPS = 128, 20, 16

Neutral = Mapping[str, tuple[Any, ...]]
Count = Annotated[int, Field(ge=1, le=10**9)]
Likeliest = Annotated[int, Field(ge=0, le=MAX_LIKELIEST)]
_Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Body(BaseModel):
    """A field that is null counts as left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Fields that cannot act here, with the values at which they would do nothing anyway.
    NEUTRAL: ClassVar[Neutral] = {}
    # Labels for a provider's records, which change no reply.
    LABELS: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, body: Any) -> Self:
        """Raises ApiError."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = max(error.errors(), key=lambda one: len(one["loc"]))
        # A union's branches are named in the place, but are no part of the body.
        steps = [str(step) for step, _ in groupby(problem["loc"]) if "[" not in str(step)]
        place = shorten(".".join(steps))
        if problem["type"] == "extra_forbidden":
            mend = suggest(place, cls.model_fields) if len(steps) == 1 else "Remove it."
            raise ApiError(400, f"Unknown field {place!r}. {mend}", param=place)
        reason = "it must be an object" if problem["type"] == "model_type" else problem["msg"]
        reason = shorten(reason.removeprefix("Value error, "), 300)
        raise ApiError(400, f"{place or 'The body'} is invalid: {reason}.", param=place or None)

    @model_validator(mode="before")
    @classmethod
    def _what_acts(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, neutral in cls.NEUTRAL.items():
            if name in given and given.pop(name) not in neutral:
                cause = f"{name} is not supported. Leave it out."
                raise ApiError(400, cause, param=name, code="unsupported_parameter")
        return {name: value for name, value in given.items() if name not in cls.LABELS}


class StreamOptions(Body):
    NEUTRAL: ClassVar[Neutral] = {
        "include_obfuscation": (False,),
        "continuous_usage_stats": (False,),
    }

    include_usage: bool = False


class NamedSchema(Body):
    LABELS = ("name", "description", "strict")  # a schema is always enforced

    shape: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _with_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self

    def structure(self) -> StructureConfig | None:
        if self.type == "text":
            return None
        given = {"json": self.json_schema.shape} if self.json_schema else {"json_object": True}
        try:
            return StructureConfig.model_validate(given)
        except InputError:
            cause = 'The schema does not shape the answer. Give it a "type", and finite numbers.'
            raise ApiError(400, cause, param="response_format") from None


class GenerationRequest(Body):
    """What chat and text completions share. `model_fields_set` tells which fields were given."""

    NEUTRAL: ClassVar[Neutral] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "length_penalty": (1,),
        "logit_bias": ({},),
        "best_of": (1,),
        "use_beam_search": (False,),
        "include_stop_str_in_output": (False,),
        "echo": (False,),
        "priority": (0,),
    }
    LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")

    model: str
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=10**6)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: _Stops | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # vLLM's
    min_tokens: Annotated[int, Field(ge=0, le=10**9)] = 0
    top_k: Annotated[int, Field(ge=-1, le=10**9)] = 0  # -1 and 0 are all
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=256)] = Field(
        default_factory=list
    )
    ignore_eos: bool = False
    return_token_ids: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)
