"""From probabilities to masks, regions, outlines and figures, with no encoder."""

import numpy as np
import pytest
import torch
from pycocotools import mask as coco
from scipy import ndimage
from torch.nn import functional

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.windows import windows_of
from fsl_fast.evaluation.regions import region_metrics, tallies_of
from fsl_fast.inference import painting
from fsl_fast.inference.painting import Canvas
from fsl_fast.inference.regions import RegionFinder
from fsl_fast.io.marks.legend import Legend, Marks
from fsl_fast.io.marks.writing import polygons_of
from fsl_fast.io.pixel_size import PixelSize
from fsl_fast.methods.parts.edges import guided_upsample
from fsl_fast.methods.parts.faint_finds import HeldOutFinds, choose_thresholds, without_faint_finds
from fsl_fast.methods.parts.patch_votes import BALANCE, MAX_ROWS, SCALE, MarkedPatches, PatchVotes
from fsl_fast.store.features import Window
from fsl_fast.store.marks import KeptMarks
from tests.library.scenes import BAR, DISC, SIZE, scene

LEGEND = Legend({0: "background", DISC: "disc", BAR: "bar"})
WHOLE = Window(0, 0, *SIZE, SIZE)


def found_in(mask):
    finder = RegionFinder.of([KeptMarks.of(Marks(scene(seed)[1]), LEGEND, SIZE) for seed in range(3)])
    canvas = Canvas(SIZE)
    canvas.add(torch.from_numpy(np.stack([np.where(mask == n, 0.8, 0.1) for n in finder.numbers])).float(), WHOLE)
    return finder.found(canvas, WHOLE, (16, 16))


@pytest.mark.parametrize("size", [(50, 70), (9, 13), (28, 28)])
def test_painting_is_bilinear_resizing_whatever_the_blocks(size, monkeypatch):
    monkeypatch.setattr(painting, "BLOCK", 16)
    probabilities = torch.randn(3, 28, 28, generator=torch.Generator().manual_seed(0)).softmax(0)
    canvas = Canvas(size)
    canvas.add(probabilities, Window(0, 0, *size, size))
    best = functional.interpolate(probabilities[None], size, mode="bilinear")[0].max(0)
    assert (canvas.labels == best.indices.numpy()).all()
    assert np.abs(canvas.confidence / 255 - best.values.numpy()).max() < 0.003


@pytest.mark.parametrize("photo", [(300, 411), (100, 500), (64, 200)])
def test_windows_that_disagree_fade_into_each_other(photo):
    canvas = Canvas(photo)
    for number, window in enumerate(windows_of(photo, (80, 100))):
        canvas.add(torch.tensor([0.4, 0.6] if number % 2 else [0.0, 1.0])[:, None, None].expand(2, 4, 4), window)
    confidence = canvas.confidence.astype(int)
    assert canvas.labels.all() and (confidence.min(), confidence.max()) == (153, 255)
    assert max(np.abs(np.diff(confidence, axis=axis)).max() for axis in (0, 1)) < 15  # a seam would be 102


def test_regions_have_their_boxes_and_areas_and_make_up_the_mask():
    _, mask = scene(0, discs=[(20, 30), (100, 127)], bars=[(60, 60)])
    found = found_in(mask)
    assert [region[:3] for region in found.regions] == [
        (DISC, (19, 9, 23, 23), 377),
        (DISC, (116, 89, 12, 23), 200),
        (BAR, (43, 56, 35, 9), 315),
    ]
    assert [region.confidence for region in found.regions] == pytest.approx([0.8] * 3)
    assert (found.mask() == mask).all()


@pytest.mark.parametrize(
    ("discs", "bars", "counts"),
    [
        ([(60, 50), (60, 69)], [], (2, 0)),
        ([(50, 50), (50, 70), (67, 60)], [], (3, 0)),
        ([(20 + 14 * step, 20 + 14 * step) for step in range(6)], [], (6, 0)),
        ([], [(60, 40), (68, 70)], (0, 1)),  # bars are long, so a waist says nothing
    ],
)
def test_things_that_touch_are_counted_apart(discs, bars, counts):
    _, mask = scene(0, discs=discs, bars=bars)
    found = found_in(mask)
    assert ndimage.label(mask)[1] == 1 and (found.mask() == mask).all()
    assert tuple(sum(region.number == number for region in found.regions) for number in (DISC, BAR)) == counts


def test_a_large_round_thing_stays_one_and_a_crumb_joins_its_neighbour():
    y, x = np.ogrid[:128, :128]
    mask = (((y - 50) / 30) ** 2 + ((x - 50) / 22) ** 2 < 1).astype(np.uint8)
    mask[50, 76] = mask[120, 120] = DISC
    found = found_in(mask)
    assert [region.area for region in found.regions] == [mask.sum() - 1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(6))
