"""The images of a comparison besides those that the examples are drawn from: to test on, and to choose options on."""

import hashlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsl_fast._utils.errors import InputError, listed
from fsl_fast.datasets.images import SPLITS, row_classes
from fsl_fast.datasets.mapped import DecodedOnDemand, MappedImages
from fsl_fast.evaluation.protocol import splits_share_classes
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.io.image_files import ImageFile

HASHED_AT_ONCE = 256  # images


class Part(NamedTuple):
    """Where a test's examples and queries come from."""

    examples: EvaluationSetup
    queries: EvaluationSetup | None  # with None, they are the other images of `examples`
    description: str


def tested_part(setup: EvaluationSetup, test: Any, test_groups: Any = None) -> Part:
    """Return the part to test on. `test` is a separate test set, or None."""
    if test is not None:
        data = setup.load_alike(test, test_groups)
        unknown = sorted(set(data.images.names) - set(setup.data.images.names))
        if unknown:
            raise InputError(f"{data.name} has classes that {setup.data.name} lacks: {listed(unknown)}.")
        queries = setup.on_split("test" if splits_share_classes(data) else "all", data)
        description = "" if setup.split == "all" else f"examples from the {setup.split} split, "
        return Part(setup, _of_classes(queries, setup), f"{description}tested on a separate set")
    if setup.is_split_by_image:
        queries = _of_classes(setup.on_split("test"), setup)
        return Part(setup, queries, f"examples from the {setup.split} split, tested on the test split")
    return Part(setup, None, "no classes held out" if setup.split == "all" else f"{setup.split} split")


def validation_part(tested: Part) -> Part:
    """Return the part on which options are chosen. None of its queries is tested."""
    setup = tested.examples
    has_val = bool(setup.data.classes_in("val")) and "val" not in SPLITS[setup.split]
    if setup.is_split_by_image and has_val:
        return Part(setup, _of_classes(setup.on_split("val"), setup), "the validation images")
    if tested.queries is not None:
        return Part(setup, None, "the images that the examples are drawn from")
    if has_val and not splits_share_classes(setup.data):
        return Part(setup.on_split("val"), None, "the validation classes")
    if has_val:
        return Part(setup.on_split("val"), None, "the validation images")
    raise InputError(
        f"An option that is a list is chosen on images that are not tested, and with the split {setup.split!r} "
        f"{setup.data.name} has no validation classes. Give one value, a separate --test, or data with a val split."
    )


def leave_out_copies(test: EvaluationSetup, seen: list[EvaluationSetup]) -> None:
    """Take those images out of a test set that also serve as examples or for choosing options, and say how many."""
    by_file = all(_files(setup) is not None for setup in (test, *seen))
    known = {digest for setup in seen for digest in _digests(setup, by_file=by_file)}
    is_new = torch.tensor([digest not in known for digest in _digests(test, by_file=by_file)])
    if not is_new.any():
        raise InputError(f"Every test image is also an example. Give other images than those of {seen[0].data.name}.")
    _keep_only(test, is_new, "that are also examples or validation images")


def leave_out_groups(test: EvaluationSetup, seen: list[EvaluationSetup]) -> None:
    """Take those images out of a test set whose group may give examples or choose options, and say how many."""
    if test.images.groups is None:
        return
    known = np.concatenate([setup.images.groups for setup in seen if setup.images.groups is not None])
    is_new = torch.from_numpy(~np.isin(test.images.groups[test.rows.numpy()], known))
    if not is_new.any():
        raise InputError(f"Every test image is of a group that {seen[0].data.name} has too. Test on other groups.")
    _keep_only(test, is_new, f"of a group that {seen[0].data.name} has too")


def _keep_only(test: EvaluationSetup, is_new: Tensor, of_the_others: str) -> None:
    """Keep the new ones among the test images in use, and warn of the others, which that phrase describes."""
    if not is_new.all():
        warnings.warn(f"Test images {of_the_others} are left out: {int((~is_new).sum()):,}.", stacklevel=3)
        test.keep_rows(test.rows[is_new])


def _of_classes(queries: EvaluationSetup, setup: EvaluationSetup) -> EvaluationSetup:
    """Keep those of the queries whose classes the setup has."""
    is_shared = torch.tensor([name in setup.images.names for name in queries.images.names])
    if not is_shared.any():
        raise InputError(f"{queries.data.name} has no class of the {setup.split} split of {setup.data.name}.")
    if not is_shared.all():
        queries.keep_rows(is_shared[row_classes(queries.images)].nonzero()[:, 0])
    return queries


def _files(setup: EvaluationSetup) -> list[ImageFile] | None:
    """Return the files of the images in use, if those have not been decoded."""
    images = setup.images.images
    if isinstance(images, MappedImages) and isinstance(images.stored, DecodedOnDemand) and not images.turns.any():
        return [images.stored.files[row] for row in images.rows[setup.rows].tolist()]
    return None


def _digests(setup: EvaluationSetup, *, by_file: bool) -> Iterator[bytes]:
    """Yield a digest of each image in use: of its file, which saves decoding it, or else of its values."""
    if by_file:
        for file in _files(setup) or []:
            yield hashlib.sha256(file.content()).digest()
        return
    images = setup.images.images
    for rows in setup.rows.split(HASHED_AT_ONCE):
        batch: Tensor = images.read(rows) if isinstance(images, MappedImages) else images[rows].cpu()
        for image in batch.float() if batch.is_floating_point() else batch:
            yield hashlib.sha256(image.numpy().tobytes()).digest()
