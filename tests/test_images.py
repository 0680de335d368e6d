"""Images in messages, in rows and in whole runs."""

import base64
import io
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from tiny import CHATML, VOCABULARY, make_tokenizer, save_model
from transformers import AutoProcessor

import burnish
from burnish.envs.data import row_images
from burnish.envs.data.rows import to_task
from burnish.envs.task_images import with_task_images
from burnish.errors import InputError, RunError
from burnish.images import ImageToken, files, image_inputs, with_placeholders
from burnish.images.files import BadImage, bytes_of, data_url, pixels_of
from burnish.images.parts import MAX_IMAGES, label_of, without_image_data
from burnish.images.sight import seeing as reading_for
from burnish.messages import as_messages, tidy_messages, tidy_schemas
from burnish.templates.chat import ChatTemplate
from burnish.templates.choosing import BUILT_IN
from burnish.types import Sample

MARKS = {"boi_token": "<|boi|>", "image_token": "<|pad|>", "eoi_token": "<|eoi|>"}
PARTS_ONLY = CHATML.replace(
    "{{ m.content }}",
    "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}",
)


def png(colour="red", size=(16, 16), kind="PNG"):
    saved = io.BytesIO()
    Image.new("RGB", size, colour).save(saved, kind)
    return saved.getvalue()


def url(*look):
    return "data:image/png;base64," + base64.b64encode(png(*look)).decode()


def user(*parts):
    """Text, or an image in any form but a string."""
    listed = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one}
        for one in parts
    ]
    return {"role": "user", "content": listed}


def said(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def save_seeing(folder, name):
    """A tiny model with its family's real processor, and a template that takes only parts."""
    save_model(folder, name, vocab_size=VOCABULARY + 8)
    tokenizer = make_tokenizer(None)
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    start, pad, _ = tokenizer.convert_tokens_to_ids(list(MARKS.values()))
    if name == "gemma3-vl":  # its template leaves the BOS to the processor, as LLaVA's does
        template = PARTS_ONLY.replace("IMAGE", "<|boi|>").replace("{{ bos_token }}", "")
        ids = {"image_token_index": pad}
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        own = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    else:
        template = PARTS_ONLY.replace("IMAGE", "<|boi|><|pad|><|eoi|>")
        ids = {"image_token_id": pad, "vision_start_token_id": start}
        size = {"shortest_edge": 64, "longest_edge": 1024}
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size)
        own = {"processor_class": "Qwen2_5_VLProcessor"}
    pixels.save_pretrained(folder)
    for file, more in {
        "config.json": ids,
        "tokenizer_config.json": {"extra_special_tokens": MARKS},
        "processor_config.json": own,
        "chat_template.json": {"chat_template": template},
    }.items():
        had = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
        (folder / file).write_text(json.dumps(had | more))
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("gemma"), "gemma3-vl")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_seeing(tmp_path_factory.mktemp("qwen"), "qwen2.5-vl")


@pytest.fixture(scope="module")
def smolvlm():
    found = try_to_load_from_cache("HuggingFaceTB/SmolVLM-256M-Instruct", "processor_config.json")
    if not isinstance(found, str):
        pytest.skip("HuggingFaceTB/SmolVLM-256M-Instruct is not downloaded")
    return Path(found).parent


@pytest.fixture(scope="module")
def seeing(gemma):
    return ChatTemplate.load(gemma, ())


