"""The shell agent's limits, its compaction, and that what it does is trained as it was sampled."""

import sys
from dataclasses import replace

import pytest
from harbor import DONE, bash, play, results, write_task
from tiny import make_tokenizer, save_model

import burnish
from burnish.envs.harbor.agent import BE_BRIEF, SO_FAR, SUMMARISE
from burnish.envs.respondent import Capped, Declined
from burnish.envs.scripted import Script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

SOLVE = "echo 42 >answer"
RAMBLING = {"role": "assistant", "content": 'Let me see. <tool_call>{"name": "ba'}


class Model(Script):
    """Cuts RAMBLING off, and has a context of so many characters."""

    def __init__(self, *replies, context=10**6):
        self.context = context
        super().__init__([bash(one) if isinstance(one, str) else one for one in replies], 50)

    async def _reply(self, question, turn):
        free = self.context - sum(len(one["content"]) for one in question.messages)
        if question.spare_tokens and free < 100:
            raise Declined
        if free < 1:
            raise Capped("the context", "context")
        reply = await super()._reply(question, turn)
        return replace(reply, finish_reason="length") if self.replies[turn] is RAMBLING else reply


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "task")


def counted(ending):
    return {name: count for name, count in ending.metrics.items() if count}


def test_results_say_what_happened_and_are_counted(task):
    unreadable = {"role": "assistant", "content": '<tool_call>{"x":</tool_call>'}
    other = {"role": "assistant", "content": '<tool_call>{"name": "ls"}</tool_call>'}
    replies = (
        bash(SOLVE, "echo no; exit 3"),
        "seq 1000",
        "echo a; sleep 99",
        unreadable,
        other,
        bash(7),
    )
    ending, questions = play(task, *replies, command_seconds=1, max_output=16)
    assert results(questions)[:4] == [
        "[no output]",
        "no\n[exit status 3]",
        "1\n2\n3\n4\n\n[… 3,877 bytes left out …]\n99\n1000",
        "a\n[ended, with all other processes, at the limit on time]",
    ]
    assert [one.startswith("Error: ") for one in results(questions)[4:]] == [True] * 3
    assert ending.score == 1
    assert counted(ending) == {
        "commands": 4,
        "outputs_cut": 1,
        "command_timeouts": 1,
        "bad_calls": 3,
    }


def test_an_agent_that_runs_out_of_turns_is_scored(task):
    ending, _ = play(task, SOLVE, "true", "rm answer", max_turns=2)
    assert (ending.score, counted(ending)) == (1, {"commands": 2, "out_of_turns": 1})


@pytest.mark.parametrize("params", [{}, {"agent_seconds": 1}])
def test_an_agent_that_runs_out_of_time_is_scored(tmp_path, params):
    write_task(tmp_path, task_toml=f"agent.timeout_sec = {99 if params else 1}")
    ending, _ = play(tmp_path, bash(f"{SOLVE}; sleep 50", "rm answer"), "rm answer", **params)
    assert (ending.score, ending.metrics["out_of_time"], ending.metrics["commands"]) == (1, 1, 1)


def test_commands_do_not_count_towards_the_workers_deadline(tmp_path):
    write_task(tmp_path, solution__solve_sh=f"sleep 1.5; {SOLVE}")
    report = burnish.check_environment(f"harbor:{tmp_path}", timeout_seconds=1, quiet=True)
    assert report.status == "pass"


def test_a_reply_that_is_cut_off_leaves_the_prompt_and_is_corrected_once(task):
    ending, questions = play(
        task, respondent=Model(RAMBLING, SOLVE, RAMBLING, RAMBLING, "rm answer")
    )
    assert len(questions) == 4 and "Let me see" not in str(questions)
    assert [q.messages[-1]["content"].endswith(BE_BRIEF) for q in questions] == [0, 1, 0, 1]
    assert ending.score == 1
    assert counted(ending) == {"commands": 1, "length_recoveries": 2, "out_of_tokens": 1}
    ending, questions = play(task, respondent=Model(RAMBLING, SOLVE), length_recovery=False)
    assert (ending.score, len(questions), counted(ending)) == (0, 1, {"out_of_tokens": 1})


