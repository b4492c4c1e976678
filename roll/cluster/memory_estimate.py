"""Estimates the peak memory of a trainer rank and of a sampler, from the config and the model.

Every figure is in bytes, on the run's device, for episodes that fill `rollout.max_context`.
benchmarks/memory.py compares the estimates with measured peaks.
"""

from dataclasses import dataclass, field
from typing import Any

from roll.cluster.model_size import ModelSize
from roll.config.schema import Config

# What a worker needs besides tensors. On a CPU that is Python with torch and transformers. On a GPU
# it is CUDA's context, kernels and NCCL's buffers.
OVERHEAD = {"cpu": 0.5e9, "cuda": 2e9}
_DEEPSPEED_OVERHEAD = {"cpu": 0.2e9, "cuda": 0}  # its modules, measured with a tiny model
# These repeat the defaults of modules that the driver can't import. A test keeps them equal.
LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}
CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**27}
TOKENS_AT_ONCE = {"cpu": 512, "cuda": 8192}  # in one forward pass of the torch sampler
TOKENS_BEFORE_PACKING_WEIGHTS = 6  # in a reply of the torch sampler
VLLM_SHARE, VLLM_COLOCATED_SHARE, VLLM_CPU_CACHE = 0.92, 0.6, 2**30
ZERO_DEFAULTS = {
    "reduce_bucket_size": 5e8,
    "sub_group_size": 1e9,
    "stage3_max_live_parameters": 1e9,
}
_VLLM_TOKENS_AT_ONCE = 8192
# Linear attention in plain torch keeps about this many float32 tensors of the size of its values.
_LINEAR_ATTENTION_COPIES = 22


@dataclass(frozen=True)
class MemoryUse:
    """One worker's memory, by what it holds."""

    parts: dict[str, float] = field(default_factory=dict)  # at the peak
    idle: float = 0  # what the worker keeps while a colocated worker has its turn

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


def trainer_memory(config: Config, model: ModelSize, teacher: ModelSize | None = None) -> MemoryUse:
    """Estimates one trainer rank's memory. `config` must have no `auto` left."""
    trainer, lora, width = config.trainer, config.model.lora, _bytes_per_weight(config)
    adapter = model.lora_parameters(lora) if lora else 0
    trained = adapter or model.parameters
    has_reference = not lora and bool(config.algo.kl_coef or config.algo.has_own_loss)
    counts = {
        "weights": model.parameters + adapter,
        "reference model": model.parameters * has_reference,
        "teacher": teacher.parameters if teacher else 0,
    }
    share = 0 if _is_offloaded(config, "param") else 1 / _shards(config, from_stage=3)
    models = {name: count * width * share for name, count in counts.items()}

    # Float32 weights are their own master weights, except where ZeRO keeps a flat copy of them.
    has_masters = width < 4 or trainer.zero_stage in (1, 2) or bool(_offload_target(config))
    optimiser = trained * (8 + 4 * has_masters) / _shards(config, from_stage=1)
    gradients, gradient_copies = _gradients(config, trained)
    in_pass = _pass_memory(config, model, sum(counts.values()))
    # The gradient is copied only once the backward pass has freed the activations.
    if gradient_copies > sum(in_pass.values()):
        gradients, in_pass = gradients + gradient_copies, {}
    engine_overhead = _DEEPSPEED_OVERHEAD[config.device] if trainer.backend == "deepspeed" else 0
    parts = models | {
        "gradients": gradients + _reduce_bucket(config, trained),
        "optimiser": 0 if _is_offloaded(config, "optimizer") else optimiser,
        **in_pass,
        "overhead": OVERHEAD[config.device] + engine_overhead,
    }
    return MemoryUse(parts, idle=sum(models.values()) + parts["overhead"])


def sampler_memory(config: Config, model: ModelSize, gpu_bytes: float | None = None) -> MemoryUse:
    """Estimates a sampler's memory on each of its GPUs.

    vLLM fills its share of `gpu_bytes` with its KV cache. If that share is too small or unknown,
    the estimate has the smallest cache with which vLLM starts: one whole context.
    """
    sampler, width, context = config.sampler, _bytes_per_weight(config), config.rollout.max_context
    at_once = _VLLM_TOKENS_AT_ONCE if sampler.backend == "vllm" else TOKENS_AT_ONCE[config.device]
    tokens = min(at_once, _episodes(config) * context)
    has_no_copy = config.shares_weights and config.trainer.workers and not config.model.lora
    own_weights = 0 if has_no_copy else model.parameters
    parts = {
        "weights": width * own_weights / sampler.tensor_parallel,
        "activations": tokens * _layer_activations(config, model),
        "logits": 3 * _logits(model, _episodes(config), LOGITS_AT_ONCE[config.device]),
        "overhead": OVERHEAD[config.device],
    }
    if sampler.backend == "torch":
        cache = sampler.cache_gb * 2**30
        if config.device == "cpu":  # pages that are never written take no memory
            token = width * (model.cached_per_token + model.hidden)
            cache = min(cache, _episodes(config) * context * token)
            longest = max((env.max_new_tokens for env in config.envs.values()), default=0)
            if width == 4 and sampler.lockstep and longest > TOKENS_BEFORE_PACKING_WEIGHTS:
                parts["packed weights"] = width * model.parameters
    elif fixed := sampler.vllm.get("kv_cache_memory_bytes"):
        cache = fixed
    elif config.device == "cpu":
        cache = VLLM_CPU_CACHE
    else:
        smallest = width * model.cached_per_token * context / sampler.tensor_parallel
        cache = max(smallest, vllm_share(config) * (gpu_bytes or 0) - sum(parts.values()))
    return MemoryUse(parts | {"KV cache": cache}, idle=parts["overhead"])


