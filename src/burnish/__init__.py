"""Teach an open language model a task with LoRA, and find out whether it worked.

The names below and `burnish.hooks` are the public interface. The other modules may change.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.envs.tools import use_tools
from burnish.errors import BurnishError, InputError, RunError
from burnish.types import Environment, Policy, Reply, Reward, Task, ToolCall

if sys.platform == "win32":  # locks, signals and process groups are all POSIX's
    raise ImportError("Burnish needs Linux or macOS. On Windows, run it in WSL.")

if TYPE_CHECKING:
    from burnish.api.chatting import Chat, chat
    from burnish.api.checking import check_environment
    from burnish.api.comparing import compare
    from burnish.api.evaluating import evaluate
    from burnish.api.exporting import export
    from burnish.api.predicting import predict
    from burnish.api.runs import Run, list_runs
    from burnish.api.scaffolding import setup_environment
    from burnish.api.screening import screen
    from burnish.api.serving import serve
    from burnish.api.sweeping import sweep
    from burnish.api.team import (
        cancel_job,
        create_key,
        deploy,
        list_deployments,
        list_environments,
        list_jobs,
        list_keys,
        login,
        logout,
        pull_environment,
        push_environment,
        revoke_key,
        undeploy,
    )
    from burnish.api.training import train
    from burnish.checker.findings import CheckReport, Finding
    from burnish.dashboard.ui import ui
    from burnish.envs.agents.endpoint import Endpoint, open_endpoint
    from burnish.envs.data.dataset import read_tasks
    from burnish.envs.rewards.judge import judge
    from burnish.envs.rewards.maths import math_answer
    from burnish.envs.rewards.weighted import weighted
    from burnish.envs.sandboxes.opening import open_sandbox
    from burnish.envs.sandboxes.protocol import CommandResult, Sandbox
    from burnish.experiments.comparison.result import Comparison
    from burnish.experiments.evaluation.result import Evaluation
    from burnish.experiments.sweeps.status import SweepStatus
    from burnish.runs.status import RunStatus
    from burnish.server.running import run_server
    from burnish.training.preview import Preview
    from burnish.training.verdict import Verdict

__all__ = [
    "BurnishError",
    "Chat",
    "CheckReport",
    "CommandResult",
    "Comparison",
    "Endpoint",
    "Environment",
    "Evaluation",
    "Finding",
    "InputError",
    "Policy",
    "Preview",
    "Reply",
    "Reward",
    "Run",
    "RunError",
    "RunStatus",
    "Sandbox",
    "SweepStatus",
    "Task",
    "ToolCall",
    "Verdict",
    "cancel_job",
    "chat",
    "check_environment",
    "compare",
    "create_key",
    "deploy",
    "evaluate",
    "export",
    "judge",
    "list_deployments",
    "list_environments",
    "list_jobs",
    "list_keys",
    "list_runs",
    "login",
    "logout",
    "math_answer",
    "open_endpoint",
    "open_sandbox",
    "predict",
    "pull_environment",
    "push_environment",
    "read_tasks",
    "revoke_key",
    "run_server",
    "screen",
    "serve",
    "setup_environment",
    "sweep",
    "train",
    "ui",
    "undeploy",
    "use_tools",
    "weighted",
]

# Imported on first use, because every environment worker imports this package.
_MODULES = {
    "Chat": "api.chatting",
    "Endpoint": "envs.agents.endpoint",
    "Finding": "checker.findings",
    "CheckReport": "checker.findings",
    "setup_environment": "api.scaffolding",
    "Preview": "training.preview",
    "Run": "api.runs",
    "RunStatus": "runs.status",
    "list_runs": "api.runs",
    "Verdict": "training.verdict",
    "Comparison": "experiments.comparison.result",
    "Evaluation": "experiments.evaluation.result",
    "SweepStatus": "experiments.sweeps.status",
    "compare": "api.comparing",
    "evaluate": "api.evaluating",
    "sweep": "api.sweeping",
    "chat": "api.chatting",
    "check_environment": "api.checking",
    "export": "api.exporting",
    "judge": "envs.rewards.judge",
    "math_answer": "envs.rewards.maths",
    "open_endpoint": "envs.agents.endpoint",
    "open_sandbox": "envs.sandboxes.opening",
    "CommandResult": "envs.sandboxes.protocol",
    "Sandbox": "envs.sandboxes.protocol",
    "predict": "api.predicting",
    "read_tasks": "envs.data.dataset",
    "screen": "api.screening",
    "serve": "api.serving",
    "train": "api.training",
    "weighted": "envs.rewards.weighted",
    "ui": "dashboard.ui",
    "run_server": "server.running",
    **dict.fromkeys(("login", "logout", "create_key", "list_keys", "revoke_key"), "api.team"),
    **dict.fromkeys(("push_environment", "list_environments", "pull_environment"), "api.team"),
    **dict.fromkeys(
        ("list_jobs", "cancel_job", "deploy", "undeploy", "list_deployments"), "api.team"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    return getattr(import_module(f"burnish.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
