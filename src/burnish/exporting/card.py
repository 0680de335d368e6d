"""The model card: where an export came from, how it did, and how to use it.

It is meant to be shared, so it holds no path, no row of data and no secret.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import ModelCardData
from pydantic import ValidationError

from burnish.config.schema import Config
from burnish.exporting.result import GGUF_FILE, Export
from burnish.model.source import ModelSource
from burnish.redaction import protect, redact
from burnish.runs.checkpoints import checkpoints
from burnish.runs.folder import VERDICT_FILE, RunFolder
from burnish.templates.choosing import TEMPLATE_FILE
from burnish.training.verdict import Judgement, Verdict

if TYPE_CHECKING:
    from burnish.templates.chat import ChatTemplate

CARD_FILE = "README.md"

_KINDS = {"peft": "A LoRA adapter for", "merged": "A LoRA adapter merged into"}
_LIBRARIES = {"peft": "peft", "merged": "transformers", "gguf": "gguf"}
_VERDICTS = {
    "better": "Better than {}",
    "worse": "Worse than {}",
    "unclear": "No clear change from {}",
}


@dataclass(frozen=True)
class Card:
    adapter: Path
    run: RunFolder | None
    config: Config
    source: ModelSource
    system: str | None
    template: "ChatTemplate"

    @property
    def name(self) -> str:
        if not self.run:
            return self.adapter.resolve().name
        return self.run.name + (f"/step-{self._step}" if self._step else "")

    def text(self, export: Export) -> str:
        protect(self.config.secrets)
        is_adapter = export.format == "peft"
        base = {"base_model_relation": "adapter" if is_adapter else "finetune"}
        data = ModelCardData(
            **(base | {"base_model": self.source.id} if self.source.commit else {}),  # type: ignore[arg-type]
            library_name=_LIBRARIES[export.format],
            pipeline_tag="image-text-to-text" if self.template.sees_images else "text-generation",
            tags=["burnish", "lora"],
        )
        kind = _KINDS["peft" if is_adapter else "merged"]
        blocks = [
            f"---\n{data.to_yaml()}\n---",
            f"# {_code(self.name)}",
            f"{kind} {_code(self._base)}. That model's licence applies.",
            _listed(self._facts(export)),
            "## Verdict",
            *self._verdict(export),
            "## Use",
            *self._use(export),
            *(["## Warnings", _listed(map(_plain, export.warnings))] if export.warnings else []),
        ]
        return "\n\n".join(blocks) + "\n"

    @property
    def _base(self) -> str:
        return self.source.id if self.source.commit else self.source.folder.name

    @property
    def _step(self) -> int | None:
        saved = checkpoints(self.run) if self.run else []
        return next((one.step for one in saved if one.path.samefile(self.adapter)), None)

    def _facts(self, export: Export) -> Iterator[str]:
        if self.source.commit:
            yield f"Base commit: {_code(self.source.commit)}"
        if self.run:
            manifest = self.run.manifest()
            if not self.source.commit:
                yield f"Digest of the base model's files: {_code(manifest['digests']['model'])}"
            tasks = f"{manifest['train_tasks']:,} task(s)"
            yield f"Trained with Burnish: {self.config.algorithm.upper()} on {tasks}"
            yield f"Data digest: {_code(manifest['digests']['tasks'])}"
        if export.rounding:
            yield f"Stored in {export.dtype}: {export.rounding}"

    def _verdict(self, export: Export) -> Iterator[str]:
        if self._step:
            yield f"None. This is the checkpoint of step {self._step:,}, not the run's result."
        elif not (verdict := self._stored_verdict()) or verdict.verdict == "not measured":
            yield "None. This adapter has not been compared with its base on held-out tasks."
        else:
            start = "the adapter that it started from" if verdict.started_from else "the base model"
            yield f"After step {verdict.adapter_step:,}. {_judged(verdict, start)}"
            parts = verdict.environments.items()
            if parts:
                yield _listed(f"{_code(name)}: {_judged(part, start)}" for name, part in parts)
            if self.config.eval.patience:
                yield "That step was chosen on the same tasks, which flatters it."
            if verdict.warnings:
                yield f"The run ended with {len(verdict.warnings)} warning(s), not shown here."
            if export.dtype not in (None, "float32"):
                yield f"That was measured on the adapter, before any rounding to {export.dtype}."

    def _stored_verdict(self) -> Verdict | None:
        if self.run and self.run.has_adapter() and self.run.adapter.samefile(self.adapter):
            try:
                return Verdict.model_validate(self.run.read(VERDICT_FILE))
            except ValidationError:  # the run was stopped before it had one
                return None
        return None

    def _use(self, export: Export) -> Iterator[str]:
        thinking = self.config.thinking
        if export.format == "gguf":
            switch = "" if thinking is None else f" --reasoning {'on' if thinking else 'off'}"
            yield _fenced(f"llama-server --model {GGUF_FILE} --temp 0{switch}", "sh")
            if self.system:
                yield "It was trained with this system message, so send it with each request:"
                yield _fenced(redact(self.system), "text")
        else:
            yield "In this folder:"
            yield _fenced("\n".join(self._python(export)), "python")
        train = self.config.train
        if train.stop_sequences:
            yield f"In training, replies ended at {_code(repr(redact(train.stop_sequences)))}."
        if train.structured_outputs:
            yield "In training, replies were held to a structure, which these files do not enforce."
        if self.config.image_processor and export.format == "peft":
            yield f"The image processor was given {_code(repr(self.config.image_processor))}."

    def _python(self, export: Export) -> Iterator[str]:
        source, is_adapter = self.source, export.format == "peft"
        auto = (
            "AutoModelForImageTextToText" if self.template.sees_images else "AutoModelForCausalLM"
        )
        place = repr(self._base if is_adapter else ".")
        place += f", revision={source.commit!r}" if is_adapter and source.commit else ""
        place += ", trust_remote_code=True" if source.trusted else ""
        if is_adapter:
            yield "from peft import PeftModel"
        yield f"from transformers import {auto}, AutoTokenizer\n"
        if is_adapter and not source.commit:
            yield "# The base model was a local folder: give its path."
        yield f"tokenizer = AutoTokenizer.from_pretrained({place})"
        yield f"model = {auto}.from_pretrained({place})"
        if is_adapter:
            yield "model = PeftModel.from_pretrained(model, '.')"
        if is_adapter and TEMPLATE_FILE in export.files:
            yield f"tokenizer.chat_template = open({TEMPLATE_FILE!r}, encoding='utf-8').read()"
        if TEMPLATE_FILE in export.files or self.template.tokenizer.chat_template:
            thinking = self.config.thinking
            yield "messages = ["
            if self.system:
                yield f"    {{'role': 'system', 'content': {redact(self.system)!r}}},"
            yield "    {'role': 'user', 'content': 'Hello'},\n]"
            yield "inputs = tokenizer.apply_chat_template("
            switch = "" if thinking is None else f", enable_thinking={thinking}"
            yield f"    messages, add_generation_prompt=True, return_tensors='pt'{switch}\n)"
        else:
            yield "inputs = tokenizer('Hello', return_tensors='pt')"
        most = self.config.train.max_completion_tokens
        yield f"ending = {{'max_new_tokens': {most}, 'eos_token_id': {[*self.template.stop_ids]}}}"
        # transformers applies a model's own penalty even to greedy replies. Burnish has none.
        penalty = source.read_json("generation_config.json").get("repetition_penalty")
        greedy = "do_sample=False" + ("" if penalty in (None, 1) else ", repetition_penalty=1.0")
        yield f"output = model.generate(**inputs, **ending, {greedy})"
        yield "reply = output[0, inputs['input_ids'].shape[1] :]"
        yield "print(tokenizer.decode(reply, skip_special_tokens=True))"


def _judged(judgement: Judgement, start: str) -> str:
    if judgement.verdict == "not measured":
        return "Not measured."
    measure = judgement.judged_by
    before, after = (getattr(side, measure) for side in (judgement.base, judgement.tuned))
    interval = getattr(judgement, "interval" if measure == "score" else f"{measure}_interval")
    within = (
        " (95% interval of the change: {:+.3f} to {:+.3f})".format(*interval) if interval else ""
    )
    return (
        f"**{_VERDICTS[judgement.verdict].format(start)}**: on {judgement.n:,} held-out task(s), "
        f"the {measure} went from {before:.3f} to {after:.3f}{within}."
    )


def _listed(items: Iterator[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_<\[&]", r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    text = " ".join(redact(text).splitlines())
    ticks, gap = _more_ticks_than(text, 1), " " * ("`" in text)
    return f"{ticks}{gap}{text}{gap}{ticks}"


def _fenced(text: str, language: str) -> str:
    ticks = _more_ticks_than(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _more_ticks_than(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
