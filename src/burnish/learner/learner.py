"""Owns the trainable adapter and its optimiser, and turns examples into updates."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from burnish.errors import RunError
from burnish.learner.packing import pack
from burnish.learner.targets import Loss, Targets, compute_targets
from burnish.model.backend import Backend
from burnish.model.lora import Adapter
from burnish.model.memory import Compute
from burnish.types import Example

MAX_GRAD_NORM = 1.0
BETAS = (0.9, 0.99)
OPTIMISER_FILE = "optimiser.safetensors"


@dataclass(frozen=True)
class Gradient:
    """What a backward pass over a step's examples found."""

    loss: float
    norm: float
    trained_tokens: int
    forest_tokens: int
    logprob_mismatch: float  # mean distance from the sampler's; NaN for gold tokens

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class Learner:
    def __init__(
        self,
        model: Backend,
        start: Adapter,
        compute: Compute,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_progress` is called before each micro-batch, and may raise to abandon an update."""
        self._model, self._compute, self._on_progress = model, compute, on_progress
        self.adapter = start  # the newest snapshot: safe to sample from, to keep and to save
        self.weights = {name: w.clone().requires_grad_() for name, w in start.weights.items()}
        self.consistent = True  # false while the optimiser is ahead of that snapshot
        self._trainable = replace(start, weights=self.weights)
        self._optimiser = torch.optim.AdamW(
            self.weights.values(), betas=BETAS, weight_decay=0.0, fused=True
        )

    def backward(self, examples: Sequence[Example], loss: Loss) -> Gradient:
        """Leaves the gradient of the mean loss over all targets in the weights."""
        self._optimiser.zero_grad()
        count = sum(example.rollout.reply_tokens for example in examples)
        totals = torch.zeros(2, device=self._model.device)
        forest_tokens = 0
        for _, targets in self._micro_batches(examples, self._trainable):
            share = loss(targets).sum() / count
            share.backward()
            mismatch = (targets.logprobs - targets.recorded).abs().sum() / count
            totals += torch.stack([share, mismatch]).detach()
            forest_tokens += targets.forest_tokens
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients))
        return Gradient(float(totals[0]), norm, count, forest_tokens, float(totals[1]))

    def update(
        self, examples: Sequence[Example], loss: Loss, learning_rate: float, version: int
    ) -> Gradient:
        """One optimiser step, which is left out if the gradient is not finite."""
        gradient = self.backward(examples, loss)
        if gradient.finite:
            norm = torch.tensor(gradient.norm)
            torch.nn.utils.clip_grads_with_norm_(self.weights.values(), MAX_GRAD_NORM, norm)
            self._optimiser.param_groups[0]["lr"] = learning_rate
            self.consistent = False
            self._optimiser.step()
            snapshot = {name: weight.detach().clone() for name, weight in self.weights.items()}
            if not torch.nn.utils.get_total_norm(snapshot.values()).isfinite():
                raise RunError(
                    f"The update at step {version} overflowed the weights, and was discarded.",
                    key="train.learning_rate",
                    mend="Lower train.learning_rate.",
                )
            self.adapter = replace(self.adapter, weights=snapshot, version=version)
            self.consistent = True
        self._optimiser.zero_grad()
        return gradient

    @torch.no_grad()
    def logprobs(self, examples: Sequence[Example], adapter: Adapter | None) -> list[list[float]]:
        """The log-probability of each example's targets under any adapter, or under the base."""
        found: dict[int, list[float]] = {}
        for indices, targets in self._micro_batches(examples, adapter):
            lengths = [examples[index].rollout.reply_tokens for index in indices]
            parts = targets.logprobs.cpu().split(lengths)
            found |= {index: part.tolist() for index, part in zip(indices, parts, strict=True)}
        return [found[index] for index in range(len(examples))]

    def save_optimiser(self, folder: Path) -> None:
        state = {
            f"{name}:{kind}": value.cpu()
            for name, weight in self.weights.items()
            for kind, value in self._optimiser.state.get(weight, {}).items()
        }
        save_file(state, folder / OPTIMISER_FILE)

    def load_optimiser(self, folder: Path) -> None:
        index_of = {name: index for index, name in enumerate(self.weights)}
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in load_file(folder / OPTIMISER_FILE).items():
            name, kind = key.split(":")
            state.setdefault(index_of[name], {})[kind] = value.clone()
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})

    def _micro_batches(
        self, examples: Sequence[Example], adapter: Adapter | None
    ) -> Iterator[tuple[list[int], Targets]]:
        checkpointing = self._compute.activation_checkpointing and torch.is_grad_enabled()
        for indices in pack(examples, self._compute.token_budget):
            self._on_progress()
            chosen = [examples[index] for index in indices]
            yield indices, compute_targets(self._model, adapter, chosen, checkpointing)
