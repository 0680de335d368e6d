"""SFT on rows that are only text."""

import pytest
import torch
from test_own_templates import use_base_model
from tiny import BOS, END, assert_close, make_tokenizer
from transformers import AutoModelForCausalLM

import burnish
from burnish.errors import InputError
from burnish.templates.chat import ChatTemplate


def texts(numbers):
    return [{"text": f"{n} is a number, and so yes it is small."} for n in numbers]


@pytest.fixture
def corpus(project):
    use_base_model(project)
    project.rows("train", texts(range(24)))
    project.rows("dev", texts(range(30, 42)))
    return project


def test_all_is_trained_but_what_nothing_comes_before():
    tokenizer = make_tokenizer(None)
    own = tuple(tokenizer.encode("no, yes", add_special_tokens=False))
    turn = ChatTemplate(tokenizer).raw_turn("no, yes")
    assert (turn.prompt, turn.sample.tokens) == ((BOS,), (*own, END))
    tokenizer.backend_tokenizer.post_processor = None  # as GPT-2's, it names a BOS and adds none
    turn = ChatTemplate(tokenizer).raw_turn("no, yes")
    assert (turn.prompt, turn.sample.tokens) == (own[:1], (*own[1:], END))
    assert ChatTemplate(tokenizer).raw_turn("a<|end|>b").ids.count(END) == 1


def test_a_base_model_learns_raw_text_and_is_judged_by_loss(corpus):
    corpus.rows("train", [*texts(range(24)), {"text": "long " * 200}, {"text": " "}])
    corpus.configure(rest="[eval]\nevery = 2\npatience = 2")
    assert burnish.check_environment(corpus.folder / "data", quiet=True).status == "pass"
    plan = burnish.train(corpus.config, dry_run=True)
    assert plan.dropped == {"train": 1, "dev": 0}
    assert [span.text for span in plan.example[0]] == ["<|bos|>", texts([0])[0]["text"] + "<|end|>"]
    assert any("blank text" in warning for warning in plan.warnings)

    verdict = burnish.train(corpus.config)
    assert (verdict.verdict, verdict.judged_by) == ("better", "loss")
    assert verdict.base.score is verdict.tuned.score is verdict.difference is None
    assert (verdict.n, verdict.base.unscored, verdict.tuned.unscored) == (12, 0, 0)
    assert "not scored" not in (corpus.run / "log.txt").read_text()
    model = AutoModelForCausalLM.from_pretrained(corpus.model)
    rows = [[*make_tokenizer().encode(row["text"]), END] for row in texts(range(30, 42))]
    losses = [model(ids, labels=ids).loss for ids in torch.tensor(rows)[:, None]]
    assert_close(verdict.base.loss, torch.stack(losses).mean(), 0.05)


def test_only_sft_takes_raw_text(corpus):
    corpus.configure("grpo")
    with pytest.raises(InputError, match=r"raw text.*nothing to reply to"):
        burnish.train(corpus.config)
    assert burnish.check_environment(corpus.config, quiet=True).status == "fail"


@pytest.mark.parametrize(
    ("split", "rows", "params", "cause"),
    [
        ("train", [*texts([1]), {"input": "Q", "output": "A"}], "", r"mixes raw.*train.jsonl:2"),
        ("dev", [{"input": "Q", "output": "A"}], "", r"mixes raw text.*dev.jsonl:1"),
        ("train", [{"text": "Q", "label": 1}], "", r"(?s)no input column.*only the text column"),
        ("train", [{"text": ["Q"]}], "", "not text"),
        ("train", [{"text": ""}], "", "no rows"),
        ("train", texts([1]), 'system = "Hi"', "params.system would be ignored"),
        ("train", texts([1]), 'reward = "json"', "params.reward would be ignored"),
        ("train", texts([1]), 'input = "text"', "no answer"),
    ],
)
def test_what_raw_text_cannot_go_with_is_refused(corpus, split, rows, params, cause):
    corpus.rows(split, rows)
    corpus.configure(params=params)
    with pytest.raises(InputError, match=cause):
        burnish.train(corpus.config)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dev.csv", "text\nOne, two, three\nFour\n"),
        ("dev.csv", "text\nDear all,\nFour\n"),
        ("dev.csv", "text,\nOne, two\n"),
        ("dev.tsv", "text\nOne\ttwo\n"),
    ],
)
def test_raw_text_is_not_cut_at_a_separator(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=rf"(?s)(cells, but|has no name).*{name}:2"):
        burnish.read_tasks(tmp_path / name, "dev")


def test_a_table_with_one_column_of_text_is_raw_text(project):
    path = project.write("dev.csv", 'Text\n"One, two; three"\n"Four\nfive"\nSix; seven\n')
    assert [task.input for task in burnish.read_tasks(path, "dev")] == [
        "One, two; three",
        "Four\nfive",
        "Six; seven",
    ]
