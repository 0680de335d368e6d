"""`burnish.chat`."""

import os
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING

from burnish.api.trained import Trained, check_temperature
from burnish.blocking import interruptible, run_blocking
from burnish.client.login import holding
from burnish.envs.episode import Question
from burnish.errors import InputError, Unscored
from burnish.messages import tidy_messages
from burnish.sampler.text import TextStream, undecided
from burnish.types import Message, Reply, Token

if TYPE_CHECKING:
    from burnish.training.rollouts import Player


class Chat:
    """A conversation with a trained model. Get one from `burnish.chat`."""

    def __init__(self, player: "Player", system: str | None) -> None:
        self._player = player
        self._begin(system)

    def _begin(self, system: str | None) -> None:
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
    check_temperature(temperature)
    if login := holding(run):
        from burnish.api.remote.chatting import ServerChat

        return ServerChat(login, str(run), system, temperature, max_tokens)
    trained = Trained.find(run)
    player = run_blocking(_load(trained, temperature, trained.longest_reply(max_tokens)))
    return Chat(player, trained.system if system is None else system)


async def _load(trained: Trained, temperature: float, max_tokens: int) -> "Player":
    with interruptible():
        return trained.player(temperature, max_tokens, trained.wanted)