def test_every_way_to_give_an_image_gives_the_same_tidy_message(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(png())
    parts = [{"type": "image", "image": one} for one in (path, str(path), png(), url())]
    parts += [{"type": "image_url", "image_url": {"url": one}} for one in (url(), path.as_uri())]
    label = label_of(url())
    tidy = [{"role": "user", "content": f"See {label}", "images": {label: url()}}]
    for part in parts:
        assert tidy_messages([{"role": "user", "content": [{"text": "See "}, part]}]) == tidy
    assert tidy_messages(json.loads(json.dumps(tidy))) == tidy
    assert without_image_data(tidy) == [{"role": "user", "content": f"See {label}"}]
    assert without_image_data(parts[-2]) == {"type": "text", "text": label}
    assert tidy_messages([tidy[0] | {"content": "New"}])[0]["content"] == f"{label}New"


def test_pixels_are_as_a_viewer_shows_them():
    turned, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(turned, "JPEG", exif=exif)
    assert pixels_of(turned.getvalue()).size == (2, 4)
    for image, colour in [
        (Image.new("RGBA", (2, 2)), (255, 255, 255)),
        (Image.new("I;16", (2, 2), 0x8000), (128, 128, 128)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), (255, 0, 0)),
    ]:
        assert pixels_of(bytes_of(data_url(image, None))).getpixel((0, 0)) == colour


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user({"url": "https://example.invalid/a.png"}), "nothing is fetched"),
        (user(Path("absent.png")), "absent.png is not a file"),
        (user({"url": "data:image/png;base64,???"}), "not valid base64"),
        (user(b"%!PS-Adobe-3.0 EPSF-3.0"), "none of the formats"),
        (user(7), "given as 7"),
        (user(png("red", (40, 40))), "more than 1,000 pixels"),
        (user(png() + bytes(2**20)), "larger than 1 MB"),
        (user(*[png()] * (MAX_IMAGES + 1)), "more than 64 images"),
        (user(png()) | {"role": "system"}, "system message has an image"),
    ],
)
def test_a_bad_image_is_refused_briefly(monkeypatch, message, cause):
    monkeypatch.setattr(files, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(files, "MAX_IMAGE_BYTES", 2**20)
    with pytest.raises(InputError, match=cause) as raised:
        tidy_messages([message])
    assert len(str(raised.value)) < 300


def test_a_tools_data_about_images_stays_text():
    result = [{"type": "image", "url": "https://example.invalid/a.png"}]
    assert json.loads(tidy_messages([{"role": "tool", "content": result}])[0]["content"]) == result


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gemma", {}),
        ("gemma", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 600}}),
    ],
)
def test_ids_and_pixels_are_the_processors_own(request, model, options):
    folder = request.getfixturevalue(model)
    if "do_pan_and_scan" in options:
        options |= {"pan_and_scan_max_num_crops": 2, "pan_and_scan_min_ratio_to_activate": 1.2}
    template = ChatTemplate.load(folder, (), image_options=options)
    processor = AutoProcessor.from_pretrained(folder)
    red, blue = Image.new("RGB", (16, 16), "red"), Image.new("RGB", (48, 16), "blue")
    for chat in (
        [user("No image")],
        [user(red, "What?")],
        [user("This:\n", blue, "\nor", red), said("yes"), user(red, red)],
    ):
        own = processor.apply_chat_template(
            chat,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"images_kwargs": dict(options)},
        )
        turn = template.gold_turn(tidy_messages(chat), tidy_messages([said("no")])[0])
        assert list(with_placeholders(turn.prompt)) == own["input_ids"][0].tolist()
        whole = processor.apply_chat_template([*chat, said("no")])
        assert whole.rstrip().endswith(template.decode(turn.prompt[-2:] + turn.sample.tokens))
        inputs = image_inputs(turn.prompt)
        assert inputs.keys() == own.keys() - {"input_ids", "attention_mask", "token_type_ids"}
        assert all(torch.equal(inputs[name], own[name]) for name in inputs)


def test_qwens_images_take_as_many_tokens_as_their_size_needs(qwen):
    template = ChatTemplate.load(qwen, ())
    ids = template.prompt(tidy_messages([user(png("red", (32, 16)), "a", png())])).ids
    assert f"<|boi|>{'<|pad|>' * 8}<|eoi|>a<|boi|>{'<|pad|>' * 4}<|eoi|>" in template.decode(ids)
    assert image_inputs(ids)["image_grid_thw"].tolist() == [[1, 4, 8], [1, 4, 4]]


