"""Where a model runs, in what numbers, and by which kernels."""

from dataclasses import dataclass, replace

import torch

from burnish.model.architecture import Architecture
from burnish.model.general.outline import Outline
from burnish.model.kernels import KERNELS
from burnish.model.native.library import Unavailable, find_library
from burnish.model.native.operations import NativeOperations
from burnish.model.operations import Operations

DTYPES_OF = {
    "plain": ("float32", "bfloat16"),
    "onednn": ("float32", "bfloat16"),
    "native": ("float32", "int16", "bfloat16"),
    "flex": ("float32", "bfloat16"),
}
_DEVICE_OF = {"onednn": "cpu", "native": "cpu", "flex": "cuda"}


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: str  # of the products with frozen weights
    kernel: str

    @property
    def torch_dtype(self) -> torch.dtype:
        """Of what passes between operations."""
        is_narrow = self.dtype == "bfloat16" and self.kernel != "native"
        return torch.bfloat16 if is_narrow else torch.float32

    @property
    def weight_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def packs_weights(self) -> bool:
        """Then training holds them twice, and a tied embedding is not shared."""
        return self.kernel in ("onednn", "native")

    @property
    def uses_amx(self) -> bool:
        return (self.kernel, self.dtype) == ("native", "bfloat16")

    @property
    def fuses_attention(self) -> bool:
        return self.kernel in ("native", "flex")

    @property
    def for_products(self) -> "Placement":
        """The simplest one with the same matrix products."""
        return replace(self, kernel="plain") if self.kernel == "flex" else self

    def obstacle(self, shape: Architecture | Outline | None = None) -> str | None:
        """Why this machine cannot run it. Given a model's shape, flex is compiled to find out."""
        if self.dtype not in DTYPES_OF[self.kernel]:
            return f"the {self.kernel} kernel has only {' and '.join(DTYPES_OF[self.kernel])}"
        if not self.device.startswith(needed := _DEVICE_OF.get(self.kernel, "")):
            return f"the {self.kernel} kernel is for {'CPUs' if needed == 'cpu' else 'CUDA'}"
        if self.kernel == "flex" and isinstance(shape, Architecture):
            from burnish.model.flex_attention import why_not_flex  # loads torch's compiler

            heads = (shape.heads, shape.kv_heads, shape.head_width)
            return why_not_flex(torch.device(self.device), self.torch_dtype, *heads)
        if self.kernel == "native":
            if isinstance(library := find_library(), Unavailable):
                return str(library)
            lacks_amx = self.dtype == "bfloat16" and not library.has_amx
            return "its bfloat16 needs a processor with AMX, and gcc 11" if lacks_amx else None
        kernel = KERNELS[self.for_products.kernel]
        runs = kernel.runs_on(torch.device(self.device), self.torch_dtype)
        return None if runs else "torch lacks it here"

    def operations(self) -> Operations:
        if self.kernel == "flex":
            from burnish.model.flex_attention import FlexOperations

            return FlexOperations(torch.device(self.device), self.torch_dtype)
        if self.kernel != "native":
            return Operations(torch.device(self.device), self.torch_dtype, KERNELS[self.kernel])
        if isinstance(library := find_library(), Unavailable):
            raise library
        return NativeOperations(library, self.dtype)
