import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from fsl_fast import FewShotClassifier
from tests.library.parts import look_alike, write_look_alikes

CLASSES = ["fruit/apple", "fruit/pear", "kale"]
PIXELS = "--support support --backbone pixels"


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("support"), CLASSES, range(7))
    write_look_alikes(Path("new"), CLASSES, [8], flat=True)


def result(fslfast, line):
    status, out, err = fslfast(f"{line} --json")
    assert status == 0, err
    return json.loads(out)


def labels(fslfast, line):
    return {Path(answer["path"]).stem: answer["label"] for answer in result(fslfast, line)["predictions"]}


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_a_table_json_and_csv_agree(fslfast):
    status, out, err = fslfast(f"predict new {PIXELS}")
    assert status == 0 and out.splitlines()[2].split()[:2] == [str(Path("new/kale8.png")), "kale"]
    assert "Held-out accuracy of the support set: 100.0%" in err and "usually score lower" in err
    answers = result(fslfast, f"predict new {PIXELS} --top 2 --out answers.csv")["predictions"]
    assert [answer["label"] for answer in answers] == ["fruit/apple", "kale", "fruit/pear"]
    header, *rows = csv.reader(Path("answers.csv").read_text().splitlines())
    assert header[:3] == ["path", "label", "probability"]
    for row, answer in zip(rows, answers, strict=True):
        assert [*row[:2], row[6]] == [answer["path"], answer["label"], answer["top"][1]["label"]]
        assert float(row[2]) == pytest.approx(answer["probability"], abs=1e-6)
    assert "Wrote 3 predictions" in fslfast(f"predict new {PIXELS} --top 2 --out answers.json")[1]
    assert json.loads(Path("answers.json").read_text())["predictions"] == answers


def test_every_form_of_support_set_gives_one_result(fslfast):
    expected = [x["probability"] for x in result(fslfast, f"predict new {PIXELS}")["predictions"]]
    shutil.make_archive("support", "zip", ".", "support")
    rows = [f"{path},{path.parent.relative_to('support').as_posix()}\n" for path in Path("support").rglob("*.png")]
    Path("list.csv").write_text("".join(["path,label\n", *rows]))
    assert (
        result(fslfast, "embed support --backbone pixels --out rows.npz").items() >= {"rows": 21, "classes": 3}.items()
    )
    assert result(fslfast, "embed new --backbone pixels --out new.safetensors")["classes"] == 0
    assert result(fslfast, "fit support --backbone pixels --out shop")["classes"] == CLASSES
    for line in (
        "new --support support.zip --backbone pixels",
        "new --support list.csv --backbone pixels",
        "new --support rows.npz",
        "new.safetensors --support rows.npz",
        "new/apple8.png new/kale8.png new/pear8.png --classifier shop",
    ):
        assert [x["probability"] for x in result(fslfast, f"predict {line}")["predictions"]] == pytest.approx(
            expected, abs=1e-4
        )


def test_unknown_and_parent(fslfast):
    look_alike("boot", 0).save("new/boot.png")
    expected = {"apple8": "fruit", "boot": None, "kale8": "kale", "pear8": "fruit"}
    assert labels(fslfast, f"predict new {PIXELS} --unknown 0.05 --parent") == expected
    fslfast("fit support --backbone pixels --unknown 0.05 --out shop")
    assert labels(fslfast, "predict new --classifier shop --parent") == expected
    assert labels(fslfast, "predict new --classifier shop --unknown 0")["boot"] is not None
    assert "(unknown)" in fslfast("predict new --classifier shop")[1]


def test_sorting_copies_never_overwrites_and_its_folders_come_back_as_support(fslfast):
    look_alike("fruit/plum", 0).save("new/plum.png")
    Path("new/kale8.png").unlink()
    write_look_alikes(Path("new/more"), ["fruit/apple"], [9], flat=True)
    Path("new/more/apple9.png").rename("new/more/apple8.png")
    before, line = files("new"), f"predict new {PIXELS} --unknown 0.05 --sort-into sorted"
    assert result(fslfast, line)["copied"] == {"sorted": 3, "review": 1, "already": 0} and files("new") == before
    assert files("sorted") == [
        "_review/plum.png",
        "fruit/apple/apple8 (2).png",
        "fruit/apple/apple8.png",
        "fruit/pear/pear8.png",
    ]
    assert result(fslfast, f"predict new {PIXELS} --support sorted")["classes"] == CLASSES
    Path("sorted/_review").rename("sorted/fruit/plum")
    assert result(fslfast, line)["copied"]["already"] == 4
    assert labels(fslfast, f"predict new {PIXELS} --support sorted")["plum"] == "plum"


