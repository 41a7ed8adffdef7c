"""The segmenter from Python: what it finds, what it refuses, and its ways out."""

import base64
import copy
import io
import json
import pickle

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from sklearn.base import clone

from fsl_fast import FewShotClassifier, FewShotSegmenter
from fsl_fast._utils.errors import InputError
from fsl_fast.web.service import make_app
from tests.library.parts import run_graph
from tests.library.scenes import BAR, DISC, iou, scene

pytestmark = pytest.mark.xdist_group("segmenter")


def fitted_on(seeds, change=lambda mask: mask, groups=None, **parameters):
    photos, masks = zip(*map(scene, seeds), strict=True)
    segmenter = FewShotSegmenter(backbone="pixels", **parameters)
    return segmenter.fit(list(photos), [change(mask) for mask in masks], groups=groups)


@pytest.fixture(scope="module")
def segmenter():
    photos, masks = zip(*map(scene, range(3)), strict=True)
    return FewShotSegmenter(backbone="pixels").fit(list(photos), np.stack(masks), classes="disc, bar")


def counts(answer):
    return [totals["count"] for totals in answer["totals"].values()]


def test_it_gives_the_users_own_numbers_at_each_photos_own_size(segmenter):
    scenes = [scene(10), scene(11, (128, 300)), scene(12, (161, 133))]
    masks = segmenter.predict([photo for photo, _ in scenes])
    for found, (_, true) in zip(masks, scenes, strict=True):
        assert found.shape == true.shape and min(iou(found, true, DISC), iou(found, true, BAR)) > 0.85
    assert segmenter.numbers_ == {"background": 0, "disc": DISC, "bar": BAR}
    assert segmenter.classes_.tolist() == ["background", "disc", "bar"]
    assert min(segmenter.advice()["iou"].values()) > 0.85


def test_regions_have_boxes_areas_in_the_users_unit_and_totals(segmenter):
    measuring = copy.copy(segmenter)
    measuring.pixel_size = "0.5 mm"
    photo, _ = scene(20, discs=[(30, 40), (90, 60), (90, 80)], bars=[])
    predictions = measuring.classify([photo])
    regions = predictions.regions()
    assert counts(predictions[0]) == [3, 0]
    alone = min(regions, key=lambda region: region["top"])
    assert [alone[key] for key in ("left", "top", "width", "height")] == pytest.approx([29, 19, 23, 23], abs=2)
    assert alone["area_px"] == pytest.approx(377, rel=0.1) and alone["area_mm2"] == alone["area_px"] / 4
    assert predictions[0]["totals"]["disc"]["area_px"] == (next(predictions.masks()) == DISC).sum()
    assert predictions.to_frame()["disc_count"].tolist() == [3] and "outlines" in predictions._repr_html_()


def test_a_photo_that_holds_nothing_gives_nothing(segmenter):
    empty = [scene(seed, discs=[], bars=[])[0] for seed in range(20, 26)]
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8))
    predictions = segmenter.classify([*empty, noise, Image.new("RGB", (128, 128), "white")])
    assert predictions.regions() == [] and {answer["label"] for answer in predictions} == {"nothing"}


def test_another_light_changes_little():
    photos, truths = zip(*map(scene, range(10, 16)), strict=True)  # whose light varies more than the two examples'
    for found, true in zip(fitted_on(range(2)).predict(list(photos)), truths, strict=True):
        assert min(iou(found, true, DISC), iou(found, true, BAR)) > 0.85


def test_strokes_are_enough_and_unmarked_pixels_teach_nothing():
    def strokes(mask):
        return np.where(np.arange(128)[:, None] % 8 == 0, mask, 255).astype(np.uint8)

    photo, true = scene(10)
    (found,) = fitted_on(range(2), strokes).predict([photo])
    assert min(iou(found, true, DISC), iou(found, true, BAR)) > 0.75 and 255 not in found


def test_the_held_out_figure_is_honest():
    """Marks that follow nothing in the photo can be learnt by heart, and never be found in another photo."""
    generator = np.random.default_rng(0)

    def at_random(mask):
        return np.kron(generator.random((8, 8)) < 0.2, np.ones((16, 16))).astype(np.uint8)

    assert fitted_on(range(3), at_random).advice()["iou"]["foreground"] < 0.25


