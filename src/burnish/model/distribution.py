"""The next-token distribution. The sampler and the learner share it, so they cannot disagree."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from burnish.model.transfer import upload
from burnish.types import Mask

Flags = NDArray[np.bool_]  # one for each token of the vocabulary

_COLDEST = 1e-6  # as good as greedy, and the logits cannot overflow


def log_distribution(
    logits: Tensor, temperatures: Sequence[float], masks: Sequence[Mask]
) -> Tensor:
    """Float32 log-probabilities over each row's allowed tokens. May overwrite `logits`.

    A mask's `allowed` overrules its `barred`: a finished grammar ends even a short reply.
    """
    logits, width = logits.float(), logits.shape[1]
    divisors = [max(temperature or 1.0, _COLDEST) for temperature in temperatures]
    if any(divisor != 1 for divisor in divisors):
        logits /= upload(divisors, logits.device)[:, None]
    barred = [(row, mask.barred) for row, mask in enumerate(masks) if mask.allowed is None]
    if cells := [(row, token) for row, tokens in barred for token in tokens if token < width]:
        logits.index_put_(upload(cells, logits.device).unbind(1), logits.new_full((), -torch.inf))
    if len(barred) < len(masks):
        outside = ~np.stack([unpack(mask.allowed, width) for mask in masks])
        logits.masked_fill_(torch.from_numpy(outside).to(logits.device), -torch.inf)
    return logits.log_softmax(-1)


def pack(allowed: Flags) -> bytes:
    """A compressed bitmap, which is small when few tokens are allowed or nearly all."""
    return zlib.compress(np.packbits(allowed).tobytes(), level=1)


def unpack(allowed: bytes | None, width: int) -> Flags:
    """Models pad their vocabularies differently. A token that the sampler lacked is not allowed."""
    if allowed is None:
        return np.ones(width, np.bool_)
    bitmap = np.frombuffer(zlib.decompress(allowed), np.uint8)
    return np.unpackbits(bitmap, count=width).view(np.bool_)
