"""`burnish.check_environment`, and the short check with which a run starts."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.blocking import interruptible, run_blocking
from burnish.checker.check import Check
from burnish.checker.findings import CheckReport, Finding
from burnish.checker.lengths import find_too_long
from burnish.checker.loading import find_unread_params, finding_for
from burnish.checker.playing import FULL, SHORT, Depth
from burnish.config.schema import Config
from burnish.config.source import ConfigSource
from burnish.display.findings import describe, show_report
from burnish.envs.host import Host, open_host
from burnish.envs.loaded import Contents
from burnish.envs.loader import Spec, locate
from burnish.envs.requirements import check_requirements
from burnish.envs.workers.pool import WorkerPool
from burnish.errors import InputError, RunError

if TYPE_CHECKING:
    from burnish.training.job import Job
    from burnish.training.progress import Say

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]

DEFAULT_TIMEOUT_SECONDS = 15.0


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
        params: For the environment, over the config's.
        max_calls: The most episodes to score, for a scorer that costs money.
        timeout_seconds: An episode's deadline. By default the config's, or else 15.
        quiet: Print nothing.

    Raises:
        InputError: There is no such environment, or the config or an argument is wrong.
    """
    is_config = isinstance(environment, Mapping) or Path(environment).suffix.lower() == ".toml"
    if not is_config:
        assert not isinstance(environment, Mapping)
        named = {"id": os.fspath(environment)}
        environment = {"model": "none", "algorithm": "grpo", "environment": named}
    source = ConfigSource.read(environment, {})
    with source.locating_errors():
        config = _adjusted(source.load(), algorithm, params or {}, max_calls, timeout_seconds)
        report = run_blocking(_check(config, source.folder, is_config))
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
    own = config.environment
    if timeout is None:
        is_set = "timeout_seconds" in own.model_fields_set
        timeout = own.timeout_seconds if is_set else DEFAULT_TIMEOUT_SECONDS
    settings = own.updated(
        params=own.params | dict(params),
        timeout_seconds=timeout,
        max_check_calls=own.max_check_calls if max_calls is None else max_calls,
    )
    return config.updated(algorithm=algorithm or config.algorithm, environment=settings)


async def _check(config: Config, root: Path, is_config: bool) -> CheckReport:
    settings = config.environment
    async with AsyncExitStack() as stack:
        with interruptible():
            check_requirements(settings.pip, settings.secrets)
            spec = locate(settings.id, settings.params, root)
            try:
                host, contents = await stack.enter_async_context(open_host(spec, settings))
            except InputError as error:
                findings = [finding_for(error)]
                return CheckReport(
                    environment=settings.id, algorithm=config.algorithm, findings=findings
                )
        report = await _check_of(config, spec, host, contents, FULL, is_config).run()
        more: list[Finding] = list(find_unread_params(contents))
        if is_config and not any(finding.check == "hang" for finding in report.findings):
            tasks = contents.train + contents.dev
            more += [finding async for finding in find_too_long(host, tasks, config, root)]
        return report.with_findings(more)


async def check_before_training(job: "Job", say: "Say") -> int:
    """Returns the turns that an episode takes, on average."""
    check = _check_of(job.config, job.spec, job.host, job.environment, SHORT, is_config=True)
    report = await check.run()
    if report.status == "fail":
        failures = [describe(one) for one in report.findings if one.severity == "fail"]
        raise RunError(
            "The environment fails its check, so nothing was trained.",
            where=job.spec.target,
            mend="Mend what is shown below, or train anyway with --skip-check.",
            detail="\n\n".join(failures),
        )
    shown = ("warn", "info") if job.config.algorithm == "grpo" else ("warn",)
    say(f"Checked the environment, with {report.calls} scorer call(s).")
    for finding in report.findings:
        if finding.severity in shown:
            say(describe(finding))
    return check.turns


def _check_of(
    config: Config, spec: Spec, host: Host, contents: Contents, depth: Depth, is_config: bool
) -> Check:
    settings, train = config.environment, config.train
    # One worker may be pinned because a second copy of the environment must not exist.
    copyable = spec.needs_workers and settings.workers != 1
    return Check(
        host,
        contents,
        partial(WorkerPool, spec, settings.timeout_seconds, 1) if copyable else None,
        config.algorithm,
        train.max_turns,
        train.credit_assignment == "per_turn" if is_config else None,
        settings.max_check_calls,
        depth,
    )
