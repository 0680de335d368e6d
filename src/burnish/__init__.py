"""Teach an open language model a task with LoRA, and find out whether it worked.

The names below are the public interface. The modules behind them may change.
"""

from burnish.api.chatting import Chat, chat
from burnish.api.training import train
from burnish.errors import BurnishError, InputError, RunError
from burnish.training.preview import Preview
from burnish.training.verdict import Verdict
from burnish.types import Environment, Policy, Reply, Reward, Task

__all__ = [
    "BurnishError",
    "Chat",
    "Environment",
    "InputError",
    "Policy",
    "Preview",
    "Reply",
    "Reward",
    "RunError",
    "Task",
    "Verdict",
    "chat",
    "train",
]
