"""How a config's replies are drawn."""

from typing import TYPE_CHECKING

from burnish.config.schema import Config
from burnish.types import Sampling

if TYPE_CHECKING:
    from burnish.templates.chat import ChatTemplate


def for_training(config: Config, template: "ChatTemplate") -> Sampling:
    train = config.train
    limits = (train.max_completion_tokens, train.min_completion_tokens)
    return Sampling(train.temperature, *limits, template.stop_ids)


def for_evaluation(config: Config, template: "ChatTemplate") -> Sampling:
    limit = config.train.max_completion_tokens
    return Sampling(config.eval.temperature, limit, 0, template.stop_ids)
