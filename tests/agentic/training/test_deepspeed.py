"""Checks that real DeepSpeed on two ranks gives the results of one plain torch process."""

import multiprocessing
import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from batches import (
    EVERY_TERM,
    Trainer,
    branching_samples,
    distance,
    sample,
    sgd_gradient,
    whole,
    with_sgd,
)
from pytest import approx
from tiny import SHARD_ALL, decided, plain_logprobs, read_metrics, results
from tiny_vision import make_vision_model, vision_samples
from transformers import AutoModelForCausalLM

from roll import ConfigError, load_config
from roll.cluster.rendezvous import Rank, listen
from roll.storage.checkpoints import checksum
from roll.storage.worker import StoreWorker
from roll.training import checkpoint_state, head
from roll.training import weights as reading
from roll.training.critic_plan import CriticBatch, split_prompts
from roll.weight_sync.buckets import to_tensor

STAGES = [0, 1, 2, 3]
TWO = {"cluster": {}, "threads": 2}


def set_local_rank():
    """Otherwise an earlier test's unclosed engine would unset it when it is garbage-collected."""
    os.environ["LOCAL_RANK"] = "0"


@pytest.fixture(scope="module")
def on_ranks():
    """Calls a function of this module in both ranks, which live as long as the module."""
    spawn = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn, set_local_rank) for _ in range(2)]
    rendezvous = pools[0].submit(listen, "127.0.0.1").result()

    def call(function, *args, **kwargs):
        futures = [
            pool.submit(function, Rank(index=index, rendezvous=rendezvous), *args, **kwargs)
            for index, pool in enumerate(pools)
        ]
        return [future.result(timeout=120) for future in futures]

    yield call
    for pool in pools:
        for process in pool._processes.values():
            process.kill()  # a rank may be waiting for one that failed


def sharded(stage, zero=None, **trainer):
    settings = {"zero_optimization": SHARD_ALL | (zero or {})} if stage else {}
    engine = {"backend": "deepspeed", "workers": 2, "zero_stage": stage, "deepspeed": settings}
    return engine | trainer


def gradient(rank, model_dir, samples, **sections):
    return sgd_gradient(with_sgd(model_dir, rank, **sections), samples)


