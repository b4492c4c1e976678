# Trains on the task of ppo.yaml with GRPO. There is no critic: the baseline is the mean reward of
# the episode's group.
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
  warmup_steps: 0
