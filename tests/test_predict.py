"""`burnish predict`."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from test_images import png, save_seeing
from tiny import END, make_tokenizer
from typer.testing import CliRunner

import burnish
from burnish import BurnishError, InputError
from burnish.api.prediction import answering
from burnish.api.prediction.output import PredictionFile
from burnish.api.trained import Trained
from burnish.cli.main import app
from burnish.runs.locks import try_lock
from burnish.sampler.engine import LocalSampler

OUT = Path("rows.predictions.jsonl")
INPUTS = [f"Is {n**3} small?" for n in range(12)]


@pytest.fixture
def reference(project, tiny):
    """PEFT's model of the random adapter in `adapter`, which has rows to answer."""
    Path("adapter").mkdir()
    write_rows({"input": text} for text in INPUTS)
    return tiny.reference(tiny.adapter(), Path("adapter"))


@pytest.fixture
def requests(monkeypatch):
    """All that reach a sampler."""
    seen, sample = [], LocalSampler.sample

    async def watching(self, request, *others):
        seen.append(request)
        return await sample(self, request, *others)

    monkeypatch.setattr(LocalSampler, "sample", watching)
    return seen


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def predict(run="adapter", file="rows.jsonl", **options):
    usual = {"max_tokens": 6, "overrides": {"compute.dtype": "float32"}}
    return burnish.predict(run, file, quiet=True, **usual | options)


def records(path=OUT):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_replies_are_pefts_in_the_inputs_order(reference, tiny, monkeypatch):
    monkeypatch.setattr(answering, "ROWS_AT_ONCE", 5)
    result = predict()
    for number, (text, record) in enumerate(zip(INPUTS, records(), strict=True), 1):
        ids = torch.tensor([tiny.template.prompt([{"role": "user", "content": text}]).ids])
        reply = reference.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert record["output"] == tiny.template.decode(
            [one for one in reply.tolist() if one != END]
        )
        assert (record["row"], record["id"], record["input"]) == (
            number,
            f"rows.jsonl:{number}",
            text,
        )
    cut = sum(record["finish_reason"] == "length" for record in records())
    assert (result.rows, result.errors, result.truncated) == (12, 0, cut)
    assert len({record["output"] for record in records()}) > 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_number_format_can_be_chosen_and_is_shown(reference, dtype):
    choices = f"--set compute.dtype={dtype} --set compute.device=cpu --set compute.kernel=plain"
    done = CliRunner().invoke(app, f"predict adapter rows.jsonl --max-tokens 1 {choices}")
    assert done.exit_code == 0
    assert f"Computing in {dtype}, on cpu." in done.stderr


def test_rows_are_batched_but_never_all_held(reference, monkeypatch, requests):
    monkeypatch.setattr(answering, "ROWS_AT_ONCE", 5)
    ahead, append = [], PredictionFile.append
    monkeypatch.setattr(
        PredictionFile,
        "append",
        lambda self, fields: (ahead.append(len(requests) - self.rows), append(self, fields)),
    )
    predict()
    assert max(ahead) == 5


@pytest.mark.parametrize("tail", [0, 3, 70, "zeros"])
@pytest.mark.parametrize("whole", [0, 7])
def test_it_resumes_from_wherever_a_kill_left_the_file(reference, requests, whole, tail):
    predict(temperature=1.0, seed=3)
    unbroken = OUT.read_bytes()
    lines = unbroken.splitlines(keepends=True)
    torn = lines[whole][:5] + bytes(30) if tail == "zeros" else lines[whole][:tail]
    OUT.write_bytes(b"".join(lines[:whole]) + torn)
    requests.clear()
    assert predict(temperature=1.0, seed=3).resumed == whole
    assert (OUT.read_bytes(), len(requests)) == (unbroken, 12 - whole)


def test_ctrl_c_keeps_what_is_written_and_a_finished_file_needs_no_model(reference, monkeypatch):
    monkeypatch.setattr(answering, "ROWS_AT_ONCE", 2)
    append = PredictionFile.append

    def interrupting(self, fields):
        append(self, fields)
        if self.rows == 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(PredictionFile, "append", interrupting)
    with pytest.raises(KeyboardInterrupt):
        predict()
    assert 4 <= predict().resumed < 12
    monkeypatch.delattr(Trained, "player")
    assert (predict().resumed, len(records())) == (12, 12)


def test_only_the_same_job_is_resumed(reference, tiny):
    predict()
    before = b"".join(OUT.read_bytes().splitlines(keepends=True)[:5]) + b'{"job'
    OUT.write_bytes(before)
    Path("other").mkdir()
    tiny.adapter(seed=1).save(Path("other"), tiny.source)
    Path("more.jsonl").write_text(Path("rows.jsonl").read_text() + '{"input": "More?"}\n')
    for options, cause in [
        ({"run": "other"}, "another adapter"),
        ({"file": "more.jsonl", "to": OUT}, "another input"),
        ({"max_tokens": 7}, "other settings"),
        ({"system": "Be brief."}, "other settings"),
        ({"temperature": 0.5}, "other settings"),
        ({"overrides": {"compute.dtype": "bfloat16"}}, "other settings"),
    ]:
        with pytest.raises(InputError, match=f"made with {cause}"):
            predict(**options)
        assert OUT.read_bytes() == before
    OUT.write_bytes(before.partition(b"\n")[2])
    with pytest.raises(InputError, match="removed or reordered"):
        predict()


