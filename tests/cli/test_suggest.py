import csv
import json
from pathlib import Path

import numpy as np
import pytest

from fsl_fast import FewShotClassifier
from fsl_fast.inference import suggestions
from tests.library.parts import clusters, write_look_alikes


def uneven(sizes):
    rows, labels = clusters(len(sizes), max(sizes), noise=0.5)
    kept = np.concatenate([np.flatnonzero(labels == f"c{label}")[:size] for label, size in enumerate(sizes)])
    return rows[kept], labels[kept]


def picked(picks):
    return [pick["index"] for pick in picks]


@pytest.mark.parametrize("sizes", [[300, 100, 30, 10, 10], [20_000, 5000, 1000, 20, 20]])
def test_with_no_labels_every_class_comes_up_however_rare(sizes):
    rows, labels = uneven(sizes)
    picks = picked(FewShotClassifier().suggest(rows, 12))
    assert len(set(picks)) == 12 and len(set(labels[picks])) == 5 and labels[picks[0]] == "c0"
    assert picks == picked(FewShotClassifier().suggest(rows, 12))


@pytest.mark.parametrize("compared", [1024, 2])
def test_with_labels_the_doubtful_and_a_new_group_come_up_and_no_example_does(compared, monkeypatch):
    monkeypatch.setattr(suggestions, "MAX_COMPARED", compared)
    rows, labels = uneven([2000, 2000, 10])
    rows[100] = (rows[:2000].mean(0) + rows[2000:4000].mean(0)) / 2
    known = [*range(20), *range(2000, 2020)]
    model = FewShotClassifier().fit(rows[known], labels[known])
    picks = model.suggest(rows, 4)
    assert 100 in picked(picks) and "c2" in labels[picked(picks)] and picks[0]["reason"] == "unsure"
    assert sorted(picked(model.suggest(rows[:25], 20))) == [*range(20, 25)]


def test_its_file_is_filled_in_and_given_back(fslfast):
    write_look_alikes(Path("photos"), "abc", range(5), flat=True)
    status, out, _ = fslfast("suggest photos -n 3 --backbone pixels")
    assert status == 0 and sorted(Path(line).name[0] for line in out.splitlines()) == [*"abc"]
    assert fslfast("suggest photos -n 3 --backbone pixels --out work/next.csv")[0] == 0
    header, *rows = csv.reader(Path("work/next.csv").read_text().splitlines())
    for filled in (1, 3):  # one class is enough
        lines = [[path, Path(path).name[0] * (number < filled), *rest] for number, (path, _, *rest) in enumerate(rows)]
        Path("work/next.csv").write_text("\n".join(map(",".join, [header, *lines])))
        _, out, err = fslfast("suggest photos --support work/next.csv --backbone pixels --json")
        picks = json.loads(out)["suggestions"]
        assert len(picks) == 15 - filled and f"Only {15 - filled} photos" in err
    assert all(pick["label"] == Path(pick["path"]).name[0] for pick in picks)
    assert "exists" in fslfast("suggest photos --backbone pixels --out work/next.csv")[2]
