import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from fsl_fast import FewShotClassifier, Info, compare
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders import text
from fsl_fast.encoders.backbones import from_hf, from_library
from fsl_fast.inference.calibration import Prior
from fsl_fast.inference.names import WithNames
from fsl_fast.io.class_names import read_class_names
from fsl_fast.methods.lda import LDA
from tests.library.parts import look_alike, run_graph, write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore:The probabilities are a guess")
NAMES = ["ant", "sea lion", "cät"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("names.txt", "ant\r\n\r\n sea lion \r\ncät\r\n".encode("utf-16")),
        ("names", "ant, sea lion, cät\n".encode("utf-8-sig")),
        ("names.csv", "My classes;\n;\nid;Name\n1;ant\n2;sea lion\n3;cät\n".encode("utf-8-sig")),
        ("names.CSV", "ant\nsea lion\ncät\n".encode()),
        ("names.tsv", "ant\tsea lion\tcät".encode()),
    ],
)
def test_names_are_read_as_people_save_them(tmp_path, file, content):
    (tmp_path / file).write_bytes(content)
    assert read_class_names(str(tmp_path / file)) == NAMES == read_class_names("ant,sea lion , cät, Sea_Lion,")


@pytest.mark.parametrize("file", ["names.txt", "names.csv"])
def test_names_are_read_in_the_encoding_that_is_given(tmp_path, file):
    (tmp_path / file).write_bytes("\r\n".join(NAMES).encode("cp1252"))
    assert read_class_names(tmp_path / file, "cp1252") == NAMES


def test_unclear_names_are_refused(tmp_path):
    (tmp_path / "two.csv").write_text("1,ant\n2,bee\n")
    for given, message in (
        (tmp_path / "two.csv", "unclear which column"),
        (" , ", "no class names"),
        ([1, 2], "must be names"),
    ):
        with pytest.raises(InputError, match=message):
            read_class_names(given)
    with pytest.raises(FileNotFoundError):
        read_class_names("missing.txt")


def accuracies(name_noise, shot, hidden=0):
    """Of names, of examples and of both, over ten made-up tasks. The last `hidden` classes get no examples."""
    found, generator = [], torch.Generator().manual_seed(0)
    for _ in range(10):
        centres = torch.randn(8, 128, generator=generator)
        names = 20 * functional.normalize(centres + name_noise * torch.randn(8, 128, generator=generator))
        labels, targets = torch.arange(8 - hidden).repeat(shot), torch.arange(8).repeat(50)
        support, query = (
            (centres[x] + 2.5 * torch.randn(len(x), 128, generator=generator))[None] for x in (labels, targets)
        )
        head = LDA(nn.Identity(), Info(128, 1))
        both = WithNames(head, Prior(1, 0.5), names, has_examples=True)
        scores = query @ names.T, *(x.condition(support, labels, 8)(query) for x in (head, both))
        found.append([float((x.argmax(-1) == targets).float().mean()) for x in scores])
    return np.mean(found, 0)


def test_one_example_and_a_name_beat_either_alone():
    names, examples, both = accuracies(name_noise=2.0, shot=1)
    assert both > max(names, examples) + 0.05


@pytest.mark.parametrize("shot", [1, 4])
def test_names_that_say_nothing_cost_little_and_perfect_ones_lose_little(shot):
    _, examples, both = accuracies(name_noise=1000, shot=shot)
    assert both > examples - 0.02
    names, _, both = accuracies(name_noise=0, shot=shot)
    assert both > names - 0.01


def test_a_class_with_only_a_name_is_found():
    _, examples, both = accuracies(name_noise=1, shot=3, hidden=3)
    assert examples <= 5 / 8 and both > 0.85


