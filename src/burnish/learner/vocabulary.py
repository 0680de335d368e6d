"""What is read from next-token distributions, without ever holding the logits of a whole batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.model.backend import Backend
from burnish.model.distribution import log_distribution
from burnish.model.transfer import upload
from burnish.types import Mask

CHUNK_LOGITS = 2**22


class Prediction(NamedTuple):
    node: int
    token: int
    temperature: float
    mask: Mask
    teacher_node: int
    teacher_mask: Mask  # the tokens over which the divergence is taken
    opens: bool  # whether it is the first token of a whole reply


class Wanted(NamedTuple):
    """Each of these costs time. `teacher` gives its logits for a slice of the predictions."""

    logprob_slopes: bool = True
    entropy: bool = False
    teacher: Callable[[slice], Tensor] | None = None
    forward_share: float = 0.0  # of KL(teacher ‖ model) in the divergence


class Readings(NamedTuple):
    """One entry for each prediction. What was not wanted is 0."""

    logprobs: Tensor
    divergence: Tensor  # from the teacher
    entropy: Tensor  # without a gradient


def read(
    hidden: Tensor, model: Backend, predictions: Sequence[Prediction], wanted: Wanted
) -> Readings:
    """`hidden` has a row for each prediction."""
    return Readings(*_Read.apply(hidden, model, predictions, wanted))


class _Read(torch.autograd.Function):
    """Takes each result's slope along its hidden state while the chunk's logits are at hand.

    That is all the backward pass needs, whatever the loss, so no logits are kept or recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, model: Backend, predictions: Sequence[Prediction], wanted: Wanted
    ) -> tuple[Tensor, ...]:
        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, device=hidden.device)

        found = Readings(*(zeros(len(hidden)) for _ in Readings._fields))
        sloped = ctx.needs_input_grad[0]
        logprob_slopes = zeros(*hidden.shape) if sloped and wanted.logprob_slopes else None
        divergence_slopes = zeros(*hidden.shape) if sloped and wanted.teacher else None
        size = max(1, CHUNK_LOGITS // model.vocabulary)
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            _, chosen, temperatures, masks, _, teacher_masks, _ = zip(
                *predictions[rows], strict=True
            )
            tokens = upload(chosen, hidden.device)[:, None]
            divisors = upload([t or 1.0 for t in temperatures], hidden.device)[:, None]
            logits, pull_back = model.logits(hidden[rows])
            is_wider = wanted.teacher and teacher_masks != masks
            wider = (
                log_distribution(logits.clone(), temperatures, teacher_masks) if is_wider else None
            )
            logprobs = log_distribution(logits, temperatures, masks)
            found.logprobs[rows] = logprobs.gather(1, tokens)[:, 0]
            if wanted.entropy:
                found.entropy[rows] = torch.special.entr(logprobs.exp()).sum(-1)
            if wanted.teacher:
                taught = log_distribution(wanted.teacher(rows), temperatures, teacher_masks)
                own = logprobs if wider is None else wider
                found.divergence[rows], slope = _divergence(own, taught, wanted.forward_share)
                if divergence_slopes is not None:
                    divergence_slopes[rows] = pull_back(slope) / divisors
            if logprob_slopes is not None:
                excess = logprobs.exp_().scatter_(1, tokens, found.logprobs[rows, None].expm1())
                logprob_slopes[rows] = pull_back(excess) / -divisors
        ctx.save_for_backward(logprob_slopes, divergence_slopes)
        ctx.mark_non_differentiable(found.entropy)
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        pairs = zip(ctx.saved_tensors, grads, strict=False)
        first, *rest = [slopes * grad[:, None] for slopes, grad in pairs if slopes is not None]
        return sum(rest, first), None, None, None


def _divergence(logprobs: Tensor, taught: Tensor, forward_share: float) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and its slope along the logits. Overwrites `taught`.

    The slope of KL(model ‖ teacher) vanishes with a token's probability, so by itself it never
    brings back an answer that the model has dropped. That of KL(teacher ‖ model) does not.
    """
    ours, theirs = logprobs.exp(), taught.exp()
    gap = taught.neg_().add_(logprobs).masked_fill_(logprobs.isneginf(), 0)
    reverse, forward = torch.linalg.vecdot(ours, gap), -torch.linalg.vecdot(theirs, gap)
    slope = gap.sub_(reverse[:, None]).mul_(ours).lerp_(ours.sub_(theirs), forward_share)
    return reverse.lerp(forward, forward_share), slope
