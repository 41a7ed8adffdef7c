import asyncio
import json
import re
import signal
import socket
import threading
from pathlib import Path

import httpx
import pytest

from fsl_fast import FewShotClassifier
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.web import batching, limits
from fsl_fast.web.service import make_app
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


class Held:
    """A service whose first request stays in the classifier until `release` is set."""

    def __init__(self, device="cpu", **settings):
        classifier = FewShotClassifier(backbone="pixels", device=device, **settings).fit("support")
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(make_app(classifier)), base_url="http://test")
        self.release, self.batches, classify = threading.Event(), [], classifier.classify

        def held(examples, **named):
            self.batches.append(len(examples))
            assert self.release.wait(60)
            return classify(examples, **named)

        classifier.classify = held

    async def start(self, *requests):
        tasks = []
        for url, *names in requests:
            tasks.append(asyncio.create_task(self.client.post(url, files=uploads(*names))))
            for _ in range(200):  # an upload in memory needs only turns of the loop
                await asyncio.sleep(0)
        return tasks

    async def together(self, *requests):
        tasks = await self.start(*requests)
        self.release.set()
        return await asyncio.gather(*tasks)


def labels(response):
    return "".join(answer["label"] for answer in response.json()["predictions"])


def test_a_real_server_gives_what_predict_prints(fslfast, monkeypatch):
    assert fslfast("fit support --backbone pixels --unknown 0.2 --out shop.fsl")[0] == 0
    with start("-m", "fsl_cli", "serve", "shop.fsl", "--port", "0", cwd=".") as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", next(x for x in server.stderr if "Serving" in x))[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                answered = client.post("/predict?top=2", files=uploads(*NAMES)).json()
                assert client.get("/health").json()["classes"] == list("abc")
                assert "/predict" in client.get("/openapi.json").json()["paths"] and client.get("/docs").is_success
        finally:
            server.send_signal(signal.SIGTERM)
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
        tasks = await service.start(*[("/predict", *NAMES)] * 5)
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