def test_other_files_beside_the_adapter_are_no_part_of_the_job(reference):
    Path("adapter/adapter_notes").mkdir()
    assert [predict(to="adapter/adapter_replies.jsonl").resumed for _ in range(2)] == [0, 12]


@pytest.mark.parametrize("theirs", [b"notes", b'{"input": "a"}\n', b"[1]\n", b"\n", bytes(9)])
def test_a_file_of_the_users_is_left_alone(reference, theirs):
    OUT.write_bytes(theirs)
    with pytest.raises(InputError, match="not a prediction"):
        predict()
    assert OUT.read_bytes() == theirs


def test_a_record_is_strict_json_and_holds_no_secret(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "hunter2-hunter2-hunter2")
    with PredictionFile.open(OUT, "a-b-c") as out:
        out.append({"input": secret, "tool_calls": [{"arguments": {"x": float("nan")}}]})
    (record,) = records()
    assert record["input"] == "[SHOP_API_KEY]"
    assert record["tool_calls"] == [{"arguments": {"x": "NaN"}}]


def test_a_second_command_on_the_same_output_is_refused(reference):
    with try_lock(OUT), pytest.raises(InputError, match="Another command is writing"):
        predict()
    assert predict().rows == 12


def test_an_input_that_changes_meanwhile_is_reported(reference, monkeypatch):
    monkeypatch.setattr(PredictionFile, "sync", lambda _: write_rows([{"input": "Other"}]))
    with pytest.raises(BurnishError, match="changed while it was read"):
        predict()


def test_a_bad_row_costs_only_itself_and_the_command_says_so(reference):
    seen = {"role": "user", "content": [{"type": "image", "image": "missing.png"}]}
    rows = [{"id": "blank", "input": " "}, {"input": "long " * 600}, {"messages": [seen]}]
    write_rows([*rows, {"input": "Fine?"}])
    for _ in range(2):
        done = CliRunner().invoke(app, "predict adapter rows.jsonl --max-tokens 3 --json")
        assert (done.exit_code, json.loads(done.stdout)["errors"]) == (1, 3)
        assert "3 row(s) have no reply. First, blank: The row's input is empty." in done.stderr
    _, long, image, fine = records()
    assert (long["output"], long["error"]) == (None, "The prompt fills the context of 512 tokens.")
    assert "missing.png" in image["error"]
    assert fine["output"] and fine["error"] is None


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ('{"input": "a"}\n{"input": \n{"input": "c"}\n', {}, "not valid JSON.*\n.*rows.jsonl:2"),
        ('{"review": "a"}\n', {}, "(?s)no input column.*--input-column, from: review"),
        ("[]", {}, "has no rows"),
        ('{"input": "a"}', {"file": "absent.csv"}, "absent.csv"),
        ('{"input": "a"}', {"to": "out.csv"}, "JSON Lines"),
        ('{"input": "a"}', {"to": "rows.jsonl"}, "not a prediction"),
        ('{"input": "a"}', {"seed": 1}, "--seed would be ignored"),
        ('{"input": "a"}', {"max_tokens": 0}, "cannot be 0 tokens"),
        ('{"input": "a"}', {"overrides": {"dtype": "float32"}}, "(?s)cannot be set.*compute.dtype"),
        ('{"input": "a"}', {"overrides": {"compute.dtype": "fp32"}}, "dtype cannot be 'fp32'"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(reference, text, options, cause):
    Path("rows.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        predict(**options)
    assert not OUT.exists()
    assert Path("rows.jsonl").read_text() == text


def assert_asked_as_in_evaluation(project, requests, file, **overrides):
    burnish.train(project.config, overrides=overrides, quiet=True, skip_check=True)
    evaluated = {(one.prompt, one.sampling) for one in requests}
    requests.clear()
    written = records(predict("job", file).path)
    asked = {(one.prompt, one.sampling) for one in requests}
    assert len(asked) == len(written)
    assert asked <= evaluated
    return written


def test_prompts_and_constraints_are_the_runs_own(project, requests):
    project.model = shutil.copytree(project.model, project.folder / "model")
    project.write("own.jinja", "{{ strftime_now('%H:%M:%S') }}" + make_tokenizer().chat_template)
    rows = [{"review": f"Film {n}", "stars": "yes", "input": "unused"} for n in range(4)]
    project.rows("train", rows[:2])
    project.rows("dev", [rows[2], rows[3] | {"system": "Be kind."}])
    project.write("new.csv", "stars;review;system\n;Film 2;\n;Film 3;Be kind.\n")
    limits = 'stop_sequences = ["!"]\nstructured_outputs = { choice = ["yes", "no"] }'
    project.configure(
        train=f"max_steps = 1\n{limits}",
        params='system = "Judge it.", input = "review", output = "stars"',
    )
    written = assert_asked_as_in_evaluation(project, requests, "new.csv", chat_template="own.jinja")
    assert {record["output"] for record in written} <= {"yes", "no"}


def test_images_tools_and_transcripts_are_asked_as_in_training(project, requests):
    project.model = save_seeing(project.folder / "model", "gemma3-vl")
    chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    rows = [{"messages": chat}, {"input": "Hi", "output": "no", "tools": [{"name": "f"}]}]
    for colour in ("red", "blue"):
        (project.folder / f"data/{colour}.png").write_bytes(png(colour))
        rows.append({"input": "Colour?", "image": f"{colour}.png", "output": colour})
    project.rows("train", [{"input": "Other", "output": "no"}])
    project.configure(train="max_steps = 1")
    assert_asked_as_in_evaluation(project, requests, project.rows("dev", rows))
