"""Refuses a setting that would not act."""

from burnish.config.schema import Config
from burnish.errors import InputError

# For each algorithm, the [train] keys that it would ignore and the nearest one that it reads.
_IGNORED: dict[str, dict[str, str | None]] = {
    "sft": {
        "prompts_per_step": "train.batch_size",
        "group_size": None,
        "temperature": "eval.temperature",
        "min_completion_tokens": None,
        "mask_truncated": None,
        "credit_assignment": None,
    },
    "grpo": {"batch_size": "train.prompts_per_step"},
    "opd": {"batch_size": "train.prompts_per_step"},
}


def refuse_ignored(config: Config) -> None:
    for name, instead in _IGNORED[config.algorithm].items():
        if name in config.train.model_fields_set:
            raise InputError(
                f"{config.algorithm} would ignore train.{name}.",
                key=f"train.{name}",
                mend=f"Did you mean {instead}?" if instead else "Remove it.",
            )
    if config.eval.max_examples == 0:
        for name in sorted(config.eval.model_fields_set - {"max_examples"}):
            raise InputError(
                f"eval.{name} would be ignored: eval.max_examples = 0 turns evaluation off.",
                key=f"eval.{name}",
                mend="Remove one of the two.",
            )
    train = config.train
    if train.min_completion_tokens > train.max_completion_tokens:
        raise InputError(
            f"min_completion_tokens exceeds the longest reply, {train.max_completion_tokens}.",
            key="train.min_completion_tokens",
            mend="Lower it, or raise max_completion_tokens.",
        )
    if train.mask_truncated and train.min_completion_tokens == train.max_completion_tokens:
        raise InputError(
            "Every reply would be cut off, so mask_truncated would leave nothing to train on.",
            key="train.mask_truncated",
            mend="Remove it, or lower min_completion_tokens.",
        )
