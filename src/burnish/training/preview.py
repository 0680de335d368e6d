"""What a run would do, as `--dry-run` reports it."""

from itertools import groupby
from statistics import median_low
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from burnish.images import ImageToken
from burnish.types import Ids, Sample, Turn

if TYPE_CHECKING:
    from burnish.templates.chat import ChatTemplate
    from burnish.training.plan import Plan


class Lengths(BaseModel):
    min: int
    median: int
    p95: int
    max: int

    @classmethod
    def of(cls, lengths: list[int]) -> "Lengths | None":
        if not lengths:
            return None
        lengths = sorted(lengths)
        p95 = lengths[len(lengths) * 95 // 100]
        return cls(min=lengths[0], median=median_low(lengths), p95=p95, max=lengths[-1])


class Estimate(BaseModel):
    value: float
    basis: str


class Span(BaseModel):
    text: str
    trained: bool


class Preview(BaseModel):
    """The plan of a run. Lengths are in tokens."""

    name: str
    config: dict[str, Any]
    summary: list[str]
    parameters: int
    steps: int
    steps_done: int
    estimates: dict[str, Estimate]
    train_tasks: int
    dev_tasks: int
    dropped: dict[str, int]
    prompt_tokens: Lengths | None
    answer_tokens: Lengths | None
    example: list[list[Span]]  # one sequence, or more where the template rewrites earlier turns
    warnings: list[str]

    @classmethod
    def of(cls, plan: "Plan", estimates: dict[str, Estimate], warnings: list[str]) -> "Preview":
        problems = plan.train.problems
        return cls(
            name=plan.job.run.path.name,
            config=plan.config.model_dump(mode="json"),
            summary=plan.summary(),
            parameters=plan.model.shape.parameters,
            steps=plan.schedule.steps,
            steps_done=plan.schedule.start.step,
            estimates=estimates,
            train_tasks=len(problems),
            dev_tasks=len(plan.dev.problems),
            dropped={"train": len(plan.train.too_long), "dev": len(plan.dev.too_long)},
            prompt_tokens=Lengths.of([problem.prompt_tokens for problem in problems]),
            answer_tokens=Lengths.of([p.gold.reply_tokens for p in problems if p.gold]),
            example=_example(plan),
            warnings=[*plan.warnings(), *plan.job.to_freeze.warnings, *warnings],
        )


def _example(plan: "Plan") -> list[list[Span]]:
    problem, template = plan.train.problems[0], plan.template
    unsampled = Turn(
        template.prompt(problem.opening.messages, problem.opening.tools).ids, Sample(())
    )
    sequences: list[list[Span]] = []
    shown: tuple[int, ...] = ()
    for turn in problem.gold.turns if problem.gold else [unsampled]:
        if not sequences or turn.prompt[: len(shown)] != shown:
            sequences.append([])
            shown = ()
        reply = template.decode(turn.sample.tokens) or "the model's reply"
        sequences[-1] += [
            Span(text=_spelled(template, turn.prompt[len(shown) :]), trained=False),
            Span(text=reply, trained=True),
        ]
        shown = turn.ids
    return sequences


def _spelled(template: "ChatTemplate", ids: Ids) -> str:
    """An image's placeholders are counted, since there may be thousands."""
    runs = [tuple(run) for _, run in groupby(ids, key=lambda one: isinstance(one, ImageToken))]
    return "".join(
        f"{template.decode(run[:1])} x {len(run)}" if run[0] < 0 else template.decode(run)
        for run in runs
    )
