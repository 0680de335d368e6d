"""On-policy distillation: its two losses, its teachers, and whole runs."""

import asyncio
import json
import random
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from faults import differences
from objectives import assert_same_gradient, configured, learner_for
from served import served
from test_controls import stop_after
from test_train import LEARNS, LOWERCASE_SHARE, train, weights
from tiny import (
    BOS,
    CHATML,
    END,
    OTHER_END,
    Loaded,
    assert_close,
    example,
    make_tokenizer,
    reference_logits,
    reference_logprobs,
    sample_all,
    save_model,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import burnish
from burnish.envs.episode import Question
from burnish.envs.host import LocalHost
from burnish.learner.reader import Reader
from burnish.learner.teacher import ForeignTeacher, WholeTeacher
from burnish.learner.vocabulary import _divergence
from burnish.sampler.engine import LocalSampler
from burnish.sampler.protocol import Request
from burnish.teaching.alignment import divergences
from burnish.teaching.grading import Grader
from burnish.teaching.translation import Translator
from burnish.templates.chat import ChatTemplate
from burnish.templates.choosing import BUILT_IN
from burnish.training.rollouts import Player, play
from burnish.training.teacher import scoring
from burnish.types import Grade, Sample, Sampling, Task, Turn

OTHER_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|other_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ASKED = Question([{"role": "user", "content": "hi"}], [])
OPD = "max_steps = 4\nlearning_rate = 0.01\n"


def other_tokenizer():
    """Other merges and other ids than the student's, and a template that spaces its replies."""
    merges = [("e", "s"), ("Ġ", "y"), ("Ã", "©"), ("b", "n")]
    pieces = ["</s>", *(a + b for a, b in merges), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=BUILT_IN["plain"]
    )


def save_teacher(folder, tokenizer=None, **changes):
    save_model(folder, "qwen3", hidden_size=48, **changes)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


class TwoTurns:
    async def run(self, task, policy):
        messages = [{"role": "user", "content": task.input}]
        first = await policy(messages, tools=[{"name": "f"}])
        more = [first.message, {"role": "tool", "content": "7"}]
        return len((await policy(messages + more, tools=[{"name": "f"}])).text)


def graded_group(student, adapter, grader, temperature):
    sampling = Sampling(temperature, 6, 0, tuple(range(1, 40)))
    player = Player(
        LocalSampler(student.model, student.compute()), student.template, 2000, sampling
    )
    player = replace(player, adapter=adapter, context=student.shape.max_context)
    (group,) = asyncio.run(play(LocalHost(TwoTurns()), player, [Task("1", "hello")], 4, seed=2))
    assert {turn.sample.finish_reason for one in group for turn in one.turns} == {"stop", "length"}
    return asyncio.run(grader.grade(group, scoring(Reader(student.model, 4096), adapter)))


def teachers_prompt(tokenizer, turn, system):
    """Tools are described in the system message, by code that has its own tests."""
    messages = [{"role": "system", "content": system}, *turn.question.messages]
    return ChatTemplate(tokenizer).prompt(messages, turn.question.tools).ids


@pytest.mark.parametrize(("ours", "theirs"), [(264, 264), (264, 280), (300, 264)])
@pytest.mark.parametrize(("reward_weight", "share"), [(0, 0.5), (0.5, 0.2)])
def test_3_the_whole_distribution_with_other_padding_template_and_prompt(
    tmp_path, ours, theirs, reward_weight, share
):
    long = {"max_position_embeddings": 2000}
    student = Loaded.of(save_model(tmp_path / "student", vocab_size=ours, **long))
    tokenizer = make_tokenizer(OTHER_TEMPLATE)
    teacher = Loaded.of(save_teacher(tmp_path / "teacher", tokenizer, vocab_size=theirs, **long))
    translator, adapter = Translator(student.template, teacher.template, "Hint."), student.adapter()
    assert translator.same_tokens and translator.end_ids == (END, OTHER_END)
    group = graded_group(student, adapter, Grader(translator, 2000, None), 0.7)

    peft, plain_teacher, losses = student.reference(adapter, tmp_path), teacher.reference(), []
    mean = sum(one.reward.score for one in group) / len(group)
    for one in group:
        for turn in one.turns:
            prompt, reply = teachers_prompt(tokenizer, turn, "Hint."), turn.sample.tokens
            readable = tuple(token if token < theirs else 0 for token in reply)
            taught = reference_logits(plain_teacher, prompt + readable)[len(prompt) - 1 : -1]
            taught = taught.detach().clone()
            taught[:, [END, OTHER_END]] = taught[:, [OTHER_END, END]]
            floor = taught.min(1, keepdim=True).values.expand(-1, max(ours - theirs, 0))
            log_q = (torch.cat([taught, floor], 1)[:, :ours] / 0.7).log_softmax(-1)
            logits = reference_logits(peft, turn.ids)[len(turn.prompt) - 1 : -1]
            log_p = (logits / 0.7).log_softmax(-1)
            gain = reward_weight * (one.reward.score - mean) * reference_logprobs(peft, turn)
            both = (1 - share) * log_p.exp() * (log_p - log_q) + share * log_q.exp() * (
                log_q - log_p
            )
            losses.append(both.sum(-1) - gain)
    expected = torch.cat(losses).mean()
    expected.backward()

    algorithm, settings = configured("opd", whole=True, reward_weight=reward_weight)
    whole = WholeTeacher(teacher.model, None, translator.end_ids, not reward_weight, share)
    for budget in (4096, 1):
        learner = learner_for(student, adapter, settings, teacher=whole, budget=budget)
        found = learner.backward(algorithm.examples([group]), algorithm.loss)
        assert found.loss == pytest.approx(expected.item(), abs=2e-4)
        assert_same_gradient(learner, peft)


def test_3_sampled_tokens_are_compared_at_temperature_1(tmp_path):
    long = {"max_position_embeddings": 2000}
    student = Loaded.of(save_model(tmp_path / "student", **long))
    teacher, adapter = Loaded.of(save_teacher(tmp_path / "teacher", **long)), student.adapter()
    translator = Translator(student.template, teacher.template, "Hint.")
    grader = Grader(translator, 2000, scoring(Reader(teacher.model, 64), None))
    group = graded_group(student, adapter, grader, 1.4)

    peft, losses = student.reference(adapter, tmp_path), []
    for turn in (turn for one in group for turn in one.turns):
        theirs = Turn(teachers_prompt(make_tokenizer(), turn, "Hint."), turn.sample)
        log_q = reference_logprobs(teacher.reference(), theirs)
        log_p = reference_logprobs(peft, Turn(turn.prompt, turn.sample))
        assert_close(turn.grade.divergence, log_p - log_q)
        losses.append((log_p - log_q).detach() * reference_logprobs(peft, turn))
    torch.cat(losses).mean().backward()
    algorithm, settings = configured("opd")
    learner = learner_for(student, adapter, settings)
    learner.backward(algorithm.examples([group]), algorithm.loss)
    assert_same_gradient(learner, peft)


def across(student, teacher, tokens, finish_reason="stop"):
    turn = Turn(
        student.prompt(ASKED.messages).ids, Sample(tokens, (), (), finish_reason), question=ASKED
    )
    return Translator(student, teacher).translate(turn)


def test_tokenizers_are_aligned_at_shared_offsets_and_the_stop_has_its_own_span():
    student, teacher = ChatTemplate(make_tokenizer()), ChatTemplate(other_tokenizer())
    tokens = (*student.encode_rest("yes abno é"), END)
    _, reply, spans, _ = across(student, teacher, tokens)
    assert [(student.decode(tokens[a]), teacher.decode(reply[b])) for a, b in spans] == [
        ("yes", " yes"),
        (" ", " "),
        ("abno", "abno"),
        (" ", " "),
        ("é", "é"),
        ("<|end|>", "</s>"),
    ]
    assert [(len(tokens[a]), len(reply[b])) for a, b in spans][::2] == [(1, 2), (2, 3), (2, 1)]
    ours, theirs = [-1, -2, -3, -4, -5, -6, -7, -8], [-1] * 9
    assert divergences(spans, ours, theirs) == (1, -1, -2, -2, -4, -6, -6, -7)


def test_any_tokens_are_covered_once_on_both_sides():
    templates, rng = (
        [ChatTemplate(make_tokenizer()), ChatTemplate(other_tokenizer())],
        random.Random(0),
    )
    for trial in range(300):
        student, teacher = templates[:: (-1) ** trial]
        body = tuple(rng.randrange(4, 260) for _ in range(rng.randrange(12)))
        ends = trial % 3 > 0 or not body
        tokens = (*body, student.stop_ids[0]) if ends else body
        _, reply, spans, _ = across(student, teacher, tokens, "stop" if ends else "length")
        assert sum((tokens[ours] for ours, _ in spans), ()) == tokens
        assert sum((reply[theirs] for _, theirs in spans), ()) == reply
        assert (reply[-1:] == teacher.stop_ids) == ends


def test_a_teacher_on_the_same_model_reads_the_students_own_ids(tiny):
    unusual = (BOS, 99, 98)  # as an earlier reply may have been spelled
    turn = Turn(unusual, Sample((7, END)), question=ASKED)
    assert Translator(tiny.template, tiny.template, None, True).prompt(turn) == unusual
    prompt = Translator(tiny.template, tiny.template, "Hint.", True).prompt(turn)
    assert tiny.template.decode(prompt).startswith("<|bos|><|start|>system\nHint.<|end|>")
    assert prompt.count(BOS) == 1


OPENS_THINKING = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")


@pytest.mark.parametrize(
    ("ours", "theirs", "reply", "read"),
    [
        (OPENS_THINKING, CHATML, "hm</think>yes", "assistant\n<think>\nhm</think>yes"),
        (CHATML, OPENS_THINKING, "<think>hm</think>yes", "assistant\n<think>hm</think>yes"),
        (CHATML, OPENS_THINKING, "yes", "assistant\n<think>\n\n</think>\n\nyes"),
    ],
)
def test_the_teacher_reads_one_pair_of_thinking_tags(ours, theirs, reply, read):
    student, teacher = (ChatTemplate(make_tokenizer(source)) for source in (ours, theirs))
    translated = across(student, teacher, (*student.encode_rest(reply), END))
    assert teacher.decode(translated.prompt + translated.reply).endswith(f"|>{read}<|end|>")


def test_an_answer_that_the_student_has_dropped_is_pulled_back():
    dropped, taught = torch.tensor([[0.0, -30.0]]), torch.tensor([[0.1, 0.9]]).log()
    slopes = [_divergence(dropped, taught.clone(), share)[1][0, 1] for share in (0.0, 0.5)]
    assert slopes == pytest.approx([0, -0.45], abs=1e-6)


def test_truncation_does_not_narrow_the_divergence(tiny):
    request = Request((BOS, 9, 10), Sampling(0.9, 5, top_k=2), 0, tiny.adapter())
    (turn,) = sample_all(LocalSampler(tiny.model, tiny.compute()), [request])
    turn = replace(turn, grade=Grade(turn.prompt))
    plain = replace(turn, sample=Sample(turn.sample.tokens), sampling=Sampling(0.9))
    algorithm, settings = configured("opd", whole=True)
    teacher = WholeTeacher(tiny.model, tiny.adapter(1), (END, END), True)
    narrow, wide = (
        learner_for(tiny, request.adapter, settings, teacher=teacher).backward(
            [example(one)], algorithm.loss
        )
        for one in (turn, plain)
    )
    assert narrow.logprob_mismatch < 1e-4
    assert (narrow.divergence, narrow.norm) == pytest.approx((wide.divergence, wide.norm))


def test_a_student_learns_a_runs_answers_without_seeing_them_and_resumes_exactly(
    project, monkeypatch
):
    project.configure(train=LEARNS, params='system = "Agree."')
    train(project, "teacher", eval__max_examples=0)
    project.rows(
        "train",
        [
            {
                "input": f"Is {n} small?",
            }
            for n in range(24)
        ],
    )
    project.configure("opd", f'{LEARNS}\nteacher_model = "teacher"')
    preview = burnish.train(project.config, dry_run=True, quiet=True)
    assert "on the student's weights: its whole distribution" in preview.summary[-1]
    assert any("'Agree.', and is not given it" in warning for warning in preview.warnings)

    hinted = {"train__teacher_system": "Agree.", "train__prompts_per_step": 8}
    hinted["compute__dtype"] = "float32"
    verdict = train(project, "whole", **hinted)
    assert (verdict.base.score, verdict.tuned.score, verdict.tuned.truncated) == (0, 1, 0)
    first, *_, last = project.lines(run="whole")
    assert (first["episodes"], first["logprob_mismatch"] < 1e-4) == (8, True)
    assert (last["reward"], last["unscored"]) == (None, 0)
    assert last["divergence"] < first["divergence"] / 5

    stop_after(7, monkeypatch)
    with pytest.raises((KeyboardInterrupt, burnish.RunError)):
        train(project, **hinted)
    shutil.rmtree(project.folder / "runs/teacher")
    train(project, **hinted)
    assert not list(differences(project.folder / "runs/whole", project.run))


def test_prompts_alone_are_judged_by_divergence(project):
    shutil.rmtree(project.folder / "data")
    project.rows("train", [{"input": f"Is {n} small?"} for n in range(200)])
    project.configure("opd", f"{OPD}teacher_model = {json.dumps(str(project.model))}")
    assert burnish.check_environment(project.config, quiet=True).status == "pass"
    settings = {"train.teacher_system": "Shout.", "train.max_steps": 20, "eval.every": 10}
    verdict = burnish.train(project.config, overrides=settings | {"eval.patience": 5})
    assert (verdict.verdict, verdict.judged_by) == ("better", "divergence")
    assert (verdict.tuned.score, verdict.tuned.unscored) == (None, 0)
    assert verdict.n > 5 and len(verdict.examples) == 3
    scores = project.lines("eval/scores.jsonl")
    assert verdict.tuned.divergence == min(score["divergence"] for score in scores)
    assert "not scored" not in (project.run / "log.txt").read_text()
    with pytest.raises(burnish.InputError, match="no answer"):
        train(project, "mixed", train__reward_weight=1.0)


def test_a_teacher_with_another_tokenizer_and_a_broken_reward(project):
    save_teacher(project.folder / "teacher", other_tokenizer())
    project.reward("1 / 0")
    project.configure("opd", f'{OPD}teacher_model = "teacher"')
    train(project, eval__max_examples=0, train__max_steps=6)
    assert "aligned across tokenizers" in (project.run / "log.txt").read_text()
    for line in project.lines():
        records = project.lines(f"rollouts/step-{line['step']}.jsonl")
        gaps = [gap for record in records for gap in record["turns"][0]["divergence"]]
        assert line["divergence"] == pytest.approx(sum(gaps) / len(gaps), rel=1e-4)
    with pytest.raises(burnish.RunError, match="could not be scored"):
        train(project, "mixed", eval__max_examples=0, train__reward_weight=1.0)


def test_sampled_tokens_are_judged_on_sampled_replies_and_the_project_may_move(
    project, monkeypatch
):
    save_teacher(project.folder / "teacher", other_tokenizer())
    shutil.rmtree(project.folder / "data")
    project.rows("train", [{"input": f"Is {n} small?"} for n in range(1000)])
    project.configure("opd", f'{OPD}teacher_model = "teacher"\nprompts_per_step = 16')
    train(project)
    moved = project.folder / "moved"
    moved.mkdir()
    for name in ("teacher", "data", "runs", "job.toml"):
        shutil.move(name, moved)
    monkeypatch.chdir(moved)
    project.config = moved / "job.toml"
    verdict = train(project, train__max_steps=25)
    assert (verdict.verdict, verdict.judged_by) == ("better", "divergence")
    assert verdict.base.divergence > 0


def test_what_the_teacher_cannot_read_is_left_out_and_said(project):
    save_teacher(project.folder / "teacher", max_position_embeddings=48)
    project.rows("train", [{"input": "?" * n, "output": "yes"} for n in (1, 2, 3, 60)])
    project.configure("opd", f'{OPD}teacher_model = "teacher"')
    train(project, eval__max_examples=0)
    assert [line["ungraded"] for line in project.lines()] == [1] * 4
    assert "does not fit the teacher's context of 48" in (project.run / "log.txt").read_text()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"train__teacher_model": "MODEL"}, "the student itself"),
        ({"train__teacher_model": "./nowhere"}, r"(?s)teacher cannot be used.*teacher_model"),
        ({"train__teacher_model": "first", "train__init_from_adapter": "first"}, "student itself"),
        ({"train__loss": "dapo"}, "exact divergence"),
        ({"train__teacher_system": "x" * 600}, "do not fit the teacher's context"),
        ({"train__teacher_url": "ftp://127.0.0.1"}, "not a plain URL"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(project, settings, cause):
    if "train__init_from_adapter" in settings:
        train(project, "first", eval__max_examples=0)
    save_teacher(project.folder / "teacher")
    project.configure("opd", f'{OPD}teacher_model = "teacher"')
    with pytest.raises(burnish.InputError, match=cause):
        train(project, **{k: v.replace("MODEL", str(project.model)) for k, v in settings.items()})


class Server(ThreadingHTTPServer):
    """Answers as vLLM does, with a real model's log-probabilities."""

    def __init__(self, loaded):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.decode = loaded.reference(), loaded.template.decode
        self.url, self.faults = f"http://127.0.0.1:{self.server_port}/v1", []

    def answer(self, request, key):
        if key != "Bearer sesame-0123456789":
            return 401, {"error": key}
        if (fault := self.faults.pop(0) if self.faults else None) in (404, 503):
            return fault, {"error": "not now"}
        ids = request["prompt"]
        logprobs = reference_logprobs(self.model, Turn(tuple(ids[:1]), Sample(tuple(ids[1:]))))
        entries = [
            {token: {"logprob": fault or logprob, "rank": 9, "decoded_token": self.decode([token])}}
            for token, logprob in zip(ids[1:], logprobs.tolist(), strict=True)
        ]
        listed = None if fault == "absent" else [None, *entries]
        return 200, {"choices": [{"text": "x", "prompt_logprobs": listed}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["model"]) == ("/v1/completions", "served")
        status, answer = self.server.answer(request, self.headers["Authorization"])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(project, monkeypatch):
    monkeypatch.setenv("BURNISH_TEACHER_KEY", "sesame-0123456789")
    monkeypatch.setattr("burnish.teaching.remote.WAITS_SECONDS", (0, 0))
    with Server(Loaded.of(save_teacher(project.folder / "teacher", other_tokenizer()))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        remote = f'teacher_model = "served"\nteacher_url = "{server.url}"'
        project.reward(LOWERCASE_SHARE)
        project.configure("opd", f'{OPD}{remote}\nteacher_tokenizer = "teacher"')
        yield server
        server.shutdown()


def test_a_remote_teacher_teaches_what_it_would_locally_through_an_outage(project, server):
    quick = {"eval__max_examples": 0, "train__max_steps": 2, "train__reward_weight": 0.5}
    quick["compute__dtype"] = "float32"  # as on the server
    server.faults = [None, None, 503] + [503] * 200
    with pytest.raises(burnish.RunError, match="HTTP 503"):
        train(project, **quick)
    server.faults = [None] * 5 + [503]
    train(project, **quick)
    with served("teacher", key="sesame-0123456789") as real:
        train(project, "real", **quick, train__teacher_url=real.url, train__teacher_model="teacher")
    project.configure("opd", f'{OPD}teacher_model = "teacher"')
    train(project, "local", **quick, train__forward_kl_share=0.0)
    for run in ("job", "real"):
        for remote, local in zip(project.lines(run=run), project.lines(run="local"), strict=True):
            assert remote["divergence"] == pytest.approx(local["divergence"], rel=1e-3)
            assert remote["grad_norm"] == pytest.approx(local["grad_norm"], rel=1e-3)
    assert weights(project).keys() == weights(project, "local").keys()
    assert not any(b"sesame" in f.read_bytes() for f in project.run.rglob("*") if f.is_file())


def test_an_episode_that_is_too_long_for_the_server_is_left_out(project):
    project.rows("train", [{"input": "?" * n} for n in (1, 2, 3, 120)])
    with served(save_teacher(project.folder / "teacher", other_tokenizer()), context=100) as real:
        teacher = f'teacher_model = "{project.folder / "teacher"}"\nteacher_url = "{real.url}"'
        project.configure("opd", f"max_steps = 1\n{teacher}")
        train(project, eval__max_examples=0)
    assert (project.lines()[0]["ungraded"], project.lines()[0]["skipped"]) == (1, None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "HTTP 404"),
        (-9999, "a logprob for every token"),
        ("absent", "a logprob for every token"),
        ("key", "refused the key"),
        ("tokenizer", "another tokenizer"),
        ("down", "cannot be reached"),
    ],
)
def test_a_server_that_cannot_teach_is_found_before_a_run_is_made(
    project, server, fault, cause, monkeypatch
):
    settings = {"train__teacher_tokenizer": str(project.model)} if fault == "tokenizer" else {}
    server.faults = [] if fault == "tokenizer" else [fault]
    if fault == "key":
        monkeypatch.setenv("BURNISH_TEACHER_KEY", "wrong")
    if fault == "down":
        server.shutdown()
        server.server_close()
    with pytest.raises(burnish.InputError, match=cause):
        train(project, **settings)
    assert not project.run.exists()


def test_forward_kl_acts_on_a_whole_distribution(project):
    save_teacher(project.folder / "teacher")
    project.configure(
        "opd", 'max_steps = 1\nteacher_model = "teacher"', rest="[eval]\nmax_examples = 0"
    )
    shares = {"reverse": 0.0, "forward": 1.0}
    for name, share in shares.items():
        train(project, name, train__forward_kl_share=share)
    train(project, "default")
    reverse, forward, default = (project.lines(run=run)[0]["loss"] for run in (*shares, "default"))
    assert reverse != forward and default == pytest.approx((reverse + forward) / 2, rel=1e-4)


def test_forward_kl_is_refused_with_a_remote_teacher(project, server):
    with pytest.raises(burnish.InputError, match="would not act"):
        train(project, train__forward_kl_share=0.5)


def test_a_teachers_tokens_become_the_students_first_token_of_the_same_text(tiny):
    theirs, ours = other_tokenizer(), tiny.template.tokenizer
    within, opening = Translator(tiny.template, ChatTemplate(theirs)).counterparts()
    spaced, fragment = theirs.convert_tokens_to_ids(["Ġy", "Ã"])
    assert [ours.decode([table[spaced]]) for table in (within, opening)] == [" ", "y"]
    assert within[fragment] == opening[theirs.convert_tokens_to_ids("Ġ")] == -1
    assert within[theirs.eos_token_id] == opening[theirs.eos_token_id] == END


def test_3_a_teacher_with_another_tokenizer_guides_where_both_start_a_token(tmp_path):
    long = {"max_position_embeddings": 2000}
    student = Loaded.of(save_model(tmp_path / "student", **long))
    teacher = Loaded.of(save_teacher(tmp_path / "teacher", other_tokenizer(), **long))
    translator, adapter = Translator(student.template, teacher.template), student.adapter()
    grader = Grader(translator, 2000, scoring(Reader(teacher.model, 64), None))
    group, tables = graded_group(student, adapter, grader, 1.0), translator.counterparts()

    peft, plain_teacher, losses = student.reference(adapter, tmp_path), teacher.reference(), []
    turns = [turn for one in group for turn in one.turns]
    for turn in turns:
        grade = turn.grade
        log_p = reference_logits(peft, turn.ids)[len(turn.prompt) - 1 : -1].log_softmax(-1)
        taught = reference_logits(plain_teacher, grade.prompt + grade.reply).detach().softmax(-1)
        for index, (token, start) in enumerate(zip(turn.sample.tokens, grade.starts, strict=True)):
            losses.append(0.7 * grade.divergence[index] * log_p[index, token])
            if start is not None:
                q, table = torch.zeros(log_p.shape[1]), dict(enumerate(tables[index == 0]))
                for theirs, mass in enumerate(taught[len(grade.prompt) - 1 + start]):
                    q[table[theirs] if table.get(theirs, -1) >= 0 else token] += mass
                losses[-1] = losses[-1] - 0.3 * (q * log_p[index]).sum()
    torch.stack(losses).mean().backward()
    assert any(None in turn.grade.starts for turn in turns)

    algorithm, settings = configured("opd", forward_kl_share=0.3)
    guide = ForeignTeacher(teacher.model, None, tables)
    for budget in (4096, 1):
        learner = learner_for(student, adapter, settings, teacher=guide, budget=budget)
        learner.backward(algorithm.examples([group]), algorithm.loss)
        assert_same_gradient(learner, peft)