def in_small_chunks(rank, *args, **sections):
    """The ranks then call the output layer unequally often."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(head.CHUNK_LOGITS, "cpu", 1500)
        return gradient(rank, *args, **sections)


def check(on_ranks, model_dir, samples, trainer, tolerance=1e-5, function=gradient, **sections):
    sections = {"algo": EVERY_TERM} | sections
    alone = {name: value for name, value in trainer.items() if name == "max_grad_norm"}
    expected, metrics = gradient(None, model_dir, samples, trainer=alone, **sections)
    del metrics["tokens/computed"]
    sections |= {"trainer": trainer} | TWO | {"cluster": sections.get("cluster", {})}
    for got, reported in on_ranks(function, model_dir, samples, **sections):
        assert distance(got, expected) < tolerance
        assert {name: reported[name] for name in metrics} == approx(
            metrics, rel=10 * tolerance, abs=tolerance
        )


@pytest.mark.parametrize("count", [1, 5, 7])
@pytest.mark.parametrize("stage", STAGES)
def test_two_ranks_give_one_processs_gradient(on_ranks, llama, stage, count):
    """With one sample a rank has nothing to do. With more, their numbers of packs differ."""
    check(on_ranks, llama, branching_samples(0)[:count], sharded(stage, pack_tokens=20))


@pytest.mark.parametrize("stage", STAGES)
def test_one_long_sample_against_many_packs(on_ranks, model_of, stage):
    samples = [sample([3] * 60, (1, 59, 0.7))]
    samples += [sample([10 + n] * 9, (2, 3, n - 2.0)) for n in range(6)]
    freed_at_once = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 5000}
    trainer = sharded(
        stage, freed_at_once, pack_tokens=9, gradient_checkpointing=True, max_grad_norm=0.5
    )
    tied = model_of("llama", tie_word_embeddings=True)
    check(on_ranks, tied, samples, trainer, function=in_small_chunks)


@pytest.mark.parametrize("stage", [2, 3])
def test_layers_wide_enough_for_onednn(on_ranks, model_of, stage):
    wide = model_of("llama", hidden_size=256, intermediate_size=256, mlp_bias=True)
    freed_at_once = {"stage3_max_reuse_distance": 0}
    check(on_ranks, wide, branching_samples(0), sharded(stage, freed_at_once, pack_tokens=20), 1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_lora_on_two_ranks(on_ranks, llama, stage):
    model = {"lora": {"rank": 4}}
    check(on_ranks, llama, branching_samples(1), sharded(stage, pack_tokens=30), model=model)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 4}, marks=pytest.mark.slow)])
@pytest.mark.ci_cases("None-0", "None-3", "lora1-3")
def test_bfloat16_on_two_ranks_that_take_turns(on_ranks, llama, stage, lora):
    sections = {"model": {"dtype": "bfloat16", "lora": lora}, "cluster": {"share_gpus": True}}
    check(on_ranks, llama, branching_samples(1), sharded(stage), tolerance=0.05, **sections)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize("stage", STAGES)
def test_images_on_two_ranks(on_ranks, tmp_path, stage, family):
    """Some packs have no image, and their rank must still pass through the tower."""
    folder = make_vision_model(tmp_path, family)
    trainer, env = sharded(stage, pack_tokens=60), {"manager": "vl_traj"}
    check(on_ranks, folder, vision_samples(folder), trainer, env=env)


@pytest.mark.parametrize("stage", [2, 3])
def test_offload_settings_pass_through(on_ranks, llama, stage):
    zero = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    trainer = sharded(stage, zero, pack_tokens=20)
    check(on_ranks, llama, branching_samples(2), trainer, function=offloaded)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("count", [1, 11])
def test_two_ranks_fit_the_least_squares_critic_of_one(on_ranks, llama, stage, count):
    """With one prompt, a rank has nothing to add."""
    prompts = [each.ids for each in branching_samples(0)[:count]]
    expected = fitted(Rank(), llama, prompts)
    first, second = on_ranks(fitted, llama, prompts, trainer=sharded(stage, pack_tokens=20), **TWO)
    assert first == second == approx(expected, abs=1e-4)
    assert any(expected)


def fitted(rank, model_dir, prompts, **sections):
    config = decided(model_dir, algo={"estimator": "gae", "critic": "least_squares"}, **sections)
    trainer, wanted = Trainer(config, model_dir, rank), [(ids, [len(ids)]) for ids in prompts]
    own = split_prompts(wanted, config.trainer.workers, True)[0][rank.index]
    targets = [(prompts[each.sequence][-1] / 100, each.length) for each in own]
    batch = CriticBatch(prompts=own, sequences=dict(enumerate(prompts)))
    return trainer.critic.fit(batch, trainer.critic.fit(batch, [], targets), targets)


def offloaded(rank, model_dir, samples, **sections):
    trainer = with_sgd(model_dir, rank, **sections)
    assert trainer.engine._engine.zero_use_cpu_optimizer()
    return sgd_gradient(trainer, samples)


@patch.object(reading, "_BUCKET_BYTES", 9000)
def several_steps(rank, model_dir, folder, **sections):
    """Adam, minibatches and epochs; then the metrics, the weights as synced, and the export."""
    algo = EVERY_TERM | {"epochs": 2, "minibatches": 3, "loss": "gspo"}
    trainer = Trainer(decided(model_dir, algo=algo, **sections), model_dir, rank or Rank())
    samples = branching_samples(3)
    trainer.try_update(samples[:2])
    metrics = [trainer.update(samples, step, [samples[0].ids]) for step in (1, 2)]
    values = trainer.values([each.ids for each in samples])
    gaps = trainer.compare_logprobs(samples[:3])
    synced = {}
    assert trainer.sender.count_buckets() > 5 or sections["model"]["lora"]  # an adapter is one
    for index in range(trainer.sender.count_buckets()):
        synced |= {name: to_tensor(array) for name, array in trainer.sender.bucket(index).items()}
    trainer.begin_export()
    store = StoreWorker(folder)
    while synced and store.add_to_export(trainer.next_export_chunk()):
        pass
    return metrics[1]["policy/approx_kl"], values, gaps["trainer"][0], synced


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_zero_3_syncs_and_exports_what_one_process_does(on_ranks, model_of, tmp_path, lora):
    tied, model = model_of("llama", tie_word_embeddings=True), {"lora": lora}
    kl, values, _, weights = several_steps(
        None, tied, tmp_path / "one", model=model, trainer={"lr": 1e-3}
    )
    first, second = on_ranks(
        several_steps, tied, tmp_path / "two", model=model, trainer=sharded(3, lr=1e-3), **TWO
    )
    assert first[:2] == second[:2] == (approx(kl, rel=1e-3), approx(values, abs=1e-4))
    assert first[2] < 1e-4 and not second[3]
    torch.testing.assert_close(first[3], weights, atol=1e-4, rtol=0)

    def logprobs(folder):
        return plain_logprobs(AutoModelForCausalLM.from_pretrained(folder), [5, 6], [7, 8, 9], 1)

    assert logprobs(tmp_path / "two/model") == approx(logprobs(tmp_path / "one/model"), abs=1e-3)
    assert logprobs(tmp_path / "two/model") != approx(logprobs(tied), abs=0.02)


@patch.object(checkpoint_state, "_WEIGHTS_PER_FILE", 1501)  # less than most parameters have
def saved_and_continued(rank, model_dir, checkpoint, **sections):
    """The rank's files after two steps, or after loading `checkpoint`; and after one more step."""
    config = decided(model_dir, algo=EVERY_TERM | {"minibatches": 2}, **sections)
    trainer = Trainer(config, model_dir, rank or Rank())
    saver, probe_prompts = trainer.saver, [(5, 6, 7), (5, 9)]

    def files(index):
        return {name: (index[name], bytes(saver.next_file()[1])) for name in index}

    for step in [] if checkpoint else [1, 2]:
        trainer.update(branching_samples(step), step, probe_prompts)
    if checkpoint:
        for name in saver.begin_load({name: slices for name, (slices, _) in checkpoint.items()}):
            slices, data = checkpoint[name]
            assert saver.take_file(data, checksum(data), slices)
        saver.end_load()
        trainer.try_update(branching_samples(4))  # as the warm-up does
    index = saver.begin_save(2)
    metrics = trainer.update(branching_samples(3), 3, probe_prompts)  # before any file is written
    return files(index), metrics, files(saver.begin_save(3))


