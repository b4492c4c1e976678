"""Every config key, with its type, default and limits. docs/config.md explains them."""

from string import Formatter
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from roll.config.engine_settings import check_deepspeed, check_vllm
from roll.config.space import read_space
from roll.errors import suggest

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Scope = Literal["auto", "group", "env", "batch", "none"]
TEMPLATE_FIELDS = (
    *("observation", "instruction", "max_response_length", "history"),
    *("turn_idx", "turns_played", "turns_shown", "actions_left"),
)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if value is None and field.default_factory:  # a section with nothing under it
            return field.get_default(call_default_factory=True)
        if isinstance(value, bool) and field.annotation not in (bool, bool | None):
            raise ValueError("true and false are not values of this key")  # else they pass for 1
        if isinstance(value, str) and get_origin(field.annotation) is Literal:
            choices = {str(choice): choice for choice in get_args(field.annotation)}
            return choices.get(value.lower(), value)
        return value


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: Annotated[list[Name], Field(min_length=1)] = ["all-linear"]

    @field_validator("targets", mode="before")
    @classmethod
    def _from_text(cls, targets: Any) -> Any:
        return targets.replace(",", " ").split() if isinstance(targets, str) else targets


class ModelConfig(Section):
    path: Name
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    lora: LoraConfig | None = None
    template_args: dict[Name, Any] = Field(default_factory=dict)
    image_args: dict[Name, Any] = Field(default_factory=dict)
    freeze_vision: bool = False


class EnvConfig(Section):
    type: Name
    args: dict[str, Any] = Field(default_factory=dict)
    eval_args: dict[str, Any] = Field(default_factory=dict)
    manager: Literal["traj", "step", "vl_traj"] = "traj"
    groups: NonNegativeInt = 8
    eval_episodes: NonNegativeInt = 64
    max_turns: PositiveInt = 10
    max_new_tokens: PositiveInt = 64
    history: NonNegativeInt = 2
    system_prompt: str | None = None
    template: str = "{observation}"
    render: Literal["append", "afresh"] = "append"
    stop: list[Name] = []
    timeout: PositiveFloat = 60
    isolation: Literal["auto", "inline", "thread", "process"] = "auto"
    max_concurrent: PositiveInt | None = None
    max_observation: PositiveInt = 1_000_000

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop or []

    @field_validator("template")
    @classmethod
    def _known_fields(cls, template: str) -> str:
        hint = "Write {{ and }} for plain braces."
        try:
            fields = [parts[1:] for parts in Formatter().parse(template) if parts[1] is not None]
        except ValueError as error:
            raise ValueError(f"{error}. {hint}") from None
        for name, spec, conversion in fields:
            if name not in TEMPLATE_FIELDS:
                nearest = suggest(str(name), TEMPLATE_FIELDS)
                raise ValueError(f"{{{name}}} is not a field. {nearest} {hint}")
            if spec or conversion:
                raise ValueError(f"{{{name}}} takes no format. {hint}")
        return template

    @property
    def package(self) -> str:
        """The top-level module of a user's class, and so the name of its logger."""
        return self.type.split(":")[-2:][0].partition(".")[0] or "roll"

    def quotes(self, field: str) -> bool:
        return any(name == field for _, name, _, _ in Formatter().parse(self.template))

    @model_validator(mode="after")
    def _history_needs_step(self) -> Self:
        if self.quotes("history") and self.manager != "step":
            raise ValueError("{history} in the template needs manager: step")
        return self


class RolloutConfig(Section):
    group_size: PositiveInt = 8
    max_context: Annotated[int, Field(ge=2)] = 4096
    temperature: PositiveFloat = 1.0
    lag: Literal[0, 1] = 0
    drop_uniform_groups: bool = False
    refill_rounds: NonNegativeInt = 2
    max_error_rate: Share = 0.5


class EvalConfig(Section):
    every: NonNegativeInt = 10
    temperature: NonNegativeFloat = 1.0


class AlgoConfig(Section):
    estimator: Literal["gae", "grpo", "rloo", "reinforce", "gigpo"] = "grpo"
    loss: Literal["ppo", "gspo", "cispo"] = "ppo"
    gamma: Share = 1.0
    whiten: bool = False
    lam: Share = 0.95
    epochs: PositiveInt = 1
    minibatches: PositiveInt = 1
    clip_low: Share = 0.2
    clip_high: NonNegativeFloat = 0.2
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    entropy_coef: NonNegativeFloat = 0.0
    kl_coef: NonNegativeFloat = 0.0
    value_coef: NonNegativeFloat = 0.5
    step_weight: NonNegativeFloat = 1.0
    episode_weight: NonNegativeFloat = 1.0
    mean_over: Scope = "auto"
    std_over: Scope = "auto"
    score_clip: PositiveFloat | None = None
    advantage_clip: PositiveFloat | None = None
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    average: Literal["tokens", "samples", "sample_sums"] = "tokens"

    @property
    def mean_scope(self) -> str:
        usual = "group" if self.estimator in ("grpo", "gigpo", "rloo") else "none"
        return usual if self.mean_over == "auto" else self.mean_over

    @property
    def std_scope(self) -> str:
        usual = "group" if self.estimator in ("grpo", "gigpo") else "none"
        return usual if self.std_over == "auto" else self.std_over

    @model_validator(mode="before")
    @classmethod
    def with_own_defaults(cls, given: Any) -> Any:
        """Without a discount, GiGPO couldn't tell a detour from the straight way."""
        if isinstance(given, dict) and str(given.get("estimator")).lower() == "gigpo":
            return {"gamma": 0.95} | given
        return given


