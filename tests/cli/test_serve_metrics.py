"""What /metrics says of the answers, the requests, and photos that are unlike the examples."""

import io
import math

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageFilter
from prometheus_client.parser import text_string_to_metric_families

from fsl_fast import FewShotClassifier
from fsl_fast.web import limits
from fsl_fast.web.metrics import Metrics, reference_of
from fsl_fast.web.service import make_app
from tests.library.parts import clusters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def photo(kind, number):
    """A fine texture of that kind, with noise of its own."""
    texture = np.random.default_rng(kind).integers(40, 216, (24, 24))
    noise = np.random.default_rng([kind, number, 1]).integers(-40, 40, (24, 24))
    return Image.fromarray((texture + noise).astype(np.uint8))


def fitted(each, names=("a", "b"), **settings):
    photos = [photo(kind, number) for kind in range(len(names)) for number in range(each)]
    labels = [name for name in names for _ in range(each)]
    return FewShotClassifier(backbone="pixels", device="cpu", **settings).fit(photos, labels)


def post(client, photos, url="/predict"):
    files = []
    for image in photos:
        file = io.BytesIO()
        image.save(file, "PNG")
        files.append(("images", ("photo.png", file.getvalue())))
    return client.post(url, files=files)


def scrape(client):
    """Returns each sample's value, by its name without the prefix and its labels' values."""
    families = text_string_to_metric_families(client.get("/metrics").content.decode())
    samples = [sample for family in families for sample in family.samples]
    return {(x.name.removeprefix("fslfast_"), *x.labels.values()): x.value for x in samples}


def counts(samples, name):
    return {key[1:]: value for key, value in samples.items() if key[0] == name}


def test_answers_are_counted_by_label_and_status_and_requests_by_http_status(monkeypatch):
    client = TestClient(make_app(fitted(10, unknown=0.05)))
    other = TestClient(make_app(fitted(2)))
    post(client, [photo(0, 0), photo(0, 1), photo(1, 0), photo(7, 0)])
    client.post("/predict", files={"images": ("broken.png", b"no image")})
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    post(client, [photo(0, 0)])
    client.get("/health")

    samples = scrape(client)
    assert counts(samples, "predictions_total") == {("a", "ok"): 2, ("b", "ok"): 1, ("", "unknown"): 1}
    assert counts(samples, "requests_total") == {("200",): 1, ("422",): 1, ("413",): 1}
    assert samples["request_seconds_count",] == 3 and samples["request_seconds_sum",] > 0
    assert not counts(scrape(other), "requests_total")


def test_a_class_may_have_any_name():
    names = ['say "a",b}', "two\nlines \\n", "größe 大", "latin-\udcf6"]
    client = TestClient(make_app(fitted(2, names)))
    post(client, [photo(kind, 0) for kind in range(4)])
    shown = [*names[:3], "latin-\\udcf6"]
    assert counts(scrape(client), "predictions_total") == {(name, "ok"): 1 for name in shown}
    assert client.get("/metrics", headers={"accept": "application/openmetrics-text"}).is_success


@pytest.mark.parametrize(("each", "expected"), [(20, 0.05), (3, 1 / 7)])
def test_blurred_photos_raise_the_share_that_is_unlike_the_examples_with_no_unknown(each, expected):
    classifier = fitted(each)
    client = TestClient(make_app(classifier))
    assert math.isnan(scrape(client)["unlike_share",])
    sharp = [photo(kind, number) for kind in range(2) for number in range(100, 125)]
    post(client, sharp)
    post(client, sharp)
    before = scrape(client)
    assert before["unlike_share_expected",] == pytest.approx(expected)
    assert before["unlike_share",] <= 2 * expected

    blurred = [image.filter(ImageFilter.GaussianBlur(2)) for image in sharp]
    answers = post(client, blurred).json()["predictions"]
    assert {answer["status"] for answer in answers} == {"ok"} and classifier.unknown is None
    assert 0.5 <= scrape(client)["unlike_share",] <= 0.5 + expected
    post(client, blurred)
    after = scrape(client)
    assert (after["unlike_share",], after["recent_photos",]) == (1, 100)
    assert after["recent_score",] < before["recent_score",]


@pytest.mark.parametrize(("each", "share"), [(2, 1 / 7), (6, 1 / 19), (20, 0.05)])
def test_photos_like_the_examples_fall_below_the_threshold_at_most_as_often_as_expected(each, share):
    below = []
    for seed in range(20):
        classifier = FewShotClassifier(method="proto", device="cpu").fit(*clusters(3, each, seed=seed))
        reference = reference_of(classifier)
        assert reference.share == pytest.approx(share)
        below.append(classifier.score_samples(clusters(3, 50, seed=seed, draw=1)[0]) < reference.threshold)
    standard_error = np.mean(below, 1).std(ddof=1) / math.sqrt(len(below))
    assert 0 < np.mean(below) <= share + 3 * standard_error


def test_with_nothing_held_out_there_is_a_score_and_no_share():
    client = TestClient(make_app(fitted(1)))
    (answer,) = post(client, [photo(0, 5)]).json()["predictions"]
    samples = scrape(client)
    assert math.isnan(samples["unlike_share",]) and math.isnan(samples["unlike_share_expected",])
    assert samples["recent_score",] == pytest.approx(answer["score"])


def test_an_unreadable_photo_is_counted_and_is_unlike_the_examples():
    metrics = Metrics(fitted(10))
    value = metrics.registry.get_sample_value
    metrics.count_answers([{"label": None, "status": "unreadable", "score": None, "probability": None}])
    assert math.isnan(value("fslfast_recent_score"))
    metrics.count_answers([{"label": "a", "status": "ok", "score": 1.0, "probability": 0.9}] * 3)
    assert value("fslfast_predictions_total", {"label": "", "status": "unreadable"}) == 1
    assert (value("fslfast_unlike_share"), value("fslfast_recent_score")) == (0.25, 1.0)
