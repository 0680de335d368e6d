"""Where a model runs, in what numbers, and by which kernels."""

from dataclasses import dataclass

import torch

from burnish.model.kernels import KERNELS
from burnish.model.native.library import Unavailable, find_library
from burnish.model.native.operations import NativeOperations
from burnish.model.operations import Operations

DTYPES_OF = {
    "plain": ("float32", "bfloat16"),
    "onednn": ("float32", "bfloat16"),
    "native": ("float32", "int16"),
}


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: str  # of the products with frozen weights
    kernel: str

    @property
    def torch_dtype(self) -> torch.dtype:
        """Of what passes between operations."""
        return torch.bfloat16 if self.dtype == "bfloat16" else torch.float32

    @property
    def weight_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def packs_weights(self) -> bool:
        """Then training holds them twice, and a tied embedding is not shared."""
        return self.kernel != "plain"

    def obstacle(self) -> str | None:
        """Why this machine cannot run it."""
        if self.dtype not in DTYPES_OF[self.kernel]:
            return f"the {self.kernel} kernel has only {' and '.join(DTYPES_OF[self.kernel])}"
        if self.kernel != "plain" and self.device != "cpu":
            return f"the {self.kernel} kernel is for CPUs"
        if self.kernel == "native":
            library = find_library()
            return str(library) if isinstance(library, Unavailable) else None
        runs = KERNELS[self.kernel].runs_on(torch.device(self.device), self.torch_dtype)
        return None if runs else "torch lacks it here"

    def operations(self) -> Operations:
        if self.kernel != "native":
            return Operations(torch.device(self.device), self.torch_dtype, KERNELS[self.kernel])
        if isinstance(library := find_library(), Unavailable):
            raise library
        return NativeOperations(library, in_int16=self.dtype == "int16")
