"""A prompt's own log-probabilities, a few tokens at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from burnish.model.backend import Backend
from burnish.model.transfer import upload
from burnish.sampler.drawing import Drawn, checked
from burnish.types import Ids, Token

CHUNK_LOGITS = 2**22


@torch.inference_mode()
def score(
    model: Backend, hidden: Iterable[Tensor], following: Ids, likeliest: int
) -> Iterator[list[Token]]:
    """`hidden` has, in pieces, the state before each of the `following` tokens."""
    done, size = 0, max(1, CHUNK_LOGITS // model.vocabulary)
    for chunk in (chunk for piece in hidden for chunk in piece.split(size)):
        tokens = upload(following[done : (done := done + len(chunk))], model.device)
        logprobs = model.logits(chunk)[0].float().log_softmax(-1)
        yield [checked(token) for token in Drawn.of(logprobs, tokens, likeliest).read()]
