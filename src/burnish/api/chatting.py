"""`burnish.chat`."""

import math
import os
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from burnish.blocking import interruptible, run_blocking
from burnish.config.schema import ComputeConfig, TrainConfig
from burnish.envs.episode import Question
from burnish.errors import InputError, Unscored
from burnish.messages import tidy_messages
from burnish.runs.reference import TrainedAdapter, find_adapter
from burnish.types import Message, Reply, Sampling

if TYPE_CHECKING:
    from burnish.training.rollouts import Player


class Chat:
    """A conversation with a trained model. Get one from `burnish.chat`."""

    def __init__(self, player: "Player", system: str | None) -> None:
        self._player = player
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.messages = list(self._opening)

    def send(self, text: str, *, on_text: Callable[[str], None] | None = None) -> Reply:
        """Say something and get the reply. `on_text` receives it piece by piece."""
        from burnish.training.rollouts import RecordingPolicy

        template = self._player.template
        tokens: list[int] = []
        streamed = 0

        def stream(whole: str) -> None:
            nonlocal streamed
            if on_text and len(whole) > streamed:
                on_text(whole[streamed:])
                streamed = len(whole)

        def on_token(token: int) -> None:
            if token not in template.stop_ids:
                tokens.append(token)
                stream(template.decode(tokens).rstrip("\ufffd"))  # a character may span tokens

        asked = [*self.messages, {"role": "user", "content": text}]
        policy = RecordingPolicy(self._player, secrets.randbits(56), on_token if on_text else None)
        try:
            reply = run_blocking(policy.answer(Question(tidy_messages(asked), [])))
        except Unscored as reason:
            raise InputError(str(reason), mend="Start a new conversation.") from None
        if policy.cap:
            cause = f"The conversation fills {policy.cap}."
            raise InputError(cause, mend="Shorten it, or start a new one.")
        stream(template.decode(tokens))
        self.messages = [*asked, reply.message]
        return reply

    def reset(self) -> None:
        """Start a new conversation."""
        self.messages = list(self._opening)


def chat(
    run: str | os.PathLike[str],
    *,
    system: str | None = None,
    temperature: float = 0.0,
    max_tokens: int | None = None,
) -> Chat:
    """Load a trained adapter to talk to.

    Args:
        run: A run's name, `NAME/step-N`, or a run or adapter folder.
        system: The system message. By default the one that the run was trained with.
        temperature: 0 always picks the likeliest token.
        max_tokens: The longest reply. By default 256, or the run's limit if that is higher.
    """
    if not (math.isfinite(temperature) and temperature >= 0):
        raise InputError(f"The temperature cannot be {temperature}.", mend="Use 0 or more.")
    if max_tokens is not None and max_tokens < 1:
        raise InputError(f"The longest reply cannot be {max_tokens} tokens.", mend="Use 1 or more.")
    trained = find_adapter(os.fspath(run))
    manifest = trained.run.manifest() if trained.run else {}
    if max_tokens is None:
        limit = manifest["config"]["train"]["max_completion_tokens"] if manifest else 0
        max_tokens = max(limit, TrainConfig().max_completion_tokens)
    thinking = manifest["config"].get("thinking") if manifest else None
    player = run_blocking(_load(trained, temperature, max_tokens, thinking))
    return Chat(player, manifest.get("system") if system is None else system)


async def _load(
    trained: TrainedAdapter, temperature: float, max_tokens: int, thinking: bool | None
) -> "Player":
    with interruptible():
        from burnish.model.blueprint import Blueprint
        from burnish.model.lora import Adapter
        from burnish.model.memory import plan_compute
        from burnish.model.source import ModelSource
        from burnish.sampler.engine import LocalSampler
        from burnish.templates.chat import ChatTemplate
        from burnish.training.rollouts import Player

        source = ModelSource.find(trained.model, trained.revision)
        blueprint = Blueprint.read(source, ComputeConfig())
        shape = blueprint.shape
        template = ChatTemplate.load(source.folder, source.stop_ids(), thinking=thinking)
        compute = plan_compute(blueprint, ComputeConfig(), min(max_tokens, shape.max_context), None)
        model = blueprint.load(compute.placement)
        adapter = Adapter.load(trained.folder, shape.linear_shapes, model.device)
    sampling = Sampling(temperature, max_tokens, stop_ids=template.stop_ids)
    return Player(LocalSampler(model, compute), template, shape.max_context, sampling, adapter)
