"""A local teacher with the student's tokenizer, whose whole distribution is the target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.types import Ids, Turn


@dataclass(frozen=True)
class WholeTeacher:
    model: Backend
    adapter: Adapter | None
    end_ids: tuple[int, int]  # with which the student's template, and its own, end a turn
    alone: bool = False  # whether the divergence is the whole loss
    forward_share: float = 0.0

    def view_of(self, turn: Turn) -> tuple[Ids, Ids]:
        """Its own prompt, and the student's reply."""
        assert turn.grade
        # An id in the student's padding is no token at all, and may have no embedding here.
        reply = tuple(token if token < self.model.vocabulary else 0 for token in turn.sample.tokens)
        return turn.grade.prompt, reply

    def logits(self, hidden: Tensor, columns: int) -> Tensor:
        """In the student's columns: its own end of turn counts as the student's."""
        logits, _ = self.model.logits(hidden)
        ends = list(self.end_ids)
        logits[:, ends] = logits[:, ends[::-1]]
        if (missing := columns - logits.shape[1]) > 0:
            return torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, missing)], dim=1)
        return logits[:, :columns]