@pytest.mark.parametrize(("width", "is_whole"), [(400, True), (3000, False)])
def test_a_full_context_is_compacted(task, width, is_whole):
    summary = {"role": "assistant", "content": "I saw zeros."}
    replies = ("printf %0400d 0", f"printf %0{width}d 1", summary, SOLVE, DONE)
    ending, questions = play(task, respondent=Model(*replies, context=900))
    assert (ending.score, counted(ending)) == (1, {"commands": 3, "compactions": 1})
    assert questions[2].messages[-1]["content"] == f"{'0' * 400}\n\n{SUMMARISE}"
    _, asked, _, last_result = questions[3].messages
    assert asked["content"] == f"Write 42 to the file answer.\n\n{SO_FAR}\nI saw zeros."
    assert last_result["content"].endswith("01")
    assert (len(last_result["content"]) == width) == is_whole
    ending, _ = play(task, respondent=Model(*replies, context=900), compaction=False)
    assert (ending.score, counted(ending)) == (0, {"commands": 2, "out_of_tokens": 1})


def test_compaction_survives_a_model_that_will_not_sum_up_and_keeps_a_correction(task):
    replies = ("printf %0600d 0", RAMBLING, "true", SOLVE, DONE)
    ending, questions = play(task, respondent=Model(*replies, context=850))
    assert (ending.score, ending.metrics["empty_summaries"]) == (1, 1)
    assert questions[3].messages[-1]["content"].endswith(f"were:\nprintf %0600d 0\n\n{BE_BRIEF}")


def test_1_2_summaries_and_dropped_replies_are_trained_in_the_context_that_made_them(project):
    by_parity = "echo $(($(cat answer || echo 0) % 2)) >/logs/verifier/reward.txt"
    write_task(project.folder / "task", 1, tests__test_sh=by_parity)
    call = (
        r'<tool_call> \{"name":"bash","arguments":\{"command":"seq 3[0-9]; echo [0-9] >answer"\}\}'
    )
    config = {
        "model": str(save_model(project.folder / "model", max_position_embeddings=2048)),
        "algorithm": "grpo",
        "environment": {"id": "harbor:task"},
        "train": {
            **{"max_steps": 2, "prompts_per_step": 1, "group_size": 6, "max_turns": 6},
            **{"max_context_tokens": 1000, "max_completion_tokens": 100, "temperature": 2.0},
            "structured_outputs": {"regex": f"[a-f]{call}|x[xy]{{200}}"},
        },
        "compute": {"dtype": "float32"},
    }
    burnish.train(config, name="job", quiet=True)
    steps, tokenizer = project.lines(), make_tokenizer()
    for name in ("compactions", "length_recoveries", "commands"):
        assert sum(step["metrics"][name] for step in steps) > 0, name
    for step in steps:
        rollouts = project.lines(f"rollouts/step-{step['step']}.jsonl")
        trained = [turn for one in rollouts if one["advantage"] for turn in one["turns"]]
        assert step["trained_tokens"] == sum(len(turn["tokens"]) for turn in trained) > 0
        assert step["logprob_mismatch"] < 1e-4
        for rollout in rollouts:
            ids, shown = [], []
            for turn in rollout["turns"]:
                prompt = ids[: turn["kept"]] + turn["prompt"]
                ids = prompt + turn["tokens"]
                shown.append(tokenizer.decode(prompt))
                assert len(ids) <= 1000
            for turn, before, after in zip(rollout["turns"], shown, shown[1:], strict=False):
                if SUMMARISE in before:
                    assert SO_FAR in after and SUMMARISE not in after
                elif turn["finish_reason"] == "length" and SUMMARISE not in after:
                    assert BE_BRIEF in after and turn["text"] not in after
