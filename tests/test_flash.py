"""Flash folders and configs, run against the real freesolo SDK."""

import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from playing import Played

import burnish
from burnish.config.source import ConfigSource
from burnish.envs.params import UnknownParam
from burnish.errors import InputError, Unscored

FIXTURES = Path(__file__).parent / "fixtures"
HEADER = """
from freesolo.environments import *
from freesolo.datasets.records import load_records, load_task_examples

SEEN = []

class Single(EnvironmentSingleTurn):
    seen = SEEN
    def build_prompt_messages(self, example, prompt_text):
        return [{"role": "user", "content": example.input}]
    def score_response(self, example, text):
        SEEN.append(text)
        return RewardResult(float(text == example.output))

class Multi(EnvironmentMultiTurn):
    seen = SEEN
    def start_episode(self, example, prompt_text):
        return [{"role": "user", "content": example.input}]
    def max_episode_turns(self, example):
        return 2
    def step_episode(self, example, messages, said):
        SEEN.append((messages, said))
        more = ({"role": "user", "content": "More."},)
        return EnvironmentStepResult(False, more, metadata={"said": said})
    def score_episode(self, example, episode):
        SEEN.append(episode)
        return RewardResult(1.0)

def load_environment(**kwargs):
    return Env()

class Env(Single): ...
"""


def rows(*names):
    return "".join(json.dumps({"input": name, "output": name.upper()}) + "\n" for name in names)


