"""Describes a tokenizer in llama.cpp's terms, or refuses one that it has no terms for.

What counts is the tokenizer as transformers runs it, which made the training prompts. Its class
can overrule its tokenizer.json.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf

from burnish.errors import InputError, shorten
from burnish.templates.chat import ChatTemplate
from burnish.templates.rendering import GREETING
from burnish.types import CLOSE_THINKING, OPEN_THINKING

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way to split text, and whether a word in the vocabulary skips merging.
_SPLITTERS = {
    (("bytes by word",), False): "gpt-2",
    (("digits", "bytes by word"), False): "smollm",
    ((_WORDS.replace("NUMBER", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("NUMBER", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_TEKKEN, "bytes"), True): "tekken",
}
_SPACE = "▁"
_SPACE_FIRST = [
    {"type": "Prepend", "prepend": _SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
]
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_STOP_KEYS = (gguf.Keys.Tokenizer.EOS_ID, gguf.Keys.Tokenizer.EOT_ID, gguf.Keys.Tokenizer.EOM_ID)


class _Indescribable(Exception):
    pass


def not_for_gguf(reason: str, model: str) -> InputError:
    return InputError(
        f"The model cannot be exported as GGUF: {reason}.",
        where=model,
        mend="Use --format merged. llama.cpp's own convert_hf_to_gguf.py may know the model.",
    )


@dataclass(frozen=True)
class GgufTokenizer:
    values: dict[str, Any]  # under GGUF's keys
    warnings: list[str]

    @classmethod
    def of(
        cls, template: ChatTemplate, written: str | None, vocabulary: int, model: str
    ) -> "GgufTokenizer":
        tokenizer, keys, warnings = template.tokenizer, gguf.Keys.Tokenizer, list[str]()
        chat = written or (tokenizer.chat_template and tokenizer.get_chat_template())
        opening = template.prompt([GREETING]).ids[0] if chat else None
        try:
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise _Indescribable("is its own Python code")
            spec = json.loads(tokenizer.backend_tokenizer.to_str())
            _check_plain_bpe(spec)
            tokens, types = _tokens(spec, vocabulary, tokenizer.unk_token_id)
            if spec["model"]["byte_fallback"]:
                is_marked = opening is None or opening in tokenizer.added_tokens_decoder
                values = _sentencepiece(spec, tokens, is_marked, warnings)
            else:
                values = _byte_level(spec, warnings)
        except _Indescribable as habit:
            raise not_for_gguf(f"its tokenizer {habit}", model) from None
        bos = tokenizer.bos_token_id
        # llama.cpp would add it to a conversation too, even where the template writes none.
        adds_bos = tokenizer.encode("a")[0] == bos and opening in (bos, None)
        end = tokenizer.convert_tokens_to_ids(template.require_chat().end_token) if chat else None
        # Templates write eos_token, so that one keeps its place.
        stops = sorted(
            template.stop_ids, key=lambda id_: (id_ != tokenizer.eos_token_id, id_ != end)
        )
        for extra in stops[len(_STOP_KEYS) :]:
            warnings.append(f"GGUF names three end tokens. Add {tokens[extra]!r} as a stop string.")
        values |= dict(zip(_STOP_KEYS, stops, strict=False))
        values |= {keys.LIST: tokens, keys.TOKEN_TYPE: types, keys.CHAT_TEMPLATE: chat or None}
        values |= {keys.BOS_ID: bos, keys.ADD_BOS: adds_bos, keys.ADD_EOS: False}
        return cls({key: value for key, value in values.items() if value is not None}, warnings)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        for key, value in self.values.items():
            is_id = type(value) is int
            kind = gguf.GGUFValueType.UINT32 if is_id else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)


def _check_plain_bpe(spec: dict[str, Any]) -> None:
    model = spec["model"]
    if model["type"] != "BPE" or not model["merges"]:
        raise _Indescribable("is not made of BPE merges")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise _Indescribable(f"uses {option}")
    for token in spec["added_tokens"]:
        takes_a_space = token["normalized"] and _SPACE_FIRST[0] in _steps(spec["normalizer"])
        if token["lstrip"] or token["rstrip"] or token["single_word"] or takes_a_space:
            raise _Indescribable(f"has rules for the spacing around {shorten(token['content'])}")


def _tokens(spec: dict[str, Any], size: int, unknown: int | None) -> tuple[list[str], list[int]]:
    """One for each row of the embedding, which may have more rows than there are tokens."""
    kinds, spells_bytes = gguf.TokenType, spec["model"]["byte_fallback"]
    found = {
        id_: (text, kinds.BYTE if spells_bytes and _BYTE.fullmatch(text) else kinds.NORMAL)
        for text, id_ in spec["model"]["vocab"].items()
    }
    for token in spec["added_tokens"]:
        # llama.cpp leaves control tokens out of a reply.
        is_hidden = token["special"] and token["content"] not in (OPEN_THINKING, CLOSE_THINKING)
        kind = kinds.CONTROL if is_hidden else kinds.USER_DEFINED
        is_unknown = spells_bytes and token["id"] == unknown
        found[token["id"]] = token["content"], kinds.UNKNOWN if is_unknown else kind
    rows = [found.get(id_, (f"[unused row {id_}]", kinds.UNUSED)) for id_ in range(size)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _byte_level(spec: dict[str, Any], warnings: list[str]) -> dict[str, Any]:
    splits = tuple(map(_split_name, _steps(spec["pre_tokenizer"])))
    if not (name := _SPLITTERS.get((splits, spec["model"]["ignore_merges"]))):
        raise _Indescribable("splits text in a way that Burnish knows no llama.cpp name for")
    for step in _steps(spec["normalizer"]):
        if step["type"] != "NFC":
            raise _Indescribable(f"normalises text ({step['type']})")
        warnings.append("llama.cpp does not normalise text as this model expects. Send it as NFC.")
    if name == "tekken":
        warnings.append("llama.cpp may split words with capitals beyond ASCII in another way.")
    keys, merges = gguf.Keys.Tokenizer, [" ".join(pair) for pair in spec["model"]["merges"]]
    return {keys.MODEL: "gpt2", keys.PRE: name, keys.MERGES: merges}


def _split_name(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": by_word}:
            return "bytes by word" if by_word else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            return str(regex)
    return "unknown"


def _sentencepiece(
    spec: dict[str, Any], tokens: list[str], opens_with_mark: bool, warnings: list[str]
) -> dict[str, Any]:
    """llama.cpp puts a space at the start and after every special token, or nowhere."""
    match _steps(spec["normalizer"]), _steps(spec["pre_tokenizer"]):
        case steps, [] if steps in (_SPACE_FIRST, _SPACE_FIRST[1:]):
            adds_space = steps == _SPACE_FIRST
        case [], [{"replacement": "▁", "split": False, "prepend_scheme": "never"}]:
            adds_space = False
        case [], [{"replacement": "▁", "split": False, "prepend_scheme": "first"}] if (
            opens_with_mark
        ):
            adds_space = False
            warnings.append("In llama.cpp, put a space before a prompt that is no conversation.")
        case _:
            raise _Indescribable("adds spaces or splits text in a way that llama.cpp cannot")
    # llama.cpp joins any neighbours that spell a token, the one with the highest score first.
    model, ranks = spec["model"], dict[str, int]()
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    added = {token["content"] for token in spec["added_tokens"]}
    if model["ignore_merges"] or set(_joins(model["vocab"], added)) - {
        *map(tuple, model["merges"])
    }:
        raise _Indescribable("has merges that SentencePiece's scores cannot express")
    keys, scores = gguf.Keys.Tokenizer, [-float(ranks.get(token, 0)) for token in tokens]
    return {keys.MODEL: "llama", keys.SCORES: scores, keys.ADD_PREFIX: adds_space}


def _joins(vocabulary: dict[str, int], added: set[str]) -> Iterator[tuple[str, str]]:
    pieces = vocabulary.keys() - added
    for piece in pieces:
        halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        yield from (pair for pair in halves if pieces.issuperset(pair))


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        inner = part.get("normalizers", part.get("pretokenizers", []))
        return [step for one in inner for step in _steps(one)]
    return [part] if part else []
