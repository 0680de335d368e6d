"""Runs `burnish train` as a user would."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def timed_train(
    config: Path,
    runs: Path,
    assignments: list[str],
    burnish: Sequence[str | Path] = (sys.executable, "-m", "burnish"),
    flags: Sequence[str] = (),
) -> tuple[dict[str, Any], float]:
    """The verdict, and the seconds that the whole command took."""
    command = [*burnish, "train", str(config), "--json", *flags]
    command += [f"--set={assignment}" for assignment in assignments]
    environment = os.environ | {"BURNISH_RUNS": str(runs)}
    start = time.perf_counter()
    done = subprocess.run(command, cwd=runs, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout), time.perf_counter() - start
