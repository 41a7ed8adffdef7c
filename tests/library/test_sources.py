import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.sources import load_data


class Items(Dataset):
    def __init__(self, *items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.zeros(3), index % 2) for index in range(5))


def test_glyphs_are_distinct_drawings_in_disjoint_splits():
    data = load_data("glyphs")
    names = [set(data.split(split).names) for split in ("train", "val", "test")]
    assert sum(map(len, names)) == len(set.union(*names)) == 3000
    images = data.images.images
    assert len({image.tobytes() for image in images.numpy()}) == len(images) == 15_000
    ink = images.flatten(1).float().mean(1) / 255
    assert ink.min() > 0.01 and ink.max() < 0.3
    assert data.fallback_reason is None


def test_glyphs_repeat_and_come_in_any_size(few_glyphs):
    first, second = (load_data("glyphs", 40).images for _ in range(2))
    assert first.shape == (1, 40, 40) and torch.equal(first.images, second.images)


def test_a_dataset_is_grouped_by_label_and_floats_are_left_alone():
    labels = [7, torch.tensor(0), np.int64(7), "cat", 0]
    images = load_data(
        Items(*((torch.full((2, 3, 3), -index / 3), label) for index, label in enumerate(labels)))
    ).images
    assert (images.names, images.counts) == (["0", "7", "cat"], [2, 2, 1])
    assert torch.equal(images.images[:, 0, 0, 0], -torch.tensor([1, 4, 0, 2, 3]) / 3)
    assert load_data(Stream()).images.counts == [3, 2]


@pytest.mark.parametrize(("dtype", "size"), [(np.uint8, None), (np.uint8, 4), (np.float32, 4)])
def test_arrays_may_have_their_channels_last(dtype, size):
    photo = np.random.default_rng(0).integers(256, size=(8, 6, 3)).astype(dtype)
    last, first = (load_data(Items((array, "a")), size).images.images for array in (photo, photo.transpose(2, 0, 1)))
    assert last.shape[1] == 3 and torch.equal(last, first)


def test_pil_images_of_mixed_sizes_are_resized():
    photos = Items((Image.new("RGB", (30, 20), (1, 2, 3)), "a"), (Image.new("RGB", (9, 50), (4, 5, 6)), "b"))
    images = load_data(photos, 8).images.images
    assert images.shape == (2, 3, 8, 8) and images.dtype == torch.uint8
    assert images[:, :, 4, 4].tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(InputError, match=r"Item 1 of Items is .* \(3, 50, 9\).*image_size"):
        load_data(photos)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Items(), "is empty"),
        (Items(torch.zeros(2, 2)), r"not an \(image, label\) pair"),
        (Items(("cat.png", 0)), "must hold a PIL image"),
        (Items((torch.zeros(2), 0), (torch.tensor([0, torch.nan]), 0)), "Item 1 of Items holds NaN"),
        (Items((torch.zeros(2), torch.zeros(3))), "label of shape"),
        ("omniglott", "Unknown data set 'omniglott'. Choose from: omniglot, glyphs"),
        ([(torch.zeros(2), 0)] * 1000, "Unknown data set of type list"),
    ],
)
def test_unusable_data_is_named(source, message):
    with pytest.raises(InputError, match=message):
        load_data(source)
