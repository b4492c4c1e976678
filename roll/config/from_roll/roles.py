"""ROLL's roles: the model, its trainer and sampler, and their GPUs."""

import math
import re
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from pydantic import PositiveInt

from roll.config.engine_settings import VLLM_OURS
from roll.config.from_roll.source import Source, given
from roll.errors import ConfigError

_NUMBERS = r"\d{1,5}(?:,\d{1,5})"
_DEVICES = re.compile(
    rf"\[(?P<each>{_NUMBERS}*)?,?\]|(list\()?range\((?P<ends>{_NUMBERS}{{0,2}})\)(?(2)\))"
)
_DTYPES = {"auto": None, "bf16": "bfloat16", "fp16": "bfloat16", "fp32": "float32"}
_DTYPES |= {name: name for name in ("bfloat16", "float32")}
_TRAINERS = {name: name for name in ("megatron_train", "fsdp2_train", "deepspeed_train")}
_SAMPLERS = {"vllm": "vllm", "sglang": "vllm", "hf_infer": "torch"}
_PROXIES = {name: name for name in ("policy", "random", "openai")}
_SPLITS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
_NOT_FOR_VLLM = (*VLLM_OURS, "sleep_level", "load_format", "disable_mm_preprocessor_cache")


class Roles(NamedTuple):
    model: dict[str, Any]
    trainer: dict[str, Any]
    sampler: dict[str, Any]
    cluster: dict[str, Any]
    copies: int  # ROLL's data-parallel ranks


def read_roles(file: Source, trains: bool) -> Roles:
    actor, infer = file["actor_train"], file["actor_infer"]
    training, sampling = _devices(actor), _devices(infer)
    trainer, copies = _trainer(actor, len(training) or 1) if trains else ({}, 1)
    sampler = _proxy(file, trains) or _sampler(infer, len(sampling) or 1)
    if training & sampling and training != sampling:
        infer.change("device_mapping", "sampler and trainer take turns, on all of their GPUs")
    cluster = {"share_gpus": bool(training & sampling)} if training and sampling else {}
    model = _model(file, (actor if trains else infer)["model_args"], sampler)
    return Roles(model, trainer, sampler, cluster, copies)


def _devices(role: Source) -> set[int]:
    """ROLL evaluates this text."""
    text = re.sub(r"\s", "", str(role.get("device_mapping", list[int] | str, [])))
    devices: set[int] = set()
    for term in text.split("+"):
        match = _DEVICES.fullmatch(term)
        numbers = [*map(int, re.findall(r"\d+", term))] if match else []
        if not match or (match["ends"] and numbers[2:] == [0]):
            forms = "write it as list(range(0,8)) or [0,1], or as a sum of those"
            raise ConfigError(f"{role.prefix}device_mapping: {forms}")
        devices.update(range(*numbers) if match["ends"] else numbers)
    return devices


def _model(file: Source, args: Source, sampler: dict[str, Any]) -> dict[str, Any]:
    path = args.get("model_name_or_path", str, sampler.get("openai", {}).get("model"))
    if not (path := file.get("pretrain", str, path)):
        file.refuse("pretrain", "it must name the model")
    reference = OmegaConf.select(file.node, "reference.model_args.model_name_or_path")
    if file.get("use_kl_loss", bool) and reference not in (None, path):
        file.refuse("reference", "our KL is to the first weights of the model that trains")
    if args.get("dtype", str) == "fp16":
        args.change("dtype", "bfloat16, as we lack fp16")
    frozen = _listed(args, "freeze_module_prefix")
    if any("vis" not in prefix for prefix in frozen):
        args.refuse("freeze_module_prefix", "we can freeze only the vision tower")
    elif frozen:
        args.change("freeze_module_prefix", "the whole vision tower is frozen, with its connector")
    lora = {}
    if targets := _listed(args, "lora_target"):
        rank = args.get("lora_rank", int)
        lora = given(rank=rank, alpha=args.get("lora_alpha", float, rank and 2 * rank))
        lora["targets"] = ["all-linear"] if targets == ["all"] else targets
    return given(
        path=path,
        dtype=args.choose("dtype", _DTYPES, "auto"),
        lora=lora,
        freeze_vision=bool(frozen) or None,
        image_args=given(**{name: args.get(name, int) for name in ("min_pixels", "max_pixels")}),
    )


