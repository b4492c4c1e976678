"""Splitting a batch among the ranks, on seeded random batches."""

import random

import pytest
from batches import branching_samples, sample, with_sgd

from roll.algo.samples import minibatches, reply_lengths
from roll.training.critic_plan import CriticBatch, split_prompts
from roll.training.partition import split_batch


@pytest.mark.parametrize("seed", range(20))
def test_each_pass_gives_each_sample_to_exactly_one_rank(seed):
    rng, samples = random.Random(seed), branching_samples(seed)
    plan = [part for epoch in range(2) for part in minibatches(samples, rng.randint(1, 4), epoch)]
    ranks, everything = rng.randint(1, 13), list(range(len(samples)))
    batches = split_batch(samples, plan, ranks, rng.random() < 0.5, uses_reference=True)

    def joined(lists):
        return sorted(index for each in lists for index in each)

    assert len(batches) == ranks
    assert joined(batch.reference_indices for batch in batches) == everything
    assert joined([plan[0], *(batch.old_logprob_indices for batch in batches)]) == everything
    for number, indices in enumerate(plan):
        shares = [batch.minibatches[number] for batch in batches]
        assert joined(share.indices for share in shares) == sorted(indices)
        tokens = sum(int(samples[index].loss_mask.sum()) for index in indices)
        totals = {(s.total_tokens, s.total_turns, s.total_samples) for s in shares}
        assert totals == {(tokens, 2 * len(indices), len(indices))}
    numbers = {index: own for batch in batches for index, own in batch.token_numbers.items()}
    assert joined(numbers.values()) == list(range(batches[0].trained_tokens))


def test_a_rank_gets_only_the_samples_that_it_computes():
    samples = [sample([n] * 8, (4, 4, 1.0), group=n) for n in range(12)]
    batches = split_batch(samples, [list(range(12))], 4, True, uses_reference=True)
    assert [list(batch.samples) for batch in batches] == [[n, n + 1, n + 2] for n in (0, 3, 6, 9)]


def test_replies_with_nothing_between_them_stay_separate_turns():
    assert reply_lengths(sample(range(9), (1, 2, 0.0), (3, 1, 0.0), (6, 3, 0.0))).tolist() == [
        2,
        1,
        3,
    ]


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_the_critic_computes_each_distinct_prompt_on_one_rank(seed, shares):
    rng, sequences = random.Random(seed), [each.ids for each in branching_samples(seed)]
    wanted = [(ids, sorted(rng.sample(range(1, len(ids) + 1), 4))) for ids in sequences]
    by_rank, numbers = split_prompts(wanted, rng.randint(1, 5), shares)
    prompts = [sequences[p.sequence][: p.length] for each in by_rank for p in each]
    assert prompts == sorted({ids[:length] for ids, lengths in wanted for length in lengths})
    for (ids, lengths), own in zip(wanted, numbers, strict=True):
        assert [prompts[number] for number in own] == [ids[:length] for length in lengths]


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_critic_computes_an_episodes_tokens_once_however_many_turns(model_of, family):
    folder, ids = model_of(family), tuple(random.Random(0).choices(range(250), k=600))
    trainer, counts = with_sgd(folder, algo={"estimator": "gae"}), []
    [prompts], _ = split_prompts([(ids, [*range(6, 601, 6)])], 1, trainer.shares_prefixes())
    alone = [trainer.values([ids[:length]])[0] for length in (6, 300, 600)]
    embedding = trainer.policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    values = trainer.critic.values(CriticBatch(prompts=prompts, sequences={0: ids}))
    assert counts == [600] and [values[n] for n in (0, 49, 99)] == pytest.approx(alone, abs=1e-4)
