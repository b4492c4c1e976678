"""Sets up torch, loads and saves transformers models, and chooses their attention kernel."""

import ctypes
import os
import platform
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.quantization_config import Mxfp4Config

from roll.config.schema import Config
from roll.errors import ConfigError
from roll.model import cpu_attention as blocks
from roll.model.adapters import adapter_in
from roll.model.cpu_linear import use_onednn
from roll.model.files import as_model_config_error, is_mxfp4
from roll.model.fused import use_fused_layers
from roll.model.images import ImageReader
from roll.model.initial_adapter import merge_adapter_into
from roll.model.linear_attention import LAYER_TYPE, accept_run_plans, linear_layers
from roll.model.sdpa import SINK_FAMILIES
from roll.model.vision import MROPE_FAMILIES, PLAIN_ROPE_FAMILIES
from roll.utils import process_state


def set_up_torch(device: str, threads: int | None) -> torch.device:
    """Sets torch's threads and determinism for this process, and returns the device to use."""
    if threads:
        process_state.undo_later(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    # Initialising a new layer advances the global generator, which the calling program may use.
    process_state.undo_later(torch.set_rng_state, torch.get_rng_state())
    # Without deterministic kernels, gradients are summed in any order and runs aren't reproducible:
    # on a GPU for every model, and on a CPU for a mixture of experts.
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    restore = partial(torch.use_deterministic_algorithms, warn_only=warn_only)
    process_state.undo_later(restore, torch.are_deterministic_algorithms_enabled())
    torch.use_deterministic_algorithms(True, warn_only=True)
    process_state.set_until_run_ends(torch.utils.deterministic, "fill_uninitialized_memory", False)
    if device != "cuda":
        if process_state.is_roll_process():  # not in a caller's process: this can't be undone
            keep_freed_memory()
        return torch.device("cpu")
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:  # cuBLAS is deterministic only with it
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        process_state.undo_later(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
    return torch.device("cuda", 0)


def keep_freed_memory() -> None:
    """Makes glibc's malloc keep freed memory for reuse.

    By default it returns a large tensor's pages to the OS, and every step page-faults them back in.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mmap_threshold, trim_threshold = -3, -1  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        # Allocations above 32 MB would fragment the heap, so they use mmap with huge pages.
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_freed_memory() -> None:
    """Gives the OS what `keep_freed_memory` has kept, before work that can't reuse that memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def load_model(config: Config, model_dir: str, merge_adapter: bool = True) -> Any:
    """Loads the model in eval mode onto the CPU, since a GPU may be meant to hold only a shard.

    Sets `model.images` to the model's ImageReader, or to None if the run uses no images. If
    `model.path` is an adapter, merges it into the weights, or leaves it for `InitialAdapter`.
    """
    if transformers_logging.is_progress_bar_enabled():
        transformers_logging.disable_progress_bar()
        process_state.undo_later(transformers_logging.enable_progress_bar)
    with as_model_config_error():
        images = ImageReader(config, model_dir) if config.uses_images else None
        loaded = _class_and_config(config, model_dir)[0].from_pretrained(
            model_dir,
            dtype=torch.bfloat16 if config.model.dtype == "bfloat16" else torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            # With Triton installed, transformers would keep the experts quantised and untrainable.
            **{"quantization_config": Mxfp4Config(dequantize=True)} if is_mxfp4(model_dir) else {},
        )
    model, report = loaded
    # transformers would silently initialise missing or misshapen weights at random.
    if wrong := sorted([*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]):
        raise ConfigError(
            f"model.path: the weights lack {', '.join(wrong[:10])} "
            "in the shape that config.json gives"
        )
    if model.get_decoder() is model:
        raise ConfigError(
            f"model.path: roll can't run {type(model).__name__}, because transformers doesn't say "
            "which part of it is the decoder. docs/models.md lists the families that run."
        )
    adapter = adapter_in(model_dir)
    if adapter and merge_adapter:
        with as_model_config_error():
            model = merge_adapter_into(model, adapter)
    model.images, model.unmerged_adapter = images, None if merge_adapter else adapter
    if config.device == "cpu":
        use_onednn(model)
    use_fused_layers(model)
    accept_run_plans(model)
    return model.eval()  # in the trainer too: dropout would make it disagree with the sampler


def align_weights(model: Any) -> None:
    """Copies the weights that are memory-mapped from a file, and are not aligned as torch's are.

    A CPU rounds differently on unaligned memory, so results would depend on the weights' origin.
    """
    for parameter in model.parameters():
        parameter.data = aligned(parameter.data)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


def empty_model(config: Config, model_dir: str) -> Any:
    """Returns the model on the meta device: parameter names and shapes, but no weights."""
    with as_model_config_error(), torch.device("meta"):
        auto_class, model_config = _class_and_config(config, model_dir)
        return auto_class.from_config(model_config, trust_remote_code=False)


def _class_and_config(config: Config, model_dir: str) -> tuple[Any, Any]:
    """Returns the Auto class that loads the model, and the model's transformers config.

    A vision model without a text-only class is loaded in full, even if the run uses no images.
    """
    model_config = AutoConfig.from_pretrained(model_dir, trust_remote_code=False)
    needs_full_model = config.uses_images or type(model_config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    vision = needs_full_model and hasattr(model_config, "vision_config")
    return AutoModelForImageTextToText if vision else AutoModelForCausalLM, model_config


def save_model(
    config: Config, source_dir: str, weights: dict[str, torch.Tensor], target: Path
) -> None:
    """Saves the model from `source_dir` with these weights, but without its tokenizer."""
    model = empty_model(config, source_dir)
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    if is_mxfp4(source_dir):  # `load_model` has dequantised the weights
        del model.config.quantization_config
    model.save_pretrained(target)
    # transformers refuses to save some generation settings that it loads, so copy the files.
    for pattern in ("generation_config.json", "*processor_config.json"):
        for settings in Path(source_dir).glob(pattern):
            shutil.copyfile(settings, target / settings.name)


def vision_modules(model: Any) -> list[torch.nn.Module]:
    """Returns the vision tower and its projector, or an empty list for a text-only model."""
    if not hasattr(model.config, "vision_config"):
        return []
    return [module for module in model.base_model.children() if module is not model.get_decoder()]


def attention_kind(model: Any) -> str:
    """Returns the name of the decoder's attention implementation. A vision tower keeps its own."""
    return model.get_decoder().config._attn_implementation


def layer_types(model: Any) -> list[str]:
    """Returns each decoder layer's type, such as "full_attention" or "sliding_attention"."""
    config = model.config.get_text_config()
    default = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [default] * config.num_hidden_layers


def attention_window(model: Any, layer_type: str) -> int | None:
    """Returns the sliding window of this type of layer in tokens, or None for full attention."""
    sliding = layer_type == "sliding_attention"
    return model.config.get_text_config().sliding_window if sliding else None


def can_share_prefixes(model: Any) -> bool:
    """Whether the branches of a prefix tree can be kept apart in every layer of this model.

    A mask does that for attention, and `linear_attention` for the recurrent layers that it knows.
    Some vision models build their own mask, so that an image's tokens attend to each other in both
    directions.
    """
    is_hybrid = bool(linear_layers(model))
    known = {"full_attention", LAYER_TYPE if is_hybrid else "sliding_attention"}
    is_supported = (
        not model.images or model.config.model_type in PLAIN_ROPE_FAMILIES + MROPE_FAMILIES
    )
    # The hybrids use transformers' attention interface, but don't declare that they do.
    takes_our_attention = is_hybrid or model.is_backend_compatible()
    return set(layer_types(model)) <= known and is_supported and takes_our_attention


def can_cache(model: Any) -> bool:
    """Whether the torch sampler can cache this model, which must still have its own attention."""
    return can_share_prefixes(model) and _has_standard_attention(model)


def _has_standard_attention(model: Any) -> bool:
    """Whether `roll.model.sdpa` computes all that the model's attention does."""
    return attention_kind(model) == "sdpa" or model.config.model_type in SINK_FAMILIES


def prefer_sparse_attention(model: Any, device: torch.device) -> None:
    """Switches the decoder, if it can, to attention that skips most of what a tree's mask hides.

    That is `cpu_attention` on a CPU, and on a GPU FlexAttention, which needs head_dim >= 16.
    """
    config, decoder = model.config.get_text_config(), model.get_decoder()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if linear_layers(model):
        decoder._supports_flex_attn = True  # undeclared, but the full-attention layers are standard
    if device.type == "cpu" and _has_standard_attention(model):
        decoder.set_attn_implementation(blocks.NAME)
    elif device.type == "cuda" and decoder._supports_flex_attn and head_dim >= 16:
        decoder.set_attn_implementation("flex_attention")
        # After this many recompilations, torch falls back to computing the dense score matrix.
        limit = max(torch._dynamo.config.recompile_limit, 64)
        process_state.set_until_run_ends(torch._dynamo.config, "recompile_limit", limit)
