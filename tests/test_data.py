import json

import pytest

from burnish.envs.data.dataset import choose, hold_out
from burnish.envs.data.records import read_records
from burnish.envs.data.rows import to_task
from burnish.envs.loader import load_environment, locate
from burnish.errors import InputError
from burnish.messages import with_system
from burnish.types import Task

QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}
ROWS = [{"input": "café\u2028x", "output": "007"}, {"input": "b", "output": {"n": 1}}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"input": "Q", "output": "A"}, "Q"),
        ({"Prompt": "Q", "COMPLETION": "A"}, "Q"),
        ({"question": "Q", "answer": "A"}, "Q"),
        ({"instruction": "Q", "input": "", "output": "A"}, "Q"),
        ({"instruction": "Do", "input": "Q", "output": "A"}, "Do\n\nQ"),
        ({"system": "S", "input": "Q", "output": "A"}, [SYSTEM, QUESTION]),
        ({"messages": [SYSTEM, QUESTION, ANSWER]}, [SYSTEM, QUESTION]),
        ({"messages": [QUESTION], "answer": "A"}, [QUESTION]),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, [QUESTION]),
        ({"messages": [{"role": "user", "content": [{"text": "Q"}]}, ANSWER]}, [QUESTION]),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            [QUESTION],
        ),
    ],
)
def test_every_row_shape_gives_the_same_task(row, prompt):
    assert to_task(row, "1", None, None) == Task("1", prompt, "A")


def test_named_columns_win_and_the_rest_become_metadata():
    row = {"id": 7, "text": "Q", "label": 0, "output": "x", "metadata": {"level": 2}}
    assert to_task(row, "1", "text", "label") == Task("7", "Q", 0, {"output": "x", "level": 2})