@pytest.fixture
def flash(tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/train.jsonl").write_text(rows("a", "b", "c"))
    (tmp_path / "dataset/dev.jsonl").write_text(rows("x", "y"))

    def make(code="", **params):
        (tmp_path / "environment.py").write_text(HEADER + textwrap.dedent(code))
        return Played(tmp_path, **params)

    return make


@pytest.fixture
def capitals(tmp_path):
    return Path(shutil.copytree(FIXTURES / "flash_capitals", tmp_path / "capitals"))


def seen(played):
    return played.environment.hooks.sdk.seen


def inputs(tasks):
    return [task.input for task in tasks]


def test_a_single_turn_folder(capitals):
    played = Played(capitals)
    tasks = {task.input: task for task in played.train + played.dev}
    assert len(tasks) == 12 and "Bolivia" not in tasks
    assert played.dev and not set(inputs(played.dev)) & set(inputs(played.train))
    assert tasks["Peru"].output == "Lima" and not played.contents.warnings
    reward = played.play("Lima", task=tasks["Peru"])
    assert reward == burnish.Reward(1.02, {"right": 1.0, "brevity": 0.2})
    assert played.prompts == [
        [("system", "Answer with the city alone."), ("user", "Capital of Peru?")]
    ]


def test_a_multi_turn_folder_keeps_each_episode_apart():
    played = Played(FIXTURES / "flash_ladder")
    assert played.dev, "every row opens alike, and some are still held out"
    task = next(task for task in played.train if task.output in "456")
    for _ in range(2):
        reward = played.play("1", "99", task.output, task=task)
        assert reward.per_turn == [-0.01, -0.02, 1.0]
    assert [text for _, text in played.prompts[-1][1:]] == ["1", "Higher.", "99", "Lower."]


@pytest.mark.parametrize(("own", "used"), [("Own.", "Own."), (" ", "Rules.")])
def test_the_contract_fills_only_a_blank_system_message(flash, tmp_path, own, used):
    (tmp_path / "TRAINING_CONTRACT.md").write_text("Rules.\n")
    played = flash(f"""
        class Env(Multi):
            def start_episode(self, example, text):
                return [{{"role": "system", "content": {own!r}}}, dict(role="user", content=text)]
    """)
    played.play("a")
    assert played.prompts[0] == [("system", used), ("user", "Rules.\n")]


def test_paths_are_passed_only_to_a_factory_that_takes_them(flash, tmp_path):
    played = flash("""
        def load_environment(contract_path, dataset_path):
            SEEN.extend([contract_path, dataset_path])
            return Env()
    """)
    assert seen(played) == [f"{tmp_path}/TRAINING_CONTRACT.md", f"{tmp_path}/dataset/train.jsonl"]
    assert inputs(flash("def load_environment(): return Env()").train) == ["a", "b", "c"]


def test_a_factory_that_imports_the_sdk_only_when_called(tmp_path):
    (tmp_path / "late.py").write_text(HEADER)
    (tmp_path / "train.jsonl").write_text(rows("a"))
    (tmp_path / "environment.py").write_text(
        "def load_environment(dataset_path=None):\n    import late\n    return late.Env()"
    )
    assert Played(tmp_path).play("A").score == 1


@pytest.mark.parametrize(
    ("attribute", "params", "expected"),
    [
        ("pass", {}, ["a", "b", "c"]),
        ("dataset = [{'input': 'own'}]", {}, ["own"]),
        ("examples = load_task_examples([{'input': 'own'}])", {}, ["own"]),
        ("dataset = [{'input': 'own'}]", {"dataset_path": "dataset/train.jsonl"}, ["own"]),
        ("dataset = [{'input': 'own'}]", {"dataset_path": "dataset/hard.jsonl"}, ["h"]),
        ("dataset = [{'input': 'own'}]", {"split": "hard"}, ["h"]),
        ("dataset = [{'input': 'own'}]", {"records": [{"input": {"n": 1}}]}, ['{\n  "n": 1\n}']),
    ],
)
def test_which_rows_are_trained_on(flash, tmp_path, attribute, params, expected):
    (tmp_path / "dataset/hard.jsonl").write_text(rows("h"))
    played = flash(f"class Env(Single): {attribute}", **params)
    assert (inputs(played.train), inputs(played.dev)) == (expected, ["x", "y"])
    assert not played.contents.warnings


def test_the_dev_file_is_not_both_trained_on_and_held_out(flash):
    played = flash(split="dev")
    assert sorted(inputs(played.train + played.dev)) == ["x", "y"]


def test_dev_rows_pass_through_the_factory_without_disturbing_the_training_ones(flash):
    played = flash("""
        ANSWERS = {}
        class Env(Single):
            def score_response(self, example, text):
                return RewardResult(float(text == ANSWERS[example.id]))
        def load_environment(dataset_path):
            examples = load_task_examples(dataset_path)
            ANSWERS.update({example.id: example.output for example in examples})
            Env.dataset = [{"input": example.input + "?"} for example in examples]
            return Env()
    """)
    assert (inputs(played.train), inputs(played.dev)) == (["a?", "b?", "c?"], ["x?", "y?"])
    assert played.play("A").score == played.play("X", task=played.dev[0]).score == 1


@pytest.mark.parametrize(
    ("code", "params", "cause"),
    [
        ("class Env(Single): dataset = []", {}, "dataset is empty"),
        ("class Env(Single): dataset = [{'question': 'q'}]", {}, "(?s)no input.*row 1"),
        ("", {"split": "hard"}, "no dataset/hard.jsonl"),
        ("", {"dataset_path": "dataset/trian.jsonl"}, "Did you mean 'train.jsonl'"),
        ("", {"contract_path": "RULES.md"}, "no file at"),
        ("", {"records": "train.jsonl"}, "not a list of rows"),
    ],
)
def test_rows_that_cannot_be_found(flash, code, params, cause):
    with pytest.raises(InputError, match=cause):
        flash(code, **params)


@pytest.mark.parametrize("bad", ['{"input": ', '{"output": "no input"}'])
def test_a_bad_row_is_named_by_its_line(flash, tmp_path, bad):
    (tmp_path / "dataset/train.jsonl").write_text(rows("a") + f"\n{bad}\n")
    with pytest.raises(InputError) as caught:
        flash()
    assert caught.value.where.endswith("train.jsonl:3")


def test_a_misspelled_param_is_not_dropped_as_flash_would(flash):
    with pytest.raises(UnknownParam, match="Did you mean 'level'"):
        flash("def load_environment(level=1): return Env()", levle=2)
    with pytest.raises(UnknownParam, match="Did you mean 'dataset_path'"):
        flash(datset_path="dataset/dev.jsonl")


def test_gold_comes_from_sft_completion(flash):
    transcript = [
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {}}]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "One."},
    ]
    records = [{"input": "a", "output": {"messages": transcript}}, {"input": "b"}]
    assert [task.output for task in flash(records=records).train] == [transcript, None]
    played = flash("""
        class Env(Single):
            def sft_completion(self, example):
                assert example.input != "b", "no gold"
                return [{"role": "assistant", "content": f"<{example.output}>"}]
    """)
    assert [task.output for task in played.train] == ["<A>", None, "<C>"]
    assert "sft_completion raised AssertionError: no gold" in played.contents.warnings[0]