def test_turns_keep_their_ids_unless_an_image_changes(seeing):
    opening = tidy_messages([user(png(), "<|boi|><|pad|>?")])
    prompt = seeing.prompt(opening)
    spelled = tuple(seeing.tokenizer.convert_tokens_to_ids(["y", "e", "s", "<|end|>"]))
    first = seeing.read(prompt, Sample(spelled))
    rest = [first.reply.message, *tidy_messages([user("And", png())])]
    ids = seeing.prompt([*opening, *rest], history=[first]).ids
    assert ids[: len(prompt.ids) + 4] == prompt.ids + spelled
    tokens = [one for one in ids if isinstance(one, ImageToken)]
    assert (len(tokens), len(set(tokens))) == (8, 2)
    assert len(image_inputs(ids)["pixel_values"]) == 2
    other = tidy_messages([user(png("blue"), "<|boi|><|pad|>?")])
    assert tokens[0] not in seeing.prompt([*other, *rest], history=[first]).ids


def test_a_tool_may_answer_with_an_image_under_a_template_for_text(gemma):
    plain = ChatTemplate.load(gemma, (), written=BUILT_IN["plain"])
    call = {"role": "assistant", "tool_calls": [{"name": "look"}]}
    chat = tidy_messages([user("Look"), call, user(png()) | {"role": "tool"}])
    ids = plain.prompt(chat, tidy_schemas([{"name": "look"}])).ids
    assert f"<tool_response>\n\n<|boi|>{'<|pad|>' * 4}<|eoi|>\n\n</tool" in plain.decode(ids)
    blind = ChatTemplate.load(gemma, (), written=PARTS_ONLY.replace("IMAGE", ""))
    with pytest.raises(InputError, match="does not show each"):
        blind.prompt(chat)


def test_options_act_or_are_refused(gemma, model_folder):
    for folder, options, cause in [
        (gemma, {"do_resise": False}, "Did you mean 'do_resize'"),
        (gemma, {"size": "large"}, "rejects these options"),
        (model_folder(), {"do_resize": False}, "reads only text"),
    ]:
        with pytest.raises(InputError, match=cause):
            ChatTemplate.load(folder, (), image_options=options)


def test_a_row_puts_its_images_where_it_has_places_for_them():
    red, blue = label_of(url()), label_of(url("blue"))
    chat = [user("a", None, "b", None), said("c")]
    for row, content in [
        ({"messages": chat, "images": [url(), url("blue")]}, f"a{red}b{blue}"),
        ({"input": "a<image>b", "image": {"bytes": png(), "path": "x.png"}}, f"a{red}b"),
        ({"input": "", "Images": [png(), png("blue")]}, red + blue),
    ]:
        task = to_task(row, "1", None, None)
        assert (task.input[0]["content"], task.metadata) == (content, {})
    row = {"image": {"bytes": png()}, "label": "red"}
    assert to_task(row, "1", "image", "label").input[0]["content"] == red
    with pytest.raises(InputError, match="output is an image"):
        to_task(row, "1", "label", "image")
    with pytest.raises(BadImage):
        to_task({"input": "Q", "image": {"data": png()}}, "1", None, None)
    for images in ([url()], [url()] * 3):
        with pytest.raises(BadImage, match="another number of places"):
            to_task({"messages": chat, "images": images}, "1", None, None)
    with pytest.raises(BadImage, match="on the Hub may not give"):
        to_task({"messages": [user({"path": __file__})]}, "1", None, None)


def test_parquet_image_cells_are_read_and_told_apart(tmp_path):
    cells = [{"bytes": png((n, 0, 0)), "path": None} for n in range(40)]
    table = pyarrow.table({"question": ["Colour?"] * 80, "image": cells * 2})
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    train, dev = (
        {task.input[0]["content"] for task in burnish.read_tasks(path, split)}
        for split in ("train", "dev")
    )
    assert dev and not train & dev
    assert train | dev == {f"{label_of(url((n, 0, 0)))}Colour?" for n in range(40)}


