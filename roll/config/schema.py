"""Defines every config key, with its type, default and limits. docs/config.md explains the keys.

The base class is in section.py. The sections `envs`, `algo`, `sft`, `cluster` and `sweep` each have
a module of the same name.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from roll.config.algo import AlgoConfig as AlgoConfig
from roll.config.cluster import ONE_PROCESS, ClusterConfig
from roll.config.engine_settings import check_deepspeed, check_vllm
from roll.config.envs import EnvConfig as EnvConfig
from roll.config.section import (
    AdamBeta,
    Count,
    Fixed,
    Fraction,
    Free,
    Limit,
    Name,
    Numerics,
    Section,
)
from roll.config.section import OnResume as OnResume
from roll.config.sft import SFTConfig
from roll.config.sweep import SweepConfig

MAX_EPISODES = 1_000_000  # per batch or evaluation, since the driver keeps all of them in memory


class LoraConfig(Section):
    rank: Fixed[Count] = 16
    alpha: Fixed[PositiveFloat] = 32
    targets: Fixed[Annotated[list[Name], Field(min_length=1)]] = Field(default=["all-linear"])

    @field_validator("targets", mode="before")
    @classmethod
    def _split_targets(cls, targets: Any) -> Any:
        return targets.replace(",", " ").split() if isinstance(targets, str) else targets


class ModelConfig(Section):
    path: Fixed[Name]
    dtype: Fixed[Literal["auto", "float32", "bfloat16"]] = "auto"
    lora: LoraConfig | None = None
    template_args: Fixed[dict[Name, Any]] = Field(default_factory=dict)
    image_args: Fixed[dict[Name, Any]] = Field(default_factory=dict)
    freeze_vision: Fixed[bool] = False


class RolloutConfig(Section):
    group_size: Fixed[PositiveInt] = 8
    max_context: Fixed[Annotated[int, Field(ge=2)]] = 4096
    temperature: Fixed[PositiveFloat] = 1.0
    schedule: Fixed[Literal["batch", "stream"]] = "batch"
    lag: Fixed[NonNegativeInt] = 0
    drop_uniform_groups: Fixed[bool] = False
    refill_rounds: Fixed[NonNegativeInt] = 2
    max_error_rate: Limit[Fraction] = 0.5
    retries: Limit[NonNegativeInt] = 2
    retry_wait: Free[NonNegativeFloat] = 5


class EvalConfig(Section):
    every: Free[NonNegativeInt] = 10
    temperature: Free[NonNegativeFloat] = 1.0
    samples: Free[Count] = 1


class OpenAIConfig(Section):
    base_url: Free[Annotated[str, Field(pattern="^(?i)https?://")] | None] = None
    api_key: Free[Name | None] = None
    model: Free[Name | None] = None
    retries: Free[NonNegativeInt] = 3
    timeout: Free[PositiveFloat] = 120
    concurrency: Free[PositiveInt] = 16
    extra: Free[dict[str, Any]] = Field(default_factory=dict)


class SamplerConfig(Section):
    backend: Numerics[Literal["auto", "torch", "vllm", "random", "expert", "openai"]] = "auto"
    workers: Numerics[Count] = 1
    lockstep: Numerics[bool] = True
    cache_gb: Numerics[PositiveFloat] = 2.0
    tensor_parallel: Numerics[Count] = 1
    vllm: Numerics[Annotated[dict[str, Any], AfterValidator(check_vllm)]] = Field(
        default_factory=dict
    )
    openai: OpenAIConfig = Field(default_factory=OpenAIConfig)

    @property
    def has_weights(self) -> bool:
        """Whether the sampler loads the model's weights."""
        return self.backend not in ("random", "expert", "openai")


class TrainerConfig(Section):
    backend: Numerics[Literal["auto", "torch", "deepspeed"]] = "auto"
    workers: Numerics[Count] = 1
    zero_stage: Numerics[Literal["auto", 0, 1, 2, 3]] = "auto"
    deepspeed: Numerics[Annotated[dict[str, Any], AfterValidator(check_deepspeed)]] = Field(
        default_factory=dict
    )
    lr: Fixed[NonNegativeFloat] = 1e-6
    value_lr: Fixed[NonNegativeFloat] = 1e-3
    schedule: Fixed[Literal["constant", "linear", "cosine"]] = "constant"
    schedule_steps: Fixed[NonNegativeInt | None] = None
    warmup_steps: Fixed[NonNegativeInt] = 0
    betas: Fixed[tuple[AdamBeta, AdamBeta]] = (0.9, 0.99)
    weight_decay: Fixed[NonNegativeFloat] = 0.0
    max_grad_norm: Fixed[PositiveFloat] = 1.0
    pack_tokens: Numerics[PositiveInt] = 2048
    share_prefixes: Numerics[bool] = True
    gradient_checkpointing: Numerics[bool] = False


class WeightSyncConfig(Section):
    backend: Free[Literal["auto", "object_store", "broadcast", "ipc"]] = "auto"


class CheckpointConfig(Section):
    every: Free[NonNegativeInt] = 10
    keep: Free[PositiveInt] = 2
    best: Free[Name | None] = None
    best_mode: Free[Literal["max", "min"]] = "max"
    lease: Free[Annotated[float, Field(ge=1)]] = 30


@dataclass
class Origin:
    """Where a config came from. It plays no part in comparing two configs."""

    # The config that release df39102 made of the same file and overrides, if that may differ.
    earlier: "Config | None" = field(default=None, compare=False)


