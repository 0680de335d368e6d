"""Plays a v1 environment's own episode, against the episode's endpoint."""

import copy
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.request import getproxies

import verifiers.v1 as vf

from burnish.envs.agents.endpoint import Endpoint, no_proxy_for, open_endpoint
from burnish.envs.foreign.shared import row_of
from burnish.errors import Unscored, shorten
from burnish.types import Policy, Reward, Task


class Episodes:
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self.splits: dict[str, list[Task]] = {}
        if getproxies():  # verifiers' client takes no settings but these
            os.environ.update(no_proxy_for("127.0.0.1"))

    def tasks(self, split: str) -> Sequence[Task]:
        return self.splits.get(split, [])

    async def run(self, task: Task, policy: Policy) -> Reward:
        # Its servers keep a client for every key until they stop, so each episode has its own.
        environment = copy.copy(self._environment)
        kind = environment.taskset.task_type()
        data = kind.data_type().model_validate(row_of(task))
        async with open_endpoint(policy) as endpoint, environment.serving():
            with _context_for(endpoint) as context:
                episode = await environment.run_episode(
                    kind(data, environment.config.taskset.task), context
                )
        return _reward_of(episode)


@contextmanager
def _context_for(endpoint: Endpoint) -> Iterator[Any]:
    """verifiers takes a key only from a variable. It hides one with this suffix from programs."""
    variable = f"BURNISH_{uuid.uuid4().hex}_API_KEY"
    os.environ[variable] = endpoint.api_key
    try:
        client = vf.EvalClientConfig(base_url=endpoint.base_url, api_key_var=variable)
        yield vf.ModelContext(model=endpoint.model, client=client)
    finally:
        del os.environ[variable]


def _reward_of(episode: Any) -> Reward:
    if not episode.ok:
        errors = [error for part in (episode, *episode.traces) for error in part.errors]
        causes = "; ".join(f"{error.type}: {_last_line(error.message)}" for error in errors)
        raise Unscored(f"The episode ended with {shorten(causes, 1000)}")
    if len(episode.traces) != 1:
        raise Unscored(f"The agent was run {len(episode.traces)} times, so there is no one score.")
    (trace,) = episode.traces
    if getattr(trace, "is_timeout", False):  # before 0.4, it is an error
        raise Unscored(f"The episode reached its {trace.stop_condition}.")
    parts = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
    return Reward(trace.reward, {"num_turns": trace.num_turns} | trace.metrics | parts)


def _last_line(message: str) -> str:
    """A harness's error is its program's traceback."""
    return message.strip().rpartition("\n")[2]
