"""What is known of a model before its weights are loaded, and the backend that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from burnish.config.schema import ComputeConfig
from burnish.errors import InputError, shorten, suggest
from burnish.model.architecture import Architecture, obstacle
from burnish.model.backend import Backend
from burnish.model.general.building import build
from burnish.model.general.model import GeneralModel
from burnish.model.general.outline import Outline
from burnish.model.hardware import Shape
from burnish.model.lora import Shapes
from burnish.model.placement import Placement
from burnish.model.quantisation import check_available
from burnish.model.source import ModelSource
from burnish.model.tuned import TunedModel, check_weights


@dataclass(frozen=True)
class Blueprint:
    source: ModelSource
    shape: Shape
    backend: str
    reason: str  # for that backend
    quantization: str | None

    @classmethod
    def read(cls, source: ModelSource, wanted: ComputeConfig) -> "Blueprint":
        if wanted.quantization:
            check_available()
        if wanted.backend != "tuned" and (feature := obstacle(source)):
            reason = f"the tuned decoder does not implement {feature}"
        elif wanted.backend == "general":
            reason = "compute.backend asks for it"
        else:
            shape = Architecture.read(source)
            return cls(source, shape, "tuned", f"it implements {shape.family}", wanted.quantization)
        outline = Outline.read(source)
        if outline.expert_numbers:
            reason += f"; its experts are not adapted{' or quantised' * bool(wanted.quantization)}"
        if source.read_json("config.json").get("auto_map"):
            reason += f"; the model's own code is {'run' if source.trusted else 'not run'}"
        return cls(source, outline, "general", reason, wanted.quantization)

    def adapted(self, targets: Sequence[str] | None) -> Shapes:
        """The layers whose names end in one of `targets`, or all that LoRA can adapt."""
        shapes = self.shape.linear_shapes
        for target in targets or ():
            if not any(_is_named(layer, target) for layer in shapes):
                raise InputError(
                    f"The model has no linear layer called {shorten(target)!r}.",
                    key="train.lora_targets",
                    mend=suggest(target, {layer.rpartition(".")[2] for layer in shapes}),
                )
        return {
            layer: shape
            for layer, shape in shapes.items()
            if not targets or any(_is_named(layer, target) for target in targets)
        }

    def check_weights(self) -> None:
        """Fetches the weights, and checks their names and shapes without loading them."""
        if isinstance(self.shape, Outline):
            build(self.source, torch.float32, "meta")
        else:
            check_weights(self.source, self.shape)

    def load(self, placement: Placement, on_progress: Callable[[], None] = lambda: None) -> Backend:
        if isinstance(self.shape, Outline):
            return GeneralModel(self.source, self.shape, placement, on_progress, self.quantization)
        return TunedModel(self.source, self.shape, placement, on_progress, self.quantization)


def _is_named(layer: str, target: str) -> bool:
    return f".{layer}".endswith(f".{target}")