class OpenAIConfig(Section):
    base_url: Annotated[str, Field(pattern="^(?i)https?://")] | None = None
    api_key: Name | None = None
    model: Name | None = None
    retries: NonNegativeInt = 3
    timeout: PositiveFloat = 120
    concurrency: PositiveInt = 16
    extra: dict[str, Any] = Field(default_factory=dict)


class SamplerConfig(Section):
    backend: Literal["auto", "torch", "vllm", "random", "openai"] = "auto"
    workers: PositiveInt = 1
    lockstep: bool = True
    cache_gb: PositiveFloat = 2.0
    tensor_parallel: PositiveInt = 1
    vllm: Annotated[dict[str, Any], AfterValidator(check_vllm)] = Field(default_factory=dict)
    openai: OpenAIConfig = Field(default_factory=OpenAIConfig)

    @property
    def has_weights(self) -> bool:
        return self.backend not in ("random", "openai")


class TrainerConfig(Section):
    backend: Literal["auto", "torch", "deepspeed"] = "auto"
    workers: PositiveInt = 1
    zero_stage: Literal["auto", 0, 1, 2, 3] = "auto"
    deepspeed: Annotated[dict[str, Any], AfterValidator(check_deepspeed)] = Field(
        default_factory=dict
    )
    lr: NonNegativeFloat = 1e-6
    value_lr: NonNegativeFloat = 1e-3
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    schedule_steps: NonNegativeInt | None = None
    warmup_steps: NonNegativeInt = 0
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    pack_tokens: PositiveInt = 2048
    share_prefixes: bool = True
    gradient_checkpointing: bool = False


class CheckpointConfig(Section):
    every: NonNegativeInt = 10
    keep: PositiveInt = 2
    lease: Annotated[float, Field(ge=1)] = 30


class ResourcesConfig(Section):
    """What each worker asks of Ray, by the names that `ray status` shows."""

    trainer: dict[Name, NonNegativeFloat] = Field(default_factory=dict)
    sampler: dict[Name, NonNegativeFloat] = Field(default_factory=dict)
    env: dict[Name, NonNegativeFloat] = Field(default_factory=dict)

    @field_validator("*")
    @classmethod
    def _no_gpus(cls, asked: dict[str, float]) -> dict[str, float]:
        asked = {"CPU" if name.upper() == "CPU" else name: n for name, n in asked.items()}
        if "GPU" in map(str.upper, asked):
            raise ValueError("GPUs follow from the workers' counts and sampler.tensor_parallel")
        return asked


class ClusterConfig(Section):
    ray_address: Name | None = None
    remote_train: bool = True
    remote_eval: bool = True
    remote_env: bool = True
    remote_storage: bool = True
    env_workers: PositiveInt = 1
    max_restarts: NonNegativeInt = 3
    share_gpus: bool | None = None
    resources: ResourcesConfig = Field(default_factory=ResourcesConfig)


class EarlyStoppingConfig(Section):
    grace_steps: PositiveInt = 10
    reduction_factor: Annotated[float, Field(gt=1)] = 2


class SweepConfig(Section):
    space: Annotated[dict[str, Any], AfterValidator(read_space)] = Field(default_factory=dict)
    samples: PositiveInt = 1
    metric: Name = "eval/reward"
    mode: Literal["max", "min"] = "max"
    cpus: PositiveFloat = 1
    concurrent: PositiveInt | None = None
    early_stopping: EarlyStoppingConfig | None = None


_ONE_PROCESS = ClusterConfig(
    remote_train=False, remote_eval=False, remote_env=False, remote_storage=False
)


class Config(Section):
    exp_name: Name = "run"
    seed: int = 0
    output_dir: Name = "outputs/${exp_name}/${now:%Y%m%d-%H%M%S}"
    max_steps: NonNegativeInt = 40
    debug: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: PositiveInt | None = None
    model: ModelConfig
    envs: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], EnvConfig] = Field(min_length=1)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    algo: AlgoConfig = Field(default_factory=AlgoConfig)
    sampler: SamplerConfig = Field(default_factory=SamplerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    cluster: ClusterConfig | None = None
    sweep: SweepConfig | None = None
    track_with: list[Literal["tensorboard", "wandb", "mlflow"]] = ["tensorboard"]
    system_envs: dict[Annotated[str, Field(pattern="^[^=]+$")], str] = Field(default_factory=dict)
    profiler_output_dir: Name | None = None
    vars: dict[str, Any] = Field(default_factory=dict)

    @field_validator("system_envs", mode="before")
    @classmethod
    def _spell_booleans(cls, envs: Any) -> Any:
        if not isinstance(envs, dict):
            return envs
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in envs.items()}

    @property
    def placement(self) -> ClusterConfig:
        return self.cluster or _ONE_PROCESS

    @property
    def sees_images(self) -> bool:
        return any(env.manager == "vl_traj" for env in self.envs.values())

    @property
    def model_in_driver(self) -> bool:
        return not (self.placement.remote_train and self.placement.remote_eval)

    @property
    def takes_turns(self) -> bool:
        """Whether sampler and trainer may meet on a GPU. Ray can't see what the driver uses."""
        return bool(self.placement.share_gpus) or (self.device == "cuda" and self.model_in_driver)

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if self.max_steps and self.algo.mean_scope == "group" and self.rollout.group_size < 2:
            raise ValueError(
                f"{self.algo.estimator} compares the episodes of a group here (algo.mean_over), "
                "so rollout.group_size must be at least 2"
            )
        if self.rollout.drop_uniform_groups and self.rollout.group_size < 2:
            raise ValueError("rollout.drop_uniform_groups needs a rollout.group_size of at least 2")
        if self.max_steps and not any(env.groups for env in self.envs.values()):
            raise ValueError("every env has groups: 0, so there is nothing to train on")
        return self
