import asyncio
import hashlib
import json
import re
import signal
import socket
import tempfile
import threading
import weakref
from pathlib import Path

import httpx
import numpy as np
import pytest
import tifffile
import torch
from fastapi.testclient import TestClient
from PIL import Image

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.embedding_cache import EmbeddingCache
from fsl_fast.web import batching, limits, stopping
from fsl_fast.web import memory as releasing
from fsl_fast.web.service import local_folder, make_app
from tests.cli.processes import start
from tests.library.parts import clusters, write_look_alikes
from tests.simulated_gpu import memory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ["a3.png", "b3.png", "c3.png"]


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("support"), "abc", range(3))
    write_look_alikes(Path("new"), "abc", [3], flat=True)
    Path("new/bröken.png").write_bytes(Path("new/a3.png").read_bytes()[:99])


def uploads(*names):
    return [("images", (name, Path("new", name).read_bytes())) for name in names]


def test_the_flag_that_a_reason_names_settles_it(fslfast, monkeypatch):
    FewShotClassifier(backbone="pixels").fit("support").save("file")
    tifffile.imwrite("new/deep.tif", np.asarray(Image.open("new/b3.png")).astype(np.uint16) * 16, photometric="rgb")
    answers = []

    def run(app, listener):
        answers.extend(TestClient(app).post("/predict", files=uploads("deep.tif")).json()["predictions"])

    monkeypatch.setattr("fsl_cli.listening.run", run)
    assert fslfast("serve file --port 0")[0] == fslfast("serve file --port 0 --value-range 0,4095")[0] == 0
    assert [answer["label"] for answer in answers] == [None, "b"] and "--value-range" in answers[0]["reason"]


QUEUED = []  # the requests that have been decoded, and have come to wait for the classifier


@pytest.fixture(autouse=True)
def noting_jobs(monkeypatch):
    in_turn = batching.Batcher._in_turn

    async def noted(batcher, job):
        QUEUED.append(job)
        return await in_turn(batcher, job)

    monkeypatch.setattr(batching.Batcher, "_in_turn", noted)
    yield
    QUEUED.clear()


class Held:
    """A service whose first request stays in the classifier until `release` is set."""

    def __init__(self, device="cpu", **settings):
        self.classifier = classifier = FewShotClassifier(backbone="pixels", device=device, **settings).fit("support")
        self.app = make_app(classifier)
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://test")
        self.release, self.batches, classify = threading.Event(), [], classifier.classify

        def held(examples, **named):
            self.batches.append(len(examples))
            assert self.release.wait(60)
            return classify(examples, **named)

        classifier.classify = held

    async def start(self, *requests):
        return [await self.queue(url, names) for url, *names in requests]

    async def queue(self, url, names):
        """Returns the task of a request, once that is waiting for the classifier or has been refused."""
        count = len(QUEUED)
        task = asyncio.create_task(self.client.post(url, files=uploads(*names)))
        await until(lambda: len(QUEUED) > count or task.done())
        return task

    async def together(self, *requests):
        tasks = await self.start(*requests)
        self.release.set()
        return await asyncio.gather(*tasks)


def labels(response):
    return "".join(answer["label"] for answer in response.json()["predictions"])


