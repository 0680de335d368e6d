"""Every setting, with its type, range and default."""

from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from burnish.config.launcher import LauncherConfig
from burnish.config.section import Count, CountOrZero, NotNegative, Positive, Section, Text
from burnish.config.structure import StructureConfig
from burnish.errors import shorten

TEACHER_KEY, SAMPLER_KEY = "BURNISH_TEACHER_KEY", "BURNISH_SAMPLER_KEY"
BUILT_IN_HOOKS = ("routing",)  # each is a function of that name, in a module of that name
MAX_ENVIRONMENTS = 32
FURTHER = "eval."  # starts the name of an environment that is only scored, and no other
ENVIRONMENT_NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$"  # it names a folder, and is part of a key


class EnvironmentConfig(Section):
    id: Text
    params: dict[str, Any] = {}
    manifest: Text | None = None
    pip: list[Text] = []
    secrets: list[Text] = []
    timeout_seconds: float = Field(default=120.0, gt=0, le=10**6)
    workers: int | None = Field(default=None, ge=1, le=1024)
    max_check_calls: CountOrZero | None = None


class WeightedConfig(EnvironmentConfig):
    """One environment of several."""

    weight: float = Field(default=1.0, gt=0, le=10**6)


class TrainConfig(Section):
    epochs: Count = 1
    max_steps: Count | None = None
    max_examples: Count | None = None
    learning_rate: Positive | None = None
    lr_schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: CountOrZero | None = None
    updates_per_step: int = Field(default=1, ge=1, le=1024)
    max_off_policy_steps: int = Field(default=0, ge=0, le=64)
    lora_rank: int = Field(default=16, ge=1, le=1024)
    lora_alpha: Positive | None = None
    lora_targets: Annotated[list[Text], Field(min_length=1, max_length=10_000)] | None = None
    lora_plus_ratio: float = Field(default=1.0, gt=0, le=1000)
    init_from_adapter: Text | None = None
    batch_size: int = Field(default=8, ge=1, le=65536)
    prompts_per_step: int = Field(default=4, ge=1, le=4096)
    group_size: int = Field(default=8, ge=1, le=1024)
    temperature: float = Field(default=1.0, ge=0.01, le=100)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: Count | None = None
    min_p: float = Field(default=0.0, ge=0, lt=1)
    stop_sequences: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default=[], max_length=64
    )
    structured_outputs: StructureConfig | None = None
    max_context_tokens: Count | None = None
    max_completion_tokens: Count = 256
    min_completion_tokens: CountOrZero = 0
    max_turns: Count = 50
    max_episode_tokens: Count | None = None
    mask_truncated: bool = False
    credit_assignment: Literal["per_episode", "per_turn"] = "per_episode"
    length_penalty_coef: NotNegative = 0.0
    thinking_length_penalty_coef: NotNegative = 0.0
    advantage: Text = "centered"
    loss: Text | None = None
    clip_low: float = Field(default=0.2, gt=0, lt=1)
    clip_high: Positive | None = None
    kl_penalty_coef: NotNegative = 0.0
    entropy_quantile: float = Field(default=1.0, gt=0, le=1)
    refill_rounds: int = Field(default=0, ge=0, le=100)
    retire_solved_after: Count | None = None
    solved_reward: float = 1.0
    teacher_model: Text | None = None
    teacher_url: Text | None = None
    teacher_tokenizer: Text | None = None
    teacher_system: Annotated[str, Field(min_length=1, max_length=10**6)] | None = None
    reward_weight: NotNegative = 0.0
    forward_kl_share: float = Field(default=0.5, ge=0, le=1)
    save_every: Count = 50
    save_at_steps: list[Count] = []
    keep_checkpoints: Count | None = None

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2 * self.lora_rank


class HookConfig(Section):
    id: Text
    params: dict[str, Any] = {}

    @property
    def summary(self) -> str:
        return ", ".join([self.id, *(f"{k} = {shorten(v, 40)}" for k, v in self.params.items())])


class EvalConfig(Section):
    max_examples: CountOrZero = 200
    every: Count | None = None
    patience: Count | None = None
    temperature: float = Field(default=0.0, ge=0, le=100)
    fresh: bool = False
    environments: dict[Annotated[str, Field(pattern=ENVIRONMENT_NAME)], EnvironmentConfig] = {}


class ComputeConfig(Section):
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d{1,3})?)$")
    dtype: Literal["auto", "float32", "bfloat16", "int16"] = "auto"
    kernel: Literal["auto", "plain", "onednn", "native", "flex"] = "auto"
    backend: Literal["auto", "tuned", "general"] = "auto"
    quantization: Literal["8bit", "4bit"] | None = None
    processes: int | None = Field(default=None, ge=1, le=64)
    fsdp: bool | None = None
    sequence_parallel: int | None = Field(default=None, ge=1, le=64)
    token_budget: Count | None = None
    activation_checkpointing: bool | None = None
    price_per_hour: Positive | None = None


