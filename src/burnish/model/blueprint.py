"""What is known of a model before its weights are loaded, and the backend that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from burnish.config.schema import ComputeConfig
from burnish.errors import InputError, shorten, suggest
from burnish.model.architecture import Architecture
from burnish.model.backend import Backend
from burnish.model.hardware import Placement
from burnish.model.lora import Shapes
from burnish.model.source import ModelSource
from burnish.model.tuned import TunedModel, check_weights


@dataclass(frozen=True)
class Blueprint:
    source: ModelSource
    shape: Architecture
    backend: str
    reason: str  # for that backend
    quantization: str | None

    @classmethod
    def read(cls, source: ModelSource, wanted: ComputeConfig) -> "Blueprint":
        shape = Architecture.read(source)
        return cls(source, shape, "tuned", f"it implements {shape.family}", wanted.quantization)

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
        check_weights(self.source, self.shape)

    def load(self, placement: Placement, on_progress: Callable[[], None] = lambda: None) -> Backend:
        return TunedModel(self.source, self.shape, placement, on_progress, self.quantization)


def _is_named(layer: str, target: str) -> bool:
    return f".{layer}".endswith(f".{target}")
