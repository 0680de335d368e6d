"""Top-k, top-p and min-p, in that order. Each is a floor under the log-probabilities."""

import math

import torch
from torch import Tensor

_FIRST_CANDIDATES, _GROWTH = 64, 16


def likely(logprobs: Tensor, top_k: int | None, top_p: float, min_p: float) -> Tensor:
    """Which tokens of each row stay. Those that tie with the least likely of them stay too."""
    floor = torch.full_like(logprobs[:, :1], torch.finfo(logprobs.dtype).min)
    if top_k and top_k < logprobs.shape[1]:
        floor = floor.maximum(logprobs.topk(top_k, sorted=False).values.amin(-1, keepdim=True))
    if top_p < 1:
        left = logprobs.exp().masked_fill_(logprobs < floor, 0).sum(-1, keepdim=True)
        floor = floor.maximum(_floor_of_nucleus(logprobs, top_p * left))
    if min_p:
        floor = floor.maximum(logprobs.amax(-1, keepdim=True) + math.log(min_p))
    return logprobs >= floor


def _floor_of_nucleus(logprobs: Tensor, mass: Tensor, count: int = _FIRST_CANDIDATES) -> Tensor:
    """Sorts only the likeliest few, and more in the rows where those do not add up to `mass`."""
    width = logprobs.shape[1]
    best = logprobs.topk(min(count, width)).values
    short = best.exp().cumsum(-1) < mass
    floor = best.gather(1, short[:, :-1].sum(-1, keepdim=True))
    if count < width and (rows := short[:, -1]).any():
        floor[rows] = _floor_of_nucleus(logprobs[rows], mass[rows], count * _GROWTH)
    return floor
