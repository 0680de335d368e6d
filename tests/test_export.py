"""`burnish export` as peft and merged, against transformers and PEFT."""

import errno
import json
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import PeftModel
from safetensors.torch import load_file, save_file
from test_images import png, save_seeing
from tiny import CHATML, END, OTHER_END, Loaded, assert_close, auto_class, picture, reference_logits
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from typer.testing import CliRunner

import burnish
from burnish import BurnishError, InputError
from burnish.cli.main import app
from burnish.exporting import destination, merged
from burnish.images.files import pixels_of
from burnish.model.quantisation import quantise_linears

IDS = tuple(range(4, 40))
OWN_TEMPLATE = CHATML.replace("<|end|>", "<|other_end|>")
SECRET = "hunter2-hunter2-hunter2"
SYSTEM = "Say yes.\n```\n# Not a heading <script>alert(1)</script>\n---"


def saved_adapter(loaded, folder, **changes):
    """PEFT's model, with an adapter that is saved in `folder`."""
    folder.mkdir()
    return loaded.reference(replace(loaded.adapter(rank=8, alpha=32), **changes), folder)


def export(run, to, **options):
    return burnish.export(run, to, quiet=True, **options)


def load(folder):
    """As a user would, with no options."""
    auto = auto_class(AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    return model


@torch.no_grad()
def assert_same_logits(model, reference, ids=IDS):
    expected = reference_logits(reference, ids)
    assert_close(reference_logits(model, ids), expected)
    with reference.disable_adapter():
        assert (reference_logits(reference, ids) - expected).abs().max() > 0.01


def card_of(folder):
    return (folder / "README.md").read_text()


def example_in(card):
    (code,) = (one.content for one in MarkdownIt().parse(card) if one.type == "fence")
    return code


@pytest.fixture
def adapter(tiny, tmp_path):
    saved_adapter(tiny, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smollm2", {}),
        ("smollm2", {"use_rslora": True, "alpha_pattern": {"up_proj": 4}}),
        *((name, {}) for name in ("llama-biases", "qwen2", "qwen3", "mistral-window")),
        *((name, {}) for name in ("gpt2", "qwen3.5", "mixtral", "gemma2", "smolvlm", "gemma3-vl")),
    ],
)
def test_merged_in_float32_it_gives_pefts_logits(model_folder, tmp_path, name, changes):
    reference = saved_adapter(Loaded.of(model_folder(name)), tmp_path / "adapter", **changes)
    result = export(tmp_path / "adapter", tmp_path / "out", format="merged")
    ids = (5, *picture("idefics3", 1), 6) if name == "smolvlm" else IDS
    assert_same_logits(load(result.path), reference, ids)
    assert result.rounding.error < 1e-5


def test_a_bfloat16_base_is_widened_and_sharded(tiny, tmp_path, monkeypatch):
    base = shutil.copytree(tiny.source.folder, tmp_path / "base")
    tiny.reference().to(torch.bfloat16).save_pretrained(base)
    reference = saved_adapter(Loaded.of(base), tmp_path / "adapter")
    monkeypatch.setattr(merged, "SHARD_BYTES", 40_000)
    result = export(tmp_path / "adapter", tmp_path / "out", format="merged")
    assert "model-00003-of-00003.safetensors" in result.files
    assert_same_logits(load(result.path), reference)


