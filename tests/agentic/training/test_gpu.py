"""Tests the code that only a GPU runs, in one process, with random weights and no Ray or vLLM."""

import gc
import json
import random
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from batches import EVERY_TERM, Trainer, distance, sample, sgd_gradient, whole, with_sgd
from pytest import approx
from tiny import (
    EXPERT_FAMILIES,
    HYBRID_FAMILIES,
    SHARD_ALL,
    decided,
    make_config,
    plain_logprobs,
    read_metrics,
    replies_to,
    results,
    whole_prompts,
)
from tiny_vision import largest_gap, make_vision_model
from transformers import AutoModelForCausalLM

import roll
from roll.cluster.gpus import count_gpus, gpu_bytes, install_problems
from roll.cluster.rendezvous import Rank
from roll.samplers.torch.sampler import TorchSampler
from roll.types import Request
from roll.weight_sync import ipc

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]
ENGINES = {"torch": {"backend": "torch"}} | {
    f"zero{stage}": {"backend": "deepspeed", "zero_stage": stage} for stage in range(4)
}
ENGINES["zero3"]["deepspeed"] = {"zero_optimization": SHARD_ALL}
every_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
SHAPE = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.1}  # wide enough for flex
GPU = {"device": "cuda", "sampler": {"backend": "torch", "cache_gb": 0.1}}


@pytest.fixture(autouse=True)
def collect_earlier_trainers():
    """A trainer that was never closed unsets DeepSpeed's variables whenever it is collected."""
    gc.collect()


@pytest.fixture(scope="module")
def wide(model_of):
    return model_of("llama", tie_word_embeddings=True, **SHAPE)


def long_samples():
    """Their tree spans many blocks: some hidden, some seen in part and some seen whole."""
    rng = random.Random(0)
    sequences = [rng.choices(range(250), k=300)]
    for _ in range(9):
        parent = rng.choice(sequences)
        sequences.append(parent[: rng.randint(0, 300)] + rng.choices(range(250), k=150))
    return [sample(ids, (len(ids) - 100, 100, rng.gauss(0, 1))) for ids in sequences]


def test_gpus_are_counted_as_torch_counts_them():
    assert count_gpus() == torch.cuda.device_count()
    assert gpu_bytes() == torch.cuda.get_device_properties(0).total_memory
    assert install_problems() == []


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma2", *EXPERT_FAMILIES, *HYBRID_FAMILIES]
)
def test_flex_attention_gives_the_cpus_gradient(model_of, family):
    has_window = family in ("mistral", "gemma2", "gpt_oss")
    folder = model_of(family, **SHAPE | ({"sliding_window": 200} if has_window else {}))
    sections = {"algo": EVERY_TERM, "model": {"dtype": "float32"}}
    rows = with_sgd(folder, trainer={"share_prefixes": False}, **sections)
    expected, _ = sgd_gradient(rows, long_samples())
    for pack_tokens in (500, 4096):
        trainer = with_sgd(folder, trainer={"pack_tokens": pack_tokens}, **sections, **GPU)
        assert trainer.policy.model.config._attn_implementation == "flex_attention"
        assert distance(sgd_gradient(trainer, long_samples())[0], expected) < 1e-4


@every_engine
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_bfloat16_stays_near_float32(wide, engine, lora):
    exact = with_sgd(wide, algo=EVERY_TERM, model={"lora": lora})
    engine = engine | {"pack_tokens": 500, "gradient_checkpointing": bool(lora)}
    trainer = with_sgd(wide, algo=EVERY_TERM, model={"lora": lora}, trainer=engine, **GPU)
    assert trainer.policy.model.dtype == torch.bfloat16
    got, expected = (sgd_gradient(each, long_samples())[0] for each in (trainer, exact))
    assert distance(got, expected) < 0.1


@every_engine
def test_updates_too_small_for_bfloat16_add_up(wide, engine):
    trainer = Trainer(decided(wide, trainer=engine | {"lr": 5e-5}, **GPU), wide, Rank())
    before = whole(trainer)
    large = before.abs() > 0.07  # a step of 5e-5 is a fifth of their rounding error at most
    for step in range(20):
        trainer.update(long_samples()[:2], step + 1)
    assert (whole(trainer) != before)[large].double().mean() > 0.5


def held():
    gc.collect()
    return torch.cuda.memory_allocated()


@every_engine
def test_sampler_and_trainer_leave_the_gpu_to_each_other(model_of, engine):
    folder = model_of("llama", **SHAPE | {"intermediate_size": 2**16, "initializer_range": 0.02})
    weights = Path(folder, "model.safetensors").stat().st_size / 2  # in bfloat16
    config = decided(folder, trainer=engine | {"lr": 1e-4}, **GPU)
    samples = long_samples()[:2]
    Trainer(config, folder, Rank()).update(samples, 1)  # the libraries keep some memory for good
    start = held()
    trainer = Trainer(config, folder, Rank())
    trainer.update(samples, 1)
    trainer.update(samples, 2)
    assert held() - start < 1.5 * weights  # with masters and moments it would be 7 times

    start = held()
    sampler = TorchSampler(config, folder)
    asked = {0: Request(prompt=(5, 6), max_new_tokens=9, stop_ids=set(), temperature=1, seed=0)}
    replies = []
    for _ in range(2):
        sampler.begin_weights()
        for index in range(trainer.sender.count_buckets()):
            sampler.load_weights(trainer.sender.bucket(index))
        sampler.commit_weights(0)
        replies.append(replies_to(sampler, asked))
        assert held() - start > weights
        sampler.offload()
        assert held() - start < 0.1 * weights
    assert replies[0] == replies[1]


