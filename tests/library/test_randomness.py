import pytest
import torch

from fsl_fast import EpisodeSampler
from fsl_fast._utils.randomness import draw, random_bits, random_uniform, seeded_torch, stream_key, stream_starts
from fsl_fast.datasets.images import ImageSet
from fsl_kernels.native import library, selection

GAMMA = 0x9E3779B97F4A7C15


def splitmix(state):
    state %= 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def test_bits_are_splitmix64_in_exact_integers():
    assert splitmix(GAMMA) == 0xE220A8397B1DCDAF  # the generator's first output from seed 0
    key, steps = stream_key("test", 3), [0, 1, 2**40]
    expected = [[splitmix(splitmix(key + step * GAMMA) + i * GAMMA) for i in range(40)] for step in steps]
    assert [[value % 2**64 for value in row] for row in random_bits(key, torch.tensor(steps), 40).tolist()] == expected


def test_streams_differ_by_purpose_seed_and_rank():
    keys = {stream_key(purpose, seed, rank) for purpose in "ab" for seed in (-1, 0, 1, 11, 2**70) for rank in (0, 1)}
    assert len(keys) == 20


def test_uniform_values_fill_their_range_and_steps_are_unrelated():
    values = random_uniform(stream_key("test", 0), torch.arange(2), 100_000)
    assert values.min() >= -1 and values.max() < 1
    assert (values.histc(20, -1, 1) - 10_000).abs().max() < 400
    assert torch.corrcoef(values)[0, 1].abs() < 0.015


def test_seeding_torch_repeats_and_leaves_the_callers_state():
    before = torch.get_rng_state()
    draws = []
    for seed in (1, 1, 2):
        with seeded_torch(seed, torch.device("cpu")):
            draws.append(torch.rand(4).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("instruction_set", library.instruction_sets())
@pytest.mark.parametrize(("largest", "k"), [(1, 1), (20, 20), (20, 3), (600, 1), (1700, 20), (1700, 300), (150, 140)])
def test_the_compiled_draw_is_pytorchs(instruction_set, largest, k, monkeypatch):
    """Of 3,000 draws, a few keep too few values at the first try."""
    monkeypatch.setattr(library, "current", lambda: library.load(instruction_set))
    starts = stream_starts(7, torch.arange(3000 if k < 100 else 30)).view(-1, 3)
    counts = torch.tensor([k, (k + largest) // 2, largest])
    assert selection.can_select(starts)
    compiled = draw(starts, counts, largest, k)
    monkeypatch.setattr(selection, "can_select", lambda _: False)
    assert torch.equal(compiled, draw(starts, counts, largest, k))


def test_the_episodes_are_those_of_the_first_release():
    images = ImageSet(torch.zeros(39, 1), list("abcdef"), [4, 9, 5, 8, 7, 6])
    assert EpisodeSampler(images, 3, 1, 2, seed=5).indices(range(7, 9))[0].tolist() == [
        [[22, 24, 19], [14, 15, 13], [3, 1, 0]],
        [[10, 6, 11], [26, 30, 28], [38, 37, 35]],
    ]