def test_masks_that_a_shell_names_are_left_out_as_those_of_a_folder_are(fslfast):
    mask = np.zeros((24, 24), np.uint8)
    mask[4:12, 6:18] = 255
    Image.fromarray(mask).save("new/kale8_mask.png")
    every_file = " ".join(sorted(map(str, Path("new").iterdir())))
    for command in ("predict", "suggest"):
        status, out, err = fslfast(f"{command} {every_file} {PIXELS}")
        assert status == 0 and "as masks: 1 (new/kale8_mask.png)" in err
        assert out == fslfast(f"{command} new {PIXELS}")[1] and "kale8.png" in out


def test_the_less_sure_are_left_for_review(fslfast):
    answers = result(fslfast, f"predict new {PIXELS}")["predictions"]
    least, middle, _ = sorted(answers, key=lambda answer: answer["probability"])
    cut = (least["probability"] + middle["probability"]) / 2
    fslfast(f"predict new {PIXELS} --min-confidence {cut} --sort-into sorted")
    assert files("sorted/_review") == [Path(least["path"]).name] and len(files("sorted")) == 3


def test_labels_stay_text_everywhere(fslfast):
    names = ["=1+1", "[red]\x1b[2J<b>", "../out"]
    with Path("list.csv").open("w", newline="") as file:
        rows = [(f"support/{kind}/{n}.png", name) for kind, name in zip(CLASSES, names, strict=True) for n in range(3)]
        csv.writer(file).writerows([("path", "label"), *rows])
    line = "predict new --support list.csv --backbone pixels"
    _, out, _ = fslfast(line)
    assert r"[red]\x1b[2J<b>" in out and "\x1b" not in out
    fslfast(f"{line} --out answers.csv --sort-into sorted")
    assert ",'=1+1," in Path("answers.csv").read_text() and len(files("sorted")) == 3 and not Path("out").exists()
    assert result(fslfast, f"{line} --support answers.csv --support sorted")["classes"] == sorted(names)


def test_advice_names_files(fslfast):
    shutil.copy("support/kale/0.png", "support/kale/copy.png")
    look_alike("kale", 50).save("support/fruit/pear/stray.png")
    write_look_alikes(Path("support"), ["leek"], [0])
    out = fslfast("fit support --backbone pixels --out shop")[1].replace("\\", "/")
    assert "Duplicates: support/kale/0.png, support/kale/copy.png" in out and "leek (1)" in out
    assert "stray.png is fruit/pear, but looks like kale" in out and "fruit/pear taken for kale (1)" in out


def test_eval_on_the_users_own_classes(fslfast):
    write_look_alikes(Path("test"), [*CLASSES, "boot"], range(10, 12))
    look_alike("kale", 50).save("test/fruit/pear/stray.png")
    found = result(fslfast, f"eval {PIXELS} --test test --unknown 0.05 --report page.html")
    assert found["accuracy"] == pytest.approx(6 / 7) and found["recall"]["fruit/pear"] == pytest.approx(2 / 3)
    assert found["confusions"] == [{"label": "fruit/pear", "taken_for": "kale", "count": 1}]
    assert (found["auroc"], found["strangers_turned_away"]) == (1, 1) and Path("page.html").exists()
    assert "66.7% of 3  kale (1)" in fslfast(f"eval {PIXELS} --test test")[1]
    assert "Every test example is in the support set" in fslfast(f"eval {PIXELS} --test support")[2]


def test_a_saved_classifier_is_added_to_calibrated_and_exported(fslfast):
    fslfast("fit support --backbone pixels --image-size 4 --out shop")
    write_look_alikes(Path("more"), ["leek", "kale"], range(20, 23))
    write_look_alikes(Path("real"), ["leek", "kale"], range(30, 33))
    found = result(fslfast, "fit more --classifier shop --calibrate real --out shop --overwrite")
    assert (found["classes"], found["calibrated_on"]) == ([*CLASSES, "leek"], "real")
    printed = " ".join(fslfast("export shop --onnx shop.onnx")[1].split())
    assert "in opset 20" in printed and "uint8 [batch, height, width, 3]" in printed
    assert float(printed.partition("6 photos of 5 shapes, the largest difference from predict is")[2]) < 1e-3


