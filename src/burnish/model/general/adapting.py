"""Applies whichever adapter a call was given, also where a checkpointed block is recomputed.

PEFT's layers own their weights and have one active adapter. Here an adapter is a snapshot that the
caller owns, so hooks add the same product that PEFT's layers would.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from burnish.model.lora import Adapter


class Adapting:
    def __init__(self, model: nn.Module, layers: Iterable[str]) -> None:
        self._adapter: Adapter | None = None
        self._checkpointing = False
        blocks = set()
        for name in layers:
            model.get_submodule(name).register_forward_hook(partial(self._add_product, name))
            parts = name.split(".")
            if numbered := [place for place, part in enumerate(parts) if part.isdigit()]:
                blocks.add(model.get_submodule(".".join(parts[: numbered[0] + 1])))
        # transformers' own checkpointing needs training mode, which would turn dropout on.
        for block in blocks:
            block.forward = partial(self._run_block, block.forward)

    @contextmanager
    def using(self, adapter: Adapter | None, checkpointing: bool = False) -> Iterator[None]:
        before = self._adapter, self._checkpointing
        self._adapter, self._checkpointing = adapter, checkpointing
        try:
            yield
        finally:
            self._adapter, self._checkpointing = before

    def _add_product(self, name: str, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        factors = self._adapter.factors(name) if self._adapter else None
        if factors is None:
            return output
        down, up = factors
        change = functional.linear(functional.linear(inputs[0].to(down.dtype), down), up)
        return (output + change).to(output.dtype)

    def _run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._checkpointing:
            return forward(*args, **kwargs)
        adapter = self._adapter

        def run(*args: Any) -> Any:
            with self.using(adapter):
                return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
