# 6x6 Sokoban with one box: a short supervised warm-up on the solver's play, then GiGPO. Evaluation
# plays rooms that neither stage sees. `make sokoban` runs all the stages, and these are RL's
# settings. benchmarks/sokoban.py has the few settings in which the warm-up differs.
exp_name: sokoban_sft_rl
max_steps: 70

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

sft:
  batch_size: 4

eval:
  every: 70

algo:
  estimator: gigpo

trainer:
  lr: 2.0e-5
  schedule: linear