class Config(Section):
    """A whole run's config, as `roll.load_config` returns it."""

    exp_name: Fixed[Name] = "run"
    seed: Fixed[int] = 0
    output_dir: Free[Name] = "outputs/${exp_name}/${now:%Y%m%d-%H%M%S}"
    max_steps: Free[NonNegativeInt] = 40
    debug: Free[bool] = True
    device: Numerics[Literal["auto", "cpu", "cuda"]] = "auto"
    threads: Numerics[Count | None] = None
    stall_timeout: Limit[Annotated[float, Field(ge=1)] | None] = 1800
    resume_from: Fixed[Name | None] = None
    model: ModelConfig
    envs: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], EnvConfig] = Field(default_factory=dict)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    algo: AlgoConfig = Field(default_factory=AlgoConfig)
    sft: SFTConfig = Field(default_factory=SFTConfig)
    sampler: SamplerConfig = Field(default_factory=SamplerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    weight_sync: WeightSyncConfig = Field(default_factory=WeightSyncConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: ClusterConfig | None = None
    sweep: SweepConfig | None = None
    track_with: Free[list[Literal["tensorboard", "wandb", "mlflow"]]] = Field(
        default=["tensorboard"]
    )
    system_envs: Numerics[dict[Annotated[str, Field(pattern="^[^=]+$")], str]] = Field(
        default_factory=dict
    )
    profiler_output_dir: Free[Name | None] = None
    vars: Free[dict[str, Any]] = Field(default_factory=dict)
    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    @field_validator("system_envs", mode="before")
    @classmethod
    def _booleans_as_text(cls, envs: Any) -> Any:
        if not isinstance(envs, dict):
            return envs
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in envs.items()}

    @property
    def placement(self) -> ClusterConfig:
        """The `cluster` section or, if there is none, one that puts every worker in the driver."""
        return self.cluster or ONE_PROCESS

    @property
    def uses_images(self) -> bool:
        return self.sft.images or any(env.manager == "vl_traj" for env in self.envs.values())

    @property
    def trains_vision(self) -> bool:
        """Whether the vision encoder of a vision-language model is trained."""
        return self.uses_images and not self.model.freeze_vision

    @property
    def auto_importance(self) -> str:
        """What `algo.importance: auto` stands for, once `sampler.backend` is resolved."""
        return "token" if self.rollout.lag or self.sampler.backend == "vllm" else "none"

    @property
    def model_in_driver(self) -> bool:
        """Whether the trainer or a sampler runs in the driver's process."""
        return not (self.placement.remote_train and self.placement.remote_eval)

    @property
    def colocated(self) -> bool:
        """Whether a sampler and the trainer may share a GPU.

        A model in the driver counts as sharing, because Ray can't see which GPU the driver uses.
        """
        return bool(self.placement.share_gpus) or (self.device == "cuda" and self.model_in_driver)

    @property
    def shares_weights(self) -> bool:
        """Whether the torch sampler uses the trainer's own tensors, instead of a copy of them.

        Both must run in the driver, and the sampler must never need weights older than the newest.
        With LoRA the sampler still holds its own merged weights.
        """
        placement, rollout = self.placement, self.rollout
        in_driver = not (placement.remote_train or placement.remote_eval)
        takes_turns = rollout.schedule == "batch" and not rollout.lag
        is_plain = self.trainer.zero_stage == 0 and self.sampler.backend == "torch"
        return self.device == "cpu" and in_driver and takes_turns and is_plain

    @property
    def overlaps(self) -> bool:
        """Whether later batches are collected while the trainer updates the weights."""
        return bool(self.rollout.lag) and self.placement.remote_train and not self.colocated

    @model_validator(mode="after")
    def _check_episode_counts(self) -> Self:
        envs, size = self.envs.values(), self.rollout.group_size
        batch = sum(env.max_groups for env in envs) * size
        counts = {
            "the envs' groups times rollout.group_size": batch,
            "the batches that rollout.lag collects ahead": batch * self.rollout.lag,
            "the envs' eval_episodes": sum(env.eval_episodes for env in envs) * self.eval.samples,
        }
        for keys, count in counts.items():
            if count > MAX_EPISODES:
                raise ValueError(
                    f"{keys} make {count:,} episodes, and the limit is {MAX_EPISODES:,}"
                )
        return self

    @model_validator(mode="after")
    def _check_can_train(self) -> Self:
        # `roll sft` uses envs only to evaluate, so the other commands check this when they start.
        if not self.sft.data and (problem := self.obstacle_to_rl()):
            raise ValueError(problem)
        return self

    def obstacle_to_rl(self) -> str | None:
        """Returns why `max_steps` steps of reinforcement learning can't run, or None."""
        if not self.envs:
            return "envs is missing: name at least one env"
        if self.max_steps and self.algo.mean_scope == "group" and self.rollout.group_size < 2:
            return (
                f"{self.algo.estimator} subtracts each group's mean score (algo.mean_over), "
                "so rollout.group_size must be at least 2"
            )
        if self.max_steps and self.rollout.drop_uniform_groups and self.rollout.group_size < 2:
            return "rollout.drop_uniform_groups needs a rollout.group_size of at least 2"
        if step := self.first_empty_step(self.max_steps):
            when = f" at step {step}" * any(env.max_groups for env in self.envs.values())
            return f"every env has groups: 0{when}, so there is nothing to train on"
        return None

    def first_empty_step(self, steps: int) -> int | None:
        """Returns the first step, up to `steps`, in whose batch no env has a group."""
        envs = self.envs.values()
        changes = {1, *(step for env in envs for step in env.group_schedule)}
        empty = [step for step in changes if not any(env.groups_at(step) for env in envs)]
        return min((step for step in empty if 1 <= step <= steps), default=None)
