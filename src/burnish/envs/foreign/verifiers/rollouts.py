"""Plays a classic environment's own rollout, against the episode's endpoint."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from burnish.envs.agents.endpoint import open_endpoint
from burnish.envs.foreign.shared import row_of
from burnish.errors import InputError, Unscored, shorten
from burnish.types import Policy, Reward, Task

# The classes whose episodes run on Prime Intellect's or Browserbase's machines.
_HOSTED = {"SandboxEnv", "SandboxMixin", "OpenEnvEnv", "BrowserEnv"}

# (name, weight, error) of each function that raised in this episode.
_raised: ContextVar[list[tuple[str, float, Exception]]] = ContextVar("raised")


class Rollouts:
    def __init__(self, environment: Any, place: str) -> None:
        from burnish.envs.foreign.verifiers.client import client_for

        self._environment, self._client_for = environment, client_for
        self.splits: dict[str, list[Task]] = {}
        rubrics: dict[int, Any] = {}  # several members may share one
        for member in _within(environment, "envs", "EnvGroup"):
            _check_environment(member, place)
            rubrics |= {id(one): one for one in _within(member.rubric, "rubrics", "RubricGroup")}
        for rubric in rubrics.values():
            _check_rubric(rubric, place)
            rubric.funcs = list(map(partial(_watched, rubric), rubric.funcs, rubric.weights))
            if not rubric.funcs:  # verifiers scores no single rollout with an empty rubric
                rubric.funcs, rubric.weights = [_nothing], [0.0]

    def tasks(self, split: str) -> Sequence[Task]:
        return self.splits.get(split, [])

    async def run(self, task: Task, policy: Policy) -> Reward:
        environment = self._environment
        _raised.set(raised := list[tuple[str, float, Exception]]())
        async with open_endpoint(policy) as endpoint, self._client_for(endpoint) as client:
            output = await environment.run_rollout(
                row_of(task),
                client,
                endpoint.model,
                environment.sampling_args,
                state_columns=["reward"],  # or a function of that name would hide the weighted sum
            )
        if chain := output.get("error_chain"):
            raise Unscored(f"The rollout ended with {shorten(chain, 1000)}")
        if output["stop_condition"] == "timeout_reached":
            raise Unscored(
                "The rollout reached its timeout_seconds, which count the model's time too."
            )
        for error in (error for _, weight, error in raised if weight):
            raise error
        left_out = {_nothing.__name__, *(name for name, _, _ in raised)}
        metrics = {k: v for k, v in (output["metrics"] or {}).items() if k not in left_out}
        return Reward(output["reward"], metrics)


def classes_of(value: Any) -> dict[str, type]:
    """Those of verifiers that it is an instance of. Importing each would load its service's SDK."""
    bases = type(value).__mro__
    return {base.__name__: base for base in bases if base.__module__.startswith("verifiers.")}


def _within(value: Any, members: str, group: str) -> Iterator[Any]:
    if group not in classes_of(value):
        yield value
        return
    for member in getattr(value, members):
        yield from _within(member, members, group)


def _check_environment(environment: Any, place: str) -> None:
    if "Environment" not in classes_of(environment):
        cause = f"load_environment() gave {shorten(repr(environment))}."
        raise InputError(cause, where=place, mend="Return a verifiers.Environment.")
    if hosted := sorted(_HOSTED & classes_of(environment).keys()):
        raise InputError(
            f"The environment is a {hosted[0]}, whose episodes run on a hosted service.",
            where=place,
            mend="Burnish runs only local ones. Give its tools to a ToolEnv or a StatefulToolEnv.",
        )
    if environment.message_type != "chat":
        cause = f"The environment's message_type is {environment.message_type!r}."
        raise InputError(cause, where=place, mend='Burnish trains only on "chat".')
    if not environment.score_rollouts:
        cause = "The environment has score_rollouts = False, so every reward would be 0."
        raise InputError(cause, where=place, mend="Leave it out.")


def _check_rubric(rubric: Any, place: str) -> None:
    only_groups = _overrides(rubric, "score_group") and not _overrides(rubric, "score_rollout")
    if rubric.has_group_rewards or only_groups:
        raise InputError(
            f"Its {type(rubric).__name__} scores a whole group. Burnish scores each episode alone.",
            where=place,
            mend="Write its functions for one rollout: with `completion`, not `completions`, and "
            "returning a number.",
        )


def _overrides(rubric: Any, method: str) -> bool:
    return not getattr(type(rubric), method).__module__.startswith("verifiers.")


def _watched(rubric: Any, function: Callable[..., Any], weight: float) -> Callable[..., Any]:
    """The function, but for noting what it raises, since verifiers makes a 0 of that."""
    read = (lambda result: result) if _overrides(rubric, "score_rollout") else float

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _raised.get().append((watched.__name__, weight, error))
            raise

    async def awaited(result: Awaitable[Any]) -> Any:
        with noting():
            return read(await result)

    @wraps(function)  # verifiers reads its name and its signature
    def watched(*arguments: Any, **keywords: Any) -> Any:
        with noting():
            result = function(*arguments, **keywords)
            return awaited(result) if inspect.isawaitable(result) else read(result)

    return watched


def _nothing() -> float:
    return 0.0
