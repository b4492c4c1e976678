"""Says in one sentence what each chart of `roll view` shows. docs/runs.md has the details."""

import re
from collections.abc import Iterable

# A chart of several metrics is listed under the chart's title. The metrics of episodes are listed
# without their prefixes: `episodes/`, the split and the env.
_EPISODES = {
    "reward": "Mean total reward of the episodes that didn't fail.",
    "reward parts": "Mean of each named part of the reward. The parts add up to the reward.",
    "success": "Mean of the success that envs report, over episodes that didn't fail.",
    "turns": "Mean number of turns in an episode.",
    "end/terminated": "Share of episodes that the env ended as finished.",
    "end/truncated": "Share of episodes that the env cut short.",
    "end/max_turns": "Share of episodes that reached max_turns.",
    "end/max_context": "Share of episodes whose prompt filled rollout.max_context.",
    "end/timeout": "Share of episodes that failed because a call took too long.",
    "end/error": "Share of episodes that failed with an exception.",
    "errors": "Number of episodes that failed with an error or a timeout.",
    "overlong": "Share of episodes that filled the context or had a cut-off reply.",
    "replies_cut": "Share of replies that were cut off at the token limit.",
    "malformed_calls": "Share of replies with a tool call that couldn't be run.",
    "action_is_valid": "Share of replies that the env accepted as an action.",
    "agent_raised": "Share of episodes that earned failure_reward because the agent raised.",
    "dropped_groups": "Number of groups left out of training because their rewards were equal.",
    "pass@K": "Estimated chance that this many episodes on a task include a success.",
    "MEAN_stderr": "Standard error of that mean, with each task as one observation.",
    "tasks_counted": "Number of tasks with an episode that didn't fail.",
}
# These are logged only under `episodes/`. Elsewhere, a metric of the same name is an env's own.
_FOR_THE_DOCTOR = {
    "count": "Number of episodes in the batch.",
    "reward_min": "Lowest episode reward in the batch.",
    "reward_max": "Highest episode reward in the batch.",
    "context_full": "Share of episodes whose prompt filled rollout.max_context.",
    "uniform_groups": "Share of groups with equal rewards, which gives GRPO no advantage.",
    "overlong_advantage": "Mean advantage of overlong episodes. Above 0, training favours them.",
    "context_full_advantage": "Mean advantage of the episodes that filled the context.",
    "advantage_z": "The z-score of that mean advantage, against episodes picked at random.",
}
_OTHERS = {
    "policy/loss": "Policy loss, before any coefficient.",
    "policy/entropy": "Entropy per trained token. Near 0, the policy has stopped exploring.",
    "policy/kl": "KL divergence from the reference model.",
    "policy/teacher_kl": "KL divergence from the teacher, on the trained tokens.",
    "policy/step_kl": "KL divergence across this step's update, on the probe prompts.",
    "policy/approx_kl": "KL divergence from the policy before this step, at each minibatch.",
    "policy/clip_fraction": "Share of trained tokens whose probability ratio was clipped.",
    "policy/grad_norm": "Norm of the gradient, before clipping.",
    "policy/lr": "Learning rate.",
    "policy/skipped_updates": "Optimiser steps skipped for a non-finite gradient or a failed loss.",
    "policy/logprob_gap": "Largest log-prob gap between sampler and trainer, at equal weights.",
    "policy/logprob_gap_mean": "Mean log-prob gap between sampler and trainer, at equal weights.",
    "policy/lag_gap": "Largest log-prob gap between the trainer and the older sampler.",
    "policy/lag_gap_mean": "Mean log-prob gap between the trainer and the older sampler.",
    "staleness": "By how many updates the trained tokens are older than the weights they train.",
    "idle share": "Share of the step in which the trainer or the samplers had no work.",
    "critic/loss": "The critic's loss, before its coefficient.",
    "critic/value": "The critic's mean prediction, before the update.",
    "critic/target": "Mean of the returns that the critic is trained towards.",
    "critic/target_std": "Standard deviation of the critic's targets.",
    "critic/error": "The critic's root mean square error, before the update.",
    "critic/explained_variance": "Share of the targets' variance that the critic explains.",
    "critic/first_state": "The critic's value for each probe prompt, a fixed opening prompt.",
    "layers/weight": "Root mean square of each layer's trained weights, on a log scale.",
    "layers/gradient": "Root mean square of each layer's gradient, on a log scale.",
    "layers/activation": "Root mean square of each layer's output, on a log scale.",
    "tokens/total": "Tokens in all training sequences of the batch.",
    "tokens/trained": "Tokens that enter the loss.",
    "tokens/computed": "Tokens that the trainer ran in one epoch. A shared prefix counts once.",
    "time/step": "Seconds for the whole step, without evaluation.",
    "time/rollout": "Seconds spent collecting episodes, or in a stream waiting for them.",
    "time/data": "Seconds spent preparing the batch.",
    "time/train": "Seconds spent on the update.",
    "time/sync": "Seconds spent sending the weights to the samplers.",
    "time/eval": "Seconds spent on evaluation.",
    "time/trainer_idle": "Seconds in which the trainer had no batch.",
    "time/sampler_idle": "Seconds in which a sampler had no request or was paused.",
    "queue/finished_groups": "Groups that have ended and are not yet trained on.",
    "queue/unfinished_groups": "Groups of later steps that have yet to end.",
    "sft/loss": "Mean negative log-likelihood of the batch's trained tokens, before the update.",
    "sft/holdout_loss": "Mean negative log-likelihood of the held-out conversations.",
    "sft/epoch": "Passes over the data so far.",
    "sft/overlong": "Conversations left out for their length.",
}
ENV_METRIC = "Mean of a metric that the env reports, over episodes that didn't fail."
_SPLIT = re.compile(r"(?:episodes/)?(?:train|eval)/(.+)")


def meaning(title: str, envs: Iterable[str]) -> str:
    """Returns what the chart shows, or "" if its metric is neither roll's nor an env's."""
    if not (in_split := _SPLIT.fullmatch(title)):
        return _OTHERS.get(title) or _EPISODES.get(title, "")
    name = re.sub(r"pass@\d+", "pass@K", in_split[1])
    name = re.sub(r"(reward|success|pass@K)_stderr$", "MEAN_stderr", name)
    name = re.sub(r"(overlong|context_full)_advantage_z$", "advantage_z", name)
    names = [name, *(name.removeprefix(f"{env}/") for env in envs)]
    known = _EPISODES | _FOR_THE_DOCTOR if title.startswith("episodes/") else _EPISODES
    return next((known[name] for name in names if name in known), ENV_METRIC)
