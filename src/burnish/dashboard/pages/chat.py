"""A chat with a run's base and with the run, side by side. The page holds both conversations."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from burnish.config.schema import TrainConfig
from burnish.dashboard.links import run_url
from burnish.dashboard.paging import Step
from burnish.dashboard.readings import noting_damage
from burnish.dashboard.visits import Actor, TheSite, Visit
from burnish.dashboard.wording import is_going
from burnish.errors import shorten
from burnish.openai_api.errors import ApiError
from burnish.openai_api.guards import read_json
from burnish.runs.checkpoints import checkpoints

MAX_BYTES, MAX_TOKENS = 2**20, 32768

router = APIRouter()


class Said(BaseModel):
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "user", "assistant"]
    content: str


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    messages: Annotated[list[Said], Field(min_length=1)]
    base: bool = False
    step: Annotated[int, Field(ge=1, lt=10**10)] | None = None  # None is the run's result
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    max_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)] = TrainConfig().max_completion_tokens


@router.get("/runs/{name}/chat")
def chat_box(
    visit: Visit, step: Step = None, say: Annotated[str, Query(max_length=2000)] = ""
) -> HTMLResponse:
    folder, system, longest = visit.folder, None, TrainConfig().max_completion_tokens
    steps = [one.step for one in checkpoints(folder)][::-1] if folder else []
    if step and step not in steps:
        raise ApiError(404, f"The run has no checkpoint of step {step:,}.")
    problems: list[str] = []
    if folder:
        with noting_damage(folder, problems):
            manifest = folder.manifest()
            system = manifest.get("system")
            longest = max(longest, manifest["config"]["train"]["max_completion_tokens"])
    return visit.render(
        "chat",
        live=is_going(visit.run) and run_url(visit.run.name, "chat", say=say),  # `step` may go
        has_result=bool(folder and folder.has_adapter()),
        steps=steps,
        step=step,
        say=say,
        system=system or "",
        longest=min(longest, MAX_TOKENS),
        most=MAX_TOKENS,
        problems=problems,
    )


@router.post("/runs/{name}/chat", response_class=Response)
async def reply(viewer: Actor, site: TheSite, name: str, request: Request) -> Response:
    """One side's reply, as OpenAI's stream of events."""
    await run_in_threadpool(site.status, name)
    try:
        question = Question.model_validate(await read_json(request, MAX_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        field = shorten(".".join(map(str, first["loc"]))) or "body"
        raise ApiError(400, f"{field}: {first['msg']}.", param=field) from None
    model = f"{name}/step-{question.step}" if question.step else name
    body = question.model_dump(exclude={"base", "step"}) | {"model": model, "stream": True}
    return await site.chat(viewer, body, question.base)
