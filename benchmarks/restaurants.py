"""Runs on the restaurant bookings, whose folder holds train.jsonl and dev.jsonl."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from command import timed_train

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SYSTEM = (
    "Extract the booking details as JSON. Keys: date, time, people, first_name, last_name. "
    "Leave out what the caller did not say."
)
CONFIG = """
model = "{model}"
algorithm = "{algorithm}"

[environment]
id = {data}
params = {{ reward = "json", system = "{system}" }}
"""
# No gold answer is longer, and the base model's rambling is most of an evaluation's time.
SHORT_REPLIES = "train.max_completion_tokens=48"


@dataclass(frozen=True)
class Restaurants:
    data: Path
    runs: Path

    def train(
        self, name: str, model: str, algorithm: str, *assignments: str
    ) -> tuple[dict[str, Any], float]:
        """A run that has finished is only reported again."""
        self.runs.mkdir(parents=True, exist_ok=True)
        config, data = self.runs.resolve() / f"{name}.toml", json.dumps(str(self.data.resolve()))
        config.write_text(CONFIG.format(model=model, algorithm=algorithm, data=data, system=SYSTEM))
        return timed_train(config, self.runs.resolve(), list(assignments))

    def lines(self, name: str, file: str) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.runs / name / file).read_text().splitlines()))
