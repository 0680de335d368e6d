"""Local teachers, whose whole distribution the learner reads beside the student's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from burnish.learner.vocabulary import Prediction
from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.types import Ids, Turn

_LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class WholeTeacher:
    """It has the student's tokenizer."""

    model: Backend
    adapter: Adapter | None
    end_ids: tuple[int, int]  # with which the student's template, and its own, end a turn
    alone: bool = False  # whether the divergence is the whole loss
    forward_share: float = 0.0

    def view_of(self, turn: Turn) -> tuple[Ids, Ids, Sequence[int | None]]:
        """Its own prompt, the reply, and where in that each of the student's tokens starts."""
        assert turn.grade
        # An id in the student's padding is no token at all, and may have no embedding here.
        reply = tuple(token if token < self.model.vocabulary else 0 for token in turn.sample.tokens)
        return turn.grade.prompt, reply, range(len(reply))

    def logits(self, hidden: Tensor, predictions: Sequence[Prediction], columns: int) -> Tensor:
        """In the student's columns: its own end of turn counts as the student's."""
        logits, _ = self.model.logits(hidden)
        ends = list(self.end_ids)
        logits[:, ends] = logits[:, ends[::-1]]
        if (missing := columns - logits.shape[1]) > 0:
            return torch.cat([logits, logits.amin(1, keepdim=True).expand(-1, missing)], dim=1)
        return logits[:, :columns]


class ForeignTeacher:
    """It has another tokenizer. Wherever both start a token, it shows what it would write next.

    Grades of sampled tokens only say what was wrong. A student that never samples what is right
    would learn from them alone to say as little as it can.
    """

    alone, forward_share = False, 1.0

    def __init__(
        self, model: Backend, adapter: Adapter | None, counterparts: Sequence[Sequence[int]]
    ) -> None:
        """`counterparts` are a `Translator`'s."""
        self.model, self.adapter = model, adapter
        tables = torch.tensor(counterparts, device=model.device)
        self._tables = functional.pad(tables, (0, model.vocabulary - tables.shape[1]), value=-1)

    def view_of(self, turn: Turn) -> tuple[Ids, Ids, Sequence[int | None]]:
        assert turn.grade
        # A last token is never read, and the student's last may start at this reply's very end.
        return turn.grade.prompt, (*turn.grade.reply, 0), turn.grade.starts

    def logits(self, hidden: Tensor, predictions: Sequence[Prediction], columns: int) -> Tensor:
        """What has no counterpart goes to the sampled token, and so does not count against it."""
        probabilities = self.model.logits(hidden)[0].float().softmax(-1)
        rows = [(one.token, one.opens) for one in predictions]
        sampled, opens = torch.tensor(rows, device=hidden.device).T
        tables = self._tables[opens]
        moved = probabilities.new_full((len(rows), columns), _LEAST_PROBABILITY)
        return moved.scatter_add_(
            1, tables.where(tables >= 0, sampled[:, None]), probabilities
        ).log_()


LocalTeacher = WholeTeacher | ForeignTeacher
