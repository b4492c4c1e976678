# ppo.yaml as release df39102 shipped it, so that its runs can continue. Never change this file.
exp_name: ppo
seed: 0
max_steps: 32

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

envs:
  lake:
    type: frozen_lake
    args: {map: standard, is_slippery: false, view: position, instruction: ""}
    system_prompt: "Cross the frozen lake to the goal. Avoid holes. Reply with one word: Left, Down, Right or Up."
    manager: step
    history: 0
    groups: 64
    eval_episodes: 128
    max_turns: 10
    max_new_tokens: 1

rollout:
  group_size: 8

eval:
  every: 16

algo:
  estimator: gae
  gamma: 0.95
  lam: 1.0
  whiten: true
  entropy_coef: 0.03
  value_coef: 0.25

trainer:
  lr: 3.0e-5
  value_lr: 2.0e-4

cluster:
  remote_train: true
  remote_eval: true
  remote_env: true
  remote_storage: true
  env_workers: 1
