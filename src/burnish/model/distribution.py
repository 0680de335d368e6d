"""The next-token distribution. The sampler and the learner share it, so they cannot disagree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.types import Mask

_COLDEST = 1e-6  # as good as greedy, and the logits cannot overflow


def log_distribution(
    logits: Tensor, temperatures: Sequence[float], masks: Sequence[Mask]
) -> Tensor:
    """Float32 log-probabilities over each row's allowed tokens. May overwrite `logits`."""
    logits = logits.float()
    divisors = [max(temperature or 1.0, _COLDEST) for temperature in temperatures]
    if any(divisor != 1 for divisor in divisors):
        logits /= torch.tensor(divisors, device=logits.device)[:, None]
    if cells := [(row, token) for row, mask in enumerate(masks) for token in mask.barred]:
        rows, tokens = torch.tensor(cells, device=logits.device).T
        logits[rows, tokens] = -torch.inf
    return logits.log_softmax(-1)
