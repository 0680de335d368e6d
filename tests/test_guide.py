"""The examples of docs/environments.md and docs/algorithms.md are run as they are written."""

import json
import re
from pathlib import Path

import pytest
from tiny import save_model

import burnish

GUIDE = (Path(__file__).parents[1] / "docs/environments.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
(ROW,) = map(json.loads, re.findall(r"```json\n(.*?)```", GUIDE, re.DOTALL))


@pytest.mark.parametrize("code", EXAMPLES, ids=["function", "turns", "per turn", "tools"])
def test_an_example_passes_its_check_and_trains(project, code):
    rows = [{"input": f"What is {n} + 25?", "output": str(n + 25)} for n in range(17, 77)]
    assert rows[0] == ROW
    project.rows("train", rows)
    (project.folder / "data/dev.jsonl").unlink()
    project.write("data/environment.py", code)
    report = burnish.check_environment("data", quiet=True)
    assert {finding.check for finding in report.findings} <= {"per-turn-unused"}

    project.model = save_model(project.folder / "model", max_position_embeddings=2048)
    project.configure(rest="[eval]\nmax_examples = 4")
    verdict = burnish.train(project.config, quiet=True)
    assert verdict.n == 4
    assert verdict.tuned.loss < verdict.base.loss


def test_the_example_loss_and_advantage_train(project):
    page = (Path(__file__).parents[1] / "docs/algorithms.md").read_text()
    settings, code = re.findall(r"```(?:toml|python)\n(?:\[train\]\n)?(.*?)```", page, re.DOTALL)[
        -2:
    ]
    project.write("mine.py", code)
    project.reward("sum(map(ord, reply))")
    project.configure("grpo", f"max_steps = 1\n{settings}", rest="[eval]\nmax_examples = 0")
    burnish.train(project.config, skip_check=True, quiet=True)
    assert {one["advantage"] for one in project.lines("rollouts/step-1.jsonl")} == {0, 1}
