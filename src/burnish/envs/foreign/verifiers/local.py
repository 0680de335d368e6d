"""Builds a v1 environment that stays on this machine. By default verifiers' run on its service."""

import shutil
import sys
from collections.abc import Mapping
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils import loaders

from burnish.envs.foreign.verifiers import harness
from burnish.errors import InputError, shorten

_KEY = "environment.params"
_CHAT = "burnish_chat"


def load_locally(taskset_id: str, params: Mapping[str, Any]) -> Any:
    taskset = params.get("taskset", {})
    if not isinstance(taskset, dict) or "id" in taskset:
        cause = "The param 'taskset' must be a table of the taskset's settings, without its id."
        raise InputError(cause, key=f"{_KEY}.taskset", mend="environment.id names the taskset.")
    config = _read({**params, "taskset": taskset | {"id": taskset_id}})
    role, agent = _only_agent(config)
    kind = loaders.taskset_class(taskset_id)
    tools = [*kind.toolsets(config.taskset), *kind.task_type().toolsets(config.taskset.task)]
    changes = {}
    if "runtime" not in params.get(role, {}) and not runtime_is_local(agent.runtime):
        changes["runtime"] = vf.SubprocessConfig()
    if agent.harness is None and loaders.default_harness_id(taskset_id) != taskset_id:
        changes["harness"] = _plain_harness(has_tools=bool(tools))
    agent = agent.model_copy(update=changes)
    config = config.model_copy(update={role: agent})
    _refuse_services(role, agent, tools, config.taskset.task.judges)
    _refuse_commands_on_the_host(role, agent, config.agent_harnesses()[role])
    return loaders.load_environment(config)


def _read(settings: Mapping[str, Any]) -> Any:
    try:
        return loaders.resolve_env_config(dict(settings))
    except ValidationError as error:
        problem = error.errors()[0]
    place = shorten(".".join(map(str, problem["loc"])))
    raise InputError(
        f"verifiers refuses the param {place!r}: {shorten(problem['msg'], 300)}.",
        key=_KEY,
        mend="The params are its [env] table, such as taskset.num_tasks or agent.max_turns.",
    )


def _only_agent(config: Any) -> tuple[str, Any]:
    agents = [(name, one) for name, one in config if isinstance(one, vf.AgentConfig)]
    if len(agents) != 1:
        raise InputError(
            f"The environment has {len(agents)} agents, and Burnish trains exactly one.",
            key="environment.id",
            mend="Use a taskset that one agent plays.",
        )
    return agents[0]


def _plain_harness(has_tools: bool) -> Any:
    """In place of verifiers' default, which gives the model a shell."""
    if has_tools and not shutil.which("uv"):
        cause = "verifiers runs an agent with tools through uv, which is not installed."
        raise InputError(cause, key="environment.id", mend="pip install uv")
    sys.modules[_CHAT] = harness  # verifiers finds a harness only by a name without dots
    name = "null" if has_tools else _CHAT
    return loaders.harness_config_type(name)(id=name)


def _refuse_services(role: str, agent: Any, tools: list[Any], judges: list[Any]) -> None:
    if agent.model or agent.client:
        cause = f"The agent {role!r} names a model or a client, so it would not be the run's."
        raise InputError(cause, key=f"{_KEY}.{role}", mend="Leave both out.")
    apart = [one.config for one in tools if not (one.config.url or _is_colocated(one.config))]
    for runtime in (one.runtime for one in [agent, *apart] if not runtime_is_local(one.runtime)):
        raise InputError(
            f"The runtime {runtime.type!r} is a hosted service. Burnish runs only local ones.",
            key=_KEY,
            mend='Set its type to "subprocess" or "docker".',
        )
    if any(judge.base_url == vf.EvalClientConfig().base_url for judge in judges):
        raise InputError(
            "A judge would send replies to the hosted service that verifiers uses by default.",
            key=f"{_KEY}.taskset.task.judges",
            mend="Give each judge another base_url.",
        )


def _is_colocated(config: Any) -> bool:
    return bool(getattr(config, "colocated", False))  # a shared server has no such setting


def _refuse_commands_on_the_host(role: str, agent: Any, chosen: Any) -> None:
    if loaders.harness_class(chosen.id).EXECUTES_CODE and agent.runtime.type == "subprocess":
        raise InputError(
            "The harness would run the model's commands on this machine, outside any container.",
            key=f"{_KEY}.{role}.runtime",
            mend=f'Set {role}.runtime.type = "docker" in the params.',
        )
