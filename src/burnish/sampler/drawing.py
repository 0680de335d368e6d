"""Draws each row's next token, on the device that has the logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from burnish.errors import RunError
from burnish.model.distribution import log_distribution, pack
from burnish.model.transfer import upload
from burnish.sampler.generation import Generation
from burnish.sampler.truncation import likely
from burnish.types import Token

_STRETCH = 128


class Drawn(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    likeliest: tuple[Tensor, Tensor] | None  # tokens and logprobs, as [row, place]

    @classmethod
    def of(cls, distribution: Tensor, tokens: Tensor, likeliest: int) -> "Drawn":
        best = distribution.topk(min(likeliest, distribution.shape[1])) if likeliest else None
        logprobs = distribution.gather(1, tokens[:, None])[:, 0]
        return cls(tokens, logprobs, best and (best.indices, best.values))

    def read(self) -> list[Token]:
        """Waits for the device. A token of probability zero is never among the likeliest."""
        tokens = list(map(Token, self.tokens.tolist(), self.logprobs.tolist()))
        if not self.likeliest:
            return tokens
        ranked = map(zip, *(column.tolist() for column in self.likeliest))
        possible = (tuple(pair for pair in row if pair[1] > -math.inf) for row in ranked)
        return [token._replace(likeliest=row) for token, row in zip(tokens, possible, strict=True)]


def not_finite() -> RunError:
    return RunError(
        "The model's output is not finite.",
        mend="Lower train.learning_rate. If no step has run, the model's weights are damaged.",
    )


def checked(token: Token) -> Token:
    if not math.isfinite(token.logprob):
        raise not_finite()
    return token


def draw(logits: Tensor, batch: Sequence[Generation], ahead: int = 0) -> Drawn:
    """From each row's own random numbers. `ahead` tokens are drawn, but not yet added to it."""
    temperatures = [one.request.sampling.temperature for one in batch]
    logprobs = log_distribution(logits, temperatures, [one.mask(ahead) for one in batch])
    _truncate(logprobs, batch)
    if any(temperatures):
        shares = upload([[1 - one.random.random()] for one in batch], logits.device)
        tokens = _at_share(logprobs.exp(), shares)
        if not all(temperatures):
            is_greedy = upload([[not temperature] for temperature in temperatures], logits.device)
            tokens = torch.where(is_greedy, logprobs.argmax(-1, keepdim=True), tokens)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return Drawn.of(logprobs, tokens[:, 0], max(one.request.likeliest for one in batch))


def _at_share(probabilities: Tensor, shares: Tensor) -> Tensor:
    """The token at which each row's running total reaches its share, which is in (0, 1].

    A running total is slow, so it is taken over stretches of tokens, and then within one.
    """
    rows, width = probabilities.shape
    if width % _STRETCH:
        probabilities = functional.pad(probabilities, (0, -width % _STRETCH))
    stretches = probabilities.view(rows, -1, _STRETCH)
    stretch, shares = _reach(stretches.sum(-1), shares)
    within, _ = _reach(stretches.take_along_dim(stretch[:, :, None], dim=1)[:, 0], shares)
    return (stretch * _STRETCH + within).clamp_(max=width - 1)


def _reach(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Where the share falls, which is never on a weight of zero, and how far into that weight."""
    # A GPU's parallel sum may round up across a weight of zero.
    totals = weights.cumsum(-1).masked_fill_(weights == 0, 0).cummax(-1).values
    points = shares * totals[:, -1:]
    found = torch.searchsorted(totals, points).clamp_(max=weights.shape[1] - 1)
    before = functional.pad(totals, (1, 0)).gather(1, found)
    return found, (points - before) / (totals.gather(1, found) - before)


def _truncate(logprobs: Tensor, batch: Sequence[Generation]) -> None:
    """Narrows each row to its likely tokens, which become what its generation allows."""
    alike: dict[tuple[int | None, float, float], list[int]] = {}
    for row, generation in enumerate(batch):
        if (sampling := generation.request.sampling).truncates:
            alike.setdefault((sampling.top_k, sampling.top_p, sampling.min_p), []).append(row)
    for limits, rows in alike.items():
        chosen = logprobs[rows]
        kept = likely(chosen, *limits)
        logprobs[rows] = chosen.masked_fill_(~kept, -torch.inf).log_softmax(-1)
        for row, flags in zip(rows, kept.cpu().numpy(), strict=True):
            batch[row].allowed = pack(flags)
