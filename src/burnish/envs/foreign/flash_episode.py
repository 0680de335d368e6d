"""Plays an episode of a Freesolo Flash environment through its hooks."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from burnish.envs.foreign.shared import named_apart
from burnish.envs.user_code import event_loop_hidden
from burnish.errors import Unscored, shorten
from burnish.messages import tidy_messages
from burnish.types import Message, Policy, Reply, Reward


class ScoredText(str):
    """The answer alone, with the whole reply and its reasoning as attributes."""

    completion: str
    raw: str
    thinking: str | None

    @classmethod
    def of(cls, answer: str, reply: Reply) -> "ScoredText":
        text = cls(answer)
        text.completion, text.raw, text.thinking = answer, reply.message["content"], reply.thinking
        return text


@dataclass(frozen=True)
class Hooks:
    """An instance of the SDK's Environment, and the text of its training contract."""

    sdk: Any
    contract: str

    @property
    def multi_turn(self) -> bool:
        from freesolo.environments import EnvironmentMultiTurn

        return isinstance(self.sdk, EnvironmentMultiTurn)

    def call(self, hook: str, *arguments: Any) -> Any:
        with event_loop_hidden():
            return getattr(self.sdk, hook)(*arguments)

    async def play(self, row: dict[str, Any], policy: Policy) -> Reward:
        example = example_of(row)
        messages = _with_contract(self.call("start_episode", example, self.contract), self.contract)
        if not self.multi_turn:
            reply = await policy(messages)
            return self._score("score_responses", example, ScoredText.of(reply.text, reply))
        episode, closing = await self._converse(example, messages, policy)
        return replace(self._score("score_episodes", example, episode), _closing=closing)

    async def _converse(
        self, example: Any, messages: list[Any], policy: Policy
    ) -> tuple[Any, list[Message]]:
        """The episode, and the messages of its last step, which the model never sees."""
        from freesolo.environments import EnvironmentEpisode, EnvironmentTurn

        opening, answer = len(messages), ""
        steps, closing = [], []
        for _ in range(int(self.call("max_episode_turns", example))):
            reply = await policy(messages)
            said = reply.message["content"]
            prefill = messages[-1].get("content") if messages[-1]["role"] == "assistant" else ""
            if said == prefill and reply.finish_reason == "length":
                break  # Burnish's own limits are reached, and the model had no turn
            messages = [*messages, {"role": "assistant", "content": said}]
            step = self.call("step_episode", example, deepcopy(messages), said)
            final = step.final_response_text
            answer = ScoredText.of(reply.text if final is None else str(final), reply)
            steps += [step.metadata] if step.metadata else []
            messages = [*messages, *deepcopy(list(step.messages))]
            closing = tidy_messages(step.messages) if step.messages else []
            if step.done or not step.messages:
                break
        episode = EnvironmentEpisode(
            messages=tuple(messages),
            response_text=answer,
            turns=tuple(
                EnvironmentTurn(message["role"], message["content"])
                for message in _checked(messages)[opening:]
            ),
            metadata={"steps": steps} if steps else {},
        )
        return episode, closing

    def _score(self, hook: str, example: Any, played: Any) -> Reward:
        """The plural hooks delegate to the singular ones, so either may be overridden."""
        results = list(self.call(hook, example, [played]))
        if len(results) != 1 or not hasattr(results[0], "score"):
            raise Unscored(f"{hook} gave {shorten(repr(results))}, not one RewardResult.")
        (result,) = results
        if error := getattr(result, "error", None):
            raise Unscored(f"The scorer reported an error: {shorten(error, 400)}")
        metrics = [m for m in getattr(result, "metrics", None) or () if m.score is not None]
        details = getattr(result, "metadata", None) if self.multi_turn else None
        return Reward(
            result.score,
            named_apart((str(metric.name or "metric"), metric.score) for metric in metrics),
            (details or {}).get("per_turn_rewards"),
        )


def example_of(row: dict[str, Any]) -> Any:
    """A fresh one each time, because hooks may keep an episode's state in it."""
    from freesolo.datasets.records import task_example_from_record

    return replace(task_example_from_record(deepcopy(row)), id=row["id"])


def _checked(messages: Any) -> list[Message]:
    """Hooks see their messages as they wrote them, so the tidy copy is not kept."""
    tidy_messages(messages)
    return [{"content": ""} | deepcopy(dict(message)) for message in messages]


def _with_contract(opening: Any, contract: str) -> list[Message]:
    messages = _checked(opening)
    systems = [message for message in messages if message["role"].lower() == "system"]
    if not contract.strip() or any(str(message["content"]).strip() for message in systems):
        return messages
    if not systems:
        return [{"role": "system", "content": contract.strip()}, *messages]
    systems[0]["content"] = contract.strip()
    return messages