def colours(project, name=lambda n: f"pictures/{n}.png"):
    (project.folder / "data/pictures").mkdir(exist_ok=True)
    for n in range(12):
        (project.folder / f"data/pictures/{n}.png").write_bytes(png((n % 2 * 255, n, 0)))
    rows = [{"input": "Red?", "image": name(n), "output": "ny"[n % 2]} for n in range(12)]
    project.rows("train", rows[:8])
    project.rows("dev", rows[8:])


@pytest.mark.parametrize("name", ["pictures/{}.png", "https://example.invalid/{}", "python:3.{}"])
def test_to_a_text_model_the_column_is_metadata(project, name):
    colours(project, name.format)
    project.reward("float(task.input.lower() == 'red?' and len(task.metadata['image']) > 0)")
    plan = burnish.train(project.config, dry_run=True, skip_check=True)
    assert "user\nRed?<|end|>" in plan.example[0][0].text


def test_a_text_models_run_is_the_same_without_the_images(project):
    colours(project)
    (project.folder / "data/pictures/3.png").write_text("damaged")
    (project.folder / "data/dev.jsonl").unlink()
    rows = [{"input": f"Q{n // 2}", "output": "y"} for n in range(40)]
    path = project.rows("train", rows)
    held_out = [task.id for task in burnish.read_tasks(path, "dev")]
    project.rows("train", [row | {"image": f"pictures/{n % 12}.png"} for n, row in enumerate(rows)])
    assert [task.id for task in burnish.read_tasks(path, "dev")] == held_out
    project.reward("float([*task.metadata] == ['image'])")
    project.configure(train="max_steps = 1")
    verdict = burnish.train(project.config, skip_check=True)
    assert verdict.base.score == 1
    assert any("does not see the images" in warning for warning in verdict.warnings)
    assert [task["id"] for task in project.lines("tasks/dev.jsonl")] == held_out
    assert "base64" not in (project.run / "tasks/train.jsonl").read_text()
    assert ".png" not in "".join(
        json.loads((project.run / "environment.json").read_text())["sources"]
    )


def test_for_a_model_that_sees_images_tell_rows_apart_and_count_at_each_use(project, monkeypatch):
    rows = [{"input": "Q", "image": url((n % 20, 0, 0))} for n in range(40)]
    path = project.rows("train", rows)
    assert not burnish.read_tasks(path, "dev")
    with reading_for("images"):
        train, dev = ({t._images for t in burnish.read_tasks(path, s)} for s in ("train", "dev"))
        assert dev and not train & dev and len(train | dev) == 20
        monkeypatch.setattr(row_images, "MAX_UNPACKED_BYTES", 10 * len(url()))
        with pytest.raises(BadImage, match=r"(?s)once for each row.*train.jsonl:11"):
            burnish.read_tasks(project.rows("train", [{"input": "Q", "image": url()}] * 20), "dev")


@pytest.mark.parametrize(
    ("row", "column", "seen", "as_text"),
    [
        ({"image": "a"}, "image", "@", "a"),
        ({"input": "Q<image>", "image_path": "a"}, None, "Q@", "Q<image>"),
        ({"input": "Q", "imageUrl": url()}, None, "@Q", "Q"),
        ({"input": "Q", "image": "a", "image_url": "https://example.invalid"}, None, "@Q", "Q"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["a"]}]}, None, "@Q", "Q"),
        (
            {"input": [{"role": "user", "content": "Q<image>", "images": ["a"]}]},
            None,
            "Q@",
            "Q<image>",
        ),
        ({"input": "Q", "image": "python:3.11"}, None, "Q", "Q"),
    ],
)
def test_other_ways_to_name_an_image_count_only_if_the_model_sees(
    tmp_path, row, column, seen, as_text
):
    (tmp_path / "a").write_bytes(png())
    (path := tmp_path / "dev.jsonl").write_text(json.dumps(row))
    for sight, expected in (("images", seen.replace("@", label_of(url()))), ("text", as_text)):
        with reading_for(sight):
            (task,) = burnish.read_tasks(path, "dev", input=column)
        (message,) = with_task_images(tidy_messages(as_messages(task.input)), task)
        assert message["content"] == expected


