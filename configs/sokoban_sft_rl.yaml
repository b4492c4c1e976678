# 6x6 Sokoban with one box: a short supervised warm-up on the solver's play, then GiGPO. Evaluation
# plays rooms that neither stage sees. `make sokoban` runs all the stages, and these are RL's
# settings. benchmarks/sokoban.py has the few settings in which the other stages differ.
exp_name: sokoban_sft_rl
max_steps: 130

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

envs:
  sokoban:
    type: sokoban
    args: {size: 6, boxes: 1, view: words, holdout: 0.2, instruction: ""}
    system_prompt: "Push the box onto the target. Reply Left, Down, Right or Up."
    manager: step
    history: 0
    groups: 16
    eval_episodes: 400
    max_turns: 15
    max_new_tokens: 1

rollout:
  # After the warm-up the policy is so sure that, at temperature 1, the episodes of nearly every
  # group end alike and teach nothing. Evaluation stays at temperature 1.
  temperature: 2.0

sft:
  batch_size: 4

eval:
  every: 130

algo:
  estimator: gigpo

trainer:
  lr: 2.0e-5
  schedule: linear
