"""Settings pass through to vLLM and DeepSpeed, except those that a run has to decide itself."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

_FIXED = "It is fixed, so that the trainer scores what was sampled."
_SYNC = "The weight sync sets it."
VLLM_OURS = {
    "model": "Use model.path.",
    "dtype": "Use model.dtype.",
    "max_model_len": "Use rollout.max_context.",
    "tensor_parallel_size": "Use sampler.tensor_parallel.",
    "pipeline_parallel_size": "Use sampler.tensor_parallel.",
    "data_parallel_size": "Use sampler.workers.",
    "enable_lora": "Use model.lora.",
    "enable_sleep_mode": "Use cluster.share_gpus.",
    "logprobs_mode": _FIXED,
    "generation_config": _FIXED,
    "override_generation_config": _FIXED,
    "weight_transfer_config": _SYNC,
    "worker_extension_cls": _SYNC,
}
_ZERO = "zero_optimization"
_BATCHES = "Use algo.minibatches and trainer.pack_tokens."
_DEEPSPEED = {
    "zero_optimization.stage": "Use trainer.zero_stage.",
    "gradient_clipping": "Use trainer.max_grad_norm.",
    "optimizer": "Use trainer.lr, trainer.betas and trainer.weight_decay.",
    "scheduler": "Use trainer.schedule.",
    "train_batch_size": _BATCHES,
    "train_micro_batch_size_per_gpu": _BATCHES,
    "gradient_accumulation_steps": _BATCHES,
    **dict.fromkeys(["bf16", "bfloat16", "fp16", "torch_autocast"], "Use model.dtype."),
}


def check_vllm(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the names of vLLM's command line too, which has dashes."""
    return _refuse({name.replace("-", "_"): v for name, v in settings.items()}, VLLM_OURS)


def check_deepspeed(settings: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed checks the keys within a section, but passes over a misspelt section."""
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in settings.keys() - {_ZERO}:
        if name.startswith("offload_") or get_close_matches(name.lower(), [_ZERO], cutoff=0.8):
            raise ValueError(f"DeepSpeed ignores {name} here. Offloading goes under {_ZERO}.")
    if not isinstance(settings.get(_ZERO, {}), dict):
        raise ValueError(f"{_ZERO} needs `key: value` pairs under it")
    return _refuse(settings, _DEEPSPEED)


def _refuse(settings: dict[str, Any], ours: dict[str, str]) -> dict[str, Any]:
    for key in _keys(settings):
        if key in ours:
            raise ValueError(f"{key} can't be set here. {ours[key]}")
    return settings


def _keys(settings: dict[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in value)
