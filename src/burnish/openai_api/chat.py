"""A chat request, and the messages and tools that it stands for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from burnish.errors import InputError, shorten
from burnish.messages import tidy_messages, tidy_schemas
from burnish.openai_api.errors import ApiError
from burnish.openai_api.fields import Body, Count, GenerationRequest, Likeliest, Neutral
from burnish.types import Message, Schema

MAX_MESSAGES, MAX_TOOLS = 10_000, 128


class _Echoed(Body):
    """Clients send a reply back whole, with whatever fields their library has added."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Echoed):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    NEUTRAL: ClassVar[Neutral] = {"detail": ("auto",)}

    url: str

    @field_validator("url")
    @classmethod
    def _holds_its_image(cls, url: str) -> str:
        if not url.startswith("data:"):
            raise ValueError("no file is read and nothing is fetched, so send a data: URL")
        return url


class ImagePart(_Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl


_Parts = Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]],
    BeforeValidator(
        lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given
    ),
]


class ChatMessage(_Echoed):
    NEUTRAL: ClassVar[Neutral] = {"audio": (), "function_call": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Parts | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def plain(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"reasoning"})
        reasoning = self.reasoning_content or self.reasoning
        return message | {"content": message.get("content") or "", "reasoning_content": reasoning}


class _FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: _FunctionName


class ChatRequest(GenerationRequest):
    NEUTRAL: ClassVar[Neutral] = {
        **GenerationRequest.NEUTRAL,
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "add_generation_prompt": (True,),
        "chat_template_kwargs": ({},),
        **dict.fromkeys(("functions", "function_call", "audio", "prediction"), ()),
        **dict.fromkeys(("reasoning_effort", "verbosity", "web_search_options"), ()),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs = true.", param="top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            cause = "max_tokens and max_completion_tokens differ. Give only one."
            raise ApiError(400, cause, param="max_tokens")
        return self

    @property
    def longest_reply(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def conversation(self) -> list[Message]:
        """Tidy messages. Raises ApiError."""
        try:
            return tidy_messages([message.plain() for message in self.messages])
        except InputError as error:
            raise ApiError.of(error, "messages") from None

    def schemas(self) -> list[Schema]:
        """The tools that the model is shown: none for tool_choice "none". Raises ApiError."""
        if any(tool.get("type", "function") != "function" for tool in self.tools or ()):
            raise ApiError(400, 'Only tools of the type "function" can be used.', param="tools")
        try:
            schemas = tidy_schemas(self.tools or [])
        except InputError as error:
            raise ApiError.of(error, "tools") from None
        if not all(isinstance(one["function"].get("parameters") or {}, dict) for one in schemas):
            raise ApiError(400, "A tool's parameters must be a JSON schema.", param="tools")
        return [] if self.tool_choice == "none" else schemas

    def required_tools(self) -> list[Schema]:
        """Those of which the reply must call one: none if it may answer. Raises ApiError."""
        choice = self.tool_choice
        if choice in ("auto", "none"):
            return []
        name = choice.function.name if isinstance(choice, NamedTool) else None
        tools = [one for one in self.schemas() if name in (None, one["function"]["name"])]
        if not tools:
            wanted = "a tool" if name is None else repr(shorten(name))
            cause = f"tool_choice asks for {wanted}, which tools does not describe."
            raise ApiError(400, cause, param="tool_choice")
        return tools
