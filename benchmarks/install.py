"""Installs Burnish outside the checkout, from a wheel and from a git URL, and trains with each.

    python benchmarks/install.py

Each gets a new virtual environment. The git URL gives the last commit, not the working tree.
"""

import json
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from command import timed_train

CHECKOUT = Path(__file__).resolve().parent.parent
CONSTRAINTS = CHECKOUT / "constraints.txt"
CONFIG = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
algorithm = "sft"

[environment]
id = "lookup"

[train]
max_steps = 10
batch_size = 4
max_completion_tokens = 8

[eval]
max_examples = 40
"""


def install_and_train(label: str, requirement: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        venv.create(folder / "venv", with_pip=True)
        pip = [folder / "venv/bin/pip", "install", "--quiet", "--constraint", CONSTRAINTS]
        torch = next(pin for pin in CONSTRAINTS.read_text().split() if pin.startswith("torch=="))
        for package in (torch, requirement):
            subprocess.run([*pip, package], cwd=folder, check=True)
        installing = time.perf_counter() - start
        config = folder / "trial.toml"
        config.write_text(CONFIG)
        verdict, seconds = timed_train(config, folder, [], [folder / "venv/bin/burnish"])
    if verdict["verdict"] != "better":
        sys.exit(f"From {label}, the model did not improve: {json.dumps(verdict)}")
    print(
        f"{label}: installed in {installing:.0f} s; {verdict['base']['score']:.1%} -> "
        f"{verdict['tuned']['score']:.1%} in {seconds:.0f} s",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as dist:
        build = [sys.executable, "-m", "build", "--outdir", dist, CHECKOUT]
        subprocess.run(build, stdout=sys.stderr, check=True)
        install_and_train("a wheel", str(next(Path(dist).glob("*.whl"))))
    install_and_train("a git URL", f"git+{CHECKOUT.as_uri()}")


if __name__ == "__main__":
    main()
