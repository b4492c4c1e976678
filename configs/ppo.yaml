# SmolLM2 learns to cross the standard 4x4 FrozenLake, on a CPU, in a minute or two.
exp_name: ppo
seed: 0
max_steps: 32

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

envs:
  lake:
    type: frozen_lake
    args: {map: standard, is_slippery: false, view: number, instruction: ""}
    system_prompt: "Cross the frozen lake to the goal. Avoid holes. Reply with one word: Left, Down, Right or Up."
    manager: step
    history: 0
    groups: 32
    eval_episodes: 128
    max_turns: 10
    max_new_tokens: 1

rollout:
  group_size: 8

eval:
  every: 16

checkpoint:
  every: 16

algo:
  estimator: gae
  gamma: 0.95
  lam: 0.8
  critic: least_squares
  whiten: true
  entropy_coef: 0.04

trainer:
  lr: 4.0e-5
  # Large first steps can make the model always choose one move, and then it never finds the goal.
  warmup_steps: 12

cluster:
  remote_train: true
  remote_eval: true
  remote_env: true
  remote_storage: true
  env_workers: 1