def _listed(section: Source, name: str) -> list[str]:
    names = section.get(name, list[str] | str, [])
    return names.replace(",", " ").split() if isinstance(names, str) else names


def _trainer(actor: Source, gpus: int) -> tuple[dict[str, Any], int]:
    strategy, model = actor["strategy_args"], actor["model_args"]
    name = strategy.choose("strategy_name", _TRAINERS, "deepspeed_train")
    settings = strategy["strategy_config"]
    split = math.prod(settings.get(size, PositiveInt, 1) for size in _SPLITS)
    split *= model.get("ulysses_size", PositiveInt, 1)
    experts = settings.get("expert_model_parallel_size", PositiveInt, 1)
    zero = settings.get("zero_optimization", dict[str, Any], {})
    stage = zero.pop("stage", 3 if split * experts > 1 or name == "fsdp2_train" else None)
    if name != "deepspeed_train":
        how = "DeepSpeed ZeRO-3, where each GPU runs whole layers" if stage else "DeepSpeed"
        strategy.change("strategy_name", f"{name} becomes {how}")
    if left_open := [key for key, value in zero.items() if value == "auto" or not stage]:
        settings.change("zero_optimization", f"DeepSpeed's defaults for {', '.join(left_open)}")
    recomputes = bool(settings.get("recompute_granularity", str))
    keeps = model.get("disable_gradient_checkpointing", bool, False)
    trainer = given(
        backend="deepspeed",
        workers=gpus,
        zero_stage=stage,
        deepspeed=given(zero_optimization={k: v for k, v in zero.items() if k not in left_open}),
        gradient_checkpointing=recomputes or not keeps,
    )
    return trainer, max(1, gpus // split)


def _sampler(infer: Source, gpus: int) -> dict[str, Any]:
    strategy = infer["strategy_args"]
    settings, backend = (
        strategy["strategy_config"],
        strategy.choose("strategy_name", _SAMPLERS, "vllm"),
    )
    size = infer.get("num_gpus_per_worker", PositiveInt, 1)
    size = settings.get(
        "tensor_parallel_size", PositiveInt, settings.get("tp_size", PositiveInt, size)
    )
    if strategy.get("strategy_name", str, "vllm").lower() == "vllm":
        passed = {n: settings.get(n, Any) for n in settings.names() if n not in _NOT_FOR_VLLM}
    else:
        strategy.change("strategy_name", f"our {backend} sampler")
        passed = {"gpu_memory_utilization": settings.get("mem_fraction_static", float)}
    workers = max(1, gpus // size)
    return given(backend=backend, workers=workers, tensor_parallel=size, vllm=given(**passed))


def _proxy(file: Source, trains: bool) -> dict[str, Any]:
    """The sampler, if it isn't the policy."""
    for manager in ("val_env_manager",) * trains + ("train_env_manager",):
        proxy = file[manager]["llm_proxy"]
        backend = proxy.choose("proxy_type", _PROXIES, "policy")
        if trains and backend != "policy":
            proxy.refuse("proxy_type", f"a run that trains can't take replies from {backend}")
    if backend != "openai":
        return {} if backend == "policy" else {"backend": backend}
    settings = proxy["proxy_config"]
    server = given(
        base_url=settings.get("base_url", str),
        api_key=settings.secret("api_key"),
        model=settings.get("model_name", str),
        retries=settings.get("max_retries", int),
        timeout=settings.get("timeout", float),
    )
    return {"backend": backend, "openai": server}
