"""Writes merged weights as a folder that transformers loads."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from burnish.exporting.merging import MergedWeights
from burnish.model.source import ModelSource
from burnish.templates.choosing import TEMPLATE_FILE
from burnish.types import Ids

SHARD_BYTES = 2_000_000_000  # one shard is in memory at a time

_COPIED = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "*processor_config.json", "LICENSE*", "NOTICE*"),
)
_OWN_CODE = ("*.py", "*.model", "*.tiktoken")
_PART_KEYS = {"model_type", "dtype", "torch_dtype"}
_LOCAL_PATHS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")


def write_weights(weights: MergedWeights, folder: Path) -> None:
    """Under the names that the base model's files use, which other tools expect."""
    shards: list[list[str]] = []
    total = 0
    for shard in _shards(weights):
        save_file(shard, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    _write(folder / "model.safetensors.index.json", index)


def write_settings(
    source: ModelSource,
    folder: Path,
    dtype: str,
    stop_ids: Ids,
    written: str | None,
    image_options: Mapping[str, Any],
) -> None:
    """The base model's, but with the run's own chat template, end tokens and image options."""
    for pattern in _COPIED + (_OWN_CODE if source.trusted else ()):
        for file in filter(Path.is_file, source.folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    _write(folder / "config.json", _with_dtype(source.read_json("config.json"), dtype))
    generation = source.read_json("generation_config.json")
    _write(folder / "generation_config.json", generation | {"eos_token_id": list(stop_ids)})
    if written:
        (folder / "chat_template.json").unlink(missing_ok=True)
        (folder / TEMPLATE_FILE).write_text(written, encoding="utf-8")
    for name in ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json"):
        if settings := source.read_json(name):
            if written:
                settings.pop("chat_template", None)
            if name == "preprocessor_config.json":
                settings |= image_options
            elif "image_processor" in settings:
                settings["image_processor"] |= image_options
            _write(folder / name, _without_paths(settings))


def _shards(weights: MergedWeights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    held = 0
    for name, tensor in weights:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            held = 0
        shard[name], held = tensor, held + tensor.nbytes
    yield shard


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads a model, and each part of it, in the type that its config names."""
    parts = {
        key: _with_dtype(part, dtype)
        for key, part in config.items()
        if key.endswith("_config") and isinstance(part, dict) and part.keys() & _PART_KEYS
    }
    older = {"torch_dtype": dtype} if "torch_dtype" in config else {}
    return _without_paths(config) | parts | older | {"dtype": dtype}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _LOCAL_PATHS}


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")
