"""Defines the config keys of the `algo` section."""

import re
from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from roll.config.section import (
    Count,
    Fixed,
    Fraction,
    Name,
    Section,
)

# The episodes over which the mean or standard deviation of scores is computed.
Scope = Literal["auto", "group", "env", "batch", "none"]


def _built_in_or_own(*built_ins: str) -> AfterValidator:
    """Accepts one of `built_ins` in any letter case, or a function as `module:function`."""

    def check(name: str) -> str:
        if name.lower() in built_ins:
            return name.lower()
        if not re.fullmatch(r"[^:\s]+:\w+", name):
            known = ", ".join(map(repr, built_ins))
            raise ValueError(f"this version supports {known} or module:function, not {name!r}")
        return name

    return AfterValidator(check)


Estimator = Annotated[str, _built_in_or_own("gae", "grpo", "rloo", "reinforce", "gigpo", "none")]
Loss = Annotated[str, _built_in_or_own("ppo", "gspo", "reinforce", "topr", "cispo")]


class TeacherConfig(Section):
    path: Fixed[Name]
    coef: Fixed[NonNegativeFloat] = 1.0


class AlgoConfig(Section):
    estimator: Fixed[Estimator] = "grpo"
    loss: Fixed[Loss] = "ppo"
    ratio: Fixed[Literal["token", "turn"]] = "token"
    gamma: Fixed[Fraction] = 1.0
    whiten: Fixed[bool] = False
    lam: Fixed[Fraction] = 0.95
    critic: Fixed[Literal["joint", "least_squares"]] = "joint"
    epochs: Fixed[Count] = 1
    minibatches: Fixed[PositiveInt] = 1
    clip_low: Fixed[Fraction] = 0.2
    clip_high: Fixed[NonNegativeFloat] = 0.2
    importance_cap: Fixed[Annotated[float, Field(ge=1)]] = 2.0
    entropy_coef: Fixed[NonNegativeFloat] = 0.0
    kl_coef: Fixed[NonNegativeFloat] = 0.0
    value_coef: Fixed[NonNegativeFloat] = 0.5
    step_weight: Fixed[NonNegativeFloat] = 1.0
    episode_weight: Fixed[NonNegativeFloat] = 1.0
    mean_over: Fixed[Scope] = "auto"
    std_over: Fixed[Scope] = "auto"
    score_clip: Fixed[PositiveFloat | None] = None
    advantage_clip: Fixed[PositiveFloat | None] = None
    dual_clip: Fixed[Annotated[float, Field(gt=1)] | None] = None
    average: Fixed[Literal["tokens", "turns", "samples", "sample_sums"]] = "tokens"
    mask_overlong: Fixed[bool] = False
    args: Fixed[dict[Name, Any]] = Field(default_factory=dict)
    importance: Fixed[Literal["auto", "token", "sequence", "none"]] = "auto"
    teacher: TeacherConfig | None = None

    @property
    def has_own_estimator(self) -> bool:
        return ":" in self.estimator

    @property
    def has_own_loss(self) -> bool:
        return ":" in self.loss

    @property
    def used_critic(self) -> str | None:
        """`critic`, or None if the estimator uses no critic."""
        return self.critic if self.estimator == "gae" else None

    def settings_for(self, built_in: Callable[..., Any]) -> dict[str, Any]:
        """Returns the keyword arguments for a built-in estimator or loss, from this section."""
        settings = dict(self) | {"mean_over": self.mean_scope, "std_over": self.std_scope}
        return {name: settings[name] for name in list(signature(built_in).parameters)[1:]}

    @property
    def mean_scope(self) -> str:
        """`mean_over`, with `auto` replaced by the estimator's default."""
        default = "group" if self.estimator in ("grpo", "gigpo", "rloo") else "none"
        return default if self.mean_over == "auto" else self.mean_over

    @property
    def std_scope(self) -> str:
        """`std_over`, with `auto` replaced by the estimator's default."""
        default = "group" if self.estimator in ("grpo", "gigpo") else "none"
        return default if self.std_over == "auto" else self.std_over

    @model_validator(mode="after")
    def _check_something_is_learned(self) -> Self:
        if self.estimator == "none" and not (self.teacher or self.has_own_loss):
            raise ValueError(
                "estimator: none ignores the rewards, so set algo.teacher or your own algo.loss"
            )
        return self

    @model_validator(mode="after")
    def _check_ratio_is_used(self) -> Self:
        if self.ratio == "turn" and self.has_own_loss:
            raise ValueError("ratio: turn is for the built-in losses; yours computes its own ratio")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _apply_estimator_defaults(cls, given: Any, validate: Any) -> Any:
        algo = validate(cls.with_estimator_defaults(given))
        if isinstance(given, dict):
            # Resuming needs to know which keys the user set, so the added defaults must not count.
            algo.model_fields_set.intersection_update(given)
        return algo

    @staticmethod
    def with_estimator_defaults(given: Any) -> Any:
        """Returns the raw `algo` section, with the defaults that depend on the estimator added.

        GiGPO defaults to a gamma below 1: without a discount, a detour would earn the same return
        as the direct path.
        """
        if isinstance(given, dict) and str(given.get("estimator")).lower() == "gigpo":
            return {"gamma": 0.95} | given
        return given
