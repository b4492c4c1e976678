# sokoban.yaml as release df39102 shipped it, so that its runs can continue. Never change this file.
exp_name: sokoban
max_steps: 100

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct

envs:
  sokoban:
    type: sokoban
    args: {size: 6, boxes: 1, depth: 4}
    manager: step
    history: 0
    template: "{observation}\nYour move, in one word:"
    groups: 8
    eval_episodes: 32
    max_turns: 6
    max_new_tokens: 4

algo:
  estimator: gigpo

trainer:
  lr: 1.0e-5
