"""Runs `burnish train` as a user would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def timed_train(config: Path, runs: Path, assignments: list[str]) -> tuple[dict[str, Any], float]:
    """The verdict, and the seconds that the whole command took."""
    command = [sys.executable, "-m", "burnish", "train", str(config), "--json"]
    command += [f"--set={assignment}" for assignment in assignments]
    environment = os.environ | {"BURNISH_RUNS": str(runs)}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout), time.perf_counter() - start
