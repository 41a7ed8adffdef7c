"""A training is measured against the encoder that it starts from."""

import warnings

import numpy as np
import pytest
from torch import nn

from fsl_fast import Method, StoppedError, evaluate, ops, train
from tests.library.parts import clusters


class RandomProjection(Method):
    def __init__(self, backbone, info):
        super().__init__(backbone, info)
        self.project = nn.Linear(info.width, 4, bias=False)

    def condition(self, support, labels, num_classes):
        rows = self.project(support)
        return lambda query: ops.proto_log_probs(self.project(query), rows, labels, num_classes, backend=self.backend)


@pytest.fixture
def stored(tmp_path):
    rows, labels = clusters(30, 8, width=64, noise=1.2)
    np.savez(tmp_path / "rows.npz", embeddings=rows, labels=labels)
    return tmp_path / "rows.npz"


def test_a_training_that_ends_below_the_untrained_encoder_says_so_even_after_a_stop(stored, tmp_path):
    reports = []
    with pytest.raises(StoppedError):
        train(RandomProjection, stored, episodes=5, out=tmp_path / "run", stop=lambda: True)
    with pytest.warns(UserWarning, match="ends below the untrained encoder"):
        train(RandomProjection, stored, out=tmp_path / "run", resume=True, progress=reports.append)
    (last,) = reports
    plain = evaluate(data=stored, split="val", way=last.val_way, episodes=500)
    assert last.val_accuracy < last.untrained_val_accuracy == pytest.approx(plain.accuracy, abs=1e-4)


def test_the_defaults_on_stored_embeddings_keep_what_their_encoder_knows(stored):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The training ends below")
        model = train("matching", stored)
    assert evaluate(model, episodes=200).accuracy > evaluate(data=stored, episodes=200).accuracy - 0.02
