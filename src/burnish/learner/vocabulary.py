"""Log-probabilities of chosen tokens, without ever holding the logits of a whole batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.model.backend import Backend
from burnish.model.distribution import log_distribution
from burnish.types import Mask

CHUNK_LOGITS = 2**22


class Prediction(NamedTuple):
    node: int
    token: int
    temperature: float
    mask: Mask


def token_logprobs(hidden: Tensor, model: Backend, predictions: Sequence[Prediction]) -> Tensor:
    """The log-probability of each prediction's token, given its row of `hidden`."""
    result: Tensor = _TokenLogprobs.apply(hidden, model, predictions)
    return result


class _TokenLogprobs(torch.autograd.Function):
    """Takes each result's slope along its hidden state while the chunk's logits are at hand.

    That is all the backward pass needs, whatever the loss, so no logits are kept or recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, model: Backend, predictions: Sequence[Prediction]
    ) -> Tensor:
        rows = max(1, CHUNK_LOGITS // model.vocabulary)
        results, slopes = [], []
        for start in range(0, len(hidden), rows):
            _, chosen, temperatures, masks = zip(*predictions[start : start + rows], strict=True)
            tokens = torch.tensor(chosen, device=hidden.device)[:, None]
            logits, pull_back = model.logits(hidden[start : start + rows])
            logprobs = log_distribution(logits, temperatures, masks)
            results.append(logprobs.gather(1, tokens))
            if ctx.needs_input_grad[0]:
                excess = logprobs.exp_().scatter_(1, tokens, results[-1].expm1())
                divisors = torch.tensor([t or 1.0 for t in temperatures], device=hidden.device)
                slopes.append(pull_back(excess) / -divisors[:, None])
        if slopes:
            ctx.save_for_backward(torch.cat(slopes))
        return torch.cat(results)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return slopes * grad[:, None], None, None
