"""The tuned decoder: the dense Llama family, over tokens in any arrangement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from burnish.model.architecture import PROJECTIONS, Architecture
from burnish.model.attention import Attended
from burnish.model.block import Block, BlockLora, PullBack
from burnish.model.kernels import Kernel, Plain
from burnish.model.lora import Adapter
from burnish.model.low_rank import Factors, LowRank
from burnish.model.operations import Operations, Rotation
from burnish.model.quantisation import Quantised
from burnish.model.weights import Weights

AttendInLayer = Callable[[int, Tensor], Attended]
_Run = Callable[[Tensor], tuple[Tensor, PullBack]]


class FusedAdapter:
    """An adapter in the layout and dtype that the blocks read."""

    def __init__(self, adapter: Adapter | None, shape: Architecture, dtype: torch.dtype) -> None:
        self.factors: list[Tensor] = []  # in the order in which the blocks give their gradients

        def with_outputs(index: int, layer: str) -> tuple[Factors | None, int]:
            factors = adapter and adapter.factors(f"model.layers.{index}.{layer}")
            self.factors += factors or ()
            return factors, shape.block_shapes[layer][0]

        self.blocks: list[BlockLora] = [
            {
                name: LowRank.fuse([with_outputs(index, layer) for layer in layers], dtype)
                for name, layers in PROJECTIONS.items()
            }
            for index in range(shape.layers)
        ]


class Decoder:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        operations: Operations,
        quantization: str | None = None,
    ) -> None:
        """With `quantization`, only the head uses the operations' own kernel."""
        kernel, device, dtype = operations.kernel, operations.device, operations.dtype
        block_kernel = partial(Quantised.of, quantization) if quantization else kernel
        self.shape, self.operations, self.device, self.dtype = shape, operations, device, dtype
        table = (shape.vocabulary, shape.width)
        embedding = "model.embed_tokens.weight"
        if shape.tied_head and embedding not in weights:  # one tensor, saved under either name
            embedding = "lm_head.weight"
        stored = weights.take(embedding, *table)
        is_tied = shape.tied_head and "lm_head.weight" not in weights
        # The plain kernel shares a tied table. Otherwise nothing is gained by widening it.
        is_converted = (is_tied and kernel is Plain) or stored.itemsize > dtype.itemsize
        self._embedding = stored.to(device, dtype if is_converted else None)
        head = self._embedding if is_tied else weights.take("lm_head.weight", *table)
        self.head = kernel(head.to(device, dtype), None)
        del stored, head
        self.blocks = [
            self._load_block(weights, f"model.layers.{index}.", block_kernel)
            for index in range(shape.layers)
        ]
        self._final_norm = self._load_norm(weights, "model.norm", shape.width)
        self._frequencies = shape.rope_frequencies.to(device)
        weights.check_all_taken()

    def fuse(self, adapter: Adapter | None) -> FusedAdapter:
        return FusedAdapter(adapter, self.shape, self.dtype)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        adapter: FusedAdapter,
        attend: AttendInLayer,
        wanted: Tensor | None = None,
        checkpointing: bool = False,
    ) -> Tensor:
        """Final hidden states. The last layer queries for, and returns, only the `wanted` rows."""
        x, rotation = self.embed(tokens), self.rotation(positions)
        runs = [
            partial(
                block.forward,
                lora=lora,
                rotation=rotation,
                attend=partial(attend, index),
                rows=wanted if block is self.blocks[-1] else None,
            )
            for index, (block, lora) in enumerate(zip(self.blocks, adapter.blocks, strict=True))
        ]
        if torch.is_grad_enabled() and any(factor.requires_grad for factor in adapter.factors):
            stages = [partial(_checkpointed, run) if checkpointing else run for run in runs]
            hidden: Tensor = _Chain.apply(x, [*stages, self.finish], *adapter.factors)
            return hidden
        for run in runs:
            x = run(x)[0]
        return self.finish(x)[0]

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self._embedding).float()

    def rotation(self, positions: Tensor) -> Rotation:
        return Rotation.at(positions, self._frequencies, self.shape.rope_scale)

    def finish(self, x: Tensor) -> tuple[Tensor, PullBack]:
        do, norm = self.operations, (x, self._final_norm, self.shape.norm_epsilon)
        return do.norm(*norm).to(self.dtype), lambda grad: (do.norm_back(grad, *norm), [])

    def _load_norm(self, weights: Weights, name: str, width: int) -> Tensor:
        return weights.take(f"{name}.weight", width).to(self.device, torch.float32)

    def _load_block(
        self, weights: Weights, prefix: str, kernel: Callable[[Tensor, Tensor | None], Kernel]
    ) -> Block:
        shape = self.shape

        def stacked(layers: Sequence[str], kind: str, dimensions: int) -> Tensor:
            parts = [
                weights.take(f"{prefix}{layer}.{kind}", *shape.block_shapes[layer][:dimensions])
                for layer in layers
            ]
            return torch.cat(parts).to(self.device, self.dtype)

        def per_head(name: str, heads: int) -> Tensor:
            norm = self._load_norm(weights, f"{prefix}self_attn.{name}", shape.head_width)
            return norm.expand(heads, -1)

        qk_norm = None
        if shape.family == "qwen3":
            qk_norm = torch.cat(
                [per_head("q_norm", shape.heads), per_head("k_norm", shape.kv_heads)]
            )
        return Block(
            shape,
            self.operations,
            attention_norm=self._load_norm(weights, f"{prefix}input_layernorm", shape.width),
            mlp_norm=self._load_norm(weights, f"{prefix}post_attention_layernorm", shape.width),
            qk_norm=qk_norm,
            projections={
                name: kernel(
                    stacked(layers, "weight", 2),
                    stacked(layers, "bias", 1) if name in shape.biased else None,
                )
                for name, layers in PROJECTIONS.items()
            },
        )


class _Chain(torch.autograd.Function):
    """Shows autograd the whole decoder as one operation on the adapter's factors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stages: Sequence[_Run], *factors: Tensor) -> Tensor:
        ctx.pull_backs = []
        for stage in stages:
            x, pull_back = stage(x)
            ctx.pull_backs.append(pull_back)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor] = []
        grad = grad.contiguous()
        while ctx.pull_backs:  # each block's activations go as soon as they are used
            grad, own = ctx.pull_backs.pop()(grad)
            gradients = own + gradients
        return None, None, *gradients


def _checkpointed(run: _Run, x: Tensor) -> tuple[Tensor, PullBack]:
    return run(x)[0], lambda grad: run(x)[1](grad)
