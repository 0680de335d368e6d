"""Runs, their checkpoints and their rollouts, in words."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from burnish.config.launcher import PLATFORMS
from burnish.display.text import table
from burnish.errors import shorten
from burnish.invocation import command, from_here
from burnish.runs.reference import reference_to
from burnish.runs.rollouts import StoredRollout
from burnish.runs.status import RunStatus
from burnish.training.progress import clock, figures, size

if TYPE_CHECKING:
    from burnish.api.runs import SavedCheckpoint


def run_table(runs: Sequence[RunStatus]) -> list[str]:
    header = ["name", "owner", "state", "step", "algorithm", "time", "result"]
    rows = [
        [
            one.name,
            one.owner or "",
            one.state,
            _steps(one),
            one.algorithm or "",
            clock(one.seconds),
            _result(one),
        ]
        for one in runs
    ]
    if not any(one.server for one in runs):
        for row in (header, *rows):
            del row[1]
    return table(header, rows)


def page_of(server: str, run: str) -> str:
    return f"{server}/runs/{quote(run, safe='')}"


def checkpoint_table(checkpoints: Sequence["SavedCheckpoint"]) -> list[str]:
    rows = [
        (
            str(one.step),
            size(one.bytes),
            *("" if value is None else f"{value:.3f}" for value in (one.score, one.loss)),
            "damaged" if not one.whole else "best" if one.best else "",
        )
        for one in checkpoints
    ]
    return table(("step", "size", "score", "loss", ""), rows)


def status_lines(status: RunStatus) -> Iterator[str]:
    page = status.server and page_of(status.server, status.name)
    fields = {
        "run": f"{status.name}, " + (f"at {page}" if page else f"in {from_here(status.path)}"),
        "owner": status.owner,
        "state": status.state + (f" ({status.phase})" if status.phase else ""),
        "job": status.job and f"{status.job}, on {status.launcher}",
        "waiting": status.waiting,
        "note": status.note,
        "model": f"{status.model}, by {status.algorithm}",
        "step": ", ".join([_steps(status), *(figures(status.metrics) if status.metrics else ())]),
        "time": f"{clock(status.seconds)}, in {status.attempts} attempt(s)",
        "cost": status.cost is not None and f"{status.cost:,.2f}",
        "hardware": status.hardware and _hardware(status.hardware, status.usage or {}),
        "result": status.verdict and _result(status),
        **status.links,
        "error": status.error,
        "next": _next(status),
    }
    yield from (f"{label:10}{text}" for label, text in fields.items() if text)


def rollout_lines(rollout: StoredRollout) -> Iterator[str]:
    reward = "unscored" if rollout.reward is None else f"reward {rollout.reward:.4g}"
    notes = [reward, *(f"{name} {value:.4g}" for name, value in rollout.metrics.items())]
    if isinstance(rollout.advantage, float):
        notes.append(f"advantage {rollout.advantage:+.3g}")
    notes += ["cut off"] * rollout.truncated
    source = f" of {rollout.environment}" if rollout.environment else ""
    yield f"step {rollout.step}, task {shorten(rollout.task)}{source}: {', '.join(notes)}"
    asked = (
        rollout.input if _is_chat(rollout.input) else [{"role": "task", "content": rollout.input}]
    )
    replies = [{"role": "assistant", "content": reply} for reply in rollout.replies]
    failure = [{"role": "error", "content": rollout.error}] if rollout.error else []
    for message in [*(rollout.messages or [*asked, *replies]), *failure]:
        parts = (
            message.get("reasoning_content"),
            message.get("content"),
            message.get("tool_calls"),
        )
        text = "\n".join(map(str, filter(None, parts)))
        yield f"  {message.get('role')!s:10}" + text.rstrip().replace("\n", "\n" + " " * 12)
    yield ""


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _steps(status: RunStatus) -> str:
    return f"{status.step}/{status.steps}" if status.steps else ""


def _result(status: RunStatus) -> str:
    if status.error:
        return shorten(status.error.partition("\n")[0], 70)
    if status.note:
        return f"as last known: no news from {status.launcher}"
    if status.waiting:
        return shorten(status.waiting, 70)
    change = "" if status.difference is None else f" (score {status.difference:+.3f})"
    return f"{status.verdict or ''}{change}"


def _hardware(hardware: dict[str, Any], usage: dict[str, Any]) -> str:
    parts = [f"{hardware['name']} with {size(hardware['memory_bytes'])}"]
    if used := usage.get("device_memory_bytes") or usage.get("memory_bytes"):
        parts.append(f"{size(used)} used")
    if usage.get("utilisation") is not None:
        parts.append(f"{usage['utilisation']:.0%} busy")
    if usage.get("watts") is not None:
        parts.append(f"{usage['watts']:.0f} W")
    return ", ".join(parts)


def _next(status: RunStatus) -> str:
    run = status.name if status.server else reference_to(status.path)
    if status.state == "done":
        return command("chat", run)
    if status.state == "failed" and status.server and not (status.attempts or status.launcher):
        return command("train", "CONFIG", "--name", run)  # a resume would use the same files
    if status.state in ("failed", "cancelled"):
        return command("runs", "resume", run, *["--launch"] * (status.launcher in PLATFORMS))
    return command("runs", "log", run, "--follow")