@pytest.fixture(params=["Siglip", "CLIP"])
def two_towers(request, tmp_path, monkeypatch):
    import tokenizers
    import transformers

    monkeypatch.chdir(tmp_path)
    words = sorted({"<pad>", *" ".join([*text.PROMPTS, *NAMES, "bee"]).replace(".", " .").split()})
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    of_text = sizes | {"vocab_size": len(words), "max_position_embeddings": 8, "eos_token_id": 2, "bos_token_id": 0}
    layout = getattr(transformers, f"{request.param}Config")(
        text_config=of_text, vision_config=sizes | {"image_size": 16, "patch_size": 8}
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = transformers.AutoModel.from_config(layout).eval()
    network.logit_scale.data.fill_(4.0)
    network.save_pretrained("towers")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("towers")
    write_look_alikes(Path("support"), ["ant", "sea_lion"], range(3))
    write_look_alikes(Path("new"), ["ant", "sea_lion", "cät"], range(3, 5))
    return f"hf:{tmp_path / 'towers'}", network, tokenizer


def pixels(model):
    return torch.tensor(np.stack([model.decoding.pixels(Image.open(x)) for x in sorted(Path("new").glob("*/*"))])) / 255


def test_names_alone_rank_as_the_model_does(two_towers, monkeypatch):
    name, network, tokenizer = two_towers
    monkeypatch.setattr(text, "PROMPTS", ("a photo of {}.",))
    model, classifier = from_library(name), FewShotClassifier(backbone=name, device="cpu").fit(classes=NAMES)
    tokens = tokenizer(
        [f"a photo of {x}." for x in classifier.classes_], padding="max_length", max_length=8, return_tensors="pt"
    )
    theirs = network(pixel_values=(pixels(model) - model.mean) / model.std, **tokens).logits_per_image.detach()
    ours = torch.tensor(classifier.predict_proba("new")).log().float()
    assert functional.cosine_similarity(*(x - x.mean(1, keepdim=True) for x in (ours, theirs))).min() > 0.9999


@pytest.mark.parametrize("support", [None, "support"])
def test_names_are_saved_exported_and_changed_with_their_classes(two_towers, support, monkeypatch):
    model = FewShotClassifier(backbone=two_towers[0], device="cpu").fit(support, classes="ant, Sea Lion, cät")
    assert model.classes_.tolist() == (["ant", "cät", "sea_lion"] if support else ["Sea Lion", "ant", "cät"])
    expected = model.predict_proba("new")
    model.save("file")
    model.report("new", "page.html")
    with monkeypatch.context() as patch:
        patch.delattr(from_hf, "embed_texts")
        loaded = FewShotClassifier.load("file", device="cpu")
        np.testing.assert_allclose(loaded.predict_proba("new"), expected, atol=1e-6)
    loaded.export_onnx("graph.onnx")
    np.testing.assert_allclose(run_graph("graph.onnx", "new")["probabilities"], expected, atol=1e-4)
    loaded.add([look_alike(x, n) for x in ("ant", "bee") for n in (7, 8)], ["ant", "ant", "bee", "bee"]).remove("cät")
    assert len(loaded.classes_) == 3 and loaded.predict([look_alike("bee", 7)]) == ["bee"]
    assert json.dumps(loaded.advice()) and loaded.summary()["class_names"]
    assert model.remove(examples=range(6) if support else ()).predict_proba("new").shape == (6, 3)
    with pytest.raises(InputError, match="only a name"):
        model.set_params(unknown=0.1).predict("new")


def test_what_names_cannot_do_is_said(two_towers, transformer):
    for settings, message in (
        ({"backbone": "pixels"}, "need an image-text encoder"),
        ({"backbone": f"hf:{transformer[1]}"}, "need an image-text encoder"),
        ({"backbone": two_towers[0], "unknown": 0.2}, "some classes have only a name"),
        ({"backbone": two_towers[0], "finetune": True}, "Leave out --finetune"),
    ):
        with pytest.raises(InputError, match=message):
            FewShotClassifier(**settings).fit("support", classes=NAMES)


def test_siglip_gets_lower_case_and_the_classes_keep_their_spelling(two_towers):
    name, network, _ = two_towers  # whose tokenizer, like SigLIP 2's, keeps the case
    lower, capitals = (FewShotClassifier(backbone=name).fit(classes=names) for names in ("ant, bee", "Ant, BEE"))
    assert capitals.classes_.tolist() == ["Ant", "BEE"]
    are_alike = np.allclose(capitals.predict_proba("new"), lower.predict_proba("new"), atol=1e-6)
    assert are_alike == (network.config.model_type == "siglip")


@pytest.mark.parametrize("method", ["lda", "gda", "proker"])
def test_compare_joins_names_and_examples_as_a_classifier_does(two_towers, method):
    write_look_alikes(Path("test"), ["ant", "sea_lion"], range(5, 9))
    settings = {"backbone": two_towers[0], "method": method, "device": "cpu"}
    classifier = FewShotClassifier(**settings).fit("support", classes=NAMES[:2])
    alone = FewShotClassifier(backbone=two_towers[0], device="cpu").fit(classes=["ant", "sea_lion"])
    expected = [alone.score("test"), classifier.score("test")]
    for classes in ("labels", "sea lion, ant, bee", {"sea_lion": "sea lion", "ant": "ant"}):
        rows = compare(data="support", test="test", classes=classes, shot=[0, 3], **settings).rows
        assert [row["accuracy"] for row in rows] == pytest.approx(expected)
    for folder in ("support", "test"):
        classifier.save_embeddings(folder, f"{folder}.npz")
    rows = compare(data="support.npz", test="test.npz", classes="labels", shot=[0, 3], method=method).rows
    assert [row["accuracy"] for row in rows] == pytest.approx(expected)

    classifier.save("file")
    FewShotClassifier.load("file", device="cpu").export_onnx("graph.onnx")
    found = run_graph("graph.onnx", "new")["probabilities"]
    np.testing.assert_allclose(found, classifier.predict_proba("new"), atol=1e-4)
