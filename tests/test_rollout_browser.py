"""What the rollout browser finds and shows. test_rollout_browser_pages.py opens it in Chromium."""

import json
import random
import re
import shutil
from html import unescape
from urllib.parse import parse_qsl

import pytest
from dashboard import going
from hypothesis import given, settings
from hypothesis import strategies as st
from reported import FORMAT_1, edit, write_lines
from rollout_records import HACK, write_rollouts
from starlette.testclient import TestClient

from burnish.dashboard.rollouts import gold, search
from burnish.dashboard.rollouts.episodes import Episode, step_files
from burnish.dashboard.rollouts.filters import Filters
from burnish.dashboard.rollouts.marking import Excerpt, folded
from burnish.dashboard.rollouts.transcript import transcript_of
from burnish.dashboard.ui import local_app
from burnish.messages import spell_out
from burnish.runs.folder import RunFolder

WORDS = ["skip", "SKIP it", 'say "hi"', "a\\b", "two\nlines", "Été", "東京", "<b>", "null", "1"]


def turn(text, finish_reason="stop"):
    return {"text": text, "logprobs": [-0.5] * len(text), "finish_reason": finish_reason}


def episode(text="Yes.", **fields):
    usual = {"group": 0, "task": "train.jsonl:1", "environment": None, "input": "Is 0 small?"}
    usual |= {"reward": 1.0, "metrics": {}, "advantage": None, "error": None, "cap": None}
    return usual | {"messages": None, "turns": [turn(text)]} | fields


def call(name, content="", **arguments):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def said(role, content):
    return {"role": role, "content": content}


def played(*messages, **fields):
    turns = [turn(spell_out(one)) for one in messages if one["role"] == "assistant"]
    return episode(messages=list(messages), turns=turns, **fields)


def run_with(path, steps):
    shutil.copytree(FORMAT_1, path, ignore=shutil.ignore_patterns("step-*", "*.safetensors"))
    for step, records in steps.items():
        RunFolder(path).write_lines(f"rollouts/step-{step}.jsonl", records)
    return path


def listed(page):
    return [(int(s), int(g)) for s, g in re.findall(r'id="group-(\d+)-(\d+)"', page.text)]


def words_of(page):
    return " ".join(unescape(re.sub(r"<[^>]+>", "", page.text)).split())


