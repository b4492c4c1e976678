# The task of ppo.yaml with chance in it: one move in ten slides sideways. For a baseline without a
# critic, add algo.estimator=reinforce.
defaults:
  - ppo
  - _self_

exp_name: slippery

envs:
  lake:
    args: {is_slippery: true, success_rate: 0.9}
    eval_episodes: 512
    max_turns: 15

algo:
  gamma: 0.8
