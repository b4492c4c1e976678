# Two learning rates on the task of ppo.yaml, side by side with one core each.
defaults:
  - ppo
  - _self_

exp_name: sweep_lr
max_steps: 12
cluster: null  # each trial is one process; with a section here, each gets workers of its own

eval:
  every: 4

sweep:
  space:
    trainer.lr: [1.0e-6, 3.0e-5]
