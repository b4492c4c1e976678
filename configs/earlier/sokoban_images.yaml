# sokoban_images.yaml as release df39102 shipped it, so that its runs can continue. Never change this file.
exp_name: sokoban_images
max_steps: 100

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true

envs:
  sokoban:
    type: sokoban
    args: {size: 6, boxes: 1, depth: 3, view: image}
    manager: vl_traj
    template: "{observation}Your move, in one word:"
    groups: 2
    eval_episodes: 8
    max_turns: 3
    max_new_tokens: 4

algo:
  estimator: gigpo

trainer:
  lr: 1.0e-5