def test_scorers_get_the_answer_with_the_reasoning_attached(flash):
    played = flash()
    assert played.play("<think>hm</think>A").score == 1
    (text,) = seen(played)
    assert (text, text.completion, text.thinking, text.raw) == (
        "A",
        "A",
        "hm",
        "<think>hm</think>A",
    )


def test_normalising_and_plural_scorers(flash):
    normalising = "class Env(Single): normalize_response_text = lambda _, e, text: text.upper()"
    assert flash(normalising).play("a").score == 1
    for base, hook in (("Single", "score_responses"), ("Multi", "score_episodes")):
        played = flash(
            f"class Env({base}): {hook} = lambda _, e, all: [RewardResult(7)] * len(all)"
        )
        assert played.play("a", "b").score == 7


@pytest.mark.parametrize(
    ("result", "reason"),
    [("RewardResult(0.0, error='judge down')", "judge down"), ("0.5", "not one RewardResult")],
)
def test_an_error_is_never_a_zero(flash, result, reason):
    with pytest.raises(Unscored, match=reason):
        flash(f"class Env(Single): score_response = lambda *_: {result}").play("a")


def test_metrics_with_one_name_are_all_kept(flash):
    metrics = "[RewardMetric('m', 1), RewardMetric('m', 2), RewardMetric('note', value='x')]"
    code = f"class Env(Single): score_response = lambda *_: RewardResult(0, metrics={metrics})"
    assert flash(code).play("a").metrics == {"m": 1, "m_2": 2}


def test_the_last_turn_is_stepped_and_the_episode_is_whole(flash):
    played = flash("class Env(Multi): ...")
    played.play("one", "<think>hm</think>two", "never asked for")
    _, (messages, said), episode = seen(played)
    assert said == messages[-1]["content"] == episode.response_text.raw == "<think>hm</think>two"
    assert episode.response_text == "two" and len(played.prompts) == 2
    assert [turn.content for turn in episode.turns] == ["one", "More.", said, "More."]
    assert len(episode.messages) == 5
    assert episode.metadata == {"steps": [{"said": "one"}, {"said": said}]}


@pytest.mark.parametrize(
    ("step", "turns", "scored"),
    [
        ("True, MORE", 1, "one"),
        ("False, ()", 1, "one"),
        ("True, (), ''", 1, ""),
        ("False, MORE, 'mine' if said == 'one' else None", 2, "two"),
    ],
)
def test_when_an_episode_stops_and_what_is_scored(flash, step, turns, scored):
    played = flash(f"""
        MORE = [{{"role": "user", "content": "More."}}]
        class Env(Multi):
            def step_episode(self, example, messages, said):
                return EnvironmentStepResult({step})
    """)
    played.play("one", "two")
    assert (len(played.prompts), seen(played)[-1].response_text) == (turns, scored)


def test_a_turn_past_the_limits_is_not_stepped(flash):
    played = flash("class Env(Multi): ...")
    played.play("one")
    _, episode = seen(played)
    assert episode.response_text == "one"


def test_a_hook_may_run_its_own_event_loop(flash):
    played = flash("""
        import asyncio
        class Env(Single):
            max_score_concurrency = 1
            def score_response(self, example, text):
                return RewardResult(asyncio.run(asyncio.sleep(0, 3.0)))
    """)
    assert played.play("a").score == 3


def test_a_missing_sdk_names_the_extra(capitals, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "freesolo"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if "site-packages" not in path])
    with pytest.raises(InputError, match=r"pip install 'burnish\[flash\]'"):
        Played(capitals)


