# In the form of ROLL's configs, written for these tests.
defaults:
  - ../config/presets@_here_

hydra:
  run: {dir: .}
  output_subdir: null

exp_name: games
seed: 7
output_dir: ./out/${exp_name}-${now:%Y}
logging_dir: ./out/logs
render_save_dir: ./out/pictures
system_envs: {USE_MODELSCOPE: "1", MY_FLAG: 1}
track_with: tensorboard
tracker_kwargs: {log_dir: ./boards}
checkpoint_config: {type: file_system, output_dir: "./models/${exp_name}"}
num_gpus_per_node: 4
turn_limit: 2

max_steps: 300
save_steps: 100
eval_steps: 5
logging_steps: 1
resume_from_checkpoint: false
rollout_batch_size: 64
val_batch_size: 6
sequence_length: 2048

adv_estimator: grpo
advantage_clip: 0.2
whiten_advantages: true
init_kl_coef: 0.3
entropy_loss_coef: 0.01
max_grad_norm: 0.5
reward_normalization: {grouping: traj_group_id, method: mean_std}

pretrain: some/model
reward_pretrain: some/model

actor_train:
  model_args: {dtype: bf16, attn_implementation: fa2, flash_attn: fa2, model_type: ~}
  data_args: {template: qwen2_5}
  training_args:
    learning_rate: 2.0e-6
    per_device_train_batch_size: 2
    gradient_accumulation_steps: 2
    warmup_steps: 10
    lr_scheduler_type: cosine
  strategy_args:
    strategy_name: megatron_train
    strategy_config: {tensor_model_parallel_size: 1, use_distributed_optimizer: true}
  device_mapping: list(range(0,4))
  infer_batch_size: 2

actor_infer:
  model_args: {dtype: bf16}
  generating_args: {max_new_tokens: 8, top_p: 0.9, top_k: 50, temperature: 0.8}
  strategy_args:
    strategy_name: vllm
    strategy_config: {gpu_memory_utilization: 0.6, load_format: auto}
  device_mapping: list(range(0,4))

reference:
  strategy_args: {strategy_name: hf_infer, strategy_config: ~}
  device_mapping: list(range(0,4))

train_env_manager:
  format_penalty: -0.2
  max_env_num_per_worker: 4
  num_env_groups: 4
  group_size: 8
  tags: [Lake, Boxes]
  num_groups_partition: [3, 1]

val_env_manager:
  num_env_groups: 3
  group_size: 1
  tags: [Lake]
  num_groups_partition: [3]

custom_envs:
  Lake: ${preset.Lake}
  Boxes: ${preset.Boxes}
  Shop: ${preset.Shop}
  Gone: ${preset.Gone}
