"""What each side of a speed benchmark is given: the same rows, in the same order."""

import json
import random
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from restaurants import SYSTEM

RANK, LEARNING_RATE, GROUP = 16, 1e-5, 8
NOUNS = ["river", "garden", "letter", "winter", "market", "engine", "island", "doctor", "bridge"]

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Workload:
    kind: str  # grpo, sft or sample
    per_step: int  # prompts or rows
    prompt: int = 0  # tokens, if they are made up
    reply: int = 0  # at most, and exactly if the prompts are made up
    data: str | None = None  # a folder's name
    steps: int = 3
    turns: int = 1

    def rows(self, model: str, steps: int, data: Path | None) -> list[tuple[Chat, str | None]]:
        """Each prompt, and its gold answer."""
        count = steps * self.per_step
        if not self.data:
            return [(chat, None) for chat in made_up(model, count, self.prompt)]
        with (data / self.data / "train.jsonl").open() as lines:
            rows = list(map(json.loads, islice(lines, count)))
        if self.kind == "grpo":
            return [([{"role": "user", "content": row["question"]}], None) for row in rows]
        return [(_chat(SYSTEM, row["input"]), row["output"]) for row in rows]


WORKLOADS = {
    "256/32": Workload("grpo", 4, 256, 32),
    "64/128": Workload("grpo", 4, 64, 128),
    "gsm8k": Workload("grpo", 4, reply=256, data="gsm8k"),
    "sft": Workload("sft", 16, data="restaurant8k", steps=9),
    "sampling": Workload("sample", 4, 64, 128),
}


def made_up(model: str, count: int, length: int) -> list[Chat]:
    """Chats of exactly `length` tokens. Each has its own system text, so they share no prefix."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)

    def chat(words: int) -> Chat:
        return _chat("Topics: " + " ".join(rng.choices(NOUNS, k=words)), "Tell a long story.")

    def tokens(messages: Chat) -> int:
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return len(encoded["input_ids"])

    chats = [chat(length - tokens(chat(1)) + 1) for _ in range(count)]
    assert all(tokens(messages) == length for messages in chats)
    return chats


def reward(task: object, reply: str) -> float:
    """Varies in every group, so that neither side can skip any."""
    return zlib.crc32(reply.encode()) / 2**32


def _chat(system: str, user: str) -> Chat:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]