def test_in_float32_a_plain_pass_on_the_cpu_reproduces_a_run(train, wide):
    run = train(model_dir=wide, model={"dtype": "float32"}, max_steps=2, **GPU)
    assert all(line["policy/logprob_gap"] < 1e-3 for line in read_metrics(run)[1:])
    model = AutoModelForCausalLM.from_pretrained(f"{run}/model")
    for episode in roll.read_episodes(run, 2, "eval"):
        for prompt, turn in whole_prompts(episode):
            expected = plain_logprobs(model, prompt, turn["reply_ids"], 1.0)
            assert turn["logprobs"] == approx(expected, abs=1e-3)


@pytest.mark.parametrize("engine", ["torch", "zero2", "zero3"])
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_a_run_in_bfloat16_repeats(train, wide, engine, lora):
    sections = {
        "model": {"lora": lora},
        "trainer": ENGINES[engine] | {"lr": 0.005},
        "algo": {"estimator": "gae", "kl_coef": 0.1, "loss": "gspo", "minibatches": 2},
        "rollout": {"group_size": 16},
    }
    run = train(model_dir=wide, **sections, **GPU)
    assert all(line["policy/logprob_gap"] < 0.2 for line in read_metrics(run)[1:])
    assert results(train(model_dir=wide, **sections, **GPU)) == results(run)
    assert AutoModelForCausalLM.from_pretrained(f"{run}/model").dtype == torch.bfloat16


OFFLOAD = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
RESUMED = ENGINES | {"offload": ENGINES["zero2"] | {"deepspeed": OFFLOAD}}


@pytest.mark.parametrize("engine", RESUMED.values(), ids=RESUMED)
@pytest.mark.parametrize("critic", ["joint", "least_squares"])
def test_a_resumed_run_equals_an_uninterrupted_one(train, wide, engine, critic, tmp_path):
    same = GPU | {"model_dir": wide, "trainer": engine | {"lr": 0.005}}
    same |= {"eval": {"every": 2}, "algo": EVERY_TERM | {"critic": critic}}
    train(max_steps=2, output_dir=str(tmp_path / "parts"), **same)
    parts = train(max_steps=4, output_dir=str(tmp_path / "parts"), **same)
    assert results(parts) == results(train(max_steps=4, **same))


@pytest.mark.parametrize("family", [*EXPERT_FAMILIES, *HYBRID_FAMILIES])
def test_experts_and_hybrids_repeat_in_bfloat16(train, model_of, family):
    same = GPU | {"model_dir": model_of(family, **SHAPE), "trainer": {"lr": 0.005}}
    run = train(**same)
    assert all(line["policy/logprob_gap_mean"] < 0.05 for line in read_metrics(run)[1:])
    assert results(train(**same)) == results(run)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_run_with_images_agrees_with_transformers(train, tmp_path, family):
    folder = make_vision_model(tmp_path / family, family)
    gallery = {"type": "toy_envs:Gallery", "manager": "vl_traj"}
    run = train(gallery, folder, model={"dtype": "float32"}, trainer={"lr": 0.003}, **GPU)
    assert all(line["policy/logprob_gap"] < 1e-3 for line in read_metrics(run)[1:])
    assert largest_gap(f"{run}/model", run, roll.read_episodes(run, 2, "eval"), 1.0) < 1e-2


def test_a_teacher_and_a_users_loss_give_the_cpus_gradient(wide, model_of):
    algo = {"loss": "own_algos:regularised", "teacher": {"path": model_of("qwen3", **SHAPE)}}
    sections = {"algo": algo, "model": {"dtype": "float32"}}
    trainers = with_sgd(wide, **sections), with_sgd(wide, **sections, **GPU)
    before = whole(trainers[0])
    for trainer in trainers:
        trainer.update(long_samples(), 1)
    assert distance(whole(trainers[1]) - before, whole(trainers[0]) - before) < 1e-4


def test_supervised_training_learns_a_reply(wide, tmp_path):
    messages = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "Left"}]
    (data := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    sections = {"sft": {"data": str(data)}, "output_dir": str(tmp_path / "run"), "max_steps": 10}
    _, first, *_, last = read_metrics(roll.train_sft(make_config(wide, **sections, **GPU)))
    assert last["sft/loss"] < 0.1 * first["sft/loss"]


def _read_shared(handles):
    tensors = ipc.copy_shared(handles, torch.device("cuda", 0))
    return {name: tensor.float().tolist() for name, tensor in tensors.items()}


def test_another_process_on_the_gpu_reads_shared_weights():
    tensors = {"a": torch.randn(3, 5, device="cuda").bfloat16(), "b": torch.randn(7, device="cuda")}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        received = pool.submit(_read_shared, ipc.share(tensors)).result()
    assert received == {name: tensor.float().tolist() for name, tensor in tensors.items()}