def test_cocos_own_reader_gets_a_region_back_with_its_holes(seed):
    pixels = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(60, 80)), 3) > -0.04
    outlines = polygons_of(pixels, 7, 5)
    read = coco.decode(coco.merge(coco.frPyObjects(outlines, 70, 90)))
    assert np.mean(read != np.pad(pixels, ((5, 5), (7, 3)))) < 0.005


def test_the_figures_of_a_test():
    _, truth = scene(0, discs=[(30, 30), (90, 90)], bars=[])
    _, answer = scene(0, discs=[(30, 30)], bars=[(100, 30)])
    photos = [tallies_of(found_in(mask), Marks(truth), LEGEND) for mask in (answer, truth)]
    metrics = region_metrics(photos, LEGEND)
    assert (metrics["iou"]["disc"], metrics["iou"]["bar"]) == (0.75, 0)
    assert metrics["area_error"] == {"disc": 0.25, "bar": None}
    assert metrics["count_error"] == metrics["exact_counts"] == {"disc": 0.5, "bar": 0.5}
    assert metrics["false_finds"]["bar"] == {"photos": 1, "of": 2}
    strokes = np.where(np.arange(128)[:, None] == 30, truth, 255).astype(np.uint8)
    metrics = region_metrics([tallies_of(found_in(answer), Marks(strokes), LEGEND)], LEGEND)
    assert metrics["iou"] == {"background": 1, "disc": 1} and not metrics["count_error"]


def test_the_votes_are_a_weighted_matching_network():
    generator = torch.Generator().manual_seed(0)
    rows, query = torch.randn(30, 8, generator=generator), torch.randn(1, 2, 3, 8, generator=generator)
    shares = functional.one_hot(torch.arange(30) % 4 % 3, 3).float()
    shares[0], shares[1] = torch.tensor([0.25, 0.75, 0]), 0
    whitening = torch.cat([torch.zeros(1, 8), torch.eye(8)])
    probabilities, _ = PatchVotes.of([MarkedPatches(rows, shares)], whitening)(query, "auto")
    cosines = functional.normalize(query, dim=-1) @ functional.normalize(rows).T
    expected = functional.normalize((SCALE * cosines).exp() @ shares / (shares.sum(0) + 1) ** BALANCE, p=1, dim=-1)
    torch.testing.assert_close(probabilities, expected.permute(0, 3, 1, 2), atol=1e-4, rtol=1e-4)


def test_many_patches_are_sampled_and_a_rare_class_stays_whole():
    labels = (torch.arange(3 * MAX_ROWS) < 7).long()
    patches = MarkedPatches(torch.randn(len(labels), 4), functional.one_hot(labels).float())
    votes = PatchVotes.of([patches], torch.cat([torch.zeros(1, 4), torch.eye(4)]))
    assert votes.labels.bincount().tolist() == [MAX_ROWS - 7, 7, 1]
    totals = votes.labels.bincount(votes.rows[:, -1].exp())
    assert float(totals[1] / totals[0]) == pytest.approx(
        7 / (len(labels) - 7) * ((len(labels) - 6) / 8) ** BALANCE, 1e-3
    )


def test_an_answer_follows_the_photos_edge_within_a_patch():
    pixels = torch.zeros(1, 3, 84, 140)
    pixels[:, 0, :, 66:] = 0.8
    of_patches = (torch.arange(10) >= 5).float().expand(1, 1, 6, 10)  # whose own edge is at 70
    assert ((guided_upsample(of_patches, pixels)[0, 0] > 0.5) == (pixels[0, 0] > 0)).all()


def test_a_faint_find_goes_and_the_faint_tail_of_a_strong_one_stays():
    found = torch.full((280, 280), 0.1)
    found[20:60, 20:60], found[38:41, 60:200], found[200:206, 200:206] = 0.95, 0.6, 0.6
    probabilities, truth = torch.stack([1 - found, found]), (found > 0.5).long()
    truth[190:] = 0
    finds = HeldOutFinds.of(probabilities, truth, torch.tensor([False, False]))
    assert finds.is_real[finds.labels == 1].tolist() == [True, False]
    thresholds = choose_thresholds([finds], [], [False, False]) * torch.tensor([0, 1])
    cleaned = without_faint_finds(probabilities[None], thresholds, torch.tensor([False, False]))
    assert (cleaned[0].argmax(0) == truth).all()


@pytest.mark.parametrize(
    ("given", "expected"),
    [(0.5, (0.5, "")), ("0.05mm", (0.05, "mm")), (" 0,3 µm/px", (0.3, "µm")), ("2e-7 m", (2e-7, "m"))],
)
def test_a_pixels_size_is_read_and_survives_being_stored(given, expected):
    assert PixelSize.of(given) == PixelSize.of(str(PixelSize.of(given))) == expected


@pytest.mark.parametrize("given", [0, -1, "mm", "1.2.3mm", float("nan"), "300 dpi", "4 px/mm", "2 mm2", "1,000 nm"])
def test_what_is_no_pixels_size_is_refused(given):
    with pytest.raises(InputError, match="--pixel-size"):
        PixelSize.of(given)
