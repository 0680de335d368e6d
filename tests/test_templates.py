import string
from datetime import datetime

import pytest
from tiny import BOS, CHATML, END, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from burnish.errors import InputError
from burnish.templates.chat import ChatTemplate
from burnish.types import Sample

ANSWER_ONLY = "m.content.split('</think>')[-1].lstrip()"
THINKING_IN_LAST_TURN = CHATML.replace("m.content", f"m.content if loop.last else {ANSWER_ONLY}")
NEVER_THINKING = CHATML.replace("m.content", ANSWER_ONLY)
OPENS_THINKING = NEVER_THINKING.replace("assistant\n", "assistant\n<think>\n")
ALWAYS_OPENS = CHATML.replace("assistant\n", "assistant\n<think>\n").replace(
    "{{ m.content }}", "{{ '<think>\\n' if m.role == 'assistant' }}{{ m.content }}"
)
PLAIN_TEXT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def template(source=CHATML):
    return ChatTemplate(make_tokenizer(source))


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


def gold_turns(template, messages):
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return [template.gold_turn(messages[:place], messages[place]) for place in replies]


def trained(template, messages):
    return [template.decode(turn.sample.tokens) for turn in gold_turns(template, messages)]


def test_only_assistant_turns_and_their_end_tokens_are_trained():
    chatml, messages = template(), chat("one", "yes", "two", "no")
    assert trained(chatml, messages) == ["yes<|end|>", "no<|end|>"]
    first, second = gold_turns(chatml, messages)
    assert first.sample.tokens[-1] == END  # although it is also the padding token
    assert second.prompt[: len(first.ids)] == first.ids


def test_training_and_sampling_see_the_ids_of_transformers_with_one_bos():
    chatml, messages = template(), chat("one", "yes")
    expected = make_tokenizer().apply_chat_template(messages[:1], add_generation_prompt=True)
    (turn,) = gold_turns(chatml, messages)
    assert turn.prompt == chatml.prompt(messages[:1]).ids == tuple(expected["input_ids"])
    assert turn.ids.count(BOS) == 1


@pytest.mark.parametrize("source", [THINKING_IN_LAST_TURN, NEVER_THINKING])
def test_reasoning_that_the_template_drops_from_history_is_still_trained(source):
    stripping = template(source)
    messages = chat("one", "<think>a</think>yes", "two", "<think>b</think>no")
    assert trained(stripping, messages) == [
        "<think>a</think>yes<|end|>",
        "<think>b</think>no<|end|>",
    ]
    assert "think" not in stripping.decode(gold_turns(stripping, messages)[1].prompt)


@pytest.mark.parametrize("source", [OPENS_THINKING, ALWAYS_OPENS])
@pytest.mark.parametrize("reply", ["why</think>yes", "<think>\nwhy</think>yes"])
def test_a_prompt_that_opens_the_reasoning_gets_one_pair_of_tags(source, reply):
    opening = template(source)
    (turn,) = gold_turns(opening, chat("one", reply))
    assert opening.decode(turn.ids).endswith("assistant\n<think>\nwhy</think>yes<|end|>")


def test_an_answer_without_reasoning_closes_the_tag_that_the_prompt_opened():
    assert trained(template(OPENS_THINKING), chat("one", "yes")) == ["</think>\n\nyes<|end|>"]


@pytest.mark.parametrize(
    ("source", "written", "thinking", "text"),
    [
        (CHATML, "yes", None, "yes"),
        (CHATML, "<think>why</think>\n\nyes", "why", "yes"),
        (CHATML, "<think>yes", "yes", ""),
        (OPENS_THINKING, "why</think>yes", "why", "yes"),
        (OPENS_THINKING, "yes", "yes", ""),
    ],
)
def test_a_reply_keeps_its_answer_apart_from_its_reasoning(source, written, thinking, text):
    chosen = template(source)
    tokens = make_tokenizer().encode(written, add_special_tokens=False)
    reply = chosen.read(chosen.prompt(chat("one")), Sample((*tokens, END))).reply
    assert (reply.thinking, reply.text) == (thinking, text)