def test_weights_stored_without_their_prefix_are_found(model_folder, tmp_path):
    base = shutil.copytree(model_folder("gpt2"), tmp_path / "base")
    stored = load_file(model_folder("gpt2") / "model.safetensors")
    renamed = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    save_file(renamed, base / "model.safetensors", metadata={"format": "pt"})
    reference = saved_adapter(Loaded.of(base), tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out", format="merged")
    assert_same_logits(load(tmp_path / "out"), reference)


def test_a_narrow_type_reports_what_it_rounded_away(tiny, tmp_path):
    (tmp_path / "adapter").mkdir()
    reference = tiny.reference(tiny.adapter(size=0.001), tmp_path / "adapter")
    result = export(tmp_path / "adapter", tmp_path / "out", format="merged", dtype="bfloat16")
    narrow = load(result.path)
    assert narrow.dtype == torch.bfloat16
    base, exact, rounded = (
        torch.cat([w.flatten() for name, w in model.state_dict().items() if "_proj" in name])
        for model in (tiny.reference(), reference.merge_and_unload(), narrow)
    )
    error = (rounded - exact).norm() / (exact - base).norm()
    lost = (rounded == base.bfloat16()).float().mean()
    assert_close([result.rounding.error, result.rounding.lost], [error, lost], 1e-3)
    assert lost > 0.1
    assert "may change replies" in result.warnings[0]
    assert str(result.rounding) in card_of(result.path)


def test_values_beyond_float16_are_refused(tiny, tmp_path):
    base = shutil.copytree(tiny.source.folder, tmp_path / "base")
    model = tiny.reference().requires_grad_(False)
    model.model.embed_tokens.weight[5, 0] = 1e6
    model.save_pretrained(base)
    saved_adapter(Loaded.of(base), tmp_path / "adapter")
    with pytest.raises(InputError, match="too large for float16"):
        export(tmp_path / "adapter", tmp_path / "out", format="merged", dtype="float16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]


def test_a_run_on_a_quantised_base_is_merged_into_the_rounded_weights(project, tiny):
    project.configure(
        train='max_steps = 3\nlearning_rate = 0.01\nlora_targets = ["v_proj"]',
        rest='[compute]\nquantization = "4bit"\n[eval]\nmax_examples = 0',
    )
    burnish.train(project.config, quiet=True, skip_check=True)
    result = export("job", "out", format="merged")
    base = tiny.reference()
    quantise_linears(base, tiny.shape.linear_shapes, "4bit", torch.device("cpu"))
    assert_same_logits(load(result.path), PeftModel.from_pretrained(base, project.run / "adapter"))
    assert "quantised to 4bit" in result.warnings[0]
    assert "None. This adapter has not been compared" in card_of(result.path)


def test_a_vision_model_takes_its_processor_and_the_runs_options(project):
    project.model = save_seeing(project.folder / "model", "gemma3-vl")
    (project.folder / "red.png").write_bytes(png())
    project.rows("train", [{"input": "Colour?", "image": "../red.png", "output": "red"}] * 2)
    rest = "[image_processor]\ndo_normalize = false\n[eval]\nmax_examples = 0"
    project.configure(train="max_steps = 1", rest=rest)
    burnish.train(project.config, quiet=True, skip_check=True)
    processor = AutoProcessor.from_pretrained(export("job", "out", format="merged").path)
    assert processor.chat_template == AutoProcessor.from_pretrained(project.model).chat_template
    pixels = processor.image_processor(pixels_of(png()), return_tensors="pt")["pixel_values"]
    assert pixels[0, :, 0, 0].tolist() == [1, 0, 0]


def test_a_run_is_exported_with_its_template_and_an_honest_card(project, monkeypatch, capsys):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    project.write("own.jinja", OWN_TEMPLATE)
    train = "max_steps = 20\nsave_every = 10\nlearning_rate = 0.01"
    project.configure(train=train, params=f"system = {json.dumps(SYSTEM)}")
    own = {"chat_template": "own.jinja"}
    verdict = burnish.train(project.config, overrides=own, quiet=True, skip_check=True)
    manifest = json.loads((project.run / "run.json").read_text())
    assert verdict.verdict == "better"

    done = CliRunner().invoke(app, ["export", "job", "--to", "peft", "--json"])
    assert json.loads(done.stdout)["files"] == [
        *("README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja")
    ]
    assert burnish.chat("peft", system=SYSTEM).send("Is 50 small?").text == "yes"
    whole = export("job", "merged", format="merged").path
    assert AutoTokenizer.from_pretrained(whole).chat_template == OWN_TEMPLATE
    assert load(whole).generation_config.eos_token_id == [END, OTHER_END]

    for folder, library in (project.folder / "peft", "peft"), (whole, "transformers"):
        card = ModelCard(card_of(folder))
        assert (card.data.library_name, card.data.base_model) == (library, None)
        assert manifest["digests"]["tasks"] in card.text
        assert f"from {verdict.base.score:.3f} to {verdict.tuned.score:.3f}" in card.text
        assert str(project.folder.parent) not in card.content
        assert "<script>" not in MarkdownIt().render(card.text)
        code = example_in(card.text)
        monkeypatch.chdir(folder)
        capsys.readouterr()
        exec(code.replace(repr(project.model.name), repr(str(project.model))), {})
        assert capsys.readouterr().out == "yes\n"

    monkeypatch.chdir(project.folder)
    (project.run / "run.json").write_text(json.dumps(manifest | {"system": f"{SYSTEM} {SECRET}"}))
    for format in ("peft", "gguf"):
        early = export("job/step-10", f"early-{format}", format=format)
        card = card_of(early.path)
        assert "checkpoint of step 10" in card
        assert not any(word in MarkdownIt().render(card) for word in ("Better", SECRET, "<script>"))
        assert not any("optim" in name for name in early.files)


def test_the_cards_example_replies_as_burnish_does_despite_the_bases_penalty(
    tiny, tmp_path, monkeypatch
):
    base = shutil.copytree(tiny.source.folder, tmp_path / "base")
    (base / "generation_config.json").write_text('{"repetition_penalty": 1.5, "eos_token_id": 1}')
    reference = saved_adapter(Loaded.of(base), tmp_path / "adapter")
    monkeypatch.chdir(export(tmp_path / "adapter", tmp_path / "out", format="merged").path)
    names = {}
    exec(example_in(card_of(tmp_path / "out")).replace(": 256,", ": 12,"), names)
    output, reply = names["output"][0].tolist(), names["reply"].tolist()
    with torch.no_grad():
        likeliest = reference_logits(reference, output[:-1]).argmax(-1)
    assert reply == likeliest[-12:].tolist()


def test_a_base_that_has_changed_is_refused(project):
    project.model = shutil.copytree(project.model, project.folder / "model")
    project.configure(train="max_steps = 1", rest="[eval]\nmax_examples = 0")
    burnish.train(project.config, overrides={"thinking": True}, quiet=True, skip_check=True)
    assert "began each reply with '<think>\\n'" in export("job", "before").warnings[0]
    (project.model / "generation_config.json").write_text("{}")
    with pytest.raises(InputError, match="files have changed"):
        export("job", "after", format="merged")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "ggml"}, "no format 'ggml'"),
        ({"format": "merged", "dtype": "int8"}, "no dtype 'int8'"),
        ({"dtype": "bfloat16"}, "--dtype would be ignored"),
        ({"public": True}, "--public would be ignored"),
        ({"upload": "me/model"}, "base is a local folder"),
        ({"to": "adapter"}, "already something"),
        ({"to": "adapter/adapter_config.json"}, "already something"),
        ({"to": "adapter/adapter_config.json/out"}, "is not a folder"),
        ({"to": ""}, "name is empty"),
        ({"to": "x" * 300}, "name too long"),
    ],
)
def test_bad_options_are_refused_and_write_nothing(adapter, monkeypatch, options, cause):
    monkeypatch.chdir(adapter.parent)
    before = sorted(adapter.parent.rglob("*"))
    with pytest.raises(InputError, match=cause):
        export(adapter, **{"to": "out"} | options)
    assert sorted(adapter.parent.rglob("*")) == before


