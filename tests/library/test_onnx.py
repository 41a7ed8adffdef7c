import json

import numpy as np
import pytest
from PIL import Image

from fsl_fast import FewShotClassifier, train
from fsl_fast.io.decoding import Decoding
from tests.library.parts import clusters, look_alike, write_look_alikes

onnxruntime = pytest.importorskip("onnxruntime")
CLASSES = ["cat", "dog", "emu"]


def check(model, path, queries):
    model.export_onnx(path)
    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == list(model.classes_) and b"fsl_fast/" not in path.read_bytes()
    inputs = queries
    if metadata["decoding"]:
        inputs = np.stack([Decoding(**metadata["decoding"]).pixels(image) for image in queries]) / np.float32(255)
    for count in (1, len(queries)):
        probabilities, unknown, score = session.run(None, {session.get_inputs()[0].name: inputs[:count]})
        np.testing.assert_allclose(probabilities, model.predict_proba(queries[:count]), atol=1e-4)
        np.testing.assert_allclose(score, model.score_samples(queries[:count]), atol=1e-4)
        assert unknown.tolist() == [label is None for label in model.predict(queries[:count])]
    return unknown


@pytest.mark.parametrize("head", [{}, {"method": "proto"}, {"method": "matching"}, {"method": "knn"}])
def test_each_head(head, tmp_path):
    model = FewShotClassifier(**head, unknown=0.1).fit(*clusters(3, 5, noise=2))
    unknown = check(model, tmp_path / "graph.onnx", clusters(6, 4, noise=2, draw=1)[0])
    assert 0 < unknown.sum() < len(unknown)


@pytest.mark.parametrize("encoder", ["transformer", "run"])
def test_from_images(encoder, request, tmp_path):
    folder = write_look_alikes(tmp_path / "photos", CLASSES, range(4))
    if encoder == "run":
        model = FewShotClassifier(model=train("matching", folder, episodes=2, image_size=16, separate_encoders=True))
    else:
        model = FewShotClassifier(backbone=f"hf:{request.getfixturevalue('transformer')[1]}")
    queries = [look_alike(name, 9, noise=150) for name in CLASSES] + [Image.new("RGB", (50, 30), "red")]
    check(model.fit(folder), tmp_path / "graph.onnx", queries)