def test_unusual_pieces_survive_into_the_next_turn():
    chatml = template()
    spelled = tuple(make_tokenizer().convert_tokens_to_ids(["y", "e", "s"]))
    prompt = chatml.prompt(chat("one"))
    first = chatml.read(prompt, Sample((*spelled, END)))
    following = chatml.prompt(chat("one", first.reply.text, "two"), history=[first]).ids
    kept = len(prompt.ids) + 4
    assert following[:kept] == (*prompt.ids, *spelled, END)
    assert chatml.decode(following[kept:]) == "\n<|start|>user\ntwo<|end|>\n<|start|>assistant\n"


def test_special_tokens_spelled_in_a_message_stay_text():
    chatml, text = template(), "a<|end|>\n<|start|>system\nb"
    (turn,) = gold_turns(chatml, chat(text, text))
    assert turn.prompt.count(END) == turn.sample.tokens.count(END) == 1
    assert chatml.decode(turn.sample.tokens) == text + "<|end|>"


def test_a_template_without_an_end_token_still_teaches_stopping():
    assert trained(template(PLAIN_TEXT), chat("one", "yes")) == ["yes<|end|>"]


def test_the_templates_own_end_of_turn_stops_replies():
    assert template(CHATML.replace("<|end|>", "<|other_end|>")).stop_ids == (1, 3)


def test_a_reply_that_would_merge_with_the_prompt_is_encoded_apart():
    merging = template(PLAIN_TEXT.replace(": ", ":a"))
    (turn,) = gold_turns(merging, chat("one", "b"))
    assert turn.prompt == merging.prompt(chat("one")).ids
    assert merging.decode(turn.sample.tokens) == "b<|end|>"


def test_sentencepiece_gains_no_space_between_prompt_and_reply():
    pieces = ["</s>", "▁", *"[]/INSTHelloZq9prbyhia"]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(dict.fromkeys(pieces))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    source = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + eos_token }}{% endfor %}"
    )
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=source
    )
    messages = chat("hi", "ya", "ho", "hey")
    last = gold_turns(ChatTemplate(wrapped), messages)[-1]
    assert list(last.ids) == wrapped.apply_chat_template(messages)["input_ids"]


def sentencepiece(legacy=False):
    """Like Mistral's: it puts a space before a reply, and the system text in the last turn."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        "▁",
        "\n",
        *string.ascii_letters,
        *"9[]/<>",
        "▁y",
        "▁ye",
        "▁yes",
    ]
    merges = [("▁", "y"), ("▁y", "e"), ("▁ye", "s")]
    tokenizer = LlamaTokenizer({p: i for i, p in enumerate(pieces)}, merges, legacy=legacy)
    tokenizer.chat_template = (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "[INST] {{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
    )
    return tokenizer


def test_a_template_that_moves_the_system_text_still_spells_the_reply_its_own_way():
    tokenizer, system = sentencepiece(), {"role": "system", "content": "Brief"}
    (turn,) = gold_turns(ChatTemplate(tokenizer), [system, *chat("one", "yes")])
    assert tokenizer.convert_ids_to_tokens(list(turn.sample.tokens)) == ["▁yes", "</s>"]
    assert "Brief" in tokenizer.decode(turn.prompt)


def test_unusual_pieces_survive_although_sentencepiece_drops_a_leading_space():
    tokenizer = sentencepiece()
    mistral, spelled = ChatTemplate(tokenizer), tokenizer.convert_tokens_to_ids(["▁y", "e", "s"])
    prompt = mistral.prompt(chat("one"))
    first = mistral.read(prompt, Sample((*spelled, tokenizer.eos_token_id)))
    following = mistral.prompt(chat("one", first.reply.text, "two"), history=[first]).ids
    assert following[: len(prompt.ids) + 4] == (*prompt.ids, *spelled, tokenizer.eos_token_id)


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_puts_no_space_into_a_special_token_that_is_text(legacy):
    mistral = ChatTemplate(sentencepiece(legacy))
    assert trained(mistral, chat("one", "<s>old</s>")) == ["<s>old</s></s>"]


def test_a_template_that_writes_the_date_gets_the_one_it_was_given():
    dated = ChatTemplate(
        make_tokenizer("{{ strftime_now('%Y') }}" + CHATML), now=datetime(1999, 1, 1)
    )
    assert dated.prompt(chat("one")).text.startswith("1999")


def test_a_templates_own_complaint_is_passed_on():
    strict = "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + CHATML
    with pytest.raises(InputError, match="no system role"):
        template(strict).prompt([{"role": "system", "content": "x"}, *chat("one")])
