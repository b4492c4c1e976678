# Sweeps two learning rates on the task of ppo.yaml. The trials run in parallel, on one core each.
defaults:
  - ppo
  - _self_

exp_name: sweep_lr
max_steps: 12
cluster: null  # runs each trial in one process; a cluster section gives each trial Ray workers

trainer:
  warmup_steps: 0

eval:
  every: 4

sweep:
  space:
    trainer.lr: [1.0e-6, 3.0e-5]
