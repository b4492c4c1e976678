"""Why a key that the importer didn't read makes no difference here."""

import re
from fnmatch import fnmatchcase

_REASONS = {
    "ROLL doesn't read it either": """*_env_manager.format_penalty render_save_dir
        *.data_args.template *.model_args.flash_attn""",
    "it has no meaning here": """*batch_adjust_mode *infer_batch_size *use_thread_lock
        num_gpus_per_node""",
    "we sample from the whole distribution, since that is what the trainer scores": """
        *.generating_args.top_p *.generating_args.top_k *.generating_args.repetition_penalty""",
    "each turn samples one reply, with the sampler's settings": "*.generating_args.*",
    "the run folder, output_dir, holds it": "logging_dir checkpoint_config",
    "every step is logged": "logging_steps",
    "one env worker holds any number of envs; for more, set cluster.env_workers": """
        *_env_manager.max_env_num_per_worker""",
    "the trainer keeps the KL's reference itself": "reference",
    "our critic is a head on the policy, with trainer.value_lr": "critic reward_pretrain",
    "it does nothing without add_token_level_kl": "init_kl_coef",
    "we choose the attention, for the prefix tree": "*.model_args.attn_implementation",
    "sampler and trainer load one model, by the trainer's settings": "actor_infer.model_args.*",
    "our engine has no such setting, or the run sets it": "*.strategy_config.*",
    "the rest of the file leaves it without effect": """gamma lambd step_reward_gamma
        *_reward_weight pg_clip* kl_loss_coef custom_envs.*.history_length *_template
        val_batch_size val_env_manager.num_* *.lora_rank *.lora_alpha""",
}


def why_unread(key: str, file_text: str, trains: bool) -> str:
    if re.search(rf"\$\{{\s*{re.escape(key)}\b", file_text):
        return "a variable of yours, filled in where it is used"
    for reason, patterns in _REASONS.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    if not trains:
        return "with no actor_train, we read only what decides how episodes are played"
    return "we don't know this key, so check that your experiment doesn't rest on it"
