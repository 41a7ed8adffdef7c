"""Whole jobs on the simulated GPU: they keep it busy, fit their batches to its memory, and answer as on a CPU."""

import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fsl_fast
from fsl_fast import FewShotClassifier
from fsl_fast._utils.batches import GpuMemoryError
from fsl_fast._utils.errors import DivergedError
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.classifier import fitted
from fsl_fast.datasets import from_files
from fsl_fast.datasets.mapped import DecodedOnDemand, MappedImages
from fsl_fast.encoders import network
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.inference import episodes
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.image_files import ImageFile
from tests.library.parts import blobs, clusters, look_alike, noise_images, write_look_alikes
from tests.simulated_gpu import memory, queue

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EPISODES = {"way": 3, "shot": 2, "query": 2}


@pytest.fixture(autouse=True)
def photos(fslfast, quick_gpu, monkeypatch):
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")  # or a second job would have nothing to do
    write_look_alikes(Path("support"), "abc", range(3))


@pytest.fixture
def small_batches(monkeypatch):
    """Eight images, one to four photos for patches, four queries, or one episode."""
    monkeypatch.setitem(network.PIXELS_PER_CALL, "cuda", 1024)
    monkeypatch.setitem(episodes.VALUES_PER_CALL, "cuda", 1)
    monkeypatch.setattr(fitted, "MAX_QUERIES", 4)


def queries(count):
    """Square, wide and tall ones, which patches take in different shapes."""
    sizes = [(24, 24), (48, 24), (24, 24), (24, 48)]
    return [look_alike("abc"[number % 3], 10 + number, size=sizes[number % 4]) for number in range(count)]


def stalls(job):
    queue.stalls.clear()
    job()
    return Counter(queue.stalls)


def assert_waits_do_not_grow(job, few, many):
    job(few)  # what is done on first use
    expected = stalls(lambda: job(few))
    assert expected and stalls(lambda: job(many)) == expected


def limited(free):
    """A limit that the GPU does not report, as when another program takes the memory after the job has started."""
    return memory.limited(free, reported=False)


