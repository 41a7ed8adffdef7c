"""A support set that does not fit in memory. Here the limits are lowered, so that a small one counts as that."""

import logging
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from fsl_fast import FewShotClassifier
from fsl_fast.inference import folds
from fsl_fast.io import tensor_files
from fsl_fast.store import buffer, embedding_files, feature_set
from fsl_fast.store.feature_set import FeatureSet
from tests.library.parts import clusters

ROWS, LABELS = clusters(7, 300, 16, noise=2)
ROWS = (ROWS + 3).astype(np.float16)
QUERIES = clusters(7, 5, 16, noise=2, draw=1)[0] + 3


def lower_the_limits(monkeypatch):
    monkeypatch.setattr(buffer, "MAX_IN_MEMORY", 10_000)
    monkeypatch.setattr(feature_set, "BLOCK", 16 * 190)
    for module in (tensor_files, embedding_files):
        monkeypatch.setattr(module, "MAX_COPIED", 100)
    take = FeatureSet.take

    def take_few(self, indices):
        assert len(indices) <= folds.SAMPLE
        return take(self, indices)

    monkeypatch.setattr(FeatureSet, "take", take_few)


@pytest.mark.parametrize(
    "head",
    [
        {},
        {"method": "proto"},
        {"method": "proto", "metric": "mahalanobis"},
        {"method": "matching"},
        {"method": "matching", "metric": "sqeuclidean"},
        {"method": "knn", "k": 7},
    ],
)
def test_many_files_read_by_blocks_give_the_result_in_memory(head, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folds, "MAX_CHECKED", 100)
    expected = FewShotClassifier(**head, unknown=0.1).fit(ROWS, LABELS)
    (tmp_path / "store").mkdir()
    np.savez(tmp_path / "store/a.npz", embeddings=ROWS[:3], labels=LABELS[:3])
    np.savez(tmp_path / "store/b.npz", embeddings=ROWS[3:900], labels=LABELS[3:900])
    np.save(tmp_path / "store/c.npy", ROWS[900:])
    np.save(tmp_path / "store/c_labels.npy", LABELS[900:])
    probabilities = expected.predict_proba(QUERIES)
    lower_the_limits(monkeypatch)
    with caplog.at_level(logging.INFO, "fsl_fast"):
        model = FewShotClassifier(**head, unknown=0.1).fit(tmp_path / "store")
    assert "seeded sample" in caplog.text and model.advice()["is_sample"]
    model.save(tmp_path / "file")
    for each in (model, FewShotClassifier.load(tmp_path / "file")):
        assert (each.scale_, each.threshold_) == pytest.approx((expected.scale_, expected.threshold_), rel=1e-4)
        np.testing.assert_allclose(each.predict_proba(QUERIES), probabilities, atol=1e-4)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of a process's maps")
@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy"])
@pytest.mark.parametrize("as_folder", [True, False])
def test_a_large_store_of_small_files_is_mapped_and_none_stays_open(suffix, as_folder, tmp_path, monkeypatch):
    labels, files = np.unique(LABELS, return_inverse=True)[1], [tmp_path / f"{n:02d}{suffix}" for n in range(30)]
    for file, rows, own in zip(files, np.split(ROWS, 30), np.split(labels, 30), strict=True):
        if suffix == ".npy":
            np.save(file, np.asfortranarray(rows))
            np.save(file.with_stem(f"{file.stem}_labels"), own)
        elif suffix == ".npz":
            np.savez(file, embeddings=rows, labels=own)
        else:
            save_file({"embeddings": rows, "labels": own}, file)
    expected = FewShotClassifier().fit(ROWS, labels).predict_proba(QUERIES)
    for module in (tensor_files, embedding_files):
        monkeypatch.setattr(module, "MAX_COPIED", ROWS.nbytes // 2)
    model = FewShotClassifier().fit(tmp_path if as_folder else files)
    maps = Path("/proc/self/maps").read_text()
    assert all(str(file) in maps for file in files)
    assert not {link.resolve() for link in Path("/proc/self/fd").iterdir()} & set(files)
    np.testing.assert_allclose(model.predict_proba(QUERIES), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["link/../store", os.fsdecode(b"real/caf\xe9")])
def test_a_mapped_store_is_the_one_that_its_path_names(name, tmp_path, monkeypatch):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    (tmp_path / name).mkdir()
    for start in range(3):
        np.savez(tmp_path / name / f"{start}.npz", embeddings=ROWS[start::3], labels=LABELS[start::3])
    expected = FewShotClassifier().fit(tmp_path / name).predict_proba(QUERIES)
    for module in (tensor_files, embedding_files):
        monkeypatch.setattr(module, "MAX_COPIED", ROWS.nbytes)
    np.testing.assert_allclose(FewShotClassifier().fit(tmp_path / name).predict_proba(QUERIES), expected, atol=1e-6)


def test_saving_copies_only_tied_tensors(tmp_path, monkeypatch):
    rows, tied, written = torch.ones(4, 2), torch.ones(3), {}
    save = safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", lambda some, *rest: (written.update(some), save(some, *rest)))
    tensor_files.write_tensors(tmp_path / "file", {"rows": rows, "first": tied, "second": tied}, {})
    assert written["rows"].data_ptr() == rows.data_ptr()
    assert tensor_files.read_tensors(tmp_path / "file")[0]["second"].equal(tied)


def test_a_class_is_removed_from_a_large_store(monkeypatch):
    monkeypatch.setattr(folds, "MAX_CHECKED", 100)
    kept = LABELS != "c3"
    expected = FewShotClassifier().fit(ROWS[kept], LABELS[kept]).predict_proba(QUERIES)
    lower_the_limits(monkeypatch)
    np.testing.assert_allclose(
        FewShotClassifier().fit(ROWS, LABELS).remove("c3").predict_proba(QUERIES), expected, atol=1e-4
    )