def test_a_config_runs_with_a_note_on_each_service_key(capitals):
    source = ConfigSource.read(capitals / "configs/rl.toml", {})
    config = source.load()
    assert (config.environment.id, config.thinking, config.train.max_examples) == (
        "..",
        False,
        None,
    )
    starts = [note.split()[0] for note in source.notes()]
    assert starts == ["project", "[gpu]", "environment.id"]


@pytest.mark.parametrize(
    ("id_", "used"),
    [
        ("", "."),
        ("github:OWNER/REPO@REF:environment.py", "."),
        ("acme/geography/capitals", "."),
        ("github:acme/capitals@main:environment.py", None),
        ("dataset/old/trian.jsonl", None),
    ],
)
def test_the_folder_stands_in_only_for_ids_that_name_nothing_here(capitals, id_, used):
    config = capitals / "sft.toml"
    config.write_text(f'model = "m"\nalgorithm = "sft"\n[environment]\nid = "{id_}"')
    source = ConfigSource.read(config, {})
    assert source.load().environment.id == (used or id_)
    assert bool(source.notes()) == bool(used)


def test_a_published_id_without_the_folder(capitals):
    (capitals / "environment.py").unlink()
    with pytest.raises(InputError, match="cannot read Flash's hub"):
        ConfigSource.read(capitals / "configs/rl.toml", {}).load()


def test_a_zero_limit_means_no_limit_only_in_a_flash_config():
    config = {"model": "m", "algorithm": "sft", "environment": {"id": "data"}}
    with pytest.raises(InputError, match="max_steps cannot be 0"):
        ConfigSource.read(config, {"train.max_steps": 0}).load()


def test_a_config_and_its_folder_train(project, capitals, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    config = capitals / "configs/rl.toml"
    verdict = burnish.train(config, overrides={"model": project.model}, quiet=True)
    assert verdict.n == len(Played(capitals).dev)
    steps = project.lines(run="rl")
    assert len(steps) == 3 and all(step["metrics"]["brevity"] > 0 for step in steps)
    assert list(project.folder.glob("runs/rl/**/*.wandb"))


def test_a_multi_turn_folder_trains_on_its_per_turn_rewards(project):
    project.configure("grpo", 'max_steps = 2\ngroup_size = 4\ncredit_assignment = "per_turn"')
    overrides = {"environment.id": FIXTURES / "flash_ladder"}
    burnish.train(project.config, overrides=overrides, quiet=True)
    assert all(step["grad_norm"] > 0 for step in project.lines())


def adopted(train, algorithm="opd", **top):
    settings = {"model": "m", "algorithm": algorithm, "environment": {"id": "data"}, **top}
    source = ConfigSource.read(settings | {"train": train}, {})
    return source.load().train, " ".join(source.notes())


def test_flashs_scale_of_the_distillation_loss_is_not_taken_for_an_anchor():
    opd = {"teacher_model": "big", "kl_penalty_coef": 0.5}
    train, notes = adopted(opd, "OPD", project="p")
    assert train.kl_penalty_coef == 0 and "kl_penalty_coef scales" in notes
    assert adopted(opd)[0].kl_penalty_coef == 0.5
    assert adopted({"kl_penalty_coef": 0.5}, "grpo", project="p")[0].kl_penalty_coef == 0.5


def test_flashs_forms_of_adapters_stops_and_teachers():
    for given, read in (("warm/final", "warm"), ("warm/step-3", "warm/step-3")):
        train, notes = adopted({"init_from_adapter": given}, "grpo", project="p")
        assert train.init_from_adapter == read and ("'warm'" in notes) == (given != read)
    for given in ("END", ["", "END"]):
        assert adopted({"stop_sequences": given}, "grpo", project="p")[0].stop_sequences == ["END"]
    assert adopted({"structured_outputs": "none"}, "grpo")[0].structured_outputs is None
    with pytest.raises(InputError, match="a teacher on Flash's service"):
        adopted({"teacher_model": "glm-5.3"}, project="p")
