"""One walk for every method in the table, and for those of a user: train, eval, predict, save, blocks and ONNX."""

import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from fsl_fast import FewShotClassifier, Method, evaluate, load_run, ops, train
from fsl_fast._utils.errors import InputError
from fsl_fast.inference import fitted
from fsl_fast.methods import METHODS, method_class
from fsl_fast.store import embeddings
from tests.library.parts import look_alike

CLASSES = ["ant", "bee", "cat"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Closure(Method):
    """`condition` alone, with a weight and an option."""

    def __init__(self, backbone, info, rank=4):
        super().__init__(backbone, info)
        self.classifier = nn.Linear(info.width, rank)

    def condition(self, support, labels, num_classes):
        means = ops.prototypes(self.classifier(support), labels, num_classes, backend=self.backend)
        return lambda query: (self.classifier(query) @ means.mT).log_softmax(-1)


class Means(nn.Module):
    def __init__(self, means):
        super().__init__()
        self.register_buffer("means", means)

    def forward(self, query):
        return (query @ self.means.mT).log_softmax(-1)


class Module(Method):
    """Its head is a module."""

    def condition(self, support, labels, num_classes):
        return Means(ops.prototypes(support, labels, num_classes, backend=self.backend))


class Stateful(Method):
    """It keeps its fit in itself."""

    def condition(self, support, labels, num_classes):
        self.means = ops.prototypes(support, labels, num_classes, backend=self.backend).detach()
        return lambda query: (query @ self.means.mT).log_softmax(-1)


class Patches(Method):
    """An embedding for each patch, of which each looks for its best match in each class."""

    has_one_encoder = True

    def embed(self, images, role):
        return self.backbone(images).unflatten(1, (4, -1))

    def condition(self, support, labels, num_classes):
        absent = nn.functional.one_hot(labels, num_classes).log().T  # [C, S]

        def classify(query):
            best = torch.einsum("eqpd,esrd->eqpsr", query, support).amax(-1)
            return (best[..., None, :] + absent).amax(-1).sum(2).log_softmax(-1)

        return classify


class Transductive(Method):
    transductive = True

    def condition(self, support, labels, num_classes):
        means = ops.prototypes(support - support.mean(1, keepdim=True), labels, num_classes, backend=self.backend)
        return lambda query: ((query - query.mean(1, keepdim=True)) @ means.mT).log_softmax(-1)


CASES = [(name, {}) for name in METHODS if name != "patches"] + [
    (x, {}) for x in (Module, Stateful, Patches, Transductive)
]
CASES += [(Closure, {"rank": 5}), ("proto", {"prototypes": 2}), ("proto", {"separate_encoders": True})]
CASES += [("maml", {"anil": True}), ("maml", {"first_order": True})]
CASES += [("matching", {"fce": True}), ("matching", {"fce_joint": True}), ("baseline", {"head": "softmax"})]


def write(folder, classes, numbers):
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for number in numbers:
            look_alike(name, number, noise=90, size=(4, 4)).save(f"{folder}/{name}/{number}.png")
    return folder


@pytest.mark.parametrize(
    ("method", "options"),
    CASES,
    ids=lambda x: getattr(x, "__name__", None) or "-".join([x] if isinstance(x, str) else x),
)
def test_a_method_goes_the_whole_way(method, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind, own = method_class(method), {} if isinstance(method, str) else {"method": method}
    Path("vectors.csv").write_text("ant,1,0\nbee,0,1\ncat,1,1\n")
    metadata = {"metadata": "vectors.csv"} if kind.zero_shot else {}
    support, new = write("support", CLASSES, range(6)), write("new", CLASSES, range(6, 9))

    settings = {"backbone": "linear", "image_size": 2, "episodes": 2, "train_on": "all", "device": "cpu"}
    trained = train(method, support, out="run", method_options=options, **settings, **metadata)
    model = load_run("run", device="cpu", **own)
    assert options.items() <= model.options.items()

    protocol = {"split": "all", "shot": 0 if metadata else 2, "episodes": 5, "fit_scale": True}
    assert evaluate(model, report="episodes.html", **protocol) == evaluate(trained, **protocol)

    def fit():
        return FewShotClassifier(model=model, device="cpu").fit(None if metadata else support, **metadata)

    def embedded(folder, role):
        return model.embed(images(folder), role)[None]

    def images(folder):
        decoding = model.run_config.image_decoding()
        return torch.tensor(np.stack([decoding.pixels(Image.open(x)) for x in sorted(Path(folder).glob("*/*"))])) / 255

    classifier = fit()
    with torch.no_grad():
        rows = (
            model.embed(torch.tensor([[1.0, 0], [0, 1], [1, 1]]), "support")[None]
            if metadata
            else embedded(support, "support")
        )
        log_probs = model.condition(rows, torch.arange(3).repeat_interleave(rows.shape[1] // 3), 3)(
            embedded(new, "query")
        )[0]
    expected = (classifier.scale_ * log_probs).softmax(1).numpy()
    assert np.ptp(expected, axis=0).max() > 1e-3  # or it could not tell one query from another

    def check(probabilities):
        np.testing.assert_allclose(probabilities, expected, atol=1e-4)

    check(classifier.predict_proba(new))
    classifier.report(new, "page.html")
    classifier.save("file")
    loaded = FewShotClassifier.load("file", device="cpu", **own)
    for each in (classifier, loaded, pickle.loads(pickle.dumps(loaded))):
        check(each.predict_proba(new))
        each.advice()  # which fits other heads
        check(each.predict_proba(new))

    if kind.transductive:
        with pytest.raises(InputError, match="is transductive"):
            loaded.export_onnx("graph.onnx")
    else:
        loaded.export_onnx("graph.onnx")
        check(onnxruntime.InferenceSession("graph.onnx").run(["probabilities"], {"images": images(new).numpy()})[0])

    for module, name, value in (
        (embeddings, "MAX_IN_MEMORY", 1),
        (embeddings, "BLOCK", 50),
        (fitted, "MAX_QUERIES", 2),
    ):
        monkeypatch.setattr(module, name, value)
    in_blocks = fit()
    assert in_blocks.advice()["is_sample"]
    expected = (in_blocks.scale_ * log_probs).softmax(1).numpy()
    check(in_blocks.predict_proba(new))
    in_blocks.save("file")
    check(FewShotClassifier.load("file", device="cpu", **own).predict_proba(new))