@pytest.mark.parametrize(("seeds", "groups"), [([0], None), ([0, 0], None), ([0, 1], ["slide", "slide"])])
def test_one_photo_or_one_group_works_and_gives_no_figure(seeds, groups):
    segmenter = fitted_on(seeds, groups=groups)
    photo, true = scene(10)
    assert segmenter.advice()["iou"] == {} and iou(segmenter.predict([photo])[0], true, DISC) > 0.8


def test_a_slide_goes_in_tiles_and_a_sharper_photo_whole(segmenter, caplog):
    centres = [(y, x) for y in range(20, 330, 47) for x in range(20, 400, 53)]  # many lie where windows end
    slide, true = scene(30, (330, 400), discs=centres, bars=[])
    photo, mask = scene(31)
    sharper = photo.resize((512, 512), Image.Resampling.BICUBIC)
    with caplog.at_level("INFO", "fsl_fast"):
        predictions = segmenter.classify([photo, slide, sharper])
    assert [counts(answer) for answer in predictions] == [[2, 1], [len(centres), 0], [2, 1]]
    _, of_slide, of_sharper = predictions.masks()
    assert iou(of_slide, true, DISC) > 0.85 and iou(of_sharper[2::4, 2::4], mask, DISC) > 0.85
    assert caplog.text.count("tiles") == 1


def test_a_saved_one_answers_alike_and_takes_a_new_class(segmenter, tmp_path):
    photo, true = scene(10)
    segmenter.save(tmp_path / "s.fsl")
    loaded = FewShotSegmenter.load(tmp_path / "s.fsl")
    for other in (loaded, pickle.loads(pickle.dumps(segmenter))):
        assert other.classify([photo]).as_json() == segmenter.classify([photo]).as_json()
    assert loaded.advice() == segmenter.advice() and clone(loaded).get_params()["method"] == "segment"

    def with_green(seed):
        photo, mask = scene(seed, bars=[], discs=[])
        photo.paste((30, 220, 40), (40, 50, 80, 90))
        mask[50:90, 40:80] = 2
        return photo, mask

    loaded.add([with_green(40)[0]], [with_green(40)[1]])
    assert (
        loaded.numbers_ == {"background": 0, "disc": DISC, "2": 2, "bar": BAR} and loaded.advice()["iou"]["2"] is None
    )
    found, green = loaded.predict([photo, with_green(41)[0]])
    assert iou(found, true, BAR) > 0.85 and iou(green, with_green(41)[1], 2) > 0.85
    with pytest.raises(InputError, match="FewShotSegmenter"):
        FewShotClassifier.load(tmp_path / "s.fsl").predict([photo])


def test_serve_and_the_graph_give_the_masks_of_predict(segmenter, tmp_path):
    photo, _ = scene(12, (140, 230))
    (expected,) = segmenter.predict([photo])
    file = io.BytesIO()
    photo.save(file, "PNG")
    with TestClient(make_app(segmenter)) as client:
        (answer,) = client.post("/predict", files={"images": ("a.png", file.getvalue())}).json()["predictions"]
    assert (np.array(Image.open(io.BytesIO(base64.b64decode(answer["mask"])))) == expected).all()
    assert answer["regions"] == json.loads(json.dumps(segmenter.classify([photo])[0]["regions"]))

    interface = segmenter.export_onnx(tmp_path / "s.onnx")
    assert interface["outputs"] == ["score", "mask"] and interface["numbers"] == segmenter.numbers_
    assert np.mean(run_graph(tmp_path / "s.onnx", [photo])["mask"][0] != expected) < 1e-4


