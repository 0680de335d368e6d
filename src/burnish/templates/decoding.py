"""Ids to text."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def text_of(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
    """SentencePiece gives up on a whole run of byte tokens if one is amiss. This does not."""
    options = {"skip_special_tokens": skip_special_tokens}
    text = str(tokenizer.decode(list(ids), clean_up_tokenization_spaces=False, **options))
    if UNFINISHED not in text:
        return text
    pieces = list(filter(None, tokenizer.convert_ids_to_tokens(list(ids), **options)))
    mended: list[str] = []
    for are_bytes, run in groupby(pieces, lambda piece: bool(_BYTE.fullmatch(piece))):
        if are_bytes:
            mended.append(bytes(int(piece[3:5], 16) for piece in run).decode(errors="replace"))
        else:
            mended += run
    return text if mended == pieces else str(tokenizer.convert_tokens_to_string(mended))