def vllm_share(config: Config) -> float:
    """Returns the fraction of a GPU's memory that vLLM takes."""
    default = VLLM_COLOCATED_SHARE if config.colocated else VLLM_SHARE
    return config.sampler.vllm.get("gpu_memory_utilization") or default


def _gradients(config: Config, trained: int) -> tuple[float, float]:
    """Returns the size of the accumulated gradient, and of its copies after a backward pass."""
    width, stage = _bytes_per_weight(config), config.trainer.zero_stage
    shard, widened = trained / _shards(config, from_stage=1), 4 * (width < 4)
    if config.trainer.backend == "torch":  # a bfloat16 gradient is added to a float32 one
        return 4 * trained, width * trained if widened else 0
    if stage == 0:
        return width * trained, widened * trained
    if _is_offloaded(config, "optimizer"):
        return (width * trained if stage == 1 else 0), 0
    on_host = 4 * shard if _offload_target(config) else 0  # a CPU run's host is its device
    if stage == 1:
        return width * trained + on_host, (width + widened) * shard
    if stage == 2:
        return (4 if widened else 8) * shard + on_host, 0
    return 4 * shard + on_host, 4 * min(shard, _zero_setting(config, "sub_group_size"))


def _reduce_bucket(config: Config, trained: int) -> float:
    """Returns the size of the buffer in which ZeRO reduces gradients."""
    elements = _zero_setting(config, "reduce_bucket_size") if config.trainer.zero_stage else 0
    if config.device == "cpu":  # pages that are never written take no memory
        elements = min(elements, trained)
    return elements * _bytes_per_weight(config)


def _pass_memory(config: Config, model: ModelSize, parameters: int) -> dict[str, float]:
    """Returns what the forward and backward pass of the largest pack need, by part."""
    trainer, width, context = config.trainer, _bytes_per_weight(config), config.rollout.max_context
    tokens = max(trainer.pack_tokens, context)  # a longer sample gets a pack of its own
    layer, masks = tokens * _layer_activations(config, model), 0.0
    linear_layer = layer + tokens * _LINEAR_ATTENTION_COPIES * 4 * model.linear_value
    if config.device == "cpu" and trainer.share_prefixes:
        # In cpu_attention.py, each block of queries has a mask and a copy of its ancestors' keys.
        layer += tokens * 2 * width * model.key * min(4, context / 256)
        masks = tokens * width * context / 2
    logits = 3 * _logits(model, tokens, CHUNK_LOGITS[config.device])
    if not config.model.lora:  # the output layer's new gradient, beside the accumulated one
        logits += width * model.vocabulary * model.hidden
    kept = (model.layers - model.linear_layers) * layer + model.linear_layers * linear_layer
    if trainer.gradient_checkpointing:
        kept = tokens * model.layers * width * model.hidden  # each layer's input
        # One layer at a time is computed again, and gets gradients, once the logits are gone.
        if (recomputed := 1.3 * max(layer, linear_layer)) > logits:
            kept, logits = kept + recomputed, 0
    gathered = min(parameters, _zero_setting(config, "stage3_max_live_parameters"))
    return {
        "activations": masks + kept,
        "logits": logits,
        "gathered weights": width * gathered if trainer.zero_stage == 3 else 0,
    }


def _layer_activations(config: Config, model: ModelSize) -> float:
    """Returns what autograd keeps of one token in one layer."""
    width = _bytes_per_weight(config)
    # Each of two norms keeps its input and output. transformers' norm also keeps a float32 copy.
    norms = 2 * model.hidden * (2 * width + 4 * (not model.is_fused))
    attention = width * (2 * model.query + 2 * model.key)
    experts = model.active_experts * (4 * model.expert + 3 * model.hidden)
    fuses_mlp = model.is_fused and not config.model.lora and config.trainer.zero_stage != 3
    return norms + attention + width * ((2 if fuses_mlp else 4) * model.mlp + experts)


def _logits(model: ModelSize, rows: int, limit: int) -> float:
    """Returns the size of one chunk of float32 logits."""
    return 4 * min(rows * model.vocabulary, limit)


def _episodes(config: Config) -> int:
    """Returns the most episodes that one sampler serves at once."""
    envs = config.envs.values()
    batch = sum(env.max_groups for env in envs) * config.rollout.group_size
    evaluation = sum(env.eval_episodes for env in envs) * config.eval.samples
    return -(-max(batch, evaluation) // max(1, config.sampler.workers))


def _bytes_per_weight(config: Config) -> int:
    return 2 if config.model.dtype == "bfloat16" else 4


def _shards(config: Config, from_stage: int) -> int:
    """Returns the number of ranks that divide a state which ZeRO shards from this stage on."""
    return config.trainer.workers if int(config.trainer.zero_stage) >= from_stage else 1


def _zero_settings(config: Config) -> dict[str, Any]:
    return config.trainer.deepspeed.get("zero_optimization", {})


def _zero_setting(config: Config, name: str) -> float:
    try:
        return float(_zero_settings(config)[name])
    except (KeyError, TypeError, ValueError):  # unset, "auto", or a value that DeepSpeed refuses
        return ZERO_DEFAULTS[name]


def _offload_target(config: Config, state: str = "optimizer") -> str | None:
    """Returns where DeepSpeed offloads the "optimizer" or the "param" state, if it does."""
    offload = _zero_settings(config).get(f"offload_{state}")
    target = offload.get("device") if isinstance(offload, dict) else None
    is_supported = state == "optimizer" or config.trainer.zero_stage == 3
    return target if is_supported and target in ("cpu", "nvme") else None


def _is_offloaded(config: Config, state: str) -> bool:
    return _offload_target(config, state) not in (None, config.device)
