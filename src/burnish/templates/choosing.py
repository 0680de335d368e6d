"""The chat template that a config names in place of the model's own."""

from pathlib import Path

from burnish.config.text import read_text

MAX_TEMPLATE_BYTES = 2**20
TEMPLATE_FILE = "chat_template.jinja"


def read_template(name: str | None, root: Path) -> str | None:
    return name and read_text(root / name, "chat template", MAX_TEMPLATE_BYTES)
