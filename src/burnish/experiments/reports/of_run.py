"""What the report of a run says, whether it is going, has failed or is done."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from burnish.config.schema import Config
from burnish.config.stored import stored_config
from burnish.errors import InputError
from burnish.experiments.identity import leaves
from burnish.experiments.reports import of_verdict, parts
from burnish.experiments.reports.document import (
    Badge,
    Block,
    Cell,
    Code,
    Figure,
    Report,
    Result,
    Table,
    Tiles,
    sections,
)
from burnish.experiments.reports.history import History, read_history
from burnish.experiments.reports.parts import MAX_NOTES, MAX_SETTINGS
from burnish.experiments.reports.standing import Standing
from burnish.experiments.reports.text import as_name, clipped, counted, whole
from burnish.runs.folder import Record, RunFolder
from burnish.runs.status import RunStatus, status_of
from burnish.training.progress import size

ALGORITHMS = {"sft": "SFT", "grpo": "GRPO", "opd": "distillation"}
_STATES = {
    "queued": Badge("No verdict yet: the run is waiting to start", "neutral"),
    "running": Badge("No verdict yet: the run is going", "neutral"),
    "cancelled": Badge("No verdict: the run was cancelled", "warning"),
    "failed": Badge("No verdict: the run failed", "bad"),
    "done": Badge("No verdict: the run's verdict.json is missing", "warning"),
}


def run_report(run: RunFolder) -> Report:
    with reading(run):
        return _report(run)


@contextmanager
def reading(run: RunFolder) -> Iterator[None]:
    """Records of the wrong shape raise `InputError`, wherever they are first used."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            "The run's records are damaged.",
            where=str(run.path),
            mend="Restore them, or start again under another --name.",
        ) from error


def _report(run: RunFolder) -> Report:
    manifest, status, history = run.manifest(), status_of(run), read_history(run)
    config = stored_config(manifest["config"])
    standing = Standing.of(run, config, status.state == "done")
    is_final = bool(standing and standing.is_final)
    effort = _effort(history)
    blocks: dict[str, list[Block]] = {
        "Error": [parts.notes("", [status.error], "bad")],
        "Verdict" if is_final else "So far": (
            list(of_verdict.verdict_blocks(standing)) if standing else []
        ),
        "Curves": list(parts.charts({run.name: [history]})),
        "Before and after": [of_verdict.examples(standing.verdict)] if standing else [],
        "Flipped tasks": list(of_verdict.flips(standing)) if standing else [],
        "Audit": list(of_verdict.audit_blocks(standing)) if standing else [],
        "Time and throughput": time_blocks(run, status, history),
        "Settings": settings_blocks(run, status),
    }
    results = list(of_verdict.results(run.name, standing)) if standing else []
    results += [Result(run.name, f"effort/{name}", seeds=1, value=effort[name]) for name in effort]
    return Report(
        kind="run",
        title=as_name(run.name),
        about=_about(config, status),
        headline=headline(status, standing),
        summary=list(of_verdict.summary(standing)) if standing else [],
        sections=sections(blocks),
        results=results,
    )


def headline(status: RunStatus, standing: Standing | None) -> Badge:
    if standing and standing.is_final:
        return of_verdict.headline(standing.verdict)
    return _STATES[status.state]


def time_blocks(run: RunFolder, status: RunStatus, history: History) -> list[Block]:
    return [_time(status, history, _effort(history)), _attempts(run.events())]


def settings_blocks(run: RunFolder, status: RunStatus) -> list[Block]:
    manifest = run.manifest()
    return [*_settings(manifest), _amendments(run.events()), _origins(manifest, status)]


def _about(config: Config, status: RunStatus) -> list[str]:
    environments = ", ".join(name or one.id for name, one in config.members.items())
    return [
        as_name(config.model),
        f"{ALGORITHMS[config.algorithm]} on {as_name(environments)}",
        f"step {status.step:,} of {whole(status.steps)}",
        f"seed {config.seed}",
    ]