@pytest.fixture
def get(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_RUNS", str(tmp_path))
    client = TestClient(local_app(), base_url="http://127.0.0.1")
    return lambda path="", **query: client.get(f"/runs/run/rollouts{path}", params=query)


def random_step(chance):
    for group in range(chance.randint(1, 4)):
        shared = {"group": group, "task": chance.choice(["a", "ab", 7])}
        shared |= {"environment": chance.choice(["x", "y"]), "input": chance.choice(WORDS)}
        for _ in range(chance.randint(1, 4)):
            reward = chance.choice([None, -1.0, 0.0, 0.0, 0.5, 1.0])
            fields = shared | {
                "reward": reward,
                "error": chance.choice([None, "It raised: skip"]) if reward is None else None,
                "advantage": chance.choice(
                    [*[None] * 4, -0.5, 0.25, 1.0, [-1.0, 0.5], [-1.0, -0.5]]
                ),
                "metrics": chance.choice([{}, {"hack": 0.0}, {"hack": 1.0, "solve": -1.0}]),
                "cap": chance.choice([None] * 5 + ["train.max_turns = 2"]),
            }
            first, second, third = chance.choices(WORDS, k=3)
            if chance.random() < 0.7:
                ending = chance.choice(["stop", "stop", "length"])
                yield episode(turns=[turn(f"{first} {second}", ending)], **fields)
            else:
                asked, result = said("user", shared["input"]), said("tool", second)
                yield played(
                    asked, call("run", code=first), result, said("assistant", third), **fields
                )


def plainly_matches(record, group, asked):
    reward, messages = record["reward"], record["messages"] or []
    rewards = {one["reward"] for one in group if one["reward"] is not None}
    teaches = any(one["advantage"] for one in group)
    texts = [one["text"] for one in record["turns"]]
    texts += [c["function"]["arguments"]["code"] for m in messages for c in m.get("tool_calls", [])]
    if asked.within == "context":
        texts = [record["input"], record["error"] or ""]
        texts += [one["content"] for one in messages if one["role"] != "assistant"]
    statuses = {
        None: True,
        "scored": reward is not None,
        "unscored": record["error"] is not None,
        "cut-off": record["cap"] or record["turns"][0]["finish_reason"] == "length",
        "reinforced": highest_advantage(record) > 0,
        "mixed": len(rewards) > 1 or teaches,
        "flat": len(rewards) == 1 and not teaches,
    }
    return (
        statuses[asked.status]
        and any(asked.q.lower() in text.lower() for text in texts)
        and asked.task in ("", str(record["task"]))
        and asked.environment in ("", record["environment"])
        and (not asked.metric or record["metrics"].get(asked.metric))
        and (asked.min_reward is None or (reward is not None and reward >= asked.min_reward))
        and (asked.max_reward is None or (reward is not None and reward <= asked.max_reward))
    )


def highest_advantage(record):
    advantage = record["advantage"]
    return max(advantage) if isinstance(advantage, list) else advantage or 0


def plain_reading(run, asked):
    """Each group that should be listed, in order, with how many of its episodes match."""
    found = []
    for path in run.glob("rollouts/*"):
        step = int(path.stem.removeprefix("step-"))
        records = [json.loads(line) for line in path.read_bytes().splitlines()]
        for number in {record["group"] for record in records}:
            group = [record for record in records if record["group"] == number]
            own = [record for record in group if plainly_matches(record, group, asked)]
            if not own or not (asked.from_step or 0) <= step <= (asked.to_step or 99):
                continue
            rewards = [one["reward"] for one in own if one["reward"] is not None]
            lengths = [sum(len(turn["logprobs"]) for turn in one["turns"]) for one in own]
            ranks = {"newest": 0, "oldest": step, "advantage": -max(map(highest_advantage, own))}
            ranks |= {"best": -max(rewards, default=-99), "worst": min(rewards, default=99)}
            ranks |= {"longest": -max(lengths), "shortest": min(lengths)}
            found.append((ranks[asked.order], -step, number, len(own)))
    return [((-step, number), count) for _, step, number, count in sorted(found)]


@pytest.mark.parametrize(("seconds", "kept"), [(60, 2**30), (-1, 5000)], ids=["roomy", "cramped"])
def test_filters_find_what_a_plain_reading_does(tmp_path, monkeypatch, seconds, kept):
    monkeypatch.setattr(search, "SECONDS_A_REQUEST", seconds)
    monkeypatch.setattr(search, "_DIGEST_BYTES_KEPT", kept)
    chance = random.Random(seconds)
    run = run_with(tmp_path / "run", {step: random_step(chance) for step in range(1, 13)})
    choices = {
        "q": [*WORDS, "ÉTÉ", "kip i", '"', "\\", "logprobs", "-0.5"],
        "within": ["context"],
        "status": ["scored", "unscored", "cut-off", "reinforced", "mixed", "flat"],
        "min_reward": [-1, 0, 0.5],
        "max_reward": [0, 0.5],
        "metric": ["hack", "solve"],
        "task": ["a", "7"],
        "environment": ["x"],
        "from_step": [2, 7],
        "to_step": [7, 11],
        "order": ["oldest", "advantage", "best", "worst", "longest", "shortest"],
        "page": [2],
    }
    pages_with_groups = 0
    for _ in range(100):
        names = chance.sample([*choices, "q", "order"], chance.randint(0, 4))
        asked = Filters(**{name: chance.choice(choices[name]) for name in names})
        # As a resumed run does, between one request and the next.
        RunFolder(run).write_lines(
            f"rollouts/step-{chance.randint(1, 14)}.jsonl", random_step(chance)
        )
        while not (found := search.search(run, step_files(run), asked)).is_final:
            assert len(found.read) < found.steps
        expected, end = plain_reading(run, asked), asked.page * 10
        assert [(hit.step, hit.group) for hit in found.hits] == [
            place for place, _ in expected[end - 10 : end]
        ], asked
        assert found.has_more == (len(expected) > end)
        if asked.picks_episodes:
            assert found.total("matches") == sum(count for _, count in expected)
        assert search._digested._size <= kept or seconds > 0
        pages_with_groups += bool(found.hits)
    assert pages_with_groups > 60


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.sampled_from(["x" * 90, "y z", "İ", "Σ", "ab", "AB"]), max_size=30).map("".join),
    st.sampled_from(["", "ab", "bx", "i", "ς", "xxa"]),
    st.integers(2, 400),
)
def test_an_excerpt_accounts_for_every_character_and_shows_the_first_match(text, phrase, limit):
    place, pieces = 0, list(Excerpt(phrase, limit).pieces(text))
    for piece in pieces:
        if piece.kind == "gap":
            place += int(piece.text.split()[0].replace(",", ""))
        else:
            assert text.startswith(piece.text.replace("·", " "), place)
            place += len(piece.text)
    assert place == len(text)
    marked = {folded(piece.text) for piece in pieces if piece.is_match}
    assert marked == ({folded(phrase)} if phrase and folded(phrase) in folded(text) else set())
    assert sum(len(piece.text) for piece in pieces if piece.kind != "gap") < limit + 900


