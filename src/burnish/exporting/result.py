"""What an export reports."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

Format = Literal["peft", "merged", "gguf"]
Dtype = Literal["float32", "bfloat16", "float16"]

GGUF_FILE = "model.gguf"


class Rounding(BaseModel):
    """What storing the merged weights did to the adapter's update, over all adapted layers."""

    error: float  # the norm of the rounding error, as a share of the update's
    lost: float  # the share of updated weights that rounded back to the base model's

    def __str__(self) -> str:
        return (
            f"the rounding error is {100 * self.error:.3g}% of the adapter's update, "
            f"and {100 * self.lost:.3g}% of the updated weights round back to the base model's"
        )


class Export(BaseModel):
    """A folder that `burnish.export` wrote."""

    path: Path
    format: Format
    files: list[str]
    bytes: int
    dtype: Dtype | None  # this and `rounding` are None for an adapter, which is copied
    rounding: Rounding | None
    warnings: list[str]
    url: str | None = None  # where it was uploaded
