"""The estimate that a run prints before it loads weights. benchmarks/memory.py has larger cases."""

import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from allocations import Allocations, sample_full_contexts, train_on_full_packs
from pytest import approx
from tiny import decided
from transformers import AutoConfig, AutoModelForCausalLM

import roll
from roll.cluster import gpus, memory_estimate
from roll.cluster.memory_estimate import sampler_memory, trainer_memory
from roll.cluster.model_size import FUSED_MODEL_TYPES, ModelSize
from roll.cluster.report import Device, report_memory
from roll.driver.preflight import resolve_config
from roll.model import fused
from roll.model.forward import logit_chunk_rows
from roll.samplers.torch import kv_cache
from roll.samplers.torch.sampler import TOKENS_BEFORE_PACKING_WEIGHTS
from roll.samplers.vllm import engine_arguments
from roll.training import head
from roll.training.worker import TrainerWorker

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
CASES = {
    "weights": (32, {}),
    "activations": (1024, {}),
    "checkpointing": (1024, {"trainer": {"gradient_checkpointing": True}}),
    "lora": (512, {"model": {"lora": {"rank": 16}}}),
    "reference": (32, {"algo": {"kl_coef": 0.1}}),
    "sampler": (1024, {"sampler": {"cache_gb": 0.02}, "cluster": {}}),  # with its own weights
}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.ci_cases("weights", "activations")
def test_the_estimate_is_within_a_quarter_of_the_measured_peak(model_of, case):
    folder, (context, sections) = model_of("llama", vocab_size=4096, **SHAPE), CASES[case]
    trainer = {"pack_tokens": context} | sections.get("trainer", {})
    config = decided(folder, **sections | {"trainer": trainer}, rollout={"max_context": context})
    run, estimate = train_on_full_packs, trainer_memory
    if case == "sampler":
        run, estimate = sample_full_contexts, sampler_memory
    with Allocations() as allocations:
        run(config, folder)
    use = estimate(config, ModelSize.read(folder, with_vision=False))
    assert use.peak - use.parts["overhead"] == approx(allocations.peak, rel=0.25)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "qwen3_5"])
def test_the_parameters_are_counted_without_loading_them(model_of, family):
    model = AutoModelForCausalLM.from_pretrained(model_of(family))
    assert ModelSize.read(model_of(family), with_vision=False).parameters == model.num_parameters()


def test_the_estimates_constants_are_those_of_the_workers(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)
    vocabulary = AutoConfig.from_pretrained(llama).vocab_size
    assert logit_chunk_rows(model) == memory_estimate.LOGITS_AT_ONCE["cpu"] // vocabulary
    assert memory_estimate.CHUNK_LOGITS == head.CHUNK_LOGITS
    assert memory_estimate.TOKENS_AT_ONCE == kv_cache.TOKENS_AT_ONCE
    assert memory_estimate.TOKENS_BEFORE_PACKING_WEIGHTS == TOKENS_BEFORE_PACKING_WEIGHTS
    assert [name.title().replace("_", "") for name in FUSED_MODEL_TYPES] == [*fused.FAMILIES]
    shared = resolve_config(roll.load_config("gpu_1"), gpus=1)
    share = engine_arguments(shared, "")["gpu_memory_utilization"]
    assert share == memory_estimate.VLLM_COLOCATED_SHARE


def test_a_run_prints_its_placement_and_estimate_before_it_loads_weights(
    train, tmp_path, monkeypatch
):
    def build(*_):
        raise roll.RunError("the weights would be loaded now")

    printed = []
    monkeypatch.setattr(TrainerWorker, "__init__", build)
    monkeypatch.setattr("roll.cluster.report.log.info", lambda t, *a: printed.append(t % a))
    with pytest.raises(roll.RunError, match="would be loaded now"):
        train()
    assert printed[0].startswith("Placement: ") and "1 trainer on " in printed[0]
    assert any(line.startswith("Estimated memory of each trainer: up to") for line in printed)
    assert not [*Path(tmp_path).glob("run*/episodes")]


@pytest.mark.parametrize(("gigabytes", "fits"), [(85, True), (24, False)])
def test_gpus_that_are_too_small_get_a_warning_with_keys(caplog, gigabytes, fits):
    config = resolve_config(roll.load_config("gpu_2x8"), gpus=16)
    device = Device(host="a", gpus=("0",), memory=gigabytes * 10**9)
    with caplog.at_level(logging.WARNING):
        report_memory(config, ModelSize.from_settings(QWEN_7B), None, {"trainer": [device] * 8})
    warning = "a trainer GPU has 24.0 GB" in caplog.text and "trainer.zero_stage=3" in caplog.text
    assert not caplog.text if fits else warning


def test_an_old_driver_and_a_missing_compiler_are_named(monkeypatch):
    def driver_version(pointer):
        pointer._obj.value = 12080

    assert gpus._torch_cuda_version() == torch.version.cuda
    monkeypatch.setattr(gpus, "_driver", lambda: SimpleNamespace(cuDriverGetVersion=driver_version))
    monkeypatch.setattr(gpus, "_torch_cuda_version", lambda: "13.0")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    driver, compiler = gpus.install_problems()
    assert "supports only CUDA 12" in driver and "python3-dev" in compiler
