"""Has transformers build a model: empty, or from weights that are all accounted for."""

import importlib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from burnish.errors import BurnishError, InputError, shorten
from burnish.model.hub_kernels import without_hub_kernels
from burnish.model.source import ModelSource

_NOT_GENERATING = re.compile("For(.*Classification|MaskedLM|QuestionAnswering|MultipleChoice)$")
_CAUSAL_MEND = "Choose a decoder-only model that continues text, such as Llama, Qwen or Gemma."


def read_config(source: ModelSource) -> Any:
    written = source.read_json("config.json")
    if not isinstance(written.get("model_type"), str):
        raise InputError(
            f"{source.id} is not a transformers model: it has no config.json with a model_type.",
            key="model",
            mend="Name a whole model, not an adapter or a GGUF file.",
        )
    if written.get("quantization_config"):
        raise InputError(
            f"{source.id} is stored quantised (quantization_config), which cannot be trained.",
            key="model",
            mend="Name the unquantised model. compute.quantization holds it in 8 or 4 bits.",
        )
    _check_own_code(source, written)
    with _explained(source, "rejects the model's config"):
        return transformers.AutoConfig.from_pretrained(
            source.folder, trust_remote_code=source.trusted
        )


def build_empty(source: ModelSource) -> Any:
    """The model on the meta device, which costs no memory and reads no weights."""
    # It would fail without `kernels`, which is hidden from the model's module: GPT-Neo's uses it.
    importlib.import_module("transformers.integrations.hub_kernels")
    config = read_config(source)
    auto = _auto_class(source, config)
    with _explained(source, "cannot build the model"), torch.device("meta"), without_hub_kernels():
        return auto.from_config(config, trust_remote_code=source.trusted)


def build(source: ModelSource, dtype: torch.dtype, device: str) -> Any:
    """The frozen model. On the device "meta", only the files' headers are read."""
    empty, stored = build_empty(source), _read_weights(source, device == "meta")
    with _explained(source, "cannot load the model"):
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=stored,
            dtype=dtype,
            device_map=device,
            use_kernels=False,  # they are code from the Hub, and need not have a backward pass
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
            output_loading_info=True,
        )
    for reason in _mismatches(model, report):
        raise source.mismatch(reason)
    return model.eval().requires_grad_(False)


def not_causal(source: ModelSource, evidence: str) -> InputError:
    return InputError(
        f"{source.id} is not a causal language model: {evidence}.", key="model", mend=_CAUSAL_MEND
    )


def _check_own_code(source: ModelSource, written: dict[str, Any]) -> None:
    family, own = written["model_type"], written.get("auto_map")
    known = family in transformers.CONFIG_MAPPING
    if not own and not known:
        raise InputError(
            f"transformers {transformers.__version__} knows no {shorten(family)!r} model.",
            key="model",
            mend="Upgrade transformers, or choose another model.",
        )
    if own and source.trusted and "--" in str(own):
        raise InputError(
            f"{source.id} takes its code from another repository, which no commit pins.",
            key="model",
            mend="Copy the model and that code into one folder, and point auto_map at the copy.",
        )
    classes = written.get("architectures") or ()
    built_in = (hasattr(transformers, str(name)) for name in classes)  # each is a slow import
    if own and not source.trusted and not (known and all(built_in)):
        raise InputError(
            f"{source.id} needs its own Python code, which would run with all your rights.",
            key="model",
            mend="Read its .py files. If you trust them, set trust_remote_code = true.",
        )


def _auto_class(source: ModelSource, config: Any) -> Any:
    family, text = config.model_type, config.get_text_config()
    for name in config.architectures or ():
        if _NOT_GENERATING.search(name):
            raise not_causal(source, f"it is a {shorten(name)}")
    if config.is_encoder_decoder:
        raise not_causal(source, f"{family} is an encoder-decoder")
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if (
        (encoder and not getattr(config, "is_decoder", False))
        or getattr(text, "is_causal", True) is False
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
    ):
        raise not_causal(source, f"this {family} model also reads the tokens ahead")
    own = getattr(config, "auto_map", {}) if source.trusted else {}
    for auto, built_in in (
        (
            transformers.AutoModelForImageTextToText,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        ),
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    ):
        if auto.__name__ in own or type(config) in built_in:
            return auto
    raise not_causal(source, f"transformers has no class that generates text for {family}")


def _read_weights(source: ModelSource, shapes_only: bool) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict  # slow, and the tuned path needs none

    stored: dict[str, Tensor] = {}
    for path in source.weight_files():
        try:
            stored |= load_state_dict(str(path), map_location="meta" if shapes_only else "cpu")
        except Exception as error:  # safetensors raises several kinds
            raise InputError(
                f"A weight file is damaged: {shorten(error)}.",
                where=str(path),
                mend="Delete it, and download or save the model again.",
            ) from None
    for name, tensor in stored.items():
        if name.endswith(".weight") and (
            tensor.element_size() < 2 or not tensor.is_floating_point()
        ):
            raise source.mismatch(f"{name} is quantised ({tensor.dtype})")
    return stored


def _mismatches(model: nn.Module, report: dict[str, Any]) -> Iterator[str]:
    """transformers would fill a gap with random numbers, and only log it."""
    yield from (f"they lack {name}" for name in sorted(report["missing_keys"]))
    for name, found, expected in sorted(report["mismatched_keys"]):
        yield f"{name} has shape {tuple(found)}, not {tuple(expected)}"
    # A value head or a draft head may be left over. A further block or a bias may not.
    kinds = {re.sub(r"\d+", "", name) for name, _ in model.named_parameters()}
    for name in sorted(report["unexpected_keys"]):
        if re.sub(r"\d+", "", name).replace(".bias", ".weight") in kinds:
            yield f"the model has no use for {name}"


@contextmanager
def _explained(source: ModelSource, failure: str) -> Iterator[None]:
    """One short error, in place of the library's many kinds, its reports and its progress bars."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BurnishError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"transformers {failure}: {shorten(error, 200)}",
            where=str(source.folder / "config.json"),
            mend="Correct the model's files or download them again, and install what it asks for.",
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
