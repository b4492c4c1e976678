import random

import pytest

from roll.model.packing import make_packs


def branching(rng):
    """With duplicates, and sequences that are prefixes of others."""
    sequences = [(1,)]
    for _ in range(rng.randint(1, 25)):
        parent = rng.choice(sequences)
        tail = [rng.randrange(3) for _ in range(rng.randrange(6))]
        sequences.append((*parent[: rng.randint(0, len(parent))], *tail) or (2,))
    return sequences


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("share", [True, False])
def test_each_sequence_is_packed_once_within_the_limit(seed, share):
    rng = random.Random(seed)
    sequences, limit = branching(rng), rng.randint(1, 30)
    packs = list(make_packs(sequences, limit, share))
    assert sorted(i for pack in packs for i in pack.paths) == list(range(len(sequences)))
    for pack in packs:
        assert pack.ids.size <= max(limit, *map(len, pack.paths.values()))
        for index, path in pack.paths.items():
            assert tuple(pack.ids.flatten()[path]) == sequences[index]


@pytest.mark.parametrize("seed", range(30))
def test_a_token_appears_once_and_sees_exactly_its_prefix(seed):
    sequences = branching(random.Random(seed))
    [pack] = make_packs(sequences, 10_000, share=True)
    assert pack.size == len({s[:n] for s in sequences for n in range(1, len(s) + 1)})
    for path in pack.paths.values():
        for depth, query in enumerate(path):
            seen = [key for key in range(pack.size) if key <= query < pack.subtree_end[key]]
            assert seen == path[: depth + 1].tolist()
            assert pack.depth[query] == depth
