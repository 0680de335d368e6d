"""How a config's replies are drawn."""

from dataclasses import replace
from typing import TYPE_CHECKING

from burnish.config.schema import Config
from burnish.config.structure import KEY, StructureConfig
from burnish.errors import InputError, shorten
from burnish.sampler.grammar import Grammar, vocabulary_of
from burnish.templates.rendering import GREETING
from burnish.types import CLOSE_THINKING, OPEN_THINKING, Sampling

if TYPE_CHECKING:
    from burnish.templates.chat import ChatTemplate


def for_training(config: Config, template: "ChatTemplate") -> Sampling:
    train = config.train
    return replace(
        for_evaluation(config, template),
        temperature=train.temperature,
        min_tokens=train.min_completion_tokens,
        top_p=train.top_p,
        top_k=train.top_k,
        min_p=train.min_p,
    )


def for_evaluation(config: Config, template: "ChatTemplate") -> Sampling:
    train = config.train
    if any(CLOSE_THINKING in stop for stop in train.stop_sequences):
        raise InputError(
            f"A stop sequence with {CLOSE_THINKING} would never act: only answers are searched.",
            key="train.stop_sequences",
            mend="Remove it.",
        )
    structure = train.structured_outputs
    return Sampling(
        config.eval.temperature,
        train.max_completion_tokens,
        stop_ids=template.stop_ids,
        stop_sequences=tuple(train.stop_sequences),
        grammar=_grammar(structure, config.thinking, template) if structure else None,
    )


def _grammar(structure: StructureConfig, thinking: bool | None, template: "ChatTemplate") -> str:
    """Compiled once here, so that a mistake shows before any weights are loaded."""
    if thinking is None:
        thinking = _thinks_unasked(template)
    try:
        vocabulary = vocabulary_of(template.tokenizer, template.stop_ids)
    except ValueError as error:
        raise InputError(
            f"llguidance cannot read the model's tokenizer: {shorten(error, 200)}",
            key=KEY,
            mend="Remove structured_outputs, or use a model with a byte-level tokenizer.json.",
        ) from None
    grammar = Grammar.of(structure, thinking)
    matcher = vocabulary.matcher(grammar)
    matcher.compute_bitmask()
    if problem := matcher.get_error():
        problem = "no text matches it" if "NoExtension" in problem else shorten(problem, 300)
        raise InputError(
            f"structured_outputs cannot be used: {problem}",
            key=KEY,
            mend="Correct it. A regex cannot look around or refer back, and a schema's $ref must "
            "point into the schema itself.",
        )
    return grammar.written()


def _thinks_unasked(template: "ChatTemplate") -> bool:
    """Whether the model's template knows of reasoning, or the one in its place writes some."""
    reply = template.gold_turn([GREETING], {"role": "assistant", "content": "Hello"}).sample.tokens
    return OPEN_THINKING in f"{template.tokenizer.chat_template}{template.decode(reply)}"
