"""Good examples that would mislead an inspector: shots of one part, photos of something else, and a bad part."""

import json
import math
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from fsl_fast import FewShotClassifier, PatchMethod, Scores
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.advice import describe_advice
from fsl_fast.encoders.backbones import DEFAULT_ENCODER
from tests.library.marks import surface, write
from tests.library.parts import photo

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The embeddings share an offset")
PHOTOS = Path(os.environ.get("FSLFAST_DATA", "none"), "photos")


class FarthestPatch(PatchMethod):
    """A user's method, which does not validate itself."""

    def condition(self, support, labels, num_classes):
        bank = torch.cat([each.rows for each in support.patches]).float()

        def head(query):
            distances = torch.cdist(query.patch_grids.flatten(1, 2).float(), bank[None]).amin(2).amax(1)
            return Scores(torch.zeros(len(query), 1), -distances)

        return head


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["patches", FarthestPatch])
def method(request):
    return request.param


def inspector(**settings):
    return FewShotClassifier(**{"backbone": "pixels", "device": "cpu", "image_size": 64} | settings)


def surfaces(seeds, **how):
    return [surface(seed, **how) for seed in seeds]


def shots(image, count, reach=0.3):
    """The image, each time shifted by up to so many pixels. Raw pixels are only alike within a fraction of one."""
    shifts = np.random.default_rng(count).uniform(0, reach, (count, 2))
    padded = Image.fromarray(np.pad(np.asarray(image.convert("RGB")), ((0, 8), (0, 8), (0, 0)), mode="edge"))
    return [padded.transform(image.size, Image.AFFINE, (1, 0, x, 0, 1, y), Image.BILINEAR) for x, y in shifts]


def bursts(counts, start=0):
    return [shot for seed, count in enumerate(counts, start) for shot in shots(surface(seed), count)]


def stripes(seed):
    """A second kind of good part, which varies more than `surface` does."""
    wave = 60 * np.sin(np.arange(64) + seed)[:, None, None]
    noise = np.random.default_rng(seed).normal(0, 10, (64, 64, 3))
    return Image.fromarray((np.array([90, 160, 90]) + wave + noise).clip(0, 255).astype(np.uint8))


def left_out(model):
    return [Path(record["path"]).name.removeprefix("image ") for record in model.advice()["left_out"]]


def turned_away(model, photos):
    return (model.predict(photos) == "anomalous").mean()


@pytest.mark.parametrize("counts", [[8] * 4, [30], [15, 15], [20, 1, 2, 5, 3]], ids=str)
def test_many_shots_of_a_few_parts_give_no_verdict(counts, method):
    with pytest.warns(UserWarning, match=f"needs 9 different parts, and these show {len(counts)}"):
        model = inspector(method=method).fit(good=bursts(counts))
    assert [len(group) for group in model.advice()["duplicates"]] == [count for count in counts if count > 1]
    assert model.threshold_ == -math.inf and model.predict([surface(50)]).tolist() == [None]


@pytest.mark.parametrize(("counts", "share"), [([1, 2, 3, 9] * 3, 0.1), ([12] + [1] * 9, 0.1), ([5] * 20, 0.05)])
def test_the_share_goes_by_the_number_of_parts(counts, share):
    model = inspector().fit(good=bursts(counts))
    assert model.summary()["unknown"] == share and len(model._fitted.calibration.known) == len(counts)
    assert turned_away(model, [shots(part, 1)[0] for part in surfaces(range(100, 140))]) <= 3 * share


def test_a_test_whose_good_parts_all_calibrated_says_so():
    checked = surfaces(range(20, 30))
    model = inspector().fit(good=surfaces(range(10))).calibrate(checked)
    with (
        pytest.warns(UserWarning, match="10 of the test examples are among the calibration photos"),
        pytest.raises(InputError, match=r"calibrated on every test example of good, .* Test on other photos"),
    ):
        model.evaluate([*checked, stripes(0)], ["good"] * 10 + ["stripes"])


def test_settings_that_cannot_work_are_refused_before_any_photo_is_encoded(monkeypatch):
    monkeypatch.setattr("fsl_fast.classifier.fitting.fit_head", lambda *_: pytest.fail("The long work has begun."))
    with pytest.raises(InputError, match="Only the patches method can ignore"):
        inspector(method=FarthestPatch).fit(good=surfaces(range(2)), ignore=np.eye(64))
    for labels in (["a", "b"], [["a"], ["a", "b"]]):
        with pytest.raises(InputError, match="--pixel-size is for"):
            inspector(pixel_size=1).fit(surfaces(range(2)), labels)


def test_the_user_may_say_that_alike_photos_are_of_different_parts():
    assert inspector(trust_good=True).fit(good=bursts([8] * 4)).summary()["unknown"] == 0.05


@pytest.mark.parametrize(
    "strangers",
    [[stripes(0), stripes(1)], [stripes(0), photo(0, (64, 64))], shots(stripes(0), 6), [stripes(n) for n in range(3)]],
    ids=["alike", "unlike", "a burst", "three"],
)
def test_photos_of_something_else_are_named_and_left_out(strangers, method):
    good = surfaces(range(18))
    with pytest.warns(UserWarning, match="Left out of the examples.*image 18, image 19.*--trust-good"):
        model = inspector(method=method).fit(good=good + strangers)
    assert left_out(model) == [str(18 + number) for number in range(len(strangers))]
    assert model.threshold_ == inspector(method=method).fit(good=good).threshold_
    assert turned_away(model, [stripes(seed) for seed in range(10, 16)]) == 1


