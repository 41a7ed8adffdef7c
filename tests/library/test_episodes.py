import numpy as np
import pytest
import torch

from fsl_fast import EpisodeSampler
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.augment import augment
from tests.library.parts import blobs, noise_images

UNEVEN = [4, 9, 5, 30, 4, 12]


def test_classes_and_images_are_distinct_and_belong_together():
    rows, classes = EpisodeSampler(noise_images(UNEVEN), 4, 1, 3).indices(range(500))
    owner = torch.arange(6).repeat_interleave(torch.tensor(UNEVEN))
    assert rows.shape == (500, 4, 4)
    assert torch.equal(owner[rows], classes.unsqueeze(-1).expand_as(rows))
    assert classes.sort().values.diff().min() > 0
    assert rows.flatten(1).sort().values.diff().min() > 0


def test_every_class_and_image_is_equally_likely_in_every_place():
    episodes = 30_000
    rows, classes = EpisodeSampler(noise_images(UNEVEN), 3, 1, 2).indices(range(episodes))

    def deviations(values, expected):
        return ((values.flatten().bincount(minlength=len(expected)) - expected) / expected.sqrt()).abs().max()

    pairs = (classes[:, 0] * 5 + classes[:, 1] - (classes[:, 1] > classes[:, 0]).long()).flatten()
    assert deviations(pairs, torch.full((30,), episodes / 30)) < 4
    counts = torch.tensor(UNEVEN)
    for place in rows.flatten(1).T:
        assert deviations(place, (episodes / 6 / counts).repeat_interleave(counts)) < 4.5


def test_an_episode_depends_on_its_number_seed_and_rank_alone():
    images = noise_images([20] * 30)

    def draw(numbers, **where):
        return EpisodeSampler(images, 5, 2, 3, **where).indices(numbers)[0]

    together = draw(range(8))
    assert torch.equal(together[5:6], draw(5))
    assert torch.equal(together[[7, 2]], draw(torch.tensor([7, 2])))
    everything = torch.cat([together, draw(range(8), seed=1), draw(range(8), rank=1)])
    assert len(everything.unique(dim=0)) == 24


def test_published_figures_keep_their_episodes():
    rows, _ = EpisodeSampler(noise_images([20] * 30), 3, 1, 1, seed=0).indices(7)
    assert rows.tolist() == [[[50, 48], [72, 65], [551, 545]]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_draws_the_same_episodes():
    on_cpu, on_gpu = (EpisodeSampler(noise_images(UNEVEN), 4, 1, 3, device=device) for device in ("cpu", "cuda"))
    assert torch.equal(on_cpu.indices(range(500))[0], on_gpu.indices(range(500))[0].cpu())


def test_episodes_hold_scaled_images_with_their_labels():
    sampler = EpisodeSampler(noise_images(UNEVEN), 2, 1, 2)
    episodes = sampler.sample(range(3))
    assert torch.equal(episodes.images, sampler.data.images[sampler.indices(range(3))[0]] / 255)
    assert episodes.labels.tolist() == [0, 1]
    assert episodes.targets.tolist() == [0, 0, 1, 1]


def test_a_sampler_takes_a_name_or_a_dataset(few_glyphs):
    assert len(EpisodeSampler("glyphs", 5, 1, 1).data.names) == 4 * 12
    assert len(EpisodeSampler("glyphs", 5, 1, 1, split="test").data.names) == 4 * 3
    assert EpisodeSampler(blobs(), 5, 2, 3).sample(0).images.shape == (1, 5, 5, 1, 6, 6)


def test_a_sampler_takes_numpys_numbers():
    images = noise_images(UNEVEN)
    of_numpy = EpisodeSampler(images, *np.array([3, 1, 2]), seed=np.int64(5)).sample(range(4))
    assert torch.equal(of_numpy.images, EpisodeSampler(images, 3, 1, 2, seed=5).sample(range(4)).images)


def test_small_classes_are_named_and_left_out():
    with pytest.warns(UserWarning, match=r"fewer than 5 images are left out: class0 \(4\), class4 \(4\)"):
        sampler = EpisodeSampler(noise_images(UNEVEN), 3, 2, 3)
    assert sampler.indices(range(100))[1].unique().tolist() == [1, 2, 3, 5]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((7, 1, 1), "need 7 classes of 2 images, and there are 6. Use --way 6"),
        ((5, 2, 3), "there are 4. Use --way 4"),
        ((2, 10, 10), "at 12 or less"),
        ((1, 1, 1), "way must be"),
        ((2, 0, 1), "shot must be"),
        ((2, 1, 1.5), "query must be"),
    ],
)
def test_an_impossible_shape_names_what_would_work(shape, message):
    with pytest.raises(InputError, match=message):
        EpisodeSampler(noise_images(UNEVEN), *shape)


@pytest.mark.parametrize("mirror", [False, True])
def test_augmentation_jitters_each_image_and_mirrors_whole_classes(mirror):
    images = torch.zeros(1, 40, 3, 1, 28, 28)
    images[..., 10:18, 5:9] = 1
    first, again, second = (augment(images, 1, torch.tensor(step), mirror=mirror) for step in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert len(first.flatten(0, 2).unique(dim=0)) == 120
    assert (first.flatten(3).sum(-1) / 32 - 1).abs().max() < 0.4
    on_right = (first[..., 14:].flatten(3).sum(-1) > 16)[0]
    assert torch.equal(on_right.any(1), on_right.all(1))
    assert 10 < on_right[:, 0].sum() < 30 if mirror else not on_right.any()
