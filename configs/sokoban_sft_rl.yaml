exp_name: sokoban_sft_rl
max_steps: 150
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
    eval_episodes: 100
    max_turns: 15
    max_new_tokens: 1
sft:
  batch_size: 4
eval:
  every: 50
checkpoint:
  every: 0
algo:
  estimator: gigpo
trainer:
  lr: 1.0e-5