def test_a_zero_shot_run_takes_metadata(fslfast):
    Path("vectors.csv").write_text("fruit/apple,1,0,0\nfruit/pear,0,1,0\nkale,0,0,1\n")
    flags = "--backbone pixels --image-size 4 --metadata vectors.csv --episodes 60 --lr 0.01"
    assert fslfast(f"train zeroshot --data support {flags} --out run")[0] == 0
    Path("named.csv").write_text("name;a;b;c\nLeaf;0;0;1\nApple;1;0;0\nPear;0;1;0\n")
    expected = {"apple8": "Apple", "kale8": "Leaf", "pear8": "Pear"}
    assert labels(fslfast, "predict new --model run --metadata named.csv --report page.html") == expected
    fslfast("fit --model run --metadata named.csv --out shop")
    assert labels(fslfast, "predict new --classifier shop") == expected
    assert "takes --metadata" in fslfast("predict new --model run --support support")[2]


def test_a_terminal_gets_a_bar(fslfast, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        "fsl_cli.progress.stderr", Console(file=screen, force_terminal=True, _environ={"TERM": "xterm"})
    )
    assert fslfast(f"predict new {PIXELS}")[0] == 0 and "Embedding" in screen.getvalue() and "/21" in screen.getvalue()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict new", "Give one source of classes"),
        (f"predict gone {PIXELS}", "gone does not exist"),
        (f"predict empty {PIXELS}", "empty holds no images"),
        ("predict new --support new --backbone pixels", "Put each class's images in a folder"),
        (f"predict new {PIXELS} --out taken.csv", "--overwrite"),
        (f"predict new {PIXELS} --out answers.xlsx", "must end in .csv or .json"),
        (f"predict new {PIXELS} --sort-into taken.csv", "not a folder"),
        (f"predict new {PIXELS} --unknown 5", "fraction"),
        (f"predict new {PIXELS} --method siamese", "must be trained"),
        (f"predict new {PIXELS} --k 3", "do not suit whitened"),
        (f"predict new {PIXELS} --model run", "Leave out --model"),
        ("predict new --classifier taken.csv", "damaged"),
        ("predict new --classifier gone", "gone"),
        ("predict new --classifier shop --method knn", "its own encoder and method"),
        ("predict new --metadata taken.csv", "for a zeroshot run"),
        ("predict rows.npy --support support --backbone pixels", "have 5 values"),
        ("fit support --backbone pixels --finetune --out shop", "encoder with weights"),
        ("embed rows.npy --out again.npz", "embeddings already"),
        ("eval --support support", "needs --test"),
        (f"eval {PIXELS} --test support --way 2", "for random episodes"),
        ("eval --data support --backbone pixels", "eval --support"),
    ],
)
def test_bad_input_is_explained(fslfast, line, message):
    Path("empty").mkdir()
    Path("taken.csv").write_text("mine")
    np.save("rows.npy", np.ones((2, 5)))
    status, out, err = fslfast(line)
    assert status and not out and message in err and Path("taken.csv").read_text() == "mine"


def test_photos_may_lie_inside_the_folder_that_they_are_sorted_into(fslfast):
    assert result(fslfast, f"predict new {PIXELS} --sort-into new")["copied"]["sorted"] == 3


def test_an_option_passes_through_every_command_as_its_short_form_does(fslfast):
    write_look_alikes(Path("photos"), [f"kind{number}" for number in range(4)], range(6))
    pixels = "--backbone pixels --method knn --json"
    for command in ("predict photos --support photos", "eval --data photos --split all --shot 3 --episodes 3"):
        default, short, long = (fslfast(f"{command} {pixels} {flag}")[1] for flag in ("", "--k 9", "--option k=9"))
        assert default != short == long
    fslfast("fit photos --backbone pixels --method proto --option normalise=False --option metric=dot --out file")
    assert FewShotClassifier.load("file").get_params()["method_options"] == {"normalise": False}
    fslfast("train matching --data photos --episodes 1 --option fce=true --option 'fce-steps = 2' --out run")
    assert json.loads(Path("run/config.json").read_text())["options"] == {
        "fce": True,
        "fce_steps": 2,
        "metric": "cosine",
    }
    for flags, message in (
        ("--option k", "KEY=VALUE"),
        ("--k 1 --option k=2", "as 1 and as 2"),
        ("--option x=1", "'x'"),
    ):
        status, _, error = fslfast(f"predict photos --support photos {pixels} {flags}")
        assert status and message in error and "Traceback" not in error