class SamplerConfig(Section):
    """What samples for the run: servers at `url` or on `devices`, or some of its `processes`."""

    url: list[Text] = Field(default=[], max_length=256)
    devices: list[Annotated[str, Field(pattern=r"^(cpu|mps|cuda:\d{1,3})$")]] = Field(
        default=[], max_length=64
    )
    processes: Count | None = None
    max_mismatch: Positive | None = None

    @field_validator("url", "devices", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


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
    chat_template: Text | None = None
    trust_remote_code: bool = False
    image_processor: dict[str, Any] = {}
    environment: EnvironmentConfig | None = None
    environments: dict[Annotated[str, Field(pattern=ENVIRONMENT_NAME)], WeightedConfig] = {}
    train: TrainConfig = TrainConfig()
    hook: HookConfig | None = None
    eval: EvalConfig = EvalConfig()
    compute: ComputeConfig = ComputeConfig()
    sampler: SamplerConfig | None = None
    launcher: LauncherConfig = LauncherConfig()
    limits: LimitsConfig = LimitsConfig()
    wandb: WandbConfig | None = None
    tensorboard: TensorboardConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_reply_to_distil(cls, settings: Any) -> Any:
        """A teacher needs no group to compare with. A reward does."""
        is_opd = isinstance(settings, dict) and settings.get("algorithm") == "opd"
        train = settings.get("train", {}) if is_opd else None
        if isinstance(train, dict) and not train.get("reward_weight"):
            return settings | {"train": {"group_size": 1, **train}}
        return settings

    @model_validator(mode="after")
    def _in_one_form(self) -> Self:
        if bool(self.environment) == bool(self.environments):
            raise ValueError("It takes either [environment] or [environments.NAME]")
        return self

    @model_serializer(mode="wrap")
    def _without_the_other_form(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = "environments" if self.environment else "environment"
        return {key: value for key, value in serialise(self).items() if key != unused}

    @property
    def members(self) -> Mapping[str, EnvironmentConfig]:
        """Its environments by name. That of a lone `[environment]` is empty."""
        return {"": self.environment} if self.environment else self.environments

    @property
    def further(self) -> Mapping[str, EnvironmentConfig]:
        """The environments that are only scored."""
        return {FURTHER + name: one for name, one in self.eval.environments.items()}

    @property
    def every_member(self) -> Mapping[str, EnvironmentConfig]:
        return {**self.members, **self.further}

    @property
    def weights(self) -> dict[str, float]:
        return {name: one.weight for name, one in self.environments.items()} or {"": 1.0}

    @property
    def secrets(self) -> list[str]:
        """The variables whose values must not be stored or shown."""
        listed = [name for one in self.every_member.values() for name in one.secrets]
        return [TEACHER_KEY, SAMPLER_KEY, *listed]

    def needed_variables(self, keys: Container[str] = (TEACHER_KEY, SAMPLER_KEY)) -> dict[str, str]:
        """On another machine, each with what needs it. Its servers ask only for these `keys`."""
        members = self.every_member.values()
        needed = {name: "the environment" for one in members for name in one.secrets}
        if self.wandb:
            needed["WANDB_API_KEY"] = "[wandb]"
        if self.train.teacher_url and TEACHER_KEY in keys:
            needed[TEACHER_KEY] = "the teacher's server"
        if self.sampler and self.sampler.url and SAMPLER_KEY in keys:
            needed[SAMPLER_KEY] = "the sampler's server"
        return needed

    @property
    def learns_from_reward(self) -> bool:
        return self.algorithm == "grpo" or self.train.reward_weight > 0

    @property
    def samples_from_servers(self) -> bool:
        return bool(self.sampler and not self.sampler.processes)

    @property
    def processes_per_node(self) -> int:
        """Unless it is set, one for each GPU that the launcher asks for and no server takes."""
        served = sum(d != "cpu" for d in self.sampler.devices) if self.sampler else 0
        return self.compute.processes or max(1, self.launcher.gpus_per_node - served)

    @property
    def processes(self) -> int:
        return self.launcher.nodes * self.processes_per_node

    @property
    def learning_processes(self) -> int:
        """They come first, and the rest only sample."""
        return self.processes - ((self.sampler and self.sampler.processes) or 0)

    @property
    def tasks_per_step(self) -> int:
        return self.train.batch_size if self.algorithm == "sft" else self.train.prompts_per_step


def section_of(name: str) -> str:
    """Where the config has the environment of this name."""
    if name.startswith(FURTHER):
        return f"eval.environments.{name.removeprefix(FURTHER)}"
    return f"environments.{name}" if name else "environment"


SECTIONS: dict[str, type[Section]] = {
    "": Config,
    "environment": EnvironmentConfig,
    "environments.NAME": WeightedConfig,
    "train": TrainConfig,
    "train.structured_outputs": StructureConfig,
    "hook": HookConfig,
    "eval": EvalConfig,
    "eval.environments.NAME": EnvironmentConfig,
    "compute": ComputeConfig,
    "sampler": SamplerConfig,
    "launcher": LauncherConfig,
    "limits": LimitsConfig,
    "wandb": WandbConfig,
    "tensorboard": TensorboardConfig,
}