def _effort(history: History) -> dict[str, float]:
    """Of the training steps alone, without loading and evaluation."""
    seconds, pace = history.get("train/seconds"), history.get("train/tokens_per_second")
    if not (seconds and pace and len(seconds.values) == len(pace.values)):
        return {}
    total, tokens = float(seconds.values.sum()), round(float(seconds.values @ pace.values))
    found = {"seconds": total, "tokens": tokens}
    return found | ({"tokens_per_second": tokens / total} if total else {})


def _time(status: RunStatus, history: History, effort: dict[str, float]) -> Tiles:
    total = parts.duration(status.seconds).text
    figures = {"In all": Figure(total, f"in {counted(status.attempts, 'attempt')}")}
    if seconds := effort.get("seconds"):
        sampling = history.get("train/sample_seconds")
        share = f"{sampling.values.sum() / seconds:.0%} of it on episodes" if sampling else ""
        figures["Training steps"] = Figure(parts.duration(seconds).text, share)
        figures["Tokens"] = Figure(whole(effort["tokens"]), "prompts included")
        figures["Tokens per second"] = Figure(whole(effort["tokens_per_second"]), "in training")
    if status.cost is not None:
        figures["Cost"] = Figure(f"{status.cost:,.2f}", "at compute.price_per_hour")
    return Tiles(figures)


def _attempts(events: list[Record]) -> Table:
    """Nothing, unless there was more than one."""
    receipts = [event for event in events if event.get("event") == "receipt"]
    rows: list[list[Cell]] = [
        [
            str(one["attempt"]),
            Figure(whole(one.get("step"))),
            parts.duration(one.get("seconds")),
            str(one.get("outcome")),
            clipped((one.get("error") or {}).get("cause", ""), 400),
        ]
        for one in receipts[:MAX_NOTES]
    ]
    columns = ["Attempt", "Last step", "Time", "Outcome", "Cause"]
    note = parts.only_the_first(MAX_NOTES, receipts, "attempts")
    return Table("Attempts", columns, rows if len(rows) > 1 else [], note)


def _settings(manifest: Record) -> Iterator[Table]:
    requested = stored_config(manifest["requested"])
    chosen = _flat(requested.model_dump(mode="json", exclude_defaults=True))
    defaults = _flat(Config.model_construct().model_dump(mode="json"))
    rows: list[list[Cell]] = [
        [Code(as_name(key)), parts.setting(value), parts.setting(defaults.get(key))]
        for key, value in chosen.items()
    ]
    note = parts.only_the_first(MAX_SETTINGS, rows, "settings")
    yield Table(
        "Other than the defaults", ["Setting", "Value", "Default"], rows[:MAX_SETTINGS], note
    )
    used = _flat(manifest["config"])
    rows = [[Code(as_name(key)), parts.setting(value)] for key, value in used.items()]
    note = parts.only_the_first(MAX_SETTINGS, rows, "settings")
    yield Table("Every setting, as used", ["Setting", "Value"], rows[:MAX_SETTINGS], note, True)


def _flat(table: Record) -> dict[str, Any]:
    return {".".join(path): value for path, value in leaves(table)}


def _amendments(events: list[Record]) -> Table:
    rows: list[list[Cell]] = [
        [Code(as_name(key)), parts.setting(old), parts.setting(new), _moment(event["time"])]
        for event in events
        if event.get("event") == "amended"
        for key, (old, new) in event["changes"].items()
    ]
    note = parts.only_the_first(MAX_NOTES, rows, "changes")
    columns = ["Setting", "Was", "Became", "When"]
    return Table("Changed during the run", columns, rows[:MAX_NOTES], note, folded=True)


def _origins(manifest: Record, status: RunStatus) -> Table:
    """Without the host's name, since a report is passed around."""
    hardware = status.hardware
    facts = {
        "created": _moment(manifest["created"]),
        "hardware": hardware and f"{hardware['name']} with {size(hardware['memory_bytes'])}",
        "model's commit": manifest["model"].get("commit"),
        **manifest["versions"],
    }
    rows = [[as_name(name), as_name(str(fact))] for name, fact in facts.items() if fact]
    return Table("Hardware and versions", ["What", "Value"], rows, folded=True)


def _moment(time: str) -> str:
    return f"{time[:16].replace('T', ' ')} UTC"
