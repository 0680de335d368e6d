"""Writes a tuned architecture's merged weights as a GGUF file, for llama.cpp."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from burnish.exporting.gguf_tokenizer import GgufTokenizer, not_for_gguf
from burnish.exporting.merging import MergedWeights
from burnish.model.architecture import Architecture, obstacle
from burnish.model.general.building import read_config
from burnish.model.source import ModelSource
from burnish.templates.chat import ChatTemplate

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
}
# llama.cpp assumes these of YaRN, and None is for what must be left out.
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True} | dict.fromkeys(
    ("attention_factor", "mscale", "mscale_all_dim")
)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class GgufModel:
    """Made before any weights are read, so that what llama.cpp would run wrongly is refused."""

    shape: Architecture
    rope: dict[str, Any]
    tokenizer: GgufTokenizer

    @classmethod
    def of(cls, source: ModelSource, template: ChatTemplate, written: str | None) -> "GgufModel":
        if feature := obstacle(source):
            raise not_for_gguf(
                f"it is not a plain Llama, SmolLM2, Qwen2, Qwen3 or Mistral ({feature})", source.id
            )
        shape, rope = Architecture.read(source), read_config(source).rope_parameters
        for feature in _unread(shape, rope):
            raise not_for_gguf(f"llama.cpp does not implement its {feature}", source.id)
        return cls(shape, rope, GgufTokenizer.of(template, written, shape.vocabulary, source.id))

    @property
    def context(self) -> int:
        """llama.cpp has no sliding window for these families. Within one, nothing slides."""
        return min([self.shape.max_context, *filter(None, self.shape.windows)])

    def warnings(self) -> Iterator[str]:
        if self.context < self.shape.max_context:
            yield (
                f"llama.cpp ignores this model's sliding window, so the file declares a context "
                f"of {self.context:,} tokens. Replies would differ beyond that."
            )
        yield from self.tokenizer.warnings

    def write(self, weights: MergedWeights, path: Path, name: str) -> None:
        shape, kind = self.shape, _ARCHITECTURES[self.shape.family]
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[kind])
        # A tied table may be stored under either name.
        table = _EMBEDDING if _EMBEDDING in weights.shapes else _HEAD
        writer.add_name(name)
        writer.add_file_type(_TYPES[weights.dtype_of(table)][1])
        self._describe(writer)
        self.tokenizer.describe(writer)
        if self.rope["rope_type"] == "llama3":
            stretches = self._rope_stretches().numpy()
            writer.add_tensor_info(
                "rope_freqs.weight", stretches.shape, stretches.dtype, stretches.nbytes
            )
        names = gguf.get_tensor_name_map(kind, shape.layers)
        for stored, size in weights.shapes.items():
            known_as = names.get_name(
                _EMBEDDING if stored == table else stored, (".weight", ".bias")
            )
            empty = torch.empty(size, dtype=weights.dtype_of(stored), device="meta")
            bits = _bits(torch.empty(0, dtype=empty.dtype)).dtype
            writer.add_tensor_info(str(known_as), size, bits, empty.nbytes, _TYPES[empty.dtype][0])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            if self.rope["rope_type"] == "llama3":
                writer.write_tensor_data(stretches)
            for stored, tensor in weights:
                if kind == gguf.MODEL_ARCH.LLAMA and stored.split(".")[-2] in ("q_proj", "k_proj"):
                    tensor = _interleaved(tensor, shape.head_width)
                writer.write_tensor_data(_bits(tensor))
        finally:
            writer.close()

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        shape, rope = self.shape, self.rope
        writer.add_vocab_size(shape.vocabulary)
        writer.add_context_length(self.context)
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(shape.width)
        writer.add_feed_forward_length(shape.mlp_width)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.head_width)
        writer.add_value_length(shape.head_width)
        writer.add_layer_norm_rms_eps(shape.norm_epsilon)
        writer.add_rope_dimension_count(shape.head_width)
        writer.add_rope_freq_base(rope["rope_theta"])
        # Dynamic scaling only starts beyond the context, and Llama 3's is a tensor.
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _rope_stretches(self) -> Tensor:
        """llama.cpp divides each unscaled frequency by one of these."""
        width = self.shape.head_width
        plain: Tensor = self.rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        return plain / self.shape.rope_frequencies


def _unread(shape: Architecture, rope: dict[str, Any]) -> Iterator[str]:
    is_llama = _ARCHITECTURES[shape.family] == gguf.MODEL_ARCH.LLAMA
    if shape.family == "qwen3" and shape.biased:
        yield "attention_bias"
    if shape.family == "qwen2" and shape.heads * shape.head_width != shape.width:
        yield "head_dim"
    if rope["rope_type"] == "llama3" and not is_llama:
        yield "llama3 rope scaling"
    if rope["rope_type"] == "yarn":
        yield from (
            f"YaRN setting {key}"
            for key, usual in _USUAL_YARN.items()
            if rope.get(key) not in (None, usual)
        )
        if not rope.get("factor"):
            yield "implied YaRN factor"


def _interleaved(rows: Tensor, head_width: int) -> Tensor:
    """transformers rotates a head's two halves together; llama.cpp's Llama, neighbouring pairs."""
    halves: Tensor = rows.unflatten(0, (-1, 2, head_width // 2))
    return halves.transpose(1, 2).flatten(0, 2)


def _bits(tensor: Tensor) -> Any:
    """numpy has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
