"""The plan and the verdict, in words."""

from collections.abc import Callable, Iterator
from typing import TextIO

from burnish.display import scores
from burnish.display.runs import page_of
from burnish.display.text import Line, print_lines
from burnish.errors import shorten
from burnish.invocation import command, from_here
from burnish.launch.plan import LaunchPlan
from burnish.runs.reference import reference_to
from burnish.runs.status import RunStatus
from burnish.training.preview import Lengths, Preview, Span
from burnish.training.progress import clock, size
from burnish.training.verdict import Verdict

_SPAN_CHARACTERS = 1200
_ESTIMATES: dict[str, tuple[str, Callable[[float], str]]] = {
    "tokens": ("tokens", "{:,.0f}".format),
    "memory_bytes": ("memory", size),
    "disk_bytes": ("disk", size),
    "seconds": ("time", clock),
    "cost": ("cost", "{:,.2f}".format),
}


def show(result: Verdict | Preview | RunStatus, stream: TextIO) -> None:
    if isinstance(result, RunStatus):
        print_lines(_detached(result), stream)
    else:
        print_lines(_verdict(result) if isinstance(result, Verdict) else _dry_run(result), stream)


def _detached(status: RunStatus) -> Iterator[Line]:
    yield [(f"The run {status.name!r} is {status.state}.", "bold")]
    if status.state != "done":
        run = status.name if status.server else reference_to(status.path)
        if status.server:
            yield [(f"watch    {page_of(status.server, status.name)}", "")]
        if status.job:
            yield [(f"job      {status.job}, on {status.launcher}", "")]
        yield [(f"follow   {command('runs', 'log', run, '--follow')}", "")]
        yield [(f"stop     {command('runs', 'cancel', run)}", "")]


def _dry_run(plan: Preview) -> Iterator[Line]:
    yield from ([(line, "")] for line in plan.summary)
    yield from ([(f"warning: {warning}", "yellow")] for warning in plan.warnings)
    yield []
    if plan.steps_done:
        yield [(f"The run has a whole checkpoint of step {plan.steps_done:,}. From there:", "bold")]
    yield [(f"{'steps':9}{plan.steps - plan.steps_done:>12,}", "")]
    for name, estimate in plan.estimates.items():
        label, form = _ESTIMATES[name]
        yield [(f"{label:9}{form(estimate.value):>12}", ""), (f"   {estimate.basis}", "dim")]
    yield []
    yield [(f"{'lengths':9}" + "".join(f"{name:>8}" for name in Lengths.model_fields), "bold")]
    for name, lengths in (("prompt", plan.prompt_tokens), ("answer", plan.answer_tokens)):
        if lengths:
            yield [(f"{name:9}" + "".join(f"{count:8,}" for _, count in lengths), "")]
    yield []
    yield [("An example as the model sees it. Only the [[marked]] tokens are trained.", "bold")]
    for sequence in plan.example:
        yield []
        yield [_marked(span) for span in sequence]
    yield []
    if isinstance(plan, LaunchPlan):
        yield from _job(plan)
    else:
        yield [("This was a dry run: nothing was trained.", "bold")]


def _job(plan: LaunchPlan) -> Iterator[Line]:
    yield [(f"The job on {plan.launcher}:", "bold")]
    yield from ([(line, "")] for line in plan.job)
    if cost := plan.max_cost:
        yield [(f"It costs at most {cost.value:,.2f}", ""), (f": {cost.basis}.", "dim")]
    yield []
    yield [("Nothing was started. To start it, give --launch (in Python, launch=True).", "bold")]


def _marked(span: Span) -> tuple[str, str]:
    text, half = span.text, _SPAN_CHARACTERS // 2
    if len(text) > _SPAN_CHARACTERS:
        text = f"{text[:half]} … {text[-half:]}"
    return (f"[[{text}]]", "green") if span.trained else (text, "dim")


def _verdict(verdict: Verdict) -> Iterator[Line]:
    yield from scores.examples(verdict.examples, verdict.judged_by == "score")
    yield []
    yield [(_headline(verdict), f"bold {scores.COLOURS[verdict.verdict]}")]
    yield from scores.figures(verdict, verdict.started_from)
    if verdict.started_from:
        start = shorten(verdict.started_from, scores.EXAMPLE_WIDTH)
        yield [(f"The run started from {start}.", "dim")]
    yield from scores.notes(verdict)
    yield from _left_out(verdict)
    yield from scores.parts("environment", verdict.environments, verdict.started_from)
    yield from scores.parts("not trained on", verdict.further, verdict.started_from)
    yield from scores.audit_lines(verdict.audit)
    yield from ([(f"warning: {warning}", "yellow")] for warning in verdict.warnings)
    yield []
    if verdict.server:
        yield [(f"see it   {page_of(verdict.server, verdict.name)}", "")]
        yield [(f"try it   {command('chat', verdict.name)}", "")]
        yield [(f"serve it {command('deploy', verdict.name)}", "")]
        yield [(f"fetch it {command('export', verdict.name, '--to', verdict.name)}", "")]
        return
    yield [(f"adapter  {from_here(verdict.adapter)}", "")]
    yield [(f"try it   {command('chat', reference_to(verdict.adapter.parent))}", "")]


def _headline(verdict: Verdict) -> str:
    if verdict.verdict == "not measured":
        return (
            f"Trained for {verdict.steps:,} step(s), but not judged: no held-out task was scored."
        )
    return scores.headline(verdict, verdict.started_from, "held-out")


def _left_out(verdict: Verdict) -> Iterator[Line]:
    base, tuned = verdict.base, verdict.tuned
    if base.truncated or tuned.truncated:
        counts = f"{base.truncated} before, {tuned.truncated} after"
        yield [(f"Cut off by max_completion_tokens, max_turns or the context: {counts}.", "dim")]
    if base.unscored or tuned.unscored:
        counts = f"{base.unscored} before, {tuned.unscored} after"
        yield [(f"Unscored and left out: {counts}. The run's eval/ folder says why.", "yellow")]
