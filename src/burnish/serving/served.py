"""A name that the server answers to, and how that model is talked to."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from burnish.config.schema import Config

if TYPE_CHECKING:
    from burnish.model.lora import Adapter
    from burnish.templates.chat import ChatTemplate


@dataclass(frozen=True, eq=False)
class Served:
    name: str
    root: str  # where it came from
    adapter: "Adapter | None"  # None is the base model
    config: Config  # its run's, or the defaults
    system: str | None
    template: Callable[[], "ChatTemplate"]  # only chats need it, and only they fail without it
    created: int = field(default_factory=lambda: int(time.time()))