def test_a_model_that_sees_is_refused_a_missing_image_whatever_its_name(project, gemma):
    project.model = gemma
    project.configure()
    colours(project, "pictures/{}".format)
    with pytest.raises(InputError, match=r"(?s)pictures/0 is not a file.*rename it"):
        burnish.train(project.config, dry_run=True)


@pytest.mark.parametrize(
    ("row", "rest", "sign"),
    [
        ({"input": "Q", "photo": "a.jpg"}, "", "in 'photo'"),
        ({"input": "<image>Q"}, "", "<image> in its prompt"),
        ({"input": "a.jpg"}, "", "an image's name"),
        ({"input": "Q"}, "[image_processor]\ndo_resize = true", "image_processor is set"),
        ({"input": "Q", "source": "https://example.invalid"}, "", None),
        ({"input": "Q", "photo": "a.jpg", "image": url()}, "", None),
    ],
)
def test_a_model_that_sees_nothing_is_warned_of(project, gemma, row, rest, sign):
    project.model = gemma
    project.configure(rest=rest)
    project.rows("train", [row | {"output": "y"}])
    plan = burnish.train(project.config, dry_run=True, skip_check=True)
    found = [sign in one for one in plan.warnings if one.startswith("No training task shows")]
    assert found == [True] * bool(sign)


def test_pixels_that_do_not_fit_the_model_are_blamed_on_the_options(project, gemma):
    project.model = gemma
    colours(project)
    project.configure(rest="[image_processor]\nsize = { height = 32, width = 32 }")
    with pytest.raises(InputError, match=r"image_processor makes tiles of 32 x 32.*only 16 x 16"):
        burnish.train(project.config, dry_run=True, skip_check=True)
    report = burnish.check_environment(project.config, quiet=True)
    assert report.status == "fail" and "32 x 32" in report.findings[0].message
    project.configure(rest="[image_processor]\ndo_resize = false")
    project.rows("dev", [{"input": "Q", "image": url("red", (32, 32)), "output": "y"}])
    with pytest.raises(burnish.BurnishError, match=r"(?s)cannot take an image.*image_processor"):
        burnish.train(project.config, skip_check=True)


def test_the_check_measures_images_as_the_options_size_them(project, qwen):
    project.model = qwen
    project.rows("train", [{"input": "Q", "image": url("red", (256, 256)), "output": "y"}])
    options = "[image_processor]\nsize = { shortest_edge = 64, longest_edge = 65536 }"
    for rest, is_dropped in (("", False), (options, True)):
        project.configure(rest=rest)
        findings = burnish.check_environment(project.config, quiet=True).findings
        assert any("would be dropped" in one.message for one in findings) == is_dropped


LISTING = """
from dataclasses import replace
from pathlib import Path
from burnish import read_tasks

class Listing:
    def tasks(self, split):  # a set has the task sealed
        return [replace(t, output=None, metadata=t.metadata | {"seen": {1}})
                for t in read_tasks(Path(__file__).parent, split)]

    async def run(self, task, policy):
        await policy([{"role": "user", "content": task.input}])
        beside = {"role": "user", "content": "And", "images": [OWN]}
        return float(len((await policy([beside])).text) % 3)

def load_environment():
    return Listing()
"""


def test_a_columns_images_survive_workers_and_freezing(project, gemma):
    project.model = gemma
    colours(project, lambda n: str(project.folder / f"data/pictures/{n}.png"))
    project.write("data/environment.py", LISTING.replace("OWN", repr(url())))
    project.configure("grpo", "max_steps = 1\ngroup_size = 2\nprompts_per_step = 2")
    burnish.train(project.config, skip_check=True)
    assert project.lines("tasks/train.jsonl")[1]["images"] == [url((255, 1, 0))]
    shutil.rmtree(project.folder / "data/pictures")
    project.configure("grpo", "max_steps = 2\ngroup_size = 2\nprompts_per_step = 2")
    burnish.train(project.config)
    for one in project.lines("rollouts/step-2.jsonl"):
        assert min(one["turns"][0]["prompt"]) < 0
        assert one["messages"][0]["content"] == f"{label_of(url())}And"


