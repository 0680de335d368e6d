"""What a request becomes: replies to sample, each of which knows how it is to be shown."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.openai_api.responses import Envelope, Json
from burnish.sampler.protocol import Request
from burnish.types import Ids, Sample, Token


class Choice(ABC):
    def __init__(self, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.reasoning_tokens = 0  # known once it has been shown to its end
        self._streamed = 0

    @abstractmethod
    def whole(self, sample: Sample) -> Json: ...

    @abstractmethod
    def opening(self) -> list[Json]:
        """The chunks before the first token."""

    @abstractmethod
    def _next(self, token: Token) -> list[Json]: ...

    @abstractmethod
    def _last(self, sample: Sample, unseen: Sequence[Token]) -> list[Json]:
        """A token that completes a stop sequence is `unseen` until now."""

    def chunks(self, news: Token | Sample) -> list[Json]:
        if isinstance(news, Sample):
            return self._last(news, tokens_of(news)[self._streamed :])
        self._streamed += 1
        return self._next(news)


@dataclass(frozen=True)
class Order:
    envelope: Envelope
    choices: Sequence[Choice]
    prompts: Sequence[Ids]  # each has the same number of choices


def tokens_of(sample: Sample) -> list[Token]:
    likeliest = sample.likeliest or [()] * len(sample.tokens)
    return list(map(Token, sample.tokens, sample.logprobs, likeliest))
