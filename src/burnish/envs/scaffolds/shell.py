"""The files of generated Harbor tasks, and the configs that train a shell agent on them."""

from collections.abc import Iterator
from itertools import cycle

from burnish.envs.scaffolds.shell_jobs import FAMILIES, Dice, Job

# No word is part of another, and held-out tasks have words of their own.
_WORDS = {
    "train": "apple bread cable dance eagle fence grape hotel index jelly knife lemon music night "
    "ocean paper queen river stone table uncle voice water youth zebra budget camera dinner engine "
    "forest garden harbor island jacket kitchen letter market number office pencil report school "
    "ticket valley window yellow animal bridge circle doctor",
    "dev": "anchor basket candle desert evening feather guitar hammer insect jungle kettle ladder "
    "mirror needle orange pillow rabbit saddle tunnel violin wallet castle button planet silver "
    "rocket summer winter coffee pepper",
}
_COUNTS = {"train": 156, "dev": 104}
_DOCKERFILE = "FROM debian:bookworm-slim\nWORKDIR /app\nCOPY files/ ./\n"
_TASK_FILE = """\
schema_version = "1.4"

[metadata]
category = "{category}"

[agent]
timeout_sec = 60.0

[verifier]
timeout_sec = 30.0

[environment]
memory_mb = 256
network_mode = "no-network"
"""
_TEST = """\
#!/bin/bash
# Links are not followed, or one to /tests/expected would pass.
if diff -r --no-dereference /tests/expected /app; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
"""
_CONFIG = """\
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
algorithm = "{algorithm}"

[environment]
id = "harbor:tasks"
params = {{ command_seconds = 5, max_output = 400 }}
{environment}
[train]
max_turns = 4
max_completion_tokens = 64
{train}
"""
_SFT = """\
max_examples = 91  # of 156, so that some are new to GRPO
epochs = 4"""
_GRPO = """\
init_from_adapter = "sft"  # the run of sft.toml: change it if you gave that a --name
learning_rate = 7e-5  # at the default, it forgets the kinds of task that screening left out
prompts_per_step = 8
max_steps = 20"""


def shell_scaffold() -> dict[str, str]:
    manifest = 'manifest = "screened.json"  # `burnish env screen` writes it\n'
    return {
        **{name: text for split in _COUNTS for name, text in _split(split)},
        "sft.toml": _CONFIG.format(algorithm="sft", environment="", train=_SFT),
        "grpo.toml": _CONFIG.format(algorithm="grpo", environment=manifest, train=_GRPO),
    }


def _split(split: str) -> Iterator[tuple[str, str]]:
    makers = cycle((category, make) for category, some in FAMILIES.items() for make in some)
    for number, (category, make) in zip(range(_COUNTS[split]), makers, strict=False):
        dice = Dice(f"{split} {number}", _WORDS[split].split())
        job = make(dice)
        for name, text in _task(job, dice.choice(job.wordings), category).items():
            yield f"tasks/{split}/{number:03}-{make.__name__}/{name}", text


def _task(job: Job, instruction: str, category: str) -> dict[str, str]:
    return {
        "instruction.md": f"{instruction}\n",
        "task.toml": _TASK_FILE.format(category=category),
        "environment/Dockerfile": _DOCKERFILE,
        **{f"environment/files/{name}": text for name, text in job.before.items()},
        "solution/solve.sh": "#!/bin/bash\n" + "\n# step\n".join(job.commands) + "\n",
        "tests/test.sh": _TEST,
        **{f"tests/expected/{name}": text for name, text in job.after.items()},
    }
