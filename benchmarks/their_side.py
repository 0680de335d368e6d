"""The other side of a speed benchmark: TRL, alone or with vLLM or Unsloth, or `generate`."""

from dataclasses import dataclass
from pathlib import Path

from turns import Clock
from workloads import GROUP, LEARNING_RATE, RANK, Chat, Workload, reward

LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
BEST_ON_A_CPU = {"grpo": 4, "sft": 8}  # sequences in a micro-batch


@dataclass(frozen=True)
class Rival:
    dtype: str
    autocast: bool = False
    package: str | None = None  # which needs CUDA
    micro_batch: int | None = None


RIVALS = {
    "float32": Rival("float32"),
    "bfloat16": Rival("bfloat16"),
    "bfloat16+autocast": Rival("bfloat16", autocast=True),
    "vllm": Rival("bfloat16", autocast=True, package="vllm"),
    "unsloth": Rival("bfloat16", autocast=True, package="unsloth"),
}


def train(
    model: str,
    device: str,
    rival: Rival,
    work: Workload,
    rows: list[tuple[Chat, str | None]],
    folder: Path,
    clock: Clock,
) -> None:
    parts = _unsloth(model) if rival.package == "unsloth" else _peft(model)  # it patches TRL
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Steps(TrainerCallback):
        def on_train_begin(self, *args: object, **kwargs: object) -> None:
            trainer.optimizer.step = clock.timing("update", trainer.optimizer.step)
            clock.start()

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            clock.counts["update"] -= clock.counts["sampling"]  # it samples within a training step
            clock.end_step()

    def rewards(completions: list, completion_ids: list, **columns: object) -> list[float]:
        clock.counts["targets"] = sum(map(len, completion_ids))
        return [reward(None, messages[0]["content"]) for messages in completions]

    sequences = work.per_step * (GROUP if work.kind == "grpo" else 1)
    micro_batch = rival.micro_batch or (BEST_ON_A_CPU[work.kind] if device == "cpu" else sequences)
    settings = {
        "output_dir": str(folder),
        "model_init_kwargs": None if rival.package == "unsloth" else {"dtype": rival.dtype},
        "bf16": rival.autocast,
        "use_cpu": device == "cpu",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "learning_rate": LEARNING_RATE,
        "max_steps": len(rows) // work.per_step,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    columns = {"prompt": [chat for chat, _ in rows]}
    if work.kind == "sft":
        columns["completion"] = [[{"role": "assistant", "content": gold}] for _, gold in rows]
        parts["args"] = trl.SFTConfig(**settings, train_sampling_strategy="sequential")
    else:
        shortest = "min_tokens" if rival.package == "vllm" else "min_new_tokens"
        parts["reward_funcs"] = rewards
        parts["args"] = trl.GRPOConfig(
            **settings,
            num_generations=GROUP,
            max_completion_length=work.reply,
            generation_kwargs={} if work.data else {shortest: work.reply},
            shuffle_dataset=False,
            use_vllm=rival.package == "vllm",
        )
    kind = trl.SFTTrainer if work.kind == "sft" else trl.GRPOTrainer
    trainer = kind(**parts, train_dataset=Dataset.from_dict(columns), callbacks=[Steps()])
    trainer.training_step = clock.timing("update", trainer.training_step)
    if work.kind == "grpo":
        name = "_generate_and_score_completions"
        setattr(trainer, name, clock.timing("sampling", getattr(trainer, name)))
    trainer.train()


def _peft(model: str) -> dict[str, object]:
    from peft import LoraConfig

    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=LAYERS)
    return {"model": model, "peft_config": lora}


def _unsloth(model: str) -> dict[str, object]:
    from unsloth import FastLanguageModel

    base, tokenizer = FastLanguageModel.from_pretrained(model, load_in_4bit=False)
    lora = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": LAYERS}
    adapted = FastLanguageModel.get_peft_model(base, **lora, use_gradient_checkpointing=False)
    return {"model": adapted, "processing_class": tokenizer}


def sample(
    model: str, device: str, rival: Rival, work: Workload, chats: list[Chat], clock: Clock
) -> None:
    """Without an adapter, which is as fast as with one that is merged."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=rival.dtype).to(device)
    lengths = {"min_new_tokens": work.reply, "max_new_tokens": work.reply}
    for first in range(0, len(chats), work.per_step):
        prompts = tokenizer.apply_chat_template(
            chats[first : first + work.per_step], add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        made = clock.timing("sampling", network.generate)(
            **prompts, **lengths, do_sample=True, top_k=0, num_return_sequences=GROUP
        )
        clock.counts["targets"] = made[:, work.prompt :].numel()
        clock.end_step()