def stall(port):
    """Returns a connection whose upload the server has begun to take in, and that sends no more."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=100)
    headers = (
        "Host: test",
        "Content-Length: 999",
        "Content-Type: multipart/form-data; boundary=x",
        "Expect: 100-continue",
    )
    connection.sendall("\r\n".join(["POST /predict HTTP/1.1", *headers, "\r\n"]).encode())
    assert b"100 Continue" in connection.recv(999)
    connection.sendall(b"--x\r\n")
    return connection


def is_hung_up_on(connection):
    try:
        return connection.recv(999) == b""
    except ConnectionError:
        return True


def test_a_real_server_gives_what_predict_prints_and_stops_beside_a_stalled_upload(fslfast, monkeypatch):
    assert fslfast("fit support --backbone pixels --unknown 0.2 --out shop.fsl")[0] == 0
    with start("-m", "fsl_cli", "serve", "shop.fsl", "--port", "0", cwd=".") as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", next(x for x in server.stderr if "Serving" in x))[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                answered = client.post("/predict?top=2", files=uploads(*NAMES)).json()
                health = client.get("/health").json()
                assert health["classes"] == list("abc")
                assert health["sha256"] == hashlib.sha256(Path("shop.fsl").read_bytes()).hexdigest()
                assert client.post("/predict", files=uploads("a3.png") * 1001).status_code == 413
                assert "/predict" in client.get("/openapi.json").json()["paths"] and client.get("/docs").is_success
                stalled = stall(httpx.URL(url).port)
        finally:
            server.send_signal(signal.SIGTERM)
        with stalled:
            assert is_hung_up_on(stalled)  # and not told, a minute later, that the upload was too slow
        assert "Traceback" not in server.stderr.read()
    monkeypatch.chdir("new")
    printed = json.loads(fslfast(f"predict {' '.join(NAMES)} --classifier ../shop.fsl --top 2 --json")[1])
    assert answered.keys() == printed.keys()
    for ours, theirs in zip(answered["predictions"], printed["predictions"], strict=True):
        assert (ours["path"], ours["label"], len(ours["top"])) == (theirs["path"], theirs["label"], 2)
        assert ours["probability"] == pytest.approx(theirs["probability"], abs=1e-5)


def test_waiting_requests_share_a_batch_and_each_gets_its_own_answers():
    service = Held()
    requests = [("/predict", "a3.png"), ("/predict", "c3.png", "b3.png"), ("/predict?top=1", "c3.png")]
    responses = asyncio.run(service.together(*requests, ("/predict", "b3.png")))
    assert list(map(labels, responses)) == ["a", "cb", "c", "b"] and service.batches == [1, 3, 1]
    assert [len(x.json()["predictions"][0]["top"]) for x in responses] == [3, 3, 1, 3]


def test_a_transductive_head_never_mixes_callers():
    service = Held(method="bdcspn")
    asyncio.run(service.together(*[("/predict", *NAMES)] * 3))
    assert service.batches == [3, 3, 3]


def test_a_broken_image_is_named_and_fails_only_its_own_request():
    requests = [("/predict", "a3.png"), ("/predict", "b3.png"), ("/predict", "c3.png", "bröken.png")]
    *good, bad = asyncio.run(Held().together(*requests))
    assert list(map(labels, good)) == ["a", "b"] and bad.status_code == 422
    assert bad.json()["detail"] == "bröken.png is not a whole image. Replace or remove it."


def noting_decodes(monkeypatch):
    """Returns the list that gets the name of each file that an encoder has decoded."""
    names, decode = [], Encoder.decode

    def noted(encoder, file, content):
        decoded = decode(encoder, file, content)
        if decoded is not getattr(file, "decoded", None):
            names.append(file.path)
        return decoded

    monkeypatch.setattr(Encoder, "decode", noted)
    return names


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("method", ["proto", "patches"])
def test_on_a_gpu_waiting_requests_are_decoded_once_while_it_is_busy(method, quick_gpu, monkeypatch):
    decoded = noting_decodes(monkeypatch)
    service = Held("cuda", method=method)
    decoded.clear()

    async def responses():
        tasks = await service.start(("/predict", "a3.png"))
        await until(lambda: service.batches)
        tasks += await service.start(("/predict", "c3.png", "b3.png"), ("/predict", "bröken.png"))
        await until(lambda: len(decoded) == 3)
        service.release.set()
        return await asyncio.gather(*tasks)

    *good, bad = asyncio.run(responses())
    assert list(map(labels, good)) == ["a", "cb"] and sorted(decoded) == NAMES
    assert (bad.status_code, bad.json()["detail"]) == (422, "bröken.png is not a whole image. Replace or remove it.")


def test_on_a_gpu_only_two_batches_of_pixels_are_held(quick_gpu, monkeypatch):
    monkeypatch.setattr(batching, "MAX_IMAGES", 3)
    decoded = noting_decodes(monkeypatch)
    service = Held("cuda")
    decoded.clear()

    async def responses():
        tasks = [asyncio.create_task(service.client.post("/predict", files=uploads(*NAMES))) for _ in range(5)]
        await until(lambda: len(decoded) >= 6)
        await asyncio.sleep(0.2)  # in which any further one would be decoded
        held = len(decoded)
        service.release.set()
        return held, list(map(labels, await asyncio.gather(*tasks)))

    assert asyncio.run(responses()) == (6, ["abc"] * 5)


def test_a_full_gpu_is_a_refusal_from_which_the_service_recovers(quick_gpu):
    service = Held("cuda")

    async def responses():
        with memory.limited(100):
            refused = await service.together(("/predict", *NAMES))
        return *refused, *await service.together(("/predict", *NAMES))

    refused, answered = asyncio.run(responses())
    assert refused.status_code == 503 and "even with one image at a time" in refused.json()["detail"]
    assert labels(answered) == "abc"


def test_a_full_queue_refuses_at_once_and_recovers(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUESTS", 2)

    async def statuses(service):
        tasks = await service.start(*[("/predict", "a3.png")] * 2)
        early = [await service.client.post("/predict", files=uploads("a3.png")), await service.client.get("/health")]
        service.release.set()
        later = await asyncio.gather(*tasks)
        return [x.status_code for x in (*early, *later, *await service.together(("/predict", "a3.png")))]

    assert asyncio.run(statuses(Held())) == [503, 200, 200, 200, 200]


def test_what_is_too_large_too_slow_or_no_upload_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 500_000)
    header = b'--x\r\nContent-Disposition: form-data; name="images"; filename="a.png"\r\n\r\n'
    multipart = {"content-type": "multipart/form-data; boundary=x"}

    async def chunks(size, pause):
        yield header + bytes(size)
        await asyncio.sleep(pause)

    async def statuses(post):
        responses = [
            await post("/predict", files=[("images", ("a.png", bytes(500_001)))]),
            await post("/predict", content=chunks(500_001, 0), headers=multipart),
            await post("/predict", files=uploads("a3.png") * 65),
            await post("/predict", data={"images": "new/a3.png"}),
            await post("/predict?top=0", files=uploads("a3.png")),
        ]
        monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.01)
        return [x.status_code for x in (*responses, await post("/predict", content=chunks(1, 60), headers=multipart))]

    assert asyncio.run(statuses(Held().client.post)) == [413, 413, 413, 422, 422, 408]


def test_what_cannot_be_served_is_said_at_the_start(fslfast):
    FewShotClassifier(device="cpu").fit(*clusters(3, 3)).save("rows.fsl")
    assert "Nothing says which encoder" in fslfast("serve rows.fsl --port 0")[2]
    assert fslfast("fit support --backbone pixels --out shop.fsl")[0] == 0
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = fslfast(f"serve shop.fsl --port {taken.getsockname()[1]}")
    assert code == 1 and "Give another --port" in err


def client_of(**settings):
    return TestClient(make_app(FewShotClassifier(**{"backbone": "pixels", "device": "cpu"} | settings).fit("support")))


@pytest.mark.parametrize(("count", "status"), [(64, 200), (65, 413), (1001, 413), (3000, 413)])
def test_any_number_of_images_past_the_limit_is_too_many(count, status):
    Image.new("L", (4, 4), 99).save("new/tiny.png")
    response = client_of().post("/predict", files=uploads("tiny.png") * count)
    assert response.status_code == status
    assert status == 200 or response.json()["detail"].startswith("A request may have 64 images.")


def write_huge_tiff(path):
    side, tile = 10_980, np.zeros((1024, 1024), np.uint16)
    tiles = (tile for _ in range(11 * 11))
    tifffile.imwrite(path, tiles, shape=(side, side), dtype=tile.dtype, tile=tile.shape, compression="zlib")


def write_huge_png(path):
    Image.new("P", (16_000, 4_000)).save(path, compress_level=1)  # each pixel becomes a colour


@pytest.mark.parametrize(("name", "write"), [("huge.tif", write_huge_tiff), ("huge.png", write_huge_png)])
def test_a_small_file_of_a_huge_image_is_refused_undecoded_while_the_classifier_is_busy(name, write, monkeypatch):
    write(Path("new", name))
    Image.open("new/b3.png").convert("RGB").save("new/b3.jpg", quality=95)
    assert Path("new", name).stat().st_size < 2_000_000
    service = Held()
    decoded = noting_decodes(monkeypatch)

    async def responses():
        tasks = await service.start(("/predict", "a3.png"), ("/predict", "c3.png", name), ("/predict", "b3.jpg"))
        assert [task.done() for task in tasks] == [False, True, False]
        service.release.set()
        return await asyncio.gather(*tasks)

    first, huge, last = asyncio.run(responses())
    assert (labels(first), huge.status_code, labels(last)) == ("a", 413, "b")
    assert huge.json()["detail"].startswith(f"{name} has over 220 MB once it is decoded")
    assert decoded == ["a3.png", "b3.jpg"]


def test_an_image_that_the_decoder_itself_finds_too_large_gets_the_same_status():
    Path("new/vast.pgm").write_bytes(b"P5 90000 90000 255 " + bytes(99))
    response = client_of().post("/predict", files=uploads("vast.pgm"))
    assert response.status_code == 413 and "vast.pgm" in response.json()["detail"]


def decoded_size(name):
    (size,) = limits.decoded_sizes([ImageFile.of_file(Path("new", name))])
    return size


def test_the_decoded_bytes_of_a_request_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECODED_REQUEST", 2 * decoded_size("a3.png"))
    client = client_of()
    decoded = noting_decodes(monkeypatch)
    refused = client.post("/predict", files=uploads(*NAMES))
    assert refused.status_code == 413 and "a request may have" in refused.json()["detail"] and not decoded
    assert labels(client.post("/predict", files=uploads(*NAMES[:2]))) == "ab"


def test_the_bytes_that_all_requests_decode_at_once_are_limited(monkeypatch):
    monkeypatch.setattr(batching, "MAX_DECODED_AT_ONCE", 2 * decoded_size("a3.png"))
    monkeypatch.setattr(batching, "decoding_threads", lambda device: 8)
    service = Held()
    service.release.set()
    started, may_end, decode = [], threading.Event(), Encoder.decode

    def slow(encoder, file, content):
        started.append(file.path)
        assert may_end.wait(60)
        return decode(encoder, file, content)

    monkeypatch.setattr(Encoder, "decode", slow)

    async def responses():
        tasks = [asyncio.create_task(service.client.post("/predict", files=uploads(*NAMES))) for _ in range(3)]
        await until(lambda: len(started) >= 2)
        await asyncio.sleep(0.2)  # in which any further one would start
        at_once = len(started)
        may_end.set()
        return at_once, list(map(labels, await asyncio.gather(*tasks)))

    assert asyncio.run(responses()) == (2, ["abc"] * 3)


@pytest.mark.parametrize("stage", ["measuring", "decoding", "classifying"])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (MemoryError, 503),
        (torch.OutOfMemoryError, 503),
        (lambda: RuntimeError("DefaultCPUAllocator: can't allocate memory"), 503),
        (lambda: OSError("/srv/secret is gone"), 500),
    ],
)
def test_a_failure_of_any_kind_is_its_own_requests_alone_and_holds_no_memory(stage, error, status, monkeypatch):
    service, arrays = Held(), []
    cursed = Path("new/c3.png").read_bytes()
    owner, name, is_cursed = {
        "measuring": (limits, "decoded_bytes", lambda content: content == cursed),
        "decoding": (Encoder, "decode", lambda encoder, file, content: content == cursed),
        "classifying": (service.classifier, "classify", lambda files: "c3.png" in [file.path for file in files]),
    }[stage]
    working = getattr(owner, name)

    def failing(*arguments, **named):
        if is_cursed(*arguments):
            pixels = np.zeros(9)
            arrays.append(weakref.ref(pixels))
            raise error()
        return working(*arguments, **named)

    monkeypatch.setattr(owner, name, failing)
    names = ["a3.png", "b3.png", "c3.png", "a3.png"]
    *before, bad, after = asyncio.run(service.together(*[("/predict", name) for name in names]))
    assert list(map(labels, (*before, after))) == ["a", "b", "a"]
    assert bad.status_code == status and "secret" not in bad.text
    assert arrays and all(array() is None for array in arrays)


def test_no_answer_goes_to_another_client_if_the_classifier_leaves_a_file_out():
    service = Held()
    classify = service.classifier.classify
    service.classifier.classify = lambda files, **named: classify([x for x in files if x.path != "b3.png"], **named)
    requests = [("/predict", "a3.png"), ("/predict", "b3.png", "a3.png"), ("/predict", "c3.png")]
    assert list(map(labels, asyncio.run(service.together(*requests)))) == ["a", "a", "c"]


def test_memory_is_given_back_after_a_large_request_once_no_other_is_left(monkeypatch):
    releases = []
    monkeypatch.setattr(releasing, "LARGE_BYTES", 2 * decoded_size("a3.png"))
    monkeypatch.setattr(releasing, "release_memory", lambda: releases.append(len(service.batches)))
    service = Held()

    async def requests():
        await service.together(("/predict", *NAMES), ("/predict", "a3.png"))
        await service.together(("/predict", "a3.png"))

    asyncio.run(requests())
    assert releases == [2]


def test_a_stopping_server_hangs_up_on_a_stalled_upload_and_finishes_a_slow_answer(monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.05)
    service = Held()
    server = stopping.Server(service.app)

    async def response(listener):
        port = listener.getsockname()[1]
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            answer = asyncio.create_task(client.post(f"http://127.0.0.1:{port}/predict", files=uploads(*NAMES)))
            await until(lambda: service.batches)
            with await asyncio.to_thread(stall, port) as stalled:
                server.should_exit = True
                assert await asyncio.to_thread(is_hung_up_on, stalled)
            await asyncio.sleep(4 * stopping.GRACE_SECONDS)
            assert not answer.done() and not serving.done()
            service.release.set()
            await asyncio.wait_for(serving, 60)
            return await answer

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert labels(asyncio.run(response(listener))) == "abc"


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", ["proto", "patches"])
def test_nothing_of_a_client_is_kept_and_no_answer_comes_from_the_cache(method, dinov2, monkeypatch):
    classifier = FewShotClassifier(backbone=dinov2[0], method=method, device="cpu").fit("support")
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    Image.open("new/a3.png").resize((800, 800)).convert("RGB").save("new/large.bmp")  # which is spooled to a file
    Path("new/known.png").write_bytes(Path("support/a/0.png").read_bytes())
    cached = files_under("cache/fslfast/embeddings")
    found, get_bytes = [], EmbeddingCache.get_bytes

    def noted(cache, key):
        found.append(get_bytes(cache, key))
        return found[-1]

    monkeypatch.setattr(EmbeddingCache, "get_bytes", noted)
    client = TestClient(make_app(classifier))
    assert client.post("/predict", files=uploads("large.bmp", "known.png", *NAMES)).status_code == 200
    assert client.post("/predict", files=uploads("large.bmp", "bröken.png")).status_code == 422
    assert cached and files_under("cache/fslfast/embeddings") == cached and not files_under("temporary")
    assert not any(found)
    classifier.add(["new/b3.png"], ["b"])  # the rest of the program still has its cache
    assert files_under("cache/fslfast/embeddings") != cached


def test_no_response_shows_the_encoders_folder(dinov2, tmp_path):
    classifier = FewShotClassifier(backbone=dinov2[0], device="cpu").fit("support")
    assert tmp_path.name in classifier.summary()["encoder"]
    client = TestClient(make_app(classifier))
    responses = [client.post("/predict", files=uploads(name)) for name in ("a3.png", "bröken.png")]
    responses += [client.get(route) for route in ("/", "/health", "/metrics", "/openapi.json")]

    def refusing(files, **named):
        raise InputError(f"{dinov2[0]} cannot take these.")

    classifier.classify = refusing
    responses.append(client.post("/predict", files=uploads("a3.png")))
    assert responses[-1].json()["detail"] == "hf:dinov2 cannot take these."
    assert [response.url for response in responses if tmp_path.name in response.text] == []
    assert client.get("/health").json()["encoder"].startswith("hf:dinov2, ")


@pytest.mark.parametrize(
    ("encoder", "folder"),
    [
        ("hf:facebook/dinov2-small, 224 px", None),
        ("timm:hf-hub:timm/resnet18.a1_in1k, 224 px", None),
        ("pixels, 28 px", None),
        ("/home/ann/my runs, old/proto, 28 px, values 0 to 4095", "/home/ann/my runs, old/"),
        ("hf:/srv/weights/dino/, 224 px", "/srv/weights/"),
        ("hf:../dino, 224 px", "../"),
        ("hf:support/dino, 224 px", "support/"),  # which is a folder here
        ("hf:C:\\Users\\Ann\\dino, 224 px", "C:\\Users\\Ann\\"),
    ],
)
def test_a_folder_is_told_from_the_owner_of_a_public_model(encoder, folder):
    assert local_folder(encoder) == folder