@pytest.mark.parametrize("counts", [(10, 10), (14, 6), (6, 14), (16, 4), (40, 6)], ids=str)
def test_two_kinds_of_good_part_are_both_kept(counts):
    model = inspector().fit(good=surfaces(range(counts[0])) + [stripes(seed) for seed in range(counts[1])])
    assert left_out(model) == [] and model.advice()["examples"] == sum(counts)


@pytest.mark.parametrize("count", [1, 2])
def test_bad_parts_among_the_good_leave_the_threshold_as_it_was(count, method):
    good = surfaces(range(20))
    with pytest.warns(UserWarning, match="Left out of the examples"):
        model = inspector(method=method).fit(good=surfaces(range(50, 50 + count), mark=8) + good)
    assert model.threshold_ == inspector(method=method).fit(good=good).threshold_
    assert model.ids_.tolist() == list(range(count, count + 20))
    assert turned_away(model, surfaces(range(60, 70), mark=8)) == 1


def test_a_bad_part_is_found_among_more_photos_than_are_held_out():
    with pytest.warns(UserWarning, match="Left out of the examples"):
        model = inspector(image_size=32).fit(good=[*surfaces(range(90), size=(32, 32)), surface(90, (32, 32), 6)])
    assert left_out(model) == ["90"]


def test_a_bad_part_among_the_calibration_photos_is_left_out(method):
    good, checked = surfaces(range(10)), surfaces(range(20, 40))
    with pytest.warns(UserWarning, match="Left out of the calibration"):
        model = inspector(method=method).fit(good=good, calibrate=[*checked, surface(50, mark=8)])
    assert left_out(model) == ["20"] and model.threshold_ == pytest.approx(model.score_samples(checked).min())
    assert left_out(model.calibrate(checked)) == []


def test_calibration_photos_count_by_their_parts():
    model = inspector().fit(good=surfaces(range(10)))
    with pytest.raises(InputError, match="show the same parts"):
        model.calibrate(bursts([2] * 10))
    with pytest.warns(UserWarning, match="Left out of the calibration"):
        model.calibrate(bursts([2] * 10) + bursts([3] * 9, start=20))
    assert model.summary()["unknown"] == 0.1 and len(left_out(model)) == 20 + 18


def test_what_is_left_out_is_saved_and_the_user_may_take_it_back():
    write("good", range(18)), Path("odd").mkdir()
    for seed in range(2):
        stripes(seed).save(f"odd/{seed}.png")
    with pytest.warns(UserWarning, match="Left out"):
        model = inspector().fit(good=["good", "odd"])
    model.save("file")
    loaded = FewShotClassifier.load("file", device="cpu")
    assert loaded.advice() == model.advice() == pickle.loads(pickle.dumps(model)).advice()
    assert "odd/0.png, odd/1.png" in describe_advice(loaded.task_, json.loads(json.dumps(loaded.advice())))[0]
    with pytest.warns(UserWarning, match="Left out"):
        assert left_out(loaded.add("odd")) == ["0.png", "1.png"] and loaded.threshold_ == model.threshold_

    loaded.set_params(trust_good=True).add("odd").save("file")
    trusting = FewShotClassifier.load("file", device="cpu")
    assert trusting.trust_good and left_out(trusting) == [] and trusting.advice()["examples"] == 20
    assert trusting.threshold_ == inspector(trust_good=True).fit(good=["good", "odd"]).threshold_


def test_clean_sets_turn_away_about_the_stated_share():
    first = inspector(image_size=32).fit(good=surfaces(range(9), size=(32, 32)))
    shares = []
    for start in range(0, 600, 50):
        with warnings.catch_warnings(action="ignore"):  # the share must hold where a good photo is left out, too
            model = first.with_examples(good=surfaces(range(start, start + 20), size=(32, 32)))
        shares.append(turned_away(model, surfaces(range(start + 20, start + 50), size=(32, 32))))
    assert 0.02 < np.mean(shares) < 0.08


@pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs FSLFAST_DATA with photos")
def test_real_cells():
    try:
        hf_hub_download(DEFAULT_ENCODER.removeprefix("hf:"), "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("needs the default encoder, which cannot be fetched")
    names = ("solar/sound mono", "solar/defective mono", "hands/3")
    good, bad, hands = (sorted((PHOTOS / name).iterdir()) for name in names)
    with pytest.warns(UserWarning, match="Left out"):
        model = FewShotClassifier(image_size=224).fit(good=[*good[20:38], bad[2], *hands[:2]])
    assert [record["path"] for record in model.advice()["left_out"]] == [*map(str, [bad[2], *hands[:2]])]
    assert turned_away(model, hands[2:5]) == 1

    shifted = [shot for path in good[:4] for shot in shots(Image.open(path), 8, reach=5)]
    with pytest.warns(UserWarning, match="these show 4"):
        assert model.with_examples(good=shifted).threshold_ == -math.inf
