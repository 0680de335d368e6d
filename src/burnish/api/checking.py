"""`burnish.check_environment`, and the short check with which a run starts."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.blocking import interruptible, run_blocking
from burnish.checker.check import Check
from burnish.checker.findings import CheckReport, Finding, not_judged
from burnish.checker.gates import GateReport
from burnish.checker.lengths import find_too_long
from burnish.checker.loading import find_unread_params, finding_for
from burnish.checker.playing import FULL, SHORT, Depth
from burnish.config.schema import Config, EnvironmentConfig
from burnish.config.source import ConfigSource
from burnish.display.findings import describe, show_report
from burnish.display.text import write
from burnish.envs.harbor.gates import Gates
from burnish.envs.host import open_host
from burnish.envs.loader import Spec
from burnish.envs.mixture import Member, check_needs, locate_members, named, with_own_keys
from burnish.envs.workers.pool import WorkerPool
from burnish.errors import InputError, RunError, shorten
from burnish.redaction import redact
from burnish.training.screened import Manifest
from burnish.training.selection import manifest_paths, select
from burnish.training.sight import sight_of

if TYPE_CHECKING:
    from burnish.training.job import Job
    from burnish.training.progress import Say

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_TIMEOUT_SECONDS = 15.0
SHELL_TURNS = 16  # a guess at an agent's episode, for planning memory


def check_environment(
    environment: ConfigLike,
    *,
    algorithm: str | None = None,
    params: Mapping[str, Any] | None = None,
    max_calls: int | None = None,
    timeout_seconds: float | None = None,
    quiet: bool = False,
) -> CheckReport:
    """Play an environment with gold and wrong answers, and report what would spoil training.

    Args:
        environment: An environment's id, or a config, whose token limits are then checked too.
        algorithm: What it is to be trained with. By default the config's, or else "grpo".
        params: For the environment, over the config's. Among several, keys are `NAME.key`.
        max_calls: The most episodes to score in each environment, for a scorer that costs money.
        timeout_seconds: An episode's deadline. By default the config's, or else 15.
        quiet: Print nothing.

    Raises:
        InputError: There is no such environment, or the config or an argument is wrong.
    """
    is_config = isinstance(environment, Mapping) or Path(environment).suffix.lower() == ".toml"
    if not is_config:
        assert not isinstance(environment, Mapping)
        alone = {"id": os.fspath(environment)}
        environment = {"model": "none", "algorithm": "grpo", "environment": alone}
    source = ConfigSource.read(environment, {})
    say = (lambda _: None) if quiet else partial(write, stream=sys.stderr)
    with source.locating_errors():
        config = _adjusted(source.load(), algorithm, params or {}, max_calls, timeout_seconds)
        report = run_blocking(_check(config, source.folder, is_config, say))
    if not quiet:
        show_report(report, sys.stdout)
    return report


def _adjusted(
    config: Config,
    algorithm: str | None,
    params: Mapping[str, Any],
    max_calls: int | None,
    timeout: float | None,
) -> Config:
    if algorithm not in (None, "sft", "grpo", "opd"):
        raise InputError(f"There is no algorithm {algorithm!r}.", mend="Use sft, grpo or opd.")
    if max_calls is not None and max_calls < 0:
        raise InputError(f"The most calls cannot be {max_calls}.", mend="Use 0 or more.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"The timeout cannot be {timeout}.", mend="Use seconds, above 0.")
    for key in params if config.environments else ():
        name, _, param = key.partition(".")
        if name not in config.environments or not param:
            raise InputError(
                f"The param {shorten(key)!r} does not say which environment it is for.",
                where="--param",
                mend=f"Write NAME.key=value, with one of: {', '.join(config.environments)}.",
            )

    def adjust(name: str, own: EnvironmentConfig) -> EnvironmentConfig:
        prefix = f"{name}." if name else ""
        given = {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}
        is_set = "timeout_seconds" in own.model_fields_set
        return own.updated(
            params=own.params | given,
            timeout_seconds=timeout or (own.timeout_seconds if is_set else DEFAULT_TIMEOUT_SECONDS),
            max_check_calls=own.max_check_calls if max_calls is None else max_calls,
        )

    return config.updated(
        algorithm=algorithm or config.algorithm,
        environment=config.environment and adjust("", config.environment),
        environments={name: adjust(name, own) for name, own in config.environments.items()},
    )


async def _check(config: Config, root: Path, is_config: bool, say: "Say") -> CheckReport:
    with interruptible():
        check_needs(config)
        sight = sight_of(config, root) if is_config else "readable images"
        specs = locate_members(config, root, sight)
    reports = {
        name: await _check_fully(config, name, spec, root, is_config, say)
        for name, spec in specs.items()
    }
    return _joined(reports, config)


async def _check_fully(
    config: Config, name: str, spec: Spec, root: Path, is_config: bool, say: "Say"
) -> CheckReport:
    settings, path = config.members[name], manifest_paths(config, root).get(name)
    manifest = Manifest.read(path) if path and os.path.lexists(path) else None
    async with AsyncExitStack() as stack:
        with interruptible():
            try:
                host, contents = await stack.enter_async_context(open_host(spec, settings))
            except InputError as error:
                findings = [finding_for(error)]
                return CheckReport(
                    environment=settings.id, algorithm=config.algorithm, findings=findings
                )
        if spec.kind == "harbor":
            gated = await GateReport.of(Gates.of(host, settings, say), contents)
            report = gated.for_algorithm(config.algorithm)
            if report.status == "fail":
                return report
            contents = select(name, spec, gated.passed(), manifest)
        else:
            member = Member(spec, host, contents := select(name, spec, contents, manifest))
            report = await _check_of(config, name, member, FULL, is_config).run()
        more: list[Finding] = list(find_unread_params(contents))
        if path and not manifest:
            unscreened = f"There is no manifest at {path} yet, so all tasks were checked."
            more.append(not_judged(unscreened, "Make it with `burnish env screen`."))
        if is_config and not any(finding.check == "hang" for finding in report.findings):
            tasks = contents.train + contents.dev
            if spec.kind == "harbor" and config.algorithm != "sft":  # an agent may take small steps
                tasks = [replace(task, output=None) for task in tasks]
            more += [finding async for finding in find_too_long(host, tasks, config, root)]
        return report.with_findings(more)


async def check_before_training(job: "Job", say: "Say") -> int:
    """Returns the turns that an episode takes on average, in the environment that takes most."""
    config = job.config
    # Harbor's tasks have been through their gates.
    members = {name: one for name, one in job.members.items() if one.spec.kind != "harbor"}
    shell_turns = min(config.train.max_turns, SHELL_TURNS) if members != job.members else 1
    if not members:
        return shell_turns
    checks = {name: _check_of(config, name, one, SHORT, True) for name, one in members.items()}
    reports = {name: await check.run() for name, check in checks.items()}
    report = _joined(reports, config)
    if failed := [name for name in reports if reports[name].status == "fail"]:
        failures = [describe(one) for one in report.findings if one.severity == "fail"]
        raise RunError(
            named(", ".join(failed), "The environment fails its check, so nothing was trained."),
            where=", ".join(members[name].spec.target for name in failed),
            mend="Mend what is shown below, or train anyway with --skip-check.",
            detail="\n\n".join(failures),
        )
    shown = ("warn", "info") if _checked_as(config) == "grpo" else ("warn",)
    checked = f"{len(members)} environments" if len(members) > 1 else "the environment"
    say(f"Checked {checked}, with {report.calls} scorer call(s).")
    for finding in report.findings:
        if finding.severity in shown:
            say(describe(finding))
    return max(shell_turns, *(check.turns for check in checks.values()))


def _checked_as(config: Config) -> str:
    """Distillation asks of a reward what GRPO does, but only if it learns from it."""
    return "grpo" if config.algorithm == "opd" and config.learns_from_reward else config.algorithm


def _check_of(config: Config, name: str, member: Member, depth: Depth, is_config: bool) -> Check:
    settings, train = config.members[name], config.train
    # One worker may be pinned because a second copy of the environment must not exist.
    copyable = member.spec.needs_workers and settings.workers != 1
    return Check(
        member.host,
        member.contents,
        partial(WorkerPool, member.spec, settings.timeout_seconds, 1) if copyable else None,
        _checked_as(config),
        train.max_turns,
        train.credit_assignment == "per_turn" if is_config else None,
        settings.max_check_calls,
        depth,
    )


def _joined(reports: Mapping[str, CheckReport], config: Config) -> CheckReport:
    parts = reports.values()
    return CheckReport(
        environment=" + ".join(name or part.environment for name, part in reports.items()),
        algorithm=config.algorithm,
        tasks=sum(part.tasks for part in parts),
        played=sum(part.played for part in parts),
        calls=sum(part.calls for part in parts),
        findings=[],
    ).with_findings([_named(name, one) for name, part in reports.items() for one in part.findings])


def _named(name: str, finding: Finding) -> Finding:
    """Redacted here, since a worker does not know which secrets the config lists."""
    fields = finding.model_dump() | {"message": named(name, finding.message)}
    fields |= {key: with_own_keys(name, fields[key]) for key in ("message", "mend", "detail")}
    texts = ("message", "prompt", "text", "detail")
    return Finding.model_validate(fields | {key: redact(fields[key]) for key in texts})