def test_a_text_model_refuses_an_image_in_a_message(project):
    project.rows("train", [{"messages": [user({"url": url()}, "Q"), said("A")]}])
    with pytest.raises(InputError, match=r"(?s)reads only text.*train.jsonl:1"):
        burnish.train(project.config)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(png("red", (99, 99))[:-60]), "damaged"),
        (lambda path: path.write_text("<html>"), "3.png is damaged"),
        (Path.unlink, "3.png is not a file"),
    ],
)
def test_a_bad_image_names_its_row(project, gemma, damage, cause):
    project.model = gemma
    project.configure()
    colours(project)
    damage(project.folder / "data/pictures/3.png")
    with pytest.raises(InputError, match=rf"(?s){cause}.*train.jsonl:4"):
        burnish.train(project.config)
    (finding, *_) = burnish.check_environment(project.config, quiet=True).findings
    assert (finding.check, finding.severity) == ("bad-data", "fail")


def test_sft_sees_a_column_of_images_and_goes_on_without_their_files(project, gemma):
    project.model = gemma
    project.configure(train="max_steps = 2")
    colours(project)
    assert burnish.check_environment(project.folder / "data", quiet=True).status == "pass"
    plan = burnish.train(project.config, dry_run=True)
    assert "<|boi|><|pad|> x 4<|eoi|>\n\nRed?" in plan.example[0][0].text
    assert not any("also trained on" in warning for warning in plan.warnings)
    burnish.train(project.config)
    base = project.lines("eval/base.jsonl")
    assert len({one["loss"] for one in base}) == 4
    assert base[0]["prompt"] == f"{label_of(url((0, 8, 0)))}Red?"
    shutil.rmtree(project.folder / "data/pictures")
    project.configure(train="max_steps = 3")
    assert burnish.train(project.config).steps == 3


GAME = """
from PIL import Image
from burnish import Task

class Game:
    def tasks(self, split):
        def asking(image):
            return [{"role": "user", "content": [{"type": "image", "image": image}]}]
        images = [Image.new("RGB", (16, 8), (n, 9, 9)) for n in range(3)] + ["pictures/0.png"]
        return [Task(str(n), asking(one)) for n, one in enumerate(images) if split == "train"]

    async def run(self, task, policy):
        first = await policy(task.input)
        shown = {"role": "user", "content": [{"type": "image_url", "image_url": "SECOND"}]}
        second = await policy([*task.input, first.message, shown])
        return float(sum(map(ord, second.text)) % 7)

def load_environment():
    return Game()
"""


def test_grpo_plays_a_game_that_shows_images_at_any_turn(project, qwen):
    project.model = qwen
    project.configure("grpo", "max_steps = 2\ngroup_size = 3", rest='[compute]\ndtype = "float32"')
    colours(project)
    project.write("data/environment.py", GAME.replace("SECOND", "https://example.invalid/a.png"))
    with pytest.raises(RunError, match="nothing is fetched"):
        burnish.train(project.config)
    project.write("data/environment.py", GAME.replace("SECOND", "pictures/1.png"))
    burnish.train(project.config, skip_check=True)
    for step in project.lines():
        assert step["trained_tokens"] and not step["unscored"] and step["logprob_mismatch"] < 1e-4
    for first, second in (one["turns"] for one in project.lines("rollouts/step-2.jsonl")):
        assert second["kept"] >= len(first["prompt"]) + len(first["tokens"]) - 1
        assert min(first["prompt"]) < 0 > min(second["prompt"])
    assert all(
        "data:image/png" in str(task["input"]) for task in project.lines("tasks/train.jsonl")
    )
