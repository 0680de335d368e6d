"""The keys whose values may name a file or a folder."""

import re

_MEMBER = r"(eval\.)?environment(s\.[^.]+)?"
ENVIRONMENT_KEYS = re.compile(rf"{_MEMBER}\.id")
FILE_KEYS = re.compile(rf"chat_template|{_MEMBER}\.manifest")
MODEL_KEYS = re.compile(r"model|train\.(init_from_adapter|teacher_model|teacher_tokenizer)")
FUNCTION_KEYS = ("hook.id", "train.loss", "train.advantage")  # "file.py:name", or "module:name"


def is_path_key(key: str) -> bool:
    kinds = (ENVIRONMENT_KEYS, FILE_KEYS, MODEL_KEYS)
    return key == "tensorboard.folder" or any(kind.fullmatch(key) for kind in kinds)
