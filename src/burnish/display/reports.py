"""The plan and the verdict, in words."""

from collections.abc import Callable, Iterator
from typing import TextIO, get_args

from burnish.display.text import Line, print_lines
from burnish.errors import shorten
from burnish.invocation import command, from_here
from burnish.runs.reference import reference_to
from burnish.runs.status import RunStatus
from burnish.training.preview import Lengths, Preview, Span
from burnish.training.progress import clock, size
from burnish.training.verdict import Judgement, Measure, Verdict

_EXAMPLE_WIDTH, _SPAN_CHARACTERS, _FIGURES_WIDTH = 160, 1200, 48
_COLOURS = {"better": "green", "worse": "red", "unclear": "yellow", "not measured": "yellow"}
_ESTIMATES: dict[str, tuple[str, Callable[[float], str]]] = {
    "tokens": ("tokens", "{:,.0f}".format),
    "memory_bytes": ("memory", size),
    "disk_bytes": ("disk", size),
    "seconds": ("time", clock),
    "cost": ("cost", "{:,.2f}".format),
}
_HEADLINES = {
    "better": "Better: the tuned model beats {}",
    "worse": "Worse: the tuned model falls behind {}",
    "unclear": "No clear change: the difference is tiny, or could be chance",
}


def show(result: Verdict | Preview | RunStatus, stream: TextIO) -> None:
    if isinstance(result, RunStatus):
        print_lines(_detached(result), stream)
    else:
        print_lines(_verdict(result) if isinstance(result, Verdict) else _dry_run(result), stream)


def _detached(status: RunStatus) -> Iterator[Line]:
    yield [(f"The run {status.name!r} is {status.state}.", "bold")]
    if status.state != "done":
        run = reference_to(status.path)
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
    yield [("This was a dry run: nothing was trained.", "bold")]


def _marked(span: Span) -> tuple[str, str]:
    text, half = span.text, _SPAN_CHARACTERS // 2
    if len(text) > _SPAN_CHARACTERS:
        text = f"{text[:half]} … {text[-half:]}"
    return (f"[[{text}]]", "green") if span.trained else (text, "dim")


def _verdict(verdict: Verdict) -> Iterator[Line]:
    for example in verdict.examples:
        yield []
        source = [(f"  ({example.environment})", "dim")] if example.environment else []
        yield _labelled("task", example.prompt, "bold") + source
        if example.gold is not None:
            yield _labelled("gold", example.gold)
        for label, reply, score in (
            ("before", example.base, example.base_score),
            ("after", example.tuned, example.tuned_score),
        ):
            note = "unscored" if score is None else f"score {score:.3g}"
            shown = [(f"  ({note})", "dim")] if verdict.judged_by == "score" else []
            yield _labelled(label, reply) + shown
    yield []
    yield [(_headline(verdict), f"bold {_COLOURS[verdict.verdict]}")]
    yield from _figures(verdict)
    yield from _environments(verdict)
    yield from ([(f"warning: {warning}", "yellow")] for warning in verdict.warnings)
    yield []
    yield [(f"adapter  {from_here(verdict.adapter)}", "")]
    yield [(f"try it   {command('chat', reference_to(verdict.adapter.parent))}", "")]


def _headline(verdict: Verdict) -> str:
    if verdict.verdict == "not measured":
        return (
            f"Trained for {verdict.steps:,} step(s), but not judged: no held-out task was scored."
        )
    basis = f"by {verdict.judged_by} on {verdict.n:,} held-out task(s)"
    rival = "the adapter it started from" if verdict.started_from else "the base model"
    return f"{_HEADLINES[verdict.verdict].format(rival)}, {basis}."


def _figures(verdict: Verdict) -> Iterator[Line]:
    base, tuned = verdict.base, verdict.tuned
    width = 7 if base.divergence is None else 11
    if verdict.verdict != "not measured":
        yield []
        yield [(f"{'':{width}}{_columns(verdict)}", "dim")]
    for measure in sorted(get_args(Measure), key=lambda measure: measure != verdict.judged_by):
        if figures := _compared(verdict, measure):
            yield [(f"{measure:{width}}{figures}", "bold" if measure == verdict.judged_by else "")]
    if verdict.started_from:
        yield [(f"The run started from {shorten(verdict.started_from, _EXAMPLE_WIDTH)}.", "dim")]
    if verdict.judged_by != "score":
        why = "exact match says little about open-ended answers"
        why = "no reply was scored" if base.score is None else why
        yield [(f"{verdict.judged_by.capitalize()} leads because {why}.", "dim")]
    elif verdict.verdict == "better" and (verdict.loss_difference or 0) > 0:
        yield [("Loss is on the gold answers' wording, which right replies need not use.", "dim")]
    if base.divergence is not None:
        yield [
            ("Divergence is from the teacher, for each token. Closer is not always right.", "dim")
        ]
    if base.truncated or tuned.truncated:
        counts = f"{base.truncated} before, {tuned.truncated} after"
        yield [(f"Cut off by max_completion_tokens, max_turns or the context: {counts}.", "dim")]
    if base.unscored or tuned.unscored:
        counts = f"{base.unscored} before, {tuned.unscored} after"
        yield [(f"Unscored and left out: {counts}. The run's eval/ folder says why.", "yellow")]


def _environments(verdict: Verdict) -> Iterator[Line]:
    if not verdict.environments:
        return
    width = max(map(len, ["environment", *verdict.environments])) + 2
    by = max(len(part.judged_by) for part in verdict.environments.values())
    yield []
    columns = f"{'tasks':>6}  {'by':{by}}{_columns(verdict):{_FIGURES_WIDTH}}verdict"
    yield [(f"{'environment':{width}}{columns}", "dim")]
    for name, part in verdict.environments.items():
        figures = f"{part.judged_by:{by}}{_compared(part, part.judged_by):{_FIGURES_WIDTH - 1}} "
        yield [
            (f"{name:{width}}{part.n:6,}  {figures}", ""),
            (part.verdict, _COLOURS[part.verdict]),
        ]


def _columns(verdict: Verdict) -> str:
    return (
        f"{'start' if verdict.started_from else 'base':>8}{'tuned':>9}{'change':>9}   95% interval"
    )


def _compared(judged: Judgement, measure: Measure) -> str:
    """Empty if it was not measured."""
    before, after = getattr(judged.base, measure), getattr(judged.tuned, measure)
    if before is None or after is None:
        return ""
    interval = getattr(judged, "interval" if measure == "score" else f"{measure}_interval")
    bounds = "{:+.3f} to {:+.3f}".format(*interval) if interval else "needs more tasks"
    return f"{before:8.3f} {after:8.3f} {after - before:+8.3f}   {bounds}"


def _labelled(label: str, text: str, style: str = "") -> Line:
    return [(f"{label:7}", "dim"), (shorten(text, _EXAMPLE_WIDTH), style)]