def test_a_test_leaves_out_the_examples_and_measures_the_rest(segmenter):
    photos, masks = zip(*map(scene, (0, 10, 11)), strict=True)
    with pytest.warns(UserWarning, match="support"):
        result = segmenter.evaluate(list(photos), list(masks))
    assert (result["tested"], result["also_in_support"]) == (2, 1) and result["exact_counts"] == {"disc": 1, "bar": 1}
    assert segmenter.score(list(photos[1:]), list(masks[1:])) == result["mean_iou"] > 0.9


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: fitted_on([0], np.zeros_like), "two classes"),
        (lambda: fitted_on([0], lambda mask: mask[:100]), "100"),
        (lambda: fitted_on([0], method="lda"), "Leave out --method"),
        (lambda: fitted_on([0], unknown=0.1), "--unknown"),
        (lambda: FewShotSegmenter().fit(np.ones((3, 8)), [scene(0)[1]] * 3), "embeddings"),
        (lambda: FewShotClassifier(backbone="pixels", method="segment").fit([scene(0)[0]] * 2, [0, 1]), "--masks"),
        (lambda: FewShotClassifier(pixel_size=1).fit(np.eye(4), [0, 0, 1, 1]), "--pixel-size"),
    ],
)
def test_what_cannot_work_is_refused(work, message):
    with pytest.raises(InputError, match=message):
        work()


def test_a_long_strip_is_not_squashed(segmenter):
    centres = [(64, x) for x in range(40, 1200, 90)]
    strip, true = scene(32, (128, 1200), discs=centres, bars=[])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fsl_fast.encoders.tiles.MAX_TILES", 8)
        predictions = segmenter.classify([strip])
    assert counts(predictions[0]) == [len(centres), 0] and iou(next(predictions.masks()), true, DISC) > 0.9


def test_a_copy_with_other_examples_takes_masks(segmenter):
    photo, mask = scene(33, bars=[])
    assert segmenter.with_examples([photo], [mask]).classes_.tolist() == ["background", "foreground"]
    assert len(segmenter.ids_) == 3


def test_boxes_around_diagonal_things_and_points_on_round_ones(tmp_path):
    def marked(seed):
        photo, mask = scene(seed, discs=[(105, 25 + 9 * seed)], bars=[])
        y, x = np.ogrid[-45:83, -45 - 9 * seed : 83 - 9 * seed]
        mask[(abs(y - x) < 6) & (abs(y) < 30) & (abs(x) < 30)] = BAR
        return Image.fromarray(np.where(mask[..., None] == BAR, np.uint8([40, 70, 200]), photo)), mask

    marked(0)[0].save(tmp_path / "a.png")
    shapes = [
        {"label": "bar", "shape_type": "rectangle", "points": [[15, 15], [75, 75]]},
        {"label": "disc", "shape_type": "point", "points": [[25, 105]]},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes}))
    photo, true = marked(3)
    predictions = FewShotSegmenter(backbone="pixels").fit(tmp_path, tmp_path).classify([photo])
    assert iou(next(predictions.masks()) == 1, true == BAR, True) > 0.7 and counts(predictions[0]) == [1, 1]


def test_an_updated_copy_learns_from_its_further_photos():
    discs = [scene(seed, bars=[]) for seed in range(2)]
    segmenter = FewShotSegmenter(backbone="pixels").fit(*map(list, zip(*discs, strict=True)))
    updated = segmenter.updated(*map(list, zip(scene(2), scene(3), strict=True)))
    photo, true = scene(10)
    assert iou(updated.predict([photo])[0], true, BAR) > 0.8


def test_a_class_is_not_removed_whichever_estimator_holds_the_segmenter(segmenter, tmp_path):
    segmenter.save(tmp_path / "segmenter.fsl")
    with pytest.raises(InputError, match="without it"):
        FewShotClassifier.load(tmp_path / "segmenter.fsl").remove("disc")


def test_a_test_of_other_classes_says_so(segmenter):
    photo, mask = scene(10)
    with pytest.warns(UserWarning, match="marks 7"):
        assert segmenter.evaluate([photo], [np.where(mask == BAR, 7, mask)])["iou"]["7"] == 0
    with pytest.raises(InputError, match="marks 7"):
        segmenter.evaluate([photo], [7 * (mask > 0)])
    with pytest.raises(InputError, match="without it"):
        segmenter.remove("disc")
