"""Reads PEFT's adapter_config.json. An option is honoured, has no effect, or is refused."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator

from burnish.errors import InputError, shorten

_Number = TypeVar("_Number", int, float)

# Bookkeeping, and settings of features that another option switches on.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("fan_in_fan_out", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    "runtime_config",
}
_ACCEPTED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # The others, such as PiSSA, OLoRA and LoftQ, fit the adapter to a base that they have altered.
    "init_lora_weights": (True, False, "gaussian", "eva", "mica", "nora", "orthogonal"),
}
_FEATURES = {
    "use_dora": "DoRA",
    "target_parameters": "LoRA on the experts of a mixture",
    "modules_to_save": "fully trained layers",
    "lora_bias": "trained biases",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "repeated layers",
    "trainable_token_indices": "trained token embeddings",
}


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


def _ending_in(pattern: str) -> str:
    return rf"(.*\.)?({pattern})$"


def _compiles_as_ending(pattern: str) -> str:
    _compiles(_ending_in(_compiles(pattern)))
    return pattern


def _compiles_before_index(pattern: str) -> str:
    _compiles(rf"(?:^){_compiles(pattern)}(?P<idx>\d+)")  # PEFT puts it inside such an expression
    return pattern


_Regex = Annotated[str, AfterValidator(_compiles)]
_Ending = Annotated[str, AfterValidator(_compiles_as_ending)]
_BlockList = Annotated[str, AfterValidator(_compiles_before_index)]
_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(gt=0, lt=1e30)]  # so that the scale is finite in float32


class PeftConfig(BaseModel):
    """The options that are honoured, under PEFT's names."""

    model_config = ConfigDict(strict=True, frozen=True)

    r: _Rank
    lora_alpha: _Alpha
    rank_pattern: dict[_Ending, _Rank] = {}
    alpha_pattern: dict[_Ending, _Alpha] = {}
    use_rslora: bool = False
    lora_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    target_modules: _Regex | list[str] | None = None
    exclude_modules: _Regex | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: _BlockList | list[_BlockList] | None = None

    @field_validator("rank_pattern", "alpha_pattern", mode="before")
    @classmethod
    def _null_is_empty(cls, patterns: object) -> object:
        return {} if patterns is None else patterns

    @classmethod
    def read(cls, path: Path) -> "PeftConfig":
        try:
            options = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise damaged(path, shorten(error)) from None
        if not isinstance(options, dict) or "peft_type" not in options:
            raise damaged(path, "its config is not an object with a peft_type")
        _refuse_features(options, path)
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
            place = first["loc"][0] if first["loc"] else "its config"
            raise damaged(path, shorten(f"{place}: {first['msg']}", 160)) from None

    def targets(self, layer: str) -> bool | None:
        """Whether PEFT adapts this layer. None where it has a default for each architecture."""
        names = self.target_modules
        if names is None:
            return None
        if (
            isinstance(names, list)
            and not self.exclude_modules
            and self.layers_to_transform is None
        ):
            return any(f".{layer}".endswith(f".{name}") for name in names)
        # Only now, since importing PEFT takes seconds.
        from peft.tuners.tuners_utils import check_target_module_exists

        is_all = isinstance(names, str) and names.lower() == "all-linear"
        config = self.model_copy(update={"target_modules": ".*"}) if is_all else self
        return bool(check_target_module_exists(config, layer))


def by_pattern(patterns: Mapping[str, _Number], layer: str, default: _Number) -> _Number:
    """PEFT's rule for ranks and alphas: the first pattern that ends the layer's name wins."""
    pattern = _first_match(tuple(patterns), layer)
    return default if pattern is None else patterns[pattern]


@cache
def _first_match(patterns: tuple[str, ...], layer: str) -> str | None:
    return next((pattern for pattern in patterns if re.match(_ending_in(pattern), layer)), None)


def _refuse_features(options: dict[str, Any], path: Path) -> None:
    for option, accepted in _ACCEPTED.items():
        if options.get(option, accepted[0]) not in accepted:
            raise unsupported(path, f"it has {option} = {shorten(json.dumps(options[option]))}")
    known = {*PeftConfig.model_fields, *_ACCEPTED, *_WITHOUT_EFFECT}
    for option, value in options.items():
        if value and option not in known:
            feature = f" ({_FEATURES[option]})" if option in _FEATURES else ""
            raise unsupported(path, f"it uses {shorten(option)}{feature}")


def unusable(path: Path, reason: str, mend: str) -> InputError:
    return InputError(f"Cannot use the adapter: {reason}.", where=str(path), mend=mend)


def damaged(path: Path, how: str) -> InputError:
    return unusable(path, f"it is damaged ({how})", "Copy or save it again, or name another.")


def unsupported(path: Path, reason: str) -> InputError:
    mend = (
        "Name a plain LoRA adapter, or merge this one into its model with PEFT's "
        "merge_and_unload() and name the result as the model."
    )
    return unusable(path, reason, mend)
