"""Hangs a micro-batch's targets on its forest, and computes their log-probabilities."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.forest import Forest
from burnish.learner.packing import inputs
from burnish.learner.vocabulary import Prediction, token_logprobs
from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.types import Example


@dataclass(frozen=True)
class Targets:
    """One entry for each trained token, rollout by rollout. Targets may share a node."""

    logprobs: Tensor  # under the adapter being trained
    recorded: Tensor  # by the sampler; NaN for gold tokens
    advantages: Tensor
    forest_tokens: int


# The loss of each target. The learner sums it, and divides by the targets of the whole step.
Loss = Callable[[Targets], Tensor]


def compute_targets(
    model: Backend, adapter: Adapter | None, examples: Sequence[Example], checkpointing: bool
) -> Targets:
    forest = Forest.of([sequence for example in examples for sequence in inputs(example)])
    turns = [
        pair
        for one in examples
        for pair in zip(one.rollout.turns, one.turn_advantages, strict=True)
    ]
    predictions: list[Prediction] = []
    recorded: list[float] = []
    advantages: list[float] = []
    for (turn, advantage), path in zip(turns, forest.paths, strict=True):
        tokens, sampling = turn.sample.tokens, turn.sampling
        nodes = path[len(turn.prompt) - 1 :]
        predictions += [
            Prediction(node, token, sampling.temperature, turn.mask(index))
            for index, (node, token) in enumerate(zip(nodes, tokens, strict=True))
        ]
        recorded += turn.sample.logprobs or [math.nan] * len(tokens)
        advantages += [advantage] * len(tokens)

    distinct = sorted(dict.fromkeys(predictions), key=lambda prediction: prediction[:2])
    nodes = sorted({prediction.node for prediction in distinct})
    hidden = model.hidden(forest, nodes, adapter, checkpointing)
    hidden = hidden.index_select(0, _places([p.node for p in distinct], nodes, model.device))
    logprobs = token_logprobs(hidden, model, distinct)
    return Targets(
        logprobs=logprobs.index_select(0, _places(predictions, distinct, model.device)),
        recorded=torch.tensor(recorded, device=model.device),
        advantages=torch.tensor(advantages, device=model.device),
        forest_tokens=len(forest),
    )


def _places(items: Sequence[object], among: Sequence[object], device: torch.device) -> Tensor:
    place_of = {item: place for place, item in enumerate(among)}
    return torch.tensor([place_of[item] for item in items], device=device)
