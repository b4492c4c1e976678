# grpo.yaml as release df39102 shipped it, so that its runs can continue. Never change this file.
defaults:
  - ppo
  - _self_

exp_name: grpo
max_steps: 40

envs:
  lake:
    groups: 8

rollout:
  group_size: 64

algo:
  estimator: grpo
  gamma: 1.0
  whiten: false
  entropy_coef: 0.02

trainer:
  lr: 2.0e-5
