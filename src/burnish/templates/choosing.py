"""The chat template that a config names in place of the model's own."""

import os
from pathlib import Path
from typing import Any

from burnish.config.text import missing_file, read_text
from burnish.errors import InputError
from burnish.types import is_structured

MAX_TEMPLATE_BYTES = 2**20
TEMPLATE_FILE = "chat_template.jinja"

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
BUILT_IN = {
    "chatml": (
        "{{ bos_token if bos_token and bos_token != '<|im_start|>' }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # The prompt ends without its space, which most tokenizers join to the next word.
    "plain": (
        "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
}


def read_template(name: str | None, root: Path) -> str | None:
    """Its Jinja text. A file comes before a built-in template of the same name."""
    if name is None:
        return None
    path = root / os.path.expanduser(name)  # noqa: PTH111 (it leaves an unknown ~user alone)
    if os.path.isfile(path):  # noqa: PTH113 (false, not an error, for a name that is too long)
        return _read_file(path)
    if name in BUILT_IN:
        return BUILT_IN[name]
    if "{{" in name or "{%" in name or len(name) > 255:
        cause, mend = "chat_template takes a name, not a template's text.", "Save it to a file."
        raise InputError(cause, key="chat_template", mend=mend)
    error = missing_file(path, "chat template", key="chat_template")
    error.mend += f" The built-in ones are {' and '.join(map(repr, BUILT_IN))}."
    raise error


def check_fits(written: str, tokenizer: Any) -> None:
    if written == BUILT_IN["chatml"] and not _has_chatml(tokenizer):
        raise InputError(
            f"'chatml' needs the tokens {' and '.join(_CHATML_TOKENS)}, which the model lacks.",
            key="chat_template",
            mend='Use "plain", which suits any model.',
        )


def no_template(tokenizer: Any) -> InputError:
    choices = [
        'chat_template = "plain", which writes "User: …" and "Assistant: …" and suits any model',
        *['chat_template = "chatml", whose tokens this model has'] * _has_chatml(tokenizer),
        'chat_template = "my.jinja", a template of your own',
        "the model's Instruct version, which has a template",
        'algorithm = "sft" on rows of {"text": "…"}, which need none',
    ]
    return InputError(
        "The model has no chat template, so it cannot be given a conversation.",
        key="model",
        mend="Choose one of:" + "".join(f"\n       - {choice}" for choice in choices),
    )


def _has_chatml(tokenizer: Any) -> bool:
    return set(_CHATML_TOKENS) <= set(tokenizer.get_added_vocab())


def _read_file(path: Path) -> str:
    text = read_text(path, "chat template", MAX_TEMPLATE_BYTES)
    if not text.strip() or is_structured(text):
        raise InputError(
            f"The chat template file is {'JSON' if text.strip() else 'empty'}.",
            where=str(path),
            mend="Put the Jinja text in it, and nothing else.",
        )
    return text
