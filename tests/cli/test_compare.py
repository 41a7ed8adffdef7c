import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.library.parts import clusters, write_look_alikes

PIXELS = "--data glyphs --backbone pixels --episodes 20 --query 3"


def test_compare_prints_and_writes_what_eval_measures(fslfast):
    files = " ".join(f"--out table.{suffix}" for suffix in ("md", "tex", "csv", "png"))
    line = f"compare {PIXELS} --method 'proto,knn k=1' --method tim --shot 1,2-4 --imbalance 2"
    code, out, err = fslfast(f"{line} {files}")
    assert code == 0, err
    assert "5-way 2–4-shot, Dirichlet(2)" in out and "tim*" in out and "* is transductive" in out
    assert "| knn k=1 |" in Path("table.md").read_text() and r"\begin{tabular}" in Path("table.tex").read_text()
    assert Image.open("table.png").width > 500
    with Path("table.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    alone = json.loads(fslfast(f"eval {PIXELS} --method tim --shot 2-4 --imbalance 2 --json")[1])
    assert len(rows) == 12 and float(rows[-1]["accuracy"]) == pytest.approx(alone["accuracy"])
    assert (alone["min_shot"], alone["shot"], alone["imbalance"], alone["transductive"]) == (2, 4, 2, True)
    assert "--overwrite" in fslfast(f"{line} {files}")[2]


def test_a_run_meets_an_encoder_on_the_runs_data(fslfast):
    assert fslfast("train proto --data glyphs --way 3 --episodes 1 --out run")[0] == 0
    code, out, err = fslfast("compare run --backbone pixels --method proto --episodes 4 --shot 1 --json")
    assert code == 0, err
    rows = json.loads(out)["rows"]
    assert {(row["encoder"], row["head"]) for row in rows} == {("run", "proto"), ("pixels", "proto")}
    assert {row["dataset"] for row in rows} == {"glyphs"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method protto", "Choose from"),
        ("--method 'knn k'", "KEY=VALUE"),
        ("--method feat", "must be trained"),
        ("--way 9-3", "from the least to the most"),
        ("--method 'ptmap lr=null'", "lr must be"),
        ("--method 'alpha-tim foo=1'", "alpha, steps, lr"),
        ("--shot many", "a range such as"),
        ("--imbalance 0", "imbalance must be"),
        ("--rename proto", "OLD as NEW"),
        ("--out table.xlsx", ".tex"),
    ],
)
def test_bad_input_is_named(fslfast, flags, message):
    code, _, err = fslfast(f"compare {PIXELS} {flags}")
    assert code != 0 and message in err and "Traceback" not in err


def test_a_transductive_head_says_so_and_is_not_exported(fslfast):
    write_look_alikes(Path("support"), ["a", "b"], range(3))
    write_look_alikes(Path("new"), ["a", "b"], range(3, 6), flat=True)
    assert fslfast("fit support --backbone pixels --method laplacianshot --out file.fsl")[0] == 0
    code, out, err = fslfast("predict new --classifier file.fsl --json")
    assert code == 0 and "transductive" in err and json.loads(out)["transductive"]
    assert [answer["label"] for answer in json.loads(out)["predictions"]] == list("aaabbb")
    assert fslfast("predict new --classifier file.fsl --out labels.csv")[0] == 0
    assert [line.split(",")[-1] for line in Path("labels.csv").read_text().splitlines()[:2]] == ["transductive", "True"]
    code, _, err = fslfast("export file.fsl --onnx file.onnx")
    assert code != 0 and "transductive" in err and not Path("file.onnx").exists()


def test_runs_bring_their_data_as_they_do_in_eval(fslfast):
    write_look_alikes(Path("photos"), [f"c{n}" for n in range(12)], range(3))
    Path("vectors.csv").write_text("".join(f"c{n},{n},{n % 3}\n" for n in range(12)))
    Path("photos/c0/bad.png").write_bytes(b"not an image")
    common = "--data photos --skip-broken --backbone pixels --image-size 4 --episodes 1"
    assert fslfast(f"train zeroshot {common} --metadata vectors.csv --out zero")[0] == 0
    assert fslfast(f"train matching {common} --out run")[0] == 0
    for line, count in (
        ("zero", 1),
        ("run --backbone pixels --method proto,proto --shot 1,1", 2),
        ("zero --way all", 1),
        ("run --backbone pixels --method proto --way all --shot 1", 2),
    ):
        code, out, err = fslfast(f"compare {line} --episodes 2 --json")
        assert code == 0, err
        assert [row["dataset"] for row in json.loads(out)["rows"]] == ["photos"] * count


def test_the_protocol_of_all_classes_with_names_choices_and_a_baseline(fslfast):
    for name, draw in (("train", 0), ("test", 1)):
        rows, labels = clusters(3, 4, 8, draw=draw)
        np.savez(f"{name}.npz", embeddings=rows, labels=labels)
    np.save("vectors.npy", clusters(3, 1, 8, draw=2)[0])
    methods = "--method 'gda,knn k=[1, 3] metric=[cosine,dot]' --baseline GDA --rename 'gda as GDA'"
    code, out, err = fslfast(f"compare --data train.npz --test test.npz --classes vectors.npy {methods} --json")
    assert code == 0, err
    rows = json.loads(out)["rows"]
    assert [row["setting"] for row in rows[::2]] == ["all-way 1-shot", "all-way 2-shot", "all-way 4-shot"]
    assert (rows[0]["name"], rows[0]["is_baseline"], rows[0]["has_names"]) == ("GDA", True, True)
    assert rows[1]["head"] == "knn k=[1,3] metric=[cosine,dot]" and rows[1]["chosen"].keys() == {"k", "metric"}
