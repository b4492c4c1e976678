turn_limit: 3
reply_limit: 6
answer: <answer>(.*?)</answer>
manager_class: roll.pipeline.agentic.env_manager.traj_env_manager.TrajEnvManager
turn_text: "Move {turn_idx}: {observation}{suffix} ({actions_left} left, {max_response_length} tokens) {{ok}}"

zero_three:
  train_micro_batch_size_per_gpu: auto
  bf16: {enabled: true}
  zero_optimization:
    stage: 3
    overlap_comm: true
    reduce_bucket_size: auto

preset:
  Lake:
    env_type: frozen_lake
    env_manager_cls: ${manager_class}
    max_steps: ${turn_limit}
    max_tokens_per_step: ${reply_limit}
    use_thread_lock: true
    agent_system_template: Play well.
    agent_template: ${turn_text}
    env_config:
      action_pattern: ${answer}
      max_steps: 50
      format_penalty: -0.01
  Boxes:
    env_type: sokoban
    env_manager_cls: ${manager_class}
    max_steps: ${turn_limit}
    max_tokens_per_step: 100
    agent_template: ${turn_text}
    env_config:
      env_instruction: Tidy the room.
      dim_room: [6, 7]
      num_boxes: 1
      search_depth: 30
      grid_lookup: {0: "W", 1: ".", 2: "G", 3: "C", 4: "B", 5: "A", 6: "@"}
      grid_vocab: {"W": "wall", ".": "floor"}
      action_lookup: {1: North, 2: South, 3: West, 4: East}
  Shop:
    env_type: webshop
    env_config:
      catalogue: ${oc.env:A_VARIABLE_THAT_IS_NOT_SET}