def test_a_disk_that_is_or_becomes_full_leaves_nothing(adapter, monkeypatch):
    out = adapter.with_name("out")
    out.mkdir()
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(out)._replace(free=1000)
        patch.setattr(destination.shutil, "disk_usage", lambda _: usage)
        with pytest.raises(InputError, match="needs about"):
            export(adapter, out, format="merged")

        def fail(*_, **__):
            raise OSError(errno.ENOSPC, "No space left on device")

        patch.undo()
        patch.setattr(merged, "save_file", fail)
        with pytest.raises(BurnishError, match="No space left"):
            export(adapter, out, format="merged")
    assert [*out.iterdir(), *sorted(adapter.parent.iterdir())] == [adapter, out]
    assert export(adapter, out, format="merged").path == out


def test_an_interrupt_that_torch_turns_into_an_error_is_still_one(adapter, monkeypatch):
    def as_torch_does(*_, **__):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError("could not determine the shape of object") from None

    monkeypatch.setattr(merged, "save_file", as_torch_does)
    with pytest.raises(KeyboardInterrupt):
        export(adapter, adapter.with_name("out"), format="merged")
    assert [*adapter.parent.iterdir()] == [adapter]


def test_an_empty_folder_that_was_private_stays_so(adapter):
    (out := adapter.with_name("out")).mkdir(0o700)
    assert export(adapter, out).path.stat().st_mode & 0o777 == 0o700


def test_what_appears_meanwhile_is_not_replaced(tmp_path):
    with (
        pytest.raises(InputError, match="already something"),
        destination.filling(tmp_path / "out"),
    ):
        (tmp_path / "out/theirs").mkdir(parents=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "theirs"]
