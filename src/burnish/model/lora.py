"""LoRA adapters: immutable float32 snapshots, stored in PEFT's format."""

import json
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.errors import InputError, shorten
from burnish.model.source import ModelSource

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
# PEFT options that change the result and do not show in the tensors' names or shapes.
_UNSUPPORTED = ("use_rslora", "alpha_pattern", "alora_invocation_tokens", "layer_replication")

Shapes = Mapping[str, tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Adapter:
    weights: Mapping[str, Tensor]
    rank: int
    alpha: float
    version: int = 0  # the step that made it
    # Caches use this, not the version: two runs both have a version 3.
    key: uuid.UUID = field(default_factory=uuid.uuid4, init=False)

    @classmethod
    def create(
        cls, shapes: Shapes, rank: int, alpha: float, seed: int, device: torch.device
    ) -> "Adapter":
        """A fresh adapter, which leaves the model unchanged: A is random and B is zero."""
        generator = torch.Generator().manual_seed(seed)
        weights: dict[str, Tensor] = {}
        for layer, (outputs, inputs) in shapes.items():
            bound = 1 / math.sqrt(inputs)
            a_name, b_name = _names(layer)
            a = torch.empty(rank, inputs).uniform_(-bound, bound, generator=generator)
            weights |= {a_name: a.to(device), b_name: torch.zeros(outputs, rank, device=device)}
        return cls(weights, rank, alpha)

    def factors(self, layer: str) -> tuple[Tensor, Tensor]:
        """(A, B), scaled so that `B @ A` is what the adapter adds to the layer's weight."""
        a_name, b_name = _names(layer)
        return self.weights[a_name] * (self.alpha / self.rank), self.weights[b_name]

    def largest_change(self) -> float:
        """How far B has moved from the zeros it started at."""
        ups = [weight for name, weight in self.weights.items() if ".lora_B." in name]
        return float(torch.nn.utils.get_total_norm(ups, norm_type=math.inf))

    def save(self, folder: Path, base: ModelSource) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.id,
            "revision": base.commit,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": sorted({name.split(".")[-3] for name in self.weights}),
            "inference_mode": True,
        }
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        tensors = {_PEFT_PREFIX + name: weight.cpu() for name, weight in self.weights.items()}
        save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})

    @classmethod
    def load(cls, folder: Path, shapes: Shapes, device: torch.device) -> "Adapter":
        try:
            config = json.loads((folder / CONFIG_FILE).read_bytes())
            rank, alpha = config["r"], config["lora_alpha"]
            stored = load_file(folder / WEIGHTS_FILE)
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise _unusable(folder, f"it is damaged ({shorten(error)})") from None
        for option in filter(config.get, _UNSUPPORTED):
            raise _unusable(folder, f"it uses {option}")
        weights = {
            name.removeprefix(_PEFT_PREFIX): tensor.to(device, torch.float32, copy=True)
            for name, tensor in stored.items()
        }
        expected: dict[str, tuple[int, ...]] = {}
        for layer, (outputs, inputs) in shapes.items():
            expected |= zip(_names(layer), ((rank, inputs), (outputs, rank)), strict=True)
        if {name: tuple(weight.shape) for name, weight in weights.items()} != expected:
            raise _unusable(folder, "it is not a plain LoRA on all linear layers of this model")
        return cls({name: weights[name] for name in expected}, rank, alpha)


def _names(layer: str) -> tuple[str, str]:
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def _unusable(folder: Path, reason: str) -> InputError:
    return InputError(
        f"Cannot use the adapter: {reason}.",
        where=str(folder),
        mend="Name an adapter or a checkpoint that Burnish wrote.",
    )
