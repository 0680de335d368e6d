"""`burnish.chat`."""

import math
import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from burnish.blocking import interruptible, run_blocking
from burnish.config.schema import ComputeConfig, Config, TrainConfig
from burnish.config.stored import stored_config
from burnish.envs.episode import Question
from burnish.errors import InputError, Unscored
from burnish.messages import tidy_messages
from burnish.runs.reference import TrainedAdapter, find_adapter
from burnish.sampler.text import TextStream, undecided
from burnish.templates.choosing import TEMPLATE_FILE, read_template
from burnish.types import Message, Reply, Token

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

        template, sampling = self._player.template, self._player.sampling
        gap = template.require_chat().gap
        characters = TextStream(template.decode, template.encode_rest(":") if gap else ())
        held, streamed = "", 0

        def stream(piece: str) -> None:
            nonlocal streamed
            if on_text and (shown := piece if streamed else piece.removeprefix(gap)):
                on_text(shown)
            streamed += len(piece)

        def on_token(token: Token) -> None:
            nonlocal held
            if token.id not in sampling.stop_ids:
                held += characters.add(token.id)
                sure = len(held) - undecided(held, sampling.stop_sequences)
                stream(held[:sure])
                held = held[sure:]

        asked = [*self.messages, {"role": "user", "content": text}]
        policy = RecordingPolicy(self._player, secrets.randbits(56), on_token if on_text else None)
        try:
            reply = run_blocking(policy.answer(Question(tidy_messages(asked), [])))
        except Unscored as reason:
            raise InputError(str(reason), mend="Start a new conversation.") from None
        if policy.cap:
            cause = f"The conversation fills {policy.cap}."
            raise InputError(cause, mend="Shorten it, or start a new one.")
        stream(policy.history[-1].written[streamed:])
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
    if manifest:
        config, written = stored_config(manifest["config"]), manifest.get("chat_template")
    else:  # nothing in a bare adapter's folder can change a default, such as trust_remote_code
        config = Config.model_construct()
        has_template = (trained.folder / TEMPLATE_FILE).exists()
        written = read_template(TEMPLATE_FILE if has_template else None, trained.folder)
    if max_tokens is None:
        max_tokens = max(config.train.max_completion_tokens, TrainConfig().max_completion_tokens)
    player = run_blocking(_load(trained, config, written, temperature, max_tokens))
    return Chat(player, manifest.get("system") if system is None else system)


async def _load(
    trained: TrainedAdapter,
    config: Config,
    written: str | None,
    temperature: float,
    max_tokens: int,
) -> "Player":
    with interruptible():
        from burnish.model.blueprint import Blueprint
        from burnish.model.lora import Adapter
        from burnish.model.memory import plan_compute
        from burnish.model.source import ModelSource
        from burnish.sampler.engine import LocalSampler
        from burnish.templates.chat import ChatTemplate
        from burnish.training.rollouts import Player
        from burnish.training.sampling import for_evaluation

        # The device and the number format suit this machine, which may not be the run's.
        wanted = ComputeConfig(
            backend=config.compute.backend, quantization=config.compute.quantization
        )
        source = ModelSource.find(trained.model, trained.revision, trusted=config.trust_remote_code)
        blueprint = Blueprint.read(source, wanted)
        shape = blueprint.shape
        choices = (config.thinking, written, source.trusted, config.image_processor)
        template = ChatTemplate.load(source.folder, source.stop_ids(), None, *choices)
        if not (written or template.tokenizer.chat_template):
            raise InputError(
                "The adapter's model has no chat template, so it cannot hold a conversation.",
                where=str(trained.folder),
                mend="To have it continue text, load the adapter with PEFT and call generate().",
            )
        sampling = for_evaluation(config, template)
        compute = plan_compute(blueprint, wanted, min(max_tokens, shape.max_context), None)
        model = blueprint.load(compute.placement)
        adapter = Adapter.load(trained.folder, blueprint.adapted(None), model.device)
    sampling = replace(sampling, temperature=temperature, max_tokens=max_tokens)
    sampler = LocalSampler(model, compute, tokenizer=template.tokenizer)
    return Player(sampler, template, shape.max_context, sampling, adapter)
