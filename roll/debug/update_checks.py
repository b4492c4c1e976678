"""Implements the doctor's checks on the policy and critic updates.

Each check returns a message for the user if it finds its problem, and otherwise None.
"""

from math import hypot
from statistics import median, median_low

from roll.algo.statistics import mean
from roll.config.schema import Config
from roll.debug.history import RECENT, History

_MAX_KL_PER_UPDATE = 3  # nats


def logprob_gap(run: History) -> str | None:
    """Reports that the sampler and the trainer get different log-probs from the same weights."""
    means = run.by_step("policy/logprob_gap_mean")
    for step, gap in run.by_step("policy/logprob_gap").items():
        if not is_rounding(run.config, gap, means.get(step, 0)):
            return (
                f"at step {step} the sampler's and the trainer's log-probs differ by {gap:.3g} at "
                "equal weights, so the gradient is not that of the policy that played. One of them "
                "computes this model wrongly, or rounds too much. Try sampler.backend=torch, "
                "trainer.share_prefixes=false and model.dtype=float32, one at a time."
            )
    return None


def entropy_collapse(run: History) -> str | None:
    """Reports that the policy's entropy is near zero, although some env isn't solved."""
    entropies, envs = run.series("policy/entropy"), run.envs("train")
    if not (recent := run.recent("policy/entropy")) or all(env.is_solved() for env in envs):
        return None
    now = median_low(recent)
    if now >= max(0.05, 0.03 * entropies[0]):
        return None
    return (
        f"the entropy is {now:.2g} a token (it began at {entropies[0]:.2g}) and the task isn't "
        "solved, so the policy has stopped trying other replies. Lower trainer.lr, or raise "
        "algo.entropy_coef or rollout.temperature."
    )


def clip_saturated(run: History) -> str | None:
    """Reports that PPO clipping hit more than 25% of the tokens over several consecutive steps."""
    shares = run.by_step("policy/clip_fraction")
    for step in shares:
        window = [shares[s] for s in range(step - RECENT + 1, step + 1) if s in shares]
        has_lasted = len(window) == min(RECENT, len(shares) if run.is_over else RECENT)
        if has_lasted and mean(window) > 0.25:
            return (
                f"around step {step}, {mean(window):.0%} of the tokens were clipped, so the "
                "policy leaves the trust region and each batch's later optimiser steps are wasted. "
                "Lower trainer.lr, algo.epochs or algo.minibatches, or widen algo.clip_low and "
                "algo.clip_high."
            )
    return None


def kl_spike(run: History) -> str | None:
    """Reports a step in which a KL divergence is very large, or far above its earlier values."""
    for name in ("policy/step_kl", "policy/approx_kl", "policy/kl"):
        earlier: list[float] = []
        for step, kl in run.by_step(name).items():
            usual = median(earlier[-10:] or [0])
            largest = max(earlier, default=0)
            is_sudden = sum(map(bool, earlier)) >= RECENT and kl > max(1, 20 * largest)
            # policy/kl is measured against the reference model and grows as the policy learns, so
            # its limit is relative to its earlier values.
            if is_sudden or kl > (
                max(5, 10 * largest) if name == "policy/kl" else _MAX_KL_PER_UPDATE
            ):
                before = f", after about {usual:.2g} before" if earlier else ""
                return (
                    f"{name} is {kl:.3g} at step {step}{before}, so one update changed the policy "
                    "beyond recognition. Lower trainer.lr or algo.epochs, or raise "
                    "trainer.warmup_steps or algo.kl_coef."
                )
            earlier.append(kl)
    return None


def gradient_spike(run: History) -> str | None:
    """Reports a gradient that was not finite, or whose norm was far above the usual norm."""
    advice = (
        "An outlying reward or a diverging policy is the usual cause; layers/gradient/* shows "
        "where. Bound the env's reward, set algo.whiten=true, or lower trainer.lr."
    )
    for step, skipped in run.by_step("policy/skipped_updates").items():
        if skipped:
            return f"at step {step} the gradient was not finite, and was not applied. {advice}"
    norms = {step: norm for step, norm in run.by_step("policy/grad_norm").items() if norm}
    sizes, clip = list(norms.values()), run.config.trainer.max_grad_norm
    for index, (step, norm) in enumerate(norms.items()):
        # The first two norms have too few earlier ones, so they are compared with the next three.
        # They are often the largest in a healthy run, so they must be 100 times larger to count.
        others = sizes[:index] if index > 1 else sizes[:index] + sizes[2:5]
        if len(others) < 2 or (index < 2 and norm < 100 * max(1, *others)):
            continue
        usual = median(others[-20:])
        if norm > max(3 * max(others), 10 * usual, clip):  # under max_grad_norm, it is harmless
            return (
                f"the gradient's norm is {norm:.3g} at step {step}, and usually {usual:.2g}. "
                + advice
            )
    return None


def critic_not_learning(run: History) -> str | None:
    """Reports that the critic is diverging, or predicts no better than a constant 0."""
    errors = run.series("critic/error")
    pairs = zip(run.series("critic/target"), run.series("critic/target_std"), strict=False)
    zero_errors = [hypot(*pair) for pair in pairs]  # the RMS error of always predicting 0
    if not (recent := run.recent("critic/error")):
        return None
    is_joint = run.config.algo.critic == "joint"
    scale = max((abs(x) for env in run.envs("train") for x in env.reward_range()), default=0)
    if 0 < 1.5 * scale < mean(recent):
        return (
            f"the critic's values are off by {mean(recent):.3g}, and no episode has earned more "
            f"than {scale:.3g}, so it is diverging and the advantages are noise. "
            + ("Lower trainer.value_lr." if is_joint else "Raise algo.lam, or use a larger batch.")
        )
    ratios = [error / zero for error, zero in zip(errors, zero_errors, strict=False) if zero][1:]
    is_frozen = len(ratios) >= RECENT - 1 and all(abs(ratio - 1) < 1e-3 for ratio in ratios)
    if not is_frozen and (len(ratios) < 15 or min(ratios) < 0.95):
        return None
    advice = "Set algo.critic=least_squares, or raise trainer.value_lr or algo.value_coef. "
    return (
        f"after {len(errors)} steps the critic's error ({recent[-1]:.3g}) is no smaller than if it "
        f"always said 0, so it gives no baseline. {advice * is_joint}If the "
        "prompt doesn't show what decides the reward, use algo.estimator=grpo."
    )


def is_rounding(config: Config, largest: float, mean: float) -> bool:
    """Returns whether log-prob differences are small enough to be floating-point rounding.

    `largest` and `mean` are the maximum and the mean absolute difference over tokens. The limits
    are far below what a wrong attention mask or position id causes.
    """
    if config.model.dtype == "bfloat16":  # use the mean, since one token may be far off by chance
        return mean * min(1, config.rollout.temperature) < 0.3
    return largest < 0.01
