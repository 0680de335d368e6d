"""The seam between whatever wants tokens and whatever makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from burnish.types import Ids, Sample, Sampling, Token

if TYPE_CHECKING:
    from burnish.model.lora import Adapter


@dataclass(frozen=True)
class Request:
    prompt: Ids
    sampling: Sampling
    seed: int = 0
    adapter: "Adapter | None" = None  # None is the base model
    begun: str = ""  # the reply's start that is in the prompt: an opened <think>, or a prefill
    calls: tuple[str, ...] = ()  # the starts of tool calls, which a grammar lets pass
    gap: str = ""  # spacing that the model writes first, and that is no part of the answer
    likeliest: int = 0  # how many of the likeliest tokens to report with each one
    cache_salt: str = ""  # cached prefixes are shared only between requests with the same one
    group: int = 0  # the same for requests that are likely to share prefixes
    is_raw: bool = False  # it continues a text, so none of it is reasoning


class Sampler(Protocol):
    async def sample(
        self, request: Request, on_token: Callable[[Token], None] | None = None
    ) -> Sample:
        """`on_token` gets each token but one that completes a stop sequence."""

    def reset(self, to_train: bool = False) -> None:
        """Forgets cached prefixes, so that what follows does not depend on what came before.

        `to_train` says that the next update will be on what follows.
        """
