"""ROLL's estimator, loss and optimiser."""

import math
from typing import Any, Literal

from pydantic import PositiveInt

from roll.config.from_roll.source import Source, given

_ESTIMATORS = {
    "gae": "gae",
    "grpo": "grpo",
    "reinforce": "grpo",  # both are the episode's score
    "step_reinforce": "reinforce",
    "gigpo": "gigpo",
}
_GROUPINGS = {"traj_group_id": "group", "tags": "env", "batch": "batch"}
_METHODS = {"identity": (0, 0), "mean": (1, 0), "mean_std": (1, 1), "asym_clip": (1, 1)}
_AVERAGES = {
    "token-mean": "tokens",
    "seq-mean-token-mean": "samples",
    "seq-mean-token-sum": "sample_sums",
}
_SCHEDULES = {name: name for name in ("constant", "linear", "cosine")}


def read_algo(file: Source) -> dict[str, Any]:
    return given(**_advantages(file), **_normalisation(file["reward_normalization"]), **_loss(file))


def _advantages(file: Source) -> dict[str, Any]:
    algo = {"estimator": (estimator := file.choose("adv_estimator", _ESTIMATORS, "gae"))}
    if estimator == "gae":
        algo |= {"gamma": file.get("gamma", float), "lam": file.get("lambd", float)}
        file.change("adv_estimator", "our gae applies gamma and lambd once a turn, not a token")
    elif estimator != "grpo":
        algo["gamma"] = file.get("step_reward_gamma", float, 0.95)
    if estimator == "gigpo":
        algo["episode_weight"] = file.get("episode_reward_weight", float)
        algo["step_weight"] = file.get("step_reward_weight", float)
    if whiten := file.get("whiten_advantages", bool):
        file.change("whiten_advantages", "each turn counts once, whatever its length")
    return algo | {
        "score_clip": file.get("reward_clip", float) or None,
        "whiten": whiten,
        "advantage_clip": file.get("advantage_clip", float) or None,
    }


def _normalisation(section: Source) -> dict[str, str]:
    group = section.choose("grouping", _GROUPINGS, "batch")
    scopes = ["group" if on else None for on in section.choose("method", _METHODS, "identity")]
    names, ours = ("norm_mean_type", "norm_std_type"), {"group": group, "batch": "batch"}
    for index, name in enumerate(names):
        if name in section.names():
            scopes[index] = section.get(name, Literal["group", "batch"])
    mean, std = (ours.get(str(scope), "none") for scope in scopes)
    return {"mean_over": mean, "std_over": std}


def _loss(file: Source) -> dict[str, Any]:
    actor, low = file["actor_train"], file.get("pg_clip", float, 0.2)
    worker = actor.get("worker_cls", str, "roll.")
    if not worker.startswith("roll."):
        actor.refuse("worker_cls", f"we can't run {worker}")
    place = actor if "pg_variant" in actor else file
    if "pg" in worker.lower() and "pg_variant" not in place:
        actor.refuse("worker_cls", f"{worker} needs a pg_variant of ppo or cispo")
    loss, high = place.choose("pg_variant", {"ppo": "ppo", "cispo": "cispo"}, "ppo"), low
    dual_clip = 1 + 2 * low if file.get("dual_clip_loss", bool) and low else None
    if file.get("use_pg_clip_range", bool):
        low, high = (file.get(f"pg_clip_{side}", float, 0.2) for side in ("low", "high"))
    if loss == "cispo":
        low = place.get("cispo_epsilon_low", float, low)
        high = place.get("cispo_epsilon_high", float, high)
    if file.get("add_token_level_kl", bool) and file.get("init_kl_coef", float) != 0:
        file.refuse("add_token_level_kl", "we have the KL in the loss alone: use_kl_loss")
    cap = None
    if "train_infer_correction" in file:
        settings = file.get("train_infer_correction", dict[str, Any]).get("is_weight") or {}
        cap = settings.get("upper_bound") if isinstance(settings, dict) else None
        how = "tokens are weighted only under rollout.lag: 1, one by one, and none is filtered"
        file.change("train_infer_correction", how)
    return {
        "loss": loss,
        "epochs": file.get("ppo_epochs", PositiveInt),
        "clip_low": low,
        "clip_high": high,
        "dual_clip": dual_clip,
        "importance_cap": cap,
        "average": file.choose("loss_agg_mode", _AVERAGES, "seq-mean-token-mean"),
        "entropy_coef": file.get("entropy_loss_coef", float),
        "kl_coef": file.get("kl_loss_coef", float) if file.get("use_kl_loss", bool) else None,
    }


def read_optimiser(
    file: Source, values: dict[str, Any], copies: int, epochs: int
) -> tuple[int, dict[str, Any]]:
    """The minibatches, and the trainer's keys. `copies` is ROLL's number of data-parallel ranks."""
    args, envs = file["actor_train"]["training_args"], values["envs"].values()
    sizes = ("per_device_train_batch_size", "gradient_accumulation_steps")
    at_once = copies * math.prod(args.get(name, PositiveInt, 1) for name in sizes)
    episodes = values["rollout"]["group_size"] * sum(env["groups"] for env in envs)
    minibatches = max(1, round(episodes / at_once))
    if any(env["groups"] and env["manager"] == "step" for env in envs):
        how = f"{minibatches} minibatches, by episodes. ROLL counts turns, and so takes more"
        args.change(sizes[0], how)
    elif episodes != minibatches * at_once:
        args.change(sizes[0], f"{minibatches} even minibatches, not {at_once} samples in each")

    warmup = args.get("warmup_steps", int, 0) / (minibatches * epochs)
    if warmup and minibatches * epochs > 1:
        args.change("warmup_steps", f"{math.ceil(warmup)}, as our schedules count pipeline steps")
    warmup = max(warmup, args.get("warmup_ratio", float, 0) * values["max_steps"] * (not warmup))
    schedules = _SCHEDULES | {"constant_with_warmup": "constant"}
    betas = [args.get("adam_beta1", float, 0.9), args.get("adam_beta2", float, 0.99)]
    return minibatches, given(
        lr=args.get("learning_rate", float),
        weight_decay=args.get("weight_decay", float),
        schedule=args.choose("lr_scheduler_type", schedules, "constant"),
        warmup_steps=math.ceil(warmup),
        betas=betas if "adam_beta1" in args or "adam_beta2" in args else None,
        max_grad_norm=file.get("max_grad_norm", float, args.get("max_grad_norm", float)),
    )