def test_the_system_param_joins_a_rows_own_system_message():
    assert with_system([SYSTEM, QUESTION], "T") == [
        {"role": "system", "content": "T\n\nS"},
        QUESTION,
    ]


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (LINES.encode(), [1, 2]),
        (LINES.encode("utf-8-sig"), [1, 2]),
        (LINES.encode("utf-16"), [1, 2]),
        (LINES.replace("\n", "\r\n").encode(), [1, 2]),
        (("\n" + LINES.replace("\n", "\n \n")).encode(), [2, 4]),
        (json.dumps(ROWS, indent=1).encode(), [2, 6]),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data, lines):
    (tmp_path / "rows.jsonl").write_bytes(data)
    assert list(read_records(tmp_path / "rows.jsonl")) == list(zip(lines, ROWS, strict=True))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"input": "a", "output": "b"', "not valid JSON"),
        (b"{'input': 'a'}", "not valid JSON"),
        (b'"text"', "not a JSON object"),
        (b'{"input": "caf\xe9", "output": "b"}', "not UTF-8"),
        (b'{"input": "\\ud83d", "output": "b"}', "half of a Unicode"),
        (b'{"input": ' + b"[" * 100 + b"]" * 100 + b"}", "nested"),
        (b'{"input": ' + b"[" * 100_000, "nested"),
        (b'{"input": "' + b"x" * 10_000_001 + b'"}', "longer than"),
        (b'{"text": "a"}', "no input column"),
        (b'{"input": " ", "output": "b"}', "input is empty"),
        (b'{"input": null, "output": "b"}', "input is empty"),
        (b'{"input": "a"}', "no answer"),
        (b'{"input": "a", "output": "b", "metadata": 3}', "metadata"),
        (b'{"messages": "a"}', "not a list of messages"),
        (b'{"messages": [{"role": "usr", "content": "a"}]}', "Did you mean 'user'"),
        (b'{"messages": [{"role": "user", "content": null}]}', "not text"),
        (b'{"messages": [{"role": "tool", "content": "a"}]}', "tool calls"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_bytes(LINES.encode() + line + b"\n" + LINES.encode())
    with pytest.raises(InputError, match=cause) as caught:
        load_environment(locate("rows.jsonl", {}, tmp_path)).contents()
    assert caught.value.where == f"{tmp_path}/rows.jsonl:3"
    assert caught.value.mend
    assert len(str(caught.value)) < 600


def test_a_gold_answer_that_the_reward_cannot_read_is_refused(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input": "a", "output": "{oops"}')
    with pytest.raises(InputError, match=r"(?s)no single answer.*rows.jsonl:1"):
        load_environment(locate("rows.jsonl", {"reward": "json"}, tmp_path)).contents()


def test_splits_are_found_in_a_dataset_folder_and_one_that_cannot_be_read_is_refused(tmp_path):
    (tmp_path / "dataset").mkdir()
    for name in ("train.jsonl", "Validation.JSON"):
        (tmp_path / "dataset" / name).write_text(LINES)
    loaded = load_environment(locate(".", {}, tmp_path)).contents()
    assert (len(loaded.train), len(loaded.dev), loaded.environment.tasks("test")) == (2, 2, ())
    (tmp_path / "dataset/Validation.JSON").rename(tmp_path / "dev.csv")
    with pytest.raises(InputError, match=r"dev\.csv"):
        load_environment(locate(".", {}, tmp_path)).contents()


def tasks(count):
    return [Task(str(n), f"question {n}") for n in range(count)]


def test_the_held_out_share_is_stable_and_keeps_duplicates_together():
    train, dev = hold_out(tasks(1000))
    assert 70 < len(dev) < 130
    assert len(train) + len(dev) == 1000
    twins = [Task("twin", task.input.upper()) for task in tasks(1000)]
    _, later = hold_out(tasks(2000)[::-1] + twins)
    assert {task.id for task in later if task.id != "twin" and int(task.id) < 1000} == {
        task.id for task in dev
    }
    assert sum(task.id == "twin" for task in later) == len(dev)


@pytest.mark.parametrize("count", range(1, 6))
def test_a_tiny_file_keeps_a_row_on_each_side(count):
    train, dev = hold_out(tasks(count))
    assert train
    assert bool(dev) == (count > 1)


def test_a_limit_takes_rows_from_all_over_a_sorted_file():
    chosen = [int(task.id) for task in choose(tasks(1000), 100)]
    assert len(chosen) == 100
    assert {number // 250 for number in chosen} == {0, 1, 2, 3}


def test_sibling_modules_are_read_afresh_for_each_environment(tmp_path):
    for value in (1, 2):
        folder = tmp_path / str(value)
        folder.mkdir()
        (folder / "train.jsonl").write_text(LINES)
        (folder / "scoring_helper.py").write_text(f"VALUE = {value}")
        (folder / "environment.py").write_text(
            "from scoring_helper import VALUE\ndef reward(task, reply): return VALUE"
        )
        loaded = load_environment(locate(str(value), {}, tmp_path)).contents()
        assert loaded.environment.reward(None, "") == value


def test_an_answer_that_is_a_list_of_objects_is_not_taken_for_messages():
    people = [{"name": "Bob", "role": "CEO"}]
    assert to_task({"input": "Q", "output": people}, "1", None, None).output == people


def test_two_columns_that_could_be_the_input_are_refused_until_one_is_named():
    row = {"question": "Q", "input": "text", "answer": "A"}
    with pytest.raises(InputError, match="either could be the input"):
        to_task(row, "1", None, None)
    assert to_task(row, "1", "question", None).input == "Q"
    assert to_task(row | {"input": ""}, "1", None, None).input == "Q"


@pytest.mark.parametrize(
    ("name", "text", "id_", "warning"),
    [
        ("environment.py", "", "train.jsonl", "environment.py is not used"),
        ("reward.py", "", ".", "reward.py is not used"),
        ("train-2.jsonl", LINES, ".", "not train-2.jsonl"),
        ("train.jsonl", '{"input": "Q", "context": "C", "output": "A"}', ".", "not see context"),
        ("train.jsonl", '{"input": "Q", "output": {"a": 1}}', ".", 'reward = "json"'),
    ],
)
def test_what_the_user_brought_and_the_run_will_not_use_is_named(
    tmp_path, name, text, id_, warning
):
    (tmp_path / "train.jsonl").write_text(LINES)
    (tmp_path / name).write_text(text)
    (found,) = load_environment(locate(id_, {}, tmp_path)).contents().warnings
    assert warning in found


def test_a_users_folder_wins_over_a_built_in_task_of_the_same_name(tmp_path):
    (tmp_path / "lookup").mkdir()
    (tmp_path / "lookup/train.jsonl").write_text(LINES)
    assert len(load_environment(locate("lookup", {}, tmp_path)).contents().train) == 1
