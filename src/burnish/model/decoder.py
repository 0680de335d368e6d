"""The tuned decoder: the dense Llama family, over tokens in any arrangement."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from burnish.model.architecture import PROJECTIONS, Architecture
from burnish.model.kernels import DenseKernel, Kernel
from burnish.model.lora import Adapter
from burnish.model.operations import LowRank, Rotation, project, rms_norm, swiglu
from burnish.model.quantisation import Quantised
from burnish.model.weights import Weights

# Given a layer's index and its queries, keys and values, each [tokens, heads, width], mixes them.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
BlockLora = dict[str, LowRank | None]


@dataclass(frozen=True)
class Block:
    attention_norm: Tensor
    mlp_norm: Tensor
    qk_norm: Tensor | None  # one row for each query head, then each key head
    projections: dict[str, Kernel]


class Decoder:
    """Matrix products run in `dtype`. The residual stream, norms and rotations stay in float32."""

    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        kernel: type[DenseKernel],
        quantization: str | None = None,
    ) -> None:
        """With `quantization`, only the head uses `kernel`."""
        block_kernel = partial(Quantised.of, quantization) if quantization else kernel
        self.shape, self.device, self.dtype = shape, device, dtype
        table = (shape.vocabulary, shape.width)
        embedding = "model.embed_tokens.weight"
        if shape.tied_head and embedding not in weights:  # one tensor, saved under either name
            embedding = "lm_head.weight"
        self._embedding = weights.take(embedding, *table).to(device, dtype)
        self._blocks = [
            self._load_block(weights, f"model.layers.{index}.", block_kernel)
            for index in range(shape.layers)
        ]
        self._final_norm = self._load_norm(weights, "model.norm", shape.width)
        if shape.tied_head and "lm_head.weight" not in weights:
            self.head = kernel(self._embedding)
        else:
            self.head = kernel(weights.take("lm_head.weight", *table).to(device, dtype))
        self._frequencies = shape.rope_frequencies.to(device)
        weights.check_all_taken()

    def fuse(self, adapter: Adapter | None) -> list[BlockLora]:
        """The adapter in the layout and dtype that `forward` reads."""
        shapes = self.shape.block_shapes

        def fused(index: int, layers: Sequence[str]) -> LowRank | None:
            names = [f"model.layers.{index}.{layer}" for layer in layers]
            factors = [adapter.factors(name) if adapter else None for name in names]
            if not any(factors):
                return None
            a = torch.cat([pair[0] for pair in factors if pair])
            diagonal = [  # a layer that is left alone has rank 0
                pair[1].T if pair else a.new_empty(0, shapes[layer][0])
                for layer, pair in zip(layers, factors, strict=True)
            ]
            return LowRank(a.to(self.dtype), torch.block_diag(*diagonal).to(self.dtype))

        return [
            {name: fused(index, layers) for name, layers in PROJECTIONS.items()}
            for index in range(self.shape.layers)
        ]

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        lora: list[BlockLora],
        attend: Attend,
        wanted: Tensor | None = None,
        checkpointing: bool = False,
    ) -> Tensor:
        """Final hidden states. The last layer queries for, and returns, only the `wanted` rows."""
        rotation = Rotation.at(positions, self._frequencies, self.shape.rope_scale)
        x = functional.embedding(tokens, self._embedding).float()
        for index, block in enumerate(self._blocks):
            rows = wanted if index == self.shape.layers - 1 else None
            run = partial(self._run, block, lora[index], rotation, partial(attend, index), rows)
            x = checkpoint(run, x, use_reentrant=False) if checkpointing else run(x)
        return self._norm(x, self._final_norm)

    def _run(
        self,
        block: Block,
        lora: BlockLora,
        rotation: Rotation,
        attend: Callable[[Tensor, Tensor, Tensor], Tensor],
        rows: Tensor | None,
        x: Tensor,
    ) -> Tensor:
        shape = self.shape

        def linear(name: str, inputs: Tensor) -> Tensor:
            return project(inputs, block.projections[name], lora[name])

        qkv = linear("qkv", self._norm(x, block.attention_norm)).float()
        heads = qkv.view(len(x), -1, shape.head_width)
        qk, values = heads.split([shape.heads + shape.kv_heads, shape.kv_heads], dim=1)
        if block.qk_norm is not None:
            qk = rms_norm(qk, block.qk_norm, shape.norm_epsilon, torch.float32)
        queries, keys = rotation.apply(qk).split([shape.heads, shape.kv_heads], dim=1)
        if rows is not None:
            x, queries = x.index_select(0, rows), queries.index_select(0, rows)
        x = x + linear("out", attend(queries, keys, values).flatten(1).to(self.dtype))
        return x + linear("down", swiglu(linear("gate_up", self._norm(x, block.mlp_norm))))

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight, self.shape.norm_epsilon, self.dtype)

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