class Wide(nn.Module):
    """Its activations take over 70 kB for an image of 24 px. It notes the size of each batch that it finishes."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 3, 1, 1, generator=torch.Generator().manual_seed(0)))
        self.batches = []

    def forward(self, images):
        embeddings = nn.functional.adaptive_avg_pool2d(nn.functional.conv2d(images, self.weight), 2)
        self.batches.append(len(images))
        return embeddings.flatten(1)


CLASSIFIERS = {
    "pooled": lambda backbone, device: FewShotClassifier(backbone=backbone, unknown=0.2, device=device).fit("support"),
    "patches": lambda backbone, device: FewShotClassifier(
        backbone=backbone, method="patches", image_size=16, device=device
    ).fit("support"),
    "inspector": lambda backbone, device: FewShotClassifier(backbone=backbone, device=device).fit(good="support/a"),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_predict_waits_no_more_for_many_batches_than_for_few(kind, dinov2, small_batches):
    CLASSIFIERS[kind](dinov2[0], "cuda").save("saved.fsl")
    classifier = FewShotClassifier.load("saved.fsl", device="cuda")
    assert_waits_do_not_grow(lambda count: classifier.classify(queries(count)), 9, 26)


def test_projected_patches_do_not_wait_either(small_batches, monkeypatch):
    monkeypatch.setattr("fsl_fast.encoders.tiles.MAX_WIDTH", 2)
    classifier = CLASSIFIERS["patches"]("pixels", "cuda")
    assert_waits_do_not_grow(lambda count: classifier.classify(queries(count)), 5, 14)


def test_embed_and_eval_on_a_test_set_do_not_wait_for_each_batch(dinov2, small_batches):
    classifier = CLASSIFIERS["pooled"](dinov2[0], "cuda")
    for each in (3, 9):
        write_look_alikes(Path(str(each)), "abc", range(10, 10 + each))
    assert_waits_do_not_grow(lambda folder: classifier.save_embeddings(folder, "rows.npz"), "3", "9")
    assert_waits_do_not_grow(classifier.evaluate, "3", "9")


@pytest.mark.parametrize("method", ["whitened", "matching", "knn", "lda"])
@pytest.mark.parametrize("call", ["predict", "predict_proba", "classify"])
def test_stored_embeddings_do_not_wait_for_each_batch(method, call, small_batches):
    answer = getattr(FewShotClassifier(method=method, unknown=0.2, device="cuda").fit(*clusters(3, 4)), call)
    assert_waits_do_not_grow(lambda each: answer(clusters(3, each, draw=1)[0]), 2, 8)


def test_a_run_on_stored_embeddings_does_not_wait_for_each_batch():
    rows, labels = clusters(4, 4, width=4)
    data = torch.utils.data.TensorDataset(torch.tensor(rows), torch.tensor(np.unique(labels, return_inverse=True)[1]))
    model = fsl_fast.train("proto", data, backbone="linear", episodes=1, device="cpu", **EPISODES)
    many = clusters(4, 800, width=4)[0]
    expected = FewShotClassifier(model=model, device="cpu").fit(rows, labels).predict_proba(many)
    classifier = FewShotClassifier(model=model, device="cuda").fit(rows, labels)
    assert_waits_do_not_grow(lambda count: classifier.predict(many[:count]), 10, 3200)
    with limited(memory.needed_by(lambda: classifier.predict(many)) // 4):
        np.testing.assert_allclose(classifier.predict_proba(many), expected, atol=1e-5)
    assert memory.refusals


SHAPES = {
    "plain": {},
    "open set": {"open_set": True},
    "uneven": {"way": "2-3", "shot": "1-2", "imbalance": 2.0},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_episodes_do_not_wait_for_each_batch_and_give_the_cpus_result(shape, small_batches):
    def evaluate(count, device="cuda"):
        return fsl_fast.evaluate(None, blobs(), backbone="pixels", episodes=count, device=device, **settings)

    settings = EPISODES | SHAPES[shape]
    assert_waits_do_not_grow(evaluate, 6, 12)
    assert evaluate(12).accuracies == evaluate(12, "cpu").accuracies


@pytest.mark.parametrize("method", ["proto", "patches"])
@pytest.mark.parametrize("ahead", [2**27, 0], ids=["in memory", "decoded on demand"])
def test_a_data_set_is_embedded_without_a_wait_for_each_batch(method, ahead, dinov2, small_batches, monkeypatch):
    def evaluate(folder):
        how = {"backbone": dinov2[0], "split": "all", "method": method, "device": "cuda"}
        return fsl_fast.evaluate(None, folder, episodes=1, **how, **EPISODES)

    monkeypatch.setattr(from_files, "MAX_DECODED_AHEAD", ahead)
    for each in (4, 12):
        write_look_alikes(Path(str(each)), "abc", range(each))
    assert_waits_do_not_grow(evaluate, "4", "12")


def test_all_cores_decode_at_once_and_go_on_while_the_encoder_works(small_batches, monkeypatch):
    classifier, cores = FewShotClassifier(backbone="pixels", device="cuda").fit("support"), 20
    together, decoded = threading.Barrier(cores, timeout=30), threading.Semaphore(0)
    decode, embed, ahead = Encoder.decode, Encoder.encode, []

    def decode_together(encoder, file, content):
        together.wait()
        decoded.release()
        return decode(encoder, file, content)

    def embed_slowly(encoder, images):
        if not ahead:  # the first batch has 8 images
            ahead.append(all(decoded.acquire(timeout=30) for _ in range(2 * cores)))
        return embed(encoder, images)

    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.setattr(Encoder, "decode", decode_together)
    monkeypatch.setattr(Encoder, "encode", embed_slowly)
    assert "".join(classifier.predict(queries(3 * cores))) == "abc" * cores and ahead == [True]


def test_a_data_sets_next_block_is_decoded_while_the_encoder_works(quick_gpu, small_batches):
    second_block, was_read = threading.Event(), []

    def content(number):
        if number >= 8:
            second_block.set()
        return Path("support/a/0.png").read_bytes()

    files = [ImageFile(str(number), lambda number=number: content(number)) for number in range(12)]
    images = MappedImages.of(DecodedOnDemand(files, Decoding(24))).to(quick_gpu)
    backbone = nn.Flatten()
    backbone.register_forward_hook(lambda *_: was_read.append(second_block.wait(30)))
    assert len(network.embed_images(network.Network(backbone), images)) == 12 and was_read == [True, True]


def test_batches_follow_the_free_memory_and_it_never_runs_out():
    backbone, largest = Wide(), []
    classifier = FewShotClassifier(backbone=backbone, image_size=24, device="cuda").fit("support")
    for free in (2**32, 2**24, 2**21):
        backbone.batches.clear()
        with memory.limited(free):
            classifier.predict(queries(30))
        assert memory.refusals == 0 and sum(backbone.batches) == 30
        largest.append(max(backbone.batches))
    assert largest == [30, 14, 1]


def test_halving_keeps_each_photo_in_its_place_among_cached_and_broken_ones(dinov2, monkeypatch):
    monkeypatch.delenv("FSLFAST_CACHE_LIMIT")
    write_look_alikes(Path("new"), "abc", range(12), flat=True)
    for name in ("a3", "b7", "c9"):  # the last is the last of all
        Path(f"new/{name}.png").write_bytes(b"broken")
    shown, settings = [], {"backbone": dinov2[0], "precision": "float32", "skip_broken": True}
    classifier = FewShotClassifier(**settings, device="cuda", progress=lambda *given: shown.append(given[1:]))
    classifier.fit("support")  # which caches nine of the photos
    shown.clear()
    with limited(100_000):
        halved = classifier.embed("new")
    assert memory.refusals > 1 and shown == sorted(shown) and shown[-1] == (36, 36)
    cached = classifier.embed("new")
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    np.testing.assert_allclose(halved, FewShotClassifier(**settings, device="cpu").embed("new"), atol=1e-5)
    assert len(halved) == 33 and np.array_equal(halved, cached)


@pytest.mark.parametrize("good", [False, True])
def test_patches_in_batches_and_halved_give_the_cpus_scores_and_maps(good, dinov2, monkeypatch):
    def fit(device):
        classifier = FewShotClassifier(backbone=dinov2[0], method="patches", precision="float32", device=device)
        return classifier.fit(good="support/a") if good else classifier.fit("support")

    monkeypatch.delenv("FSLFAST_CACHE_LIMIT")
    FewShotClassifier(backbone=dinov2[0], method="patches", precision="float32", device="cuda").fit(good="support/b")
    on_gpu = fit("cuda")  # of cached and new photos
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    photos = [*queries(11), *queries(12)[::2]]  # the last six have one shape, and so are matched in one call
    expected, whole = fit("cpu").classify(photos), on_gpu.classify(photos)
    with limited(memory.needed_by(lambda: on_gpu.classify(photos)) // 2):
        halved = on_gpu.classify(photos)
    assert memory.refusals
    for found in (whole, halved):
        assert [x["label"] for x in found] == [x["label"] for x in expected]
        np.testing.assert_allclose([x["score"] for x in found], [x["score"] for x in expected], atol=1e-3)
        for ours, theirs in zip(found.heat_maps(), expected.heat_maps(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-2)  # patches are rounded to float16


def test_queries_are_halved_but_not_for_a_transductive_head():
    support, (many, _) = clusters(3, 4), clusters(3, 200, draw=1)
    inductive, transductive = (FewShotClassifier(method=x, device="cuda").fit(*support) for x in ("proto", "bdcspn"))
    expected = inductive.predict_proba(many)
    with limited(memory.needed_by(lambda: inductive.predict_proba(many)) // 4):
        np.testing.assert_allclose(inductive.predict_proba(many), expected, atol=1e-6)
        assert memory.refusals
        with pytest.raises(GpuMemoryError, match="bdcspn must take all 600 queries at once"):
            transductive.predict(many)


def test_eval_halves_its_images_and_its_episodes():
    def evaluate(device, **more):
        how = {"backbone": Wide(), "image_size": 24, "split": "all", "device": device}
        return fsl_fast.evaluate(None, "photos", episodes=100, open_set=True, **how, **EPISODES, **more)

    for kind in "abcdef":
        Path("photos", kind).mkdir(parents=True)
        for number in range(5):
            look_alike(kind, number, noise=300).save(f"photos/{kind}/{number}.png")
    expected = evaluate("cpu")
    with limited(600_000):
        result = evaluate("cuda", report="report.html")
    assert memory.refusals > 3 and result.accuracies == expected.accuracies and len(set(result.accuracies)) > 1
    assert (result.auroc, result.calibration_error) == pytest.approx((expected.auroc, expected.calibration_error))


def test_a_data_set_that_is_larger_than_the_gpu_stays_on_the_host():
    def evaluate(device):
        backbone = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
        return fsl_fast.evaluate(None, data, backbone=backbone, episodes=20, device=device, **EPISODES).accuracies

    data = torch.utils.data.TensorDataset(noise_images([60], size=64).images, torch.arange(60) % 4)  # 246 kB
    expected = evaluate("cpu")
    with memory.limited(200_000):
        assert evaluate("cuda") == expected


def test_processes_with_different_free_memory_cut_the_same_shards(quick_gpu, small_batches, monkeypatch):
    images, shards = noise_images([21]).images.to(quick_gpu), []
    monkeypatch.setattr(ProcessGroup, "gather", lambda group, value: [value])
    for rank, free in enumerate((2**32, 2**20)):
        with memory.limited(free):
            shards.append(network.embed_images(network.Network(nn.Flatten()), images, group=ProcessGroup(rank, 2)))
    assert torch.cat(shards).equal(images.flatten(1) / 255)


def test_the_commands_say_when_they_halve_and_when_one_image_does_not_fit(fslfast):
    write_look_alikes(Path("new"), "abc", range(10))
    line = "embed new --backbone pixels --out rows.npz --overwrite --device cuda"
    with limited(200_000):
        status, out, err = fslfast(line)
    assert status == 0 and "Wrote 30 embeddings" in out and "Going on with batches of 15" in err
    with limited(12_000):
        status, _, err = fslfast(line)
    assert status == 1 and "even with one image at a time. Free some of it, lower --image-size" in err
    with limited(0):  # and so outside any batch
        status, _, err = fslfast(line)
    assert status == 1 and "It is the GPU's memory" in err


@pytest.mark.parametrize("method", ["proto", "patches"])
def test_embeddings_that_are_not_finite_are_still_refused(method, dinov2):
    classifier = FewShotClassifier(backbone=dinov2[0], method=method, device="cuda").fit("support")
    classifier._extractor.encoder.network.backbone.std.zero_()
    with pytest.raises(DivergedError, match="embeddings are not finite"):
        classifier.predict(queries(3))


def test_answers_that_are_not_numbers_are_still_refused(small_batches):
    classifier = FewShotClassifier(method="lda", device="cuda").fit(*clusters(3, 4))
    classifier._fitted.scorer.head.weights.fill_(torch.nan)
    with pytest.raises(DivergedError, match="not numbers"):
        classifier.predict(clusters(3, 4)[0])
