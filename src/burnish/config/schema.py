"""Every setting, with its type, range and default."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, le=10**9)]
CountOrZero = Annotated[int, Field(ge=0, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1, max_length=4096)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def updated(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class EnvironmentConfig(Section):
    id: Text
    params: dict[str, Any] = {}
    pip: list[Text] = []
    secrets: list[Text] = []
    timeout_seconds: float = Field(default=120.0, gt=0, le=10**6)
    workers: int | None = Field(default=None, ge=1, le=1024)
    max_check_calls: CountOrZero | None = None


class TrainConfig(Section):
    epochs: Count = 1
    max_steps: Count | None = None
    max_examples: Count | None = None
    learning_rate: Positive | None = None
    lora_rank: int = Field(default=16, ge=1, le=1024)
    lora_alpha: Positive | None = None
    batch_size: int = Field(default=8, ge=1, le=65536)
    prompts_per_step: int = Field(default=4, ge=1, le=4096)
    group_size: int = Field(default=8, ge=2, le=1024)
    temperature: float = Field(default=1.0, ge=0.01, le=100)
    max_context_tokens: Count | None = None
    max_completion_tokens: Count = 256
    min_completion_tokens: CountOrZero = 0
    max_turns: Count = 50
    max_episode_tokens: Count | None = None
    mask_truncated: bool = False
    credit_assignment: Literal["per_episode", "per_turn"] = "per_episode"
    save_every: Count = 50
    save_at_steps: list[Count] = []
    keep_checkpoints: Count | None = None

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2 * self.lora_rank


class EvalConfig(Section):
    max_examples: CountOrZero = 200
    every: Count | None = None
    patience: Count | None = None
    temperature: float = Field(default=0.0, ge=0, le=100)


class ComputeConfig(Section):
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d{1,3})?)$")
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    kernel: Literal["auto", "plain", "onednn"] = "auto"
    backend: Literal["auto", "tuned", "general"] = "auto"
    processes: Count = 1
    token_budget: Count | None = None
    activation_checkpointing: bool | None = None
    price_per_hour: Positive | None = None


class LauncherConfig(Section):
    kind: Literal["local", "inline"] = "local"


class LimitsConfig(Section):
    """For each phase, the longest that it may go without progress."""

    loading_seconds: Positive | None = None
    sampling_seconds: Positive | None = None
    update_seconds: Positive | None = None
    saving_seconds: Positive | None = None
    evaluation_seconds: Positive | None = None
    run_seconds: Positive | None = None
    max_attempts: int | None = Field(default=None, ge=1, le=1000)


class WandbConfig(Section):
    project: Text = "burnish"
    entity: Text | None = None
    run_name: Text | None = None


class TensorboardConfig(Section):
    folder: Text | None = None


class Config(Section):
    model: Text
    revision: Text | None = None
    algorithm: Literal["sft", "grpo", "opd"]
    seed: int = Field(default=42, ge=0, lt=2**63)
    thinking: bool | None = None
    environment: EnvironmentConfig
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    compute: ComputeConfig = ComputeConfig()
    launcher: LauncherConfig = LauncherConfig()
    limits: LimitsConfig = LimitsConfig()
    wandb: WandbConfig | None = None
    tensorboard: TensorboardConfig | None = None

    @property
    def tasks_per_step(self) -> int:
        return self.train.batch_size if self.algorithm == "sft" else self.train.prompts_per_step


SECTIONS: dict[str, type[Section]] = {
    "": Config,
    "environment": EnvironmentConfig,
    "train": TrainConfig,
    "eval": EvalConfig,
    "compute": ComputeConfig,
    "launcher": LauncherConfig,
    "limits": LimitsConfig,
    "wandb": WandbConfig,
    "tensorboard": TensorboardConfig,
}
