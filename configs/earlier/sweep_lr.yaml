# sweep_lr.yaml as release df39102 shipped it, so that its runs can continue. Never change this file.
defaults:
  - ppo
  - _self_

exp_name: sweep_lr
max_steps: 12
cluster: null

eval:
  every: 4

sweep:
  space:
    trainer.lr: [1.0e-6, 3.0e-5]
