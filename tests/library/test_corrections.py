"""Examples keep their ids, and adding or removing one costs no more than it changes."""

import numpy as np
import pytest

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.methods.whitened import Whitened
from tests.library.parts import clusters


def test_no_fold_is_repeated_until_a_probability_or_advice_is_asked_for(monkeypatch):
    (rows, labels), (more, more_labels) = clusters(3, 12), clusters(3, 4, draw=1)
    model, fits, condition = FewShotClassifier().fit(rows, labels), [], Whitened.condition
    monkeypatch.setattr(Whitened, "condition", lambda *given: fits.append(1) or condition(*given))
    for row, label in zip(more, more_labels, strict=True):
        model.add([row], [label])
    model.remove(ids=[0, 1])
    assert not fits
    assert (model.predict(more) == more_labels).all() and model.score(more, more_labels) == len(fits) == 1
    probabilities = model.predict_proba(more)
    assert len(fits) == 12
    model.advice(), model.set_params(unknown=0.1).predict(more), model.scale_
    assert len(fits) == 12
    fresh = FewShotClassifier().fit(np.r_[rows[2:], more], np.r_[labels[2:], more_labels])
    np.testing.assert_allclose(probabilities, fresh.predict_proba(more), atol=1e-5)


def test_an_example_keeps_its_id_and_its_name_and_none_is_given_twice(tmp_path):
    (rows, labels), more = clusters(3, 8, noise=0.3), clusters(3, 1, noise=0.3, draw=1)
    model = FewShotClassifier().fit(rows, np.where(np.arange(24) == 20, "c0", labels))

    def suspect():
        return [model.advice()["suspects"][0][key] for key in ("id", "path", "looks_like")]

    assert suspect() == [20, "the array:20", "c2"]
    model.remove(ids=[model.ids_[3], 23]).remove(examples=0).save(tmp_path / "file")
    model = FewShotClassifier.load(tmp_path / "file").add(*more)
    assert model.ids_.tolist() == [1, 2, *range(4, 23), 24, 25, 26] and suspect() == [20, "the array:20", "c2"]
    model.add(rows[[20, 20]], ["c2", "c2"])
    assert model.ids_[-2:].tolist() == [20, 27] and not model.advice()["suspects"]
    for wrong in (23, "20", 1.0):
        with pytest.raises(InputError, match="No example has these ids"):
            model.remove(ids=wrong)


def test_many_small_additions_stay_few_parts():
    rows, labels = clusters(2, 100)
    model = FewShotClassifier().fit(rows[:4], labels[:4])
    for row in range(4, 200):
        model.add(rows[row : row + 1], labels[row : row + 1])
    assert len(model._state.support.parts) == 1 and model.ids_.tolist() == list(range(200))


def test_every_example_may_be_given_again():
    rows, labels = clusters(2, 3)
    model = FewShotClassifier().fit(rows, labels).add(rows[::-1], list("xxxyyy"))
    assert list(model.classes_) == ["x", "y"] and model.ids_.tolist() == [5, 4, 3, 2, 1, 0]


def test_the_classes_that_calibrated_it_may_be_removed():
    (rows, labels), (real, real_labels) = clusters(3, 5), clusters(1, 5, draw=1)
    model = FewShotClassifier().fit(rows, labels).calibrate(real, real_labels).remove("c0")
    with pytest.warns(UserWarning, match="a guess"):
        assert model.predict_proba(rows).shape == (15, 2)
