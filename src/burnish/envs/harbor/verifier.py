"""Runs a task's tests after an agent's turn, out of reach of whatever it left behind."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from burnish.envs.harbor.task_folder import SCRIPT_SECONDS, TEST_SCRIPT, TaskFolder
from burnish.envs.sandboxes.protocol import (
    KILLED,
    BadEnvironment,
    CommandResult,
    CopyError,
    Sandbox,
)
from burnish.envs.sandboxes.shell import SYSTEM_PATH
from burnish.errors import Unscored, shorten

_REWARDS = "/logs/verifier"
_PYTHON = f"{_REWARDS}/.python"
_FILES = f"{_REWARDS}/reward.json {_REWARDS}/reward.txt"
_SAY_IF_WRITTEN = f'for file in {_FILES}; do [ ! -e "$file" ] || echo written; done'
_CLEAR = f"""
{_SAY_IF_WRITTEN}
[ -d /logs ] && [ ! -L /logs ] || rm -f /logs
rm -rf /tests {_REWARDS} && mkdir -p {_PYTHON} && cat >{_PYTHON}/sitecustomize.py
"""
_READ = f"""
for file in {_FILES}; do [ ! -f "$file" ] || {{ echo; head -c 65536 "$file"; }}; printf '\\0'; done
"""
_WATCH = f"rm -rf {_FILES}; sleep 0.05; {_SAY_IF_WRITTEN}"
_PYTHON_START = Path(__file__).with_name("python_start.py").read_text()
_TEST = f"""
export PYTHONPATH={_PYTHON}${{PYTHONPATH:+:$PYTHONPATH}}
chmod +x /{TEST_SCRIPT} && /{TEST_SCRIPT}
"""
# Python would import what the agent put in its home, or under a library's name.
_PYTHON_SETTINGS = {"PYTHONNOUSERSITE": "1", "PYTHONSAFEPATH": "1"}


class NoReward(Unscored):
    """The tests gave none, which says nothing of the agent."""


@dataclass(frozen=True)
class Judgement:
    score: float
    output: str  # of the tests
    metrics: dict[str, float] = field(default_factory=dict)
    forged: bool = False
    # What kept the tests from running. Past the gates, that is the agent's doing: to leave it
    # unscored would make a full disk or an endless loop a way out of a low score.
    wreck: str | None = None


async def prepare(sandbox: Sandbox) -> None:
    made = await _own(sandbox, f"mkdir -p {_REWARDS} /logs/agent /logs/artifacts")
    if made.status != 0:
        cause = f"The image's user cannot make {_REWARDS}: {shorten(made.output, 200)}"
        raise BadEnvironment(cause, mend="Remove USER from the Dockerfile.")


async def verify(sandbox: Sandbox, folder: TaskFolder) -> Judgement:
    await sandbox.end_processes()
    cleared = await _own(sandbox, _CLEAR, _PYTHON_START)
    try:
        if cleared.status != 0:
            raise CopyError(cleared.output)
        await sandbox.copy_in(folder.path / "tests", "/tests")
    except CopyError as error:
        return Judgement(0.0, error.cause, wreck="The tests could not be put in the sandbox.")
    verifier = folder.file.verifier
    tests = await sandbox.run(
        _TEST,
        timeout=verifier.timeout_sec or SCRIPT_SECONDS,
        max_output=2000,
        variables=_PYTHON_SETTINGS | folder.variables(verifier.env),
    )
    if tests.cut_off:
        return Judgement(0.0, tests.output, wreck=f"The tests ran out of {tests.cut_off}.")
    score, metrics = _reward_in((await _own(sandbox, _READ)).output, tests.output)
    # Code of the agent's that the tests ran may have ended them, or may still be writing.
    if score > 0 and (tests.status == KILLED or (await _own(sandbox, _WATCH)).output):
        return Judgement(0.0, tests.output, forged=True)
    return Judgement(score, tests.output, metrics, forged="written" in cleared.output)


async def _own(sandbox: Sandbox, script: str, stdin: str = "") -> CommandResult:
    """The image's PATH may have folders that the agent could write to."""
    return await sandbox.run(script, max_output=2**18, stdin=stdin, variables={"PATH": SYSTEM_PATH})


def _reward_in(files: str, tests_said: str) -> tuple[float, dict[str, float]]:
    """With both files, the lower counts: code that the tests ran could have added either."""
    as_json, as_text = [*files.split("\0"), ""][:2]
    if not (as_json or as_text):
        raise NoReward(f"The tests wrote no reward in {_REWARDS}.\n{tests_said}")
    named = _named_rewards(as_json) if as_json else {}
    scores = [_number(as_text, "reward.txt")] if as_text else []
    if "reward" in named or len(named) == 1:
        scores.append(named.get("reward", next(iter(named.values()))))
    if not scores:
        raise NoReward(f'reward.json has no "reward", but {shorten(list(named))}.')
    return min(scores), {name: value for name, value in named.items() if name != "reward"}


def _named_rewards(text: str) -> dict[str, float]:
    try:
        named = json.loads(text)
    except (ValueError, RecursionError):
        named = None
    if not isinstance(named, dict) or any(isinstance(one, str) for one in named.values()):
        raise NoReward(f"reward.json should give names and numbers, not {shorten(text)!r}.")
    return {name: _number(value, "reward.json") for name, value in named.items()}


def _number(value: object, file: str) -> float:
    try:
        if math.isfinite(number := float(value)):  # type: ignore[arg-type]
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise NoReward(f"{file} has {shorten(value)!r}, which is not a finite number.")
