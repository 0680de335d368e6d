"""Builds a v1 environment that stays on this machine. By default verifiers' run on its service."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import verifiers
import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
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
    chosen = config.agent_harnesses()[role]
    _refuse_services(role, agent, tools)
    _refuse_hosted_judges(config)
    _refuse_retries({_KEY: config, f"{_KEY}.{role}": agent})
    _refuse_commands_on_the_host(role, agent, chosen)
    _refuse_downloading_uv(chosen)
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
        mend="The params are its [env] table, such as agent.max_turns. The taskset's "
        "own settings are taskset.NAME.",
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
    sys.modules[_CHAT] = harness  # verifiers finds a harness only by a name without dots
    name = "null" if has_tools else _CHAT
    return loaders.harness_config_type(name)(id=name)


def _refuse_services(role: str, agent: Any, tools: list[Any]) -> None:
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


def _refuse_hosted_judges(config: Any) -> None:
    hosted = {PRIME_INFERENCE_HOST, urlsplit(vf.EvalClientConfig().base_url).hostname}
    for key, judge in _clients_in(config, _KEY):
        host = urlsplit(judge.base_url).hostname or ""
        if host in hosted or host.endswith(f".{PRIME_INFERENCE_HOST}"):
            raise InputError(
                "A judge would send replies to the hosted service that verifiers uses by default.",
                key=key,
                mend="Give each judge another base_url.",
            )


def _clients_in(setting: Any, key: str) -> Iterator[tuple[str, Any]]:
    """A task that calls its own judge may keep the judge's settings under any name."""
    if isinstance(setting, vf.BaseClientConfig):
        yield key, setting
    elif isinstance(setting, BaseModel | dict):
        for name, inner in dict(setting).items():
            yield from _clients_in(inner, f"{key}.{name}")
    elif isinstance(setting, list | tuple):
        for inner in setting:
            yield from _clients_in(inner, key)


def _refuse_retries(tables: Mapping[str, Any]) -> None:
    for key in (key for key, table in tables.items() if table.retries.max_retries):
        raise InputError(
            "With retries, a failed attempt's replies would be trained on a later attempt's score.",
            key=f"{key}.retries.max_retries",
            mend="Set it to 0. An episode that fails is left unscored.",
        )


def _refuse_downloading_uv(chosen: Any) -> None:
    """Before 0.4, verifiers fetches and installs it even where it is installed."""
    if chosen.id == "null" and (verifiers.__version__.startswith("0.3.") or not shutil.which("uv")):
        raise InputError(
            "verifiers runs an agent with tools through uv, and would download it.",
            key="environment.id",
            mend="pip install 'verifiers>=0.4' uv",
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