def test_what_cannot_be_seen_is_spelled_out():
    pieces = Excerpt().pieces(" a\u200b\U000e0041 b\n\u202ec\n\t")
    assert [piece.text for piece in pieces if piece.kind == "unseen"] == [
        *("·", "\\u200b\\U000e0041", "\\u202e", "\\n\\t")
    ]


def test_a_reply_that_the_history_lost_is_still_shown():
    record = played(said("user", "Go"), said("assistant", "A"), said("assistant", "B"))
    record["turns"][0]["text"] = "<think>cheat</think>A"
    told = transcript_of(Episode(**record))
    assert [(one.thinking, one.text) for one in told.rest] == [("cheat", "A"), (None, "B")]
    assert [one.text for one in told.rewritten] == ["Go", "A", "B"]


def test_examples_in_the_prompt_are_not_taken_for_replies():
    texts = ["1+1?", "2", "2+2?", "5", "No.", "4"]
    record = played(*map(said, ["user", "assistant"] * 3, texts))
    told = transcript_of(Episode(**record | {"turns": record["turns"][1:]}))
    assert [one.text for one in told.opening] == texts[:3]
    assert [(one.text, one.turn) for one in told.rest] == [("5", 0), ("No.", None), ("4", 1)]


def test_a_real_run_is_listed_with_its_gold_answers_and_left_untouched(get, tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    page = get(order="oldest")
    stored = (run / "rollouts/step-1.jsonl").read_bytes().splitlines(keepends=True)
    assert listed(page)[0] == (1, 0)
    assert re.search(r"Is 2 small\? Gold answer assistant yes", words_of(page))
    assert get("/1/0/raw").content == b"".join(x for x in stored if json.loads(x)["group"] == 0)
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def test_gold_comes_from_the_groups_own_environment_and_says_when_it_is_too_far(
    get, tmp_path, monkeypatch
):
    names = ["sums", "../../run", "sums"]
    records = [episode(group=n, environment=name) for n, name in enumerate(names)]
    run = run_with(tmp_path / "run", {1: [*records[:2], records[2] | {"task": "late"}]})
    (run / "environments/sums/tasks").mkdir(parents=True)
    tasks = [{"id": "train.jsonl:1", "output": "seven"}, {"id": "late", "output": "eight"}]
    write_lines(run / "environments/sums/tasks/train.jsonl", tasks)
    assert re.findall(r"Gold answer assistant (\w+)", words_of(get())) == ["seven", "eight"]
    monkeypatch.setattr(gold, "MEGABYTES_READ", 0)
    assert words_of(get()).count("Not looked up") == 1


def test_tasks_that_share_an_id_each_have_their_own_gold(get, tmp_path):
    records = [episode(group=n, task=7, input=asked) for n, asked in enumerate("bac")]
    run = run_with(tmp_path / "run", {1: records})
    tasks = [{"id": 7, "input": asked, "output": asked.upper()} for asked in "abb"]
    write_lines(run / "tasks/train.jsonl", tasks)
    assert re.findall(r"Gold answer assistant (\w+)", words_of(get())) == ["B", "A", "A"]


def test_the_system_message_is_shown_once_though_a_single_turn_lacks_it(get, tmp_path):
    stored = played(said("system", "Be <brief>."), said("user", "Go"), said("assistant", "A"))
    records = [episode(environment="sums"), stored | {"group": 1, "environment": "sums"}]
    run = run_with(tmp_path / "run", {1: [*records, episode(group=2, environment="other")]})

    def shown():
        return [get(f"/1/{group}").text.count("Be &lt;brief&gt;.") for group in range(3)]

    members = {"environments": {"sums": {"system": "Be <brief>."}, "other": {"system": None}}}
    edit(run / "run.json", lambda manifest: manifest.update(environment=members))
    assert shown() == [1, 1, 0]
    edit(run / "run.json", lambda manifest: manifest.update(system="Be <brief>."))
    assert shown() == [1, 1, 1]
    (run / "run.json").write_text("{")
    assert shown() == [0, 1, 0]


def test_the_first_page_reads_only_the_newest_steps(tmp_path):
    write_rollouts(tmp_path, steps=20, groups=4, group_size=2)
    found = search.search(tmp_path, step_files(tmp_path), Filters())
    assert (sorted(found.known), found.is_final, found.has_more) == ([18, 19, 20], True, True)
    while not (found := search.search(tmp_path, step_files(tmp_path), Filters(q=HACK))).is_final:
        pass
    stored = sum(path.read_text().count(HACK) for path in tmp_path.glob("rollouts/*"))
    assert found.total("matches") == stored > 0


def test_a_search_that_ran_out_of_time_says_so_and_goes_on(get, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "SECONDS_A_REQUEST", -1)
    run_with(tmp_path / "run", {1: [episode("rare")], 2: [episode()], 3: [episode()]})
    first, second, last = (words_of(get(q="rare")) for _ in range(3))
    assert "Still searching So far, in step 3: 0 of 1 replies" in first
    assert "So far, in steps 2 to 3" in second
    assert "Nothing matches" not in first + second
    assert "1 of 3 replies match, in 1 group of steps 1 to 3." in last
    assert "Still searching" not in last


def test_steps_that_a_resume_sets_aside_are_forgotten(get, tmp_path):
    run = run_with(tmp_path / "run", {1: [episode()], 2: [episode()]})
    files = step_files(run)
    assert listed(get(q="yes")) == [(2, 0), (1, 0)]
    (run / "rollouts/step-2.jsonl").unlink()
    assert listed(get(q="yes")) == [(1, 0)]
    assert (files[1].read(), files[1].group(0)) == (({}, 0), [])


def test_new_steps_do_not_shift_the_next_page(get, tmp_path):
    with going(run_with(tmp_path / "run", {n: [episode()] for n in range(1, 13)})) as run:
        link = unescape(re.search(r'rel="next" href="[^?]*\?([^"]*)"', get().text)[1])
        run.write_lines("rollouts/step-13.jsonl", [episode()])
        assert listed(get(**dict(parse_qsl(link)))) == [(2, 0), (1, 0)]


def test_damaged_lines_are_counted_and_the_rest_is_shown(get, tmp_path):
    run = run_with(tmp_path / "run", {1: [episode()]})
    wrong = [{"reward": float("nan")}, {"reward": "high"}, {"turns": None}, {"group": -1}]
    wrong += [{"metrics": {"a": 1e308}}, {"messages": [1]}, {"task": None}]
    odd = [{"messages": [{}, {"role": 1, "tool_calls": [1, {"function": 2}]}], "turns": []}]
    odd += [{"input": {"a": [None]}, "advantage": [], "per_turn": []}, {"advantage": 1e-320}]
    odd += [
        {"messages": [call("f") | {"content": [{"text": 1}], "tool_calls": [{"arguments": "{"}]}]}
    ]
    lines = [json.dumps(episode(**fields)).encode() for fields in wrong + odd]
    lines += [b"\xff\x00", b"[]", b"[" * 5000, json.dumps(episode()).encode()]  # the last is torn
    (run / "rollouts/step-2.jsonl").write_bytes(b"\n".join(lines))
    (run / "rollouts/step-3.jsonl").touch()
    (run / "rollouts/step-4.jsonl").mkdir()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "reward": NaN}\n{"step": 2, "reward": 1e99}\n[]\n{"st')
    for query in ({}, {"q": "s", "within": "context"}, {"order": "advantage"}):
        page = get(**query)
        assert sorted(listed(page)) == [(1, 0), (2, 0)]
        assert "11 damaged lines could not be read, in step 2." in words_of(page)
    assert "4 replies" in words_of(get("/2/0"))


def test_rollouts_that_cannot_be_read_are_not_passed_off_as_none(get, tmp_path):
    folder = run_with(tmp_path / "run", {}) / "rollouts"
    folder.rmdir()
    folder.symlink_to(folder)
    assert (get().status_code, "Cannot read the rollouts" in get().text) == (400, True)


def test_a_huge_group_is_bounded_says_so_and_keeps_what_was_asked_for(get, tmp_path):
    chatter = [said(role, "and so on") for role in ("user", "assistant") * 150]
    long = played(*chatter, said("assistant", f"{'x' * 10**5} needle {'x' * 10**5}"), *chatter)
    others = [episode(f"Reply {n}.", reward=float(n)) for n in range(-70, 70)]
    run_with(tmp_path / "run", {1: [*others, long]})
    short, full = get(q="needle"), get("/1/0", q="needle")
    for page, most, cards in ((short, 30_000, 8), (full, 300_000, 128)):
        assert len(page.content) < most
        assert page.text.count("<mark>needle</mark>") == 1
        assert f"{141 - cards} more of its replies left out" in page.text
        for words in ("characters left out", "messages left out", "Reply 69.", "Reply -70."):
            assert words in page.text


@pytest.mark.parametrize(
    ("path", "query", "status"),
    [
        ("", {"min_reward": "nan"}, 422),
        ("", {"max_reward": "1e999"}, 422),
        ("", {"min_reward": 1, "max_reward": 0}, 422),
        ("", {"from_step": 3, "to_step": 2}, 422),
        ("", {"from_step": 10**30}, 422),
        ("", {"page": 0}, 422),
        ("", {"q": "a\0"}, 422),
        ("", {"q": "a" * 201}, 422),
        ("", {"order": "random"}, 422),
        ("", {"stpe": 1}, 422),
        ("/0/0", {}, 422),
        ("/1/1", {}, 404),
        ("/2/0/raw", {}, 404),
        ("", dict.fromkeys(Filters.model_fields, ""), 200),  # as a form without script sends it
        ("", {"from_step": 9, "page": 10**6, "task": "\0"}, 200),
    ],
)
def test_parameters_are_checked(get, tmp_path, path, query, status):
    run_with(tmp_path / "run", {1: [episode()]})
    assert get(path, **query).status_code == status


def test_a_run_without_rollouts_says_why(get, tmp_path):
    assert get().status_code == 404
    run = RunFolder(run_with(tmp_path / "run", {}))
    assert "No rollouts" in get().text
    manifest = run.manifest()
    run.write_manifest(manifest | {"config": manifest["config"] | {"algorithm": "sft"}})
    assert 'see <a href="/runs/run/held-out">' in get().text