def whole_state(checkpoint):
    """Joins the slices without the product's code."""
    parts = defaultdict(list)
    for slices, data in checkpoint.values():
        starts = {each.name: each.start for each in slices}
        assert sum(each.stop - each.start for each in slices) <= 1501
        for key, tensor in safetensors.torch.load(data).items():
            parts[key].append((starts[key.rpartition("/")[0]], tensor.flatten().tolist()))
    return {
        key: each[0][1] if key.endswith("/step") else [x for _, xs in sorted(each) for x in xs]
        for key, each in parts.items()
    }


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.ci_cases("0", "2", "3")
def test_a_checkpoint_moves_between_one_process_and_two_ranks(on_ranks, llama, stage):
    saved, metrics, _ = saved_and_continued(None, llama, {})
    first, second = on_ranks(saved_and_continued, llama, saved, trainer=sharded(stage), **TWO)
    assert first[0] and second[0] and not first[0].keys() & second[0].keys()
    assert whole_state(first[0] | second[0]) == whole_state(saved)
    assert first[1]["policy/grad_norm"] == approx(metrics["policy/grad_norm"], rel=1e-3)
    assert saved_and_continued(None, llama, first[0] | second[0])[:2] == (saved, metrics)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        *(
            pytest.param(k, marks=pytest.mark.slow)
            for k in ("bfloat16 in turns", "lora", "offload")
        ),
    ],
)
@pytest.mark.ci_cases("plain-0", "plain-2", "plain-3", "lora-3", "offload-2", "bfloat16 in turns-0")
def test_two_ranks_continue_bit_for_bit(on_ranks, model_of, stage, kind):
    tied = model_of("llama", tie_word_embeddings=True)
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    sections = TWO | {"trainer": sharded(stage, offload if kind == "offload" else None)}
    sections |= {
        "bfloat16 in turns": {"model": {"dtype": "bfloat16"}, "cluster": {"share_gpus": True}},
        "lora": {"model": {"lora": {"rank": 3}}},
    }.get(kind, {})
    first, second = on_ranks(saved_and_continued, tied, {}, **sections)
    assert on_ranks(saved_and_continued, tied, first[0] | second[0], **sections) == [first, second]
    assert first[0] != first[2]


@pytest.mark.parametrize("stage", STAGES)
def test_one_rank_trains_inside_the_driver(train, stage):
    algo = {"estimator": "gae", "kl_coef": 0.1}
    run = train(algo=algo, trainer={"backend": "deepspeed", "zero_stage": stage})
    plain = train(algo=algo)
    ours, theirs = read_metrics(run)[2], read_metrics(plain)[2]
    assert ours["policy/logprob_gap"] < 1e-4
    assert ours["policy/grad_norm"] == approx(theirs["policy/grad_norm"], rel=1e-3)
    assert stage or results(run) == results(plain)
    assert "backend: deepspeed" in Path(run, "config.yaml").read_text()


def test_a_run_leaves_the_callers_process_as_it_was(train):
    before = dict(os.environ)
    train(trainer={"backend": "auto"})
    assert not dist.is_initialized() and dict(os.environ) == before


def test_auto_keeps_off_the_callers_own_process_group(train, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = train(trainer={"backend": "auto"})
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()
    assert load_config(f"{run}/config.yaml").trainer.backend == "torch"


@pytest.mark.parametrize("stage", STAGES)
def test_in_bfloat16_adams_first_step_is_torchs(llama, stage):
    def weights(**engine):
        config = decided(llama, model={"dtype": "bfloat16"}, trainer={"weight_decay": 9} | engine)
        with closing(Trainer(config, llama, Rank())) as trainer:
            trainer.update(branching_samples(0), 1)
            return whole(trainer)

    assert (weights(backend="deepspeed", zero_stage=stage) - weights()).abs().mean() < 1e-4


def test_a_setting_that_deepspeed_refuses_is_a_config_error(train):
    with pytest.raises(ConfigError, match=r"(?s)DeepSpeed refuses.*ofload"):
        train(trainer={"backend": "auto", "deepspeed": {"zero_optimization": {"ofload": 1}}})
