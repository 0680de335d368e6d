"""The plan and the verdict, in words."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from burnish.display.text import Line, print_lines
from burnish.errors import shorten
from burnish.training.preview import Lengths, Preview, Span
from burnish.training.verdict import Interval, Verdict

_EXAMPLE_WIDTH, _SPAN_CHARACTERS = 160, 1200
_COLOURS = {"better": "green", "worse": "red", "unclear": "yellow", "not measured": "yellow"}
_HEADLINES = {
    "better": "Better: the tuned model beats the base model",
    "worse": "Worse: the tuned model falls behind the base model",
    "unclear": "No clear change: the difference is tiny, or could be chance",
}


def show(result: Verdict | Preview, stream: TextIO) -> None:
    print_lines(_verdict(result) if isinstance(result, Verdict) else _dry_run(result), stream)


def opening_lines(plan: Preview) -> list[str]:
    config = plan.config
    train, compute = config["train"], config["compute"]
    commit = f" at {config['revision'][:8]}" if config["revision"] else ""
    if config["algorithm"] == "sft":
        batch = f"{train['batch_size']} rows"
    else:
        batch = f"{train['prompts_per_step']} prompts x {train['group_size']} replies"
    checkpointing = ", activation checkpointing" if compute["activation_checkpointing"] else ""
    return [
        f"model    {config['model']}{commit}, {plan.parameters / 1e6:,.0f}M parameters",
        f"compute  tuned backend (it implements {plan.family}), {compute['device']}, "
        f"{compute['dtype']}, {compute['kernel']} kernel{checkpointing}, "
        f"about {plan.memory_bytes / 1e9:.1f} GB",
        f"data     {plan.environment}: "
        f"{plan.train_tasks:,} to train on, {plan.dev_tasks:,} held out",
        f"train    {config['algorithm']}, {plan.steps:,} step(s) of {batch}, "
        f"rank {train['lora_rank']}, learning rate {train['learning_rate']:g}",
        *(f"warning: {warning}" for warning in plan.warnings),
    ]


def _dry_run(plan: Preview) -> Iterator[Line]:
    yield from ([(line, "")] for line in opening_lines(plan))
    yield []
    yield [(f"{'tokens':9}" + "".join(f"{name:>8}" for name in Lengths.model_fields), "bold")]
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
        yield _labelled("task", example.prompt, "bold")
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
    yield from ([(f"warning: {warning}", "yellow")] for warning in verdict.warnings)
    yield []
    yield [(f"adapter  {_from_here(verdict.adapter)}", "")]
    yield [(f"try it   {_executable()} chat {shlex.quote(verdict.name)}", "")]


def _headline(verdict: Verdict) -> str:
    if verdict.verdict == "not measured":
        return (
            f"Trained for {verdict.steps:,} step(s), but not judged: no held-out task was scored."
        )
    basis = f"by {verdict.judged_by} on {verdict.n:,} held-out task(s)"
    return f"{_HEADLINES[verdict.verdict]}, {basis}."


def _figures(verdict: Verdict) -> Iterator[Line]:
    base, tuned = verdict.base, verdict.tuned
    rows: dict[str, tuple[float | None, float | None, Interval | None]] = {
        "score": (base.score, tuned.score, verdict.interval),
        "loss": (base.loss, tuned.loss, verdict.loss_interval),
    }
    if verdict.verdict != "not measured":
        yield []
        yield [(f"{'':7}{'base':>8}{'tuned':>9}{'change':>9}   95% interval", "dim")]
    for measure in sorted(rows, key=lambda measure: measure != verdict.judged_by):
        before, after, interval = rows[measure]
        if before is not None and after is not None:
            bounds = "{:+.3f} to {:+.3f}".format(*interval) if interval else "needs more tasks"
            text = f"{measure:7}{before:8.3f} {after:8.3f} {after - before:+8.3f}   {bounds}"
            yield [(text, "bold" if measure == verdict.judged_by else "")]
    if verdict.judged_by == "loss":
        yield [("Loss leads because exact match says little about open-ended answers.", "dim")]
    elif verdict.verdict == "better" and (verdict.loss_difference or 0) > 0:
        yield [("Loss is on the gold answers' wording, which right replies need not use.", "dim")]
    if base.truncated or tuned.truncated:
        counts = f"{base.truncated} before, {tuned.truncated} after"
        yield [(f"Replies cut off at max_completion_tokens: {counts}.", "dim")]
    if base.unscored or tuned.unscored:
        counts = f"{base.unscored} before, {tuned.unscored} after"
        yield [(f"Unscored and left out: {counts}. The run's eval/ folder says why.", "yellow")]


def _labelled(label: str, text: str, style: str = "") -> Line:
    return [(f"{label:7}", "dim"), (shorten(text, _EXAMPLE_WIDTH), style)]


def _executable() -> str:
    """How to start Burnish from the user's shell, where its environment may not be active."""
    script = Path(sys.executable).with_name("burnish")
    if shutil.which("burnish") or not script.exists():
        return "burnish"
    return shlex.quote(str(_from_here(script)))


def _from_here(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
