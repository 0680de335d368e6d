"""Estimates a run's memory before any weight is fetched, and picks settings that fit."""

from collections.abc import Iterator
from dataclasses import dataclass

from burnish.config.schema import ComputeConfig
from burnish.errors import InputError
from burnish.model.architecture import Architecture
from burnish.model.attention import MAX_KEPT_KEYS
from burnish.model.blueprint import Blueprint
from burnish.model.hardware import Placement, free_memory, rank_placements
from burnish.model.kernels import KERNELS

_MIN_TOKEN_BUDGET = 256
_WORKSPACE_BYTES = 300_000_000  # a chunk of logits, and the libraries' scratch space
_MAX_CACHE_TOKENS = {"cpu": 16_384, "accelerator": 262_144}
# Larger micro-batches make a CPU no faster.
_TOKEN_BUDGET = {"cpu": 768, "accelerator": 16_384}


@dataclass(frozen=True)
class Compute:
    """Every choice that affects speed, memory or rounding. A resumed run repeats them."""

    placement: Placement
    token_budget: int
    activation_checkpointing: bool
    cache_tokens: int
    max_sequences: int
    estimated_bytes: int


def plan_compute(
    model: Blueprint,
    wanted: ComputeConfig,
    longest: int,
    trained: int | None,
    beside: Blueprint | None = None,
) -> Compute:
    """The fastest settings that fit.

    `longest` is in tokens. `trained` counts the adapter's numbers, and is None if nothing trains.
    A model `beside` it is loaded in the same way, and only runs forward.
    """
    shape = model.shape
    placements = rank_placements(shape, wanted.device, wanted.dtype, wanted.kernel)
    device = placements[0].device
    kind = "cpu" if device == "cpu" else "accelerator"
    free = free_memory(device)
    needs = []
    for placement in placements:
        held = _held_bytes(shape, placement, trained)
        held += _held_bytes(beside.shape, placement, None) if beside else 0
        per_cached_token = _cache_bytes_per_token(shape)
        for budget, checkpointing in _learner_settings(wanted, _TOKEN_BUDGET[kind]):
            tokens = max(budget, longest) if trained else budget
            activations = tokens * _activation_bytes(shape, placement, checkpointing or not trained)
            needs.append(held + max(activations, longest * per_cached_token))
            if needs[-1] <= free:
                cache = min(_MAX_CACHE_TOKENS[kind], (free - held) // 2 // per_cached_token)
                sequences = 64 if kind == "cpu" else 256
                return Compute(placement, budget, checkpointing, cache, sequences, needs[-1])
    if min(_held_bytes(shape, placement, trained) for placement in placements) < free:
        mend = "Lower max_context_tokens or max_completion_tokens, or use a smaller model."
    else:
        mend = "Use a smaller model, or a machine with more memory."
    if wanted.model_fields_set - {"device", "backend", "processes"}:
        mend += " Settings left out of [compute] are chosen to fit."
    raise InputError(
        f"The model ({shape.parameters / 1e9:,.1f} billion parameters, up to {longest:,} tokens) "
        f"needs about {min(needs) / 1e9:,.1f} GB of memory, "
        f"and {device} has {free / 1e9:.1f} GB free.",
        key="model",
        mend=mend,
    )


def _learner_settings(wanted: ComputeConfig, budget: int) -> Iterator[tuple[int, bool]]:
    """Smaller micro-batches first: checkpointing costs a second forward pass."""
    halved = [budget >> n for n in range(16) if budget >> n >= _MIN_TOKEN_BUDGET]
    pinned = wanted.activation_checkpointing
    for checkpointing in (False, True) if pinned is None else (pinned,):
        for size in [wanted.token_budget] if wanted.token_budget else halved:
            yield size, checkpointing


def _held_bytes(shape: Architecture, placement: Placement, trained: int | None) -> int:
    copies = KERNELS[placement.kernel].weight_copies
    embedding = shape.vocabulary * shape.width if shape.tied_head and copies > 1 else 0
    weights = shape.parameters * (copies if trained else 1) + embedding
    # Weights, gradients, two moments, two snapshots, and the fused copies with their gradients.
    return weights * placement.torch_dtype.itemsize + (trained or 0) * 4 * 8 + _WORKSPACE_BYTES


def _activation_bytes(shape: Architecture, placement: Placement, checkpointing: bool) -> int:
    """For each token: what the backward pass keeps, and half as much again for fragmentation."""
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_width + shape.heads * MAX_KEPT_KEYS
    numbers = 4 * shape.width + attention + 3 * shape.mlp_width
    layer = numbers * placement.torch_dtype.itemsize * 3 // 2
    if checkpointing:
        return shape.layers * shape.width * 4 + 2 * layer
    return (shape.layers + 1) * layer


def _cache_bytes_per_token(shape: Architecture) -> int:
    """In float32: once in the prefix pool, and twice in the batch, which is copied as it grows."""
    return 2 * shape.layers * shape.kv_heads * shape.head_width * 4 * 3
