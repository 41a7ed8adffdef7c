import io
import os
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from PIL import Image

from fsl_fast._utils.errors import DataUnavailableError, InputError
from fsl_fast.datasets import omniglot
from fsl_fast.datasets.sources import load_data
from fsl_fast.io import download

REAL = Path(__file__).parents[3] / "shared" / "data"
PARTS = {
    "images_background": ["Armenian/character01", "Gurmukhi/character41", "Gurmukhi/character42"],
    "images_evaluation": ["Angelic/character01", "ULOG/character01"],
}


def drawing(width):
    """Black ink in the top left corner of a white page."""
    image, file = Image.new("1", (105, 105), 1), io.BytesIO()
    image.paste(0, (0, 0, width, 50))
    image.save(file, "PNG")
    return file.getvalue()


def archive(part, *, prefix=None, width=20, drawings=20):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        for character in PARTS[part]:
            for number in reversed(range(drawings)):
                folder = f"{part + '/' if prefix is None else prefix}{character}"
                zipped.writestr(f"{folder}/0001_{number:02d}.png", drawing(width + number))
                zipped.writestr(f"__MACOSX/{folder}/._0001_{number:02d}.png", b"resource fork")
    return file.getvalue()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path, monkeypatch, few_glyphs):
    """An empty FSLFAST_DATA, with an Omniglot of five characters expected."""
    monkeypatch.setattr(omniglot, "CHARACTERS", {part: len(names) for part, names in PARTS.items()})
    monkeypatch.setenv("FSLFAST_DATA", str(tmp_path / "data"))
    (tmp_path / "data" / "omniglot").mkdir(parents=True)
    return tmp_path / "data"


@pytest.fixture
def zips(root):
    for part in PARTS:
        (root / "omniglot" / f"{part}.zip").write_bytes(archive(part))
    return root / "omniglot"


@pytest.fixture
def server(root, monkeypatch):
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if server.fault == "silence":
                finished.wait()
                return
            whole = archive(Path(self.path).stem, drawings=19 if server.fault == "other content" else 20)
            body = {"page": b"<html>Sign in</html>", "cut": whole[:999], "cut unannounced": whole[:999]}
            self.send_response(404 if server.fault == "missing" else 200)
            if server.fault == "cut":
                self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            self.wfile.write(body.get(server.fault, whole))

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.fault = [], None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(omniglot, "URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FSLFAST_OFFLINE")
    yield server
    finished.set()
    server.shutdown()
    server.server_close()


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_drawings_are_resized_smoothly_with_ink_as_one(zips):
    data = load_data("Omniglot")
    image = data.images.images[0, 0]
    assert (data.name, data.images.shape, data.images.counts) == ("omniglot", (1, 28, 28), [20] * 5)
    assert image[0, 0] == 255 and image[-1, -1] == 0 and 0 < image[0, 5] < 255
    assert load_data("omniglot", 16).images.shape == (1, 16, 16)
    assert files_in(zips) == ["images_background.zip", "images_evaluation.zip"]


def test_splits_and_rotations(zips):
    data = load_data("omniglot")
    assert data.split("train", rotations=False).names == ["Angelic/character01", "Gurmukhi/character41"]
    assert data.split("test", rotations=False).names == ["Gurmukhi/character42", "ULOG/character01"]
    assert len(data.split("trainval").names) == 12
    turned = data.split("val")
    assert turned.names == [f"Armenian/character01/rot{degrees}" for degrees in ("000", "090", "180", "270")]
    assert torch.equal(turned.images[20:40], turned.images[:20].rot90(1, (2, 3)))


@pytest.mark.parametrize("layout", ["omniglot", "omniglot-py", "omniglot/omniglot-py", ".", "re-zipped"])
def test_every_layout_gives_the_same_images(root, zips, layout):
    expected = load_data("omniglot").images
    shutil.rmtree(zips)
    for part in PARTS:
        if layout == "re-zipped":
            (root / f"{part}.zip").write_bytes(archive(part, prefix=""))
        else:
            zipfile.ZipFile(io.BytesIO(archive(part))).extractall(root / layout)
    found = load_data("omniglot").images
    assert found.names == expected.names and torch.equal(found.images, expected.images)


def test_it_is_decoded_once(zips, monkeypatch):
    first = load_data("omniglot").images
    monkeypatch.setattr(omniglot, "_decode", lambda *arguments: pytest.fail("decoded again"))
    second = load_data("omniglot").images
    assert torch.equal(first.images, second.images) and (first.names, first.counts) == (second.names, second.counts)


def test_a_changed_zip_is_noticed(zips):
    before = load_data("omniglot").images.images
    (zips / "images_background.zip").write_bytes(archive("images_background", width=60))
    assert load_data("omniglot").images.images.sum() > before.sum()


def test_a_changed_drawing_in_a_folder_is_noticed(root):
    for part in PARTS:
        zipfile.ZipFile(io.BytesIO(archive(part))).extractall(root / "omniglot")
    before = load_data("omniglot").images.images
    file = root / "omniglot/images_evaluation/Angelic/character01/0001_00.png"
    file.write_bytes(drawing(90))
    os.utime(file, (1, 1))
    assert (load_data("omniglot").images.images != before).flatten(1).any(1).nonzero().tolist() == [[0]]


def test_a_damaged_cache_is_rebuilt(zips, cache):
    before = load_data("omniglot").images.images.clone()
    (file,) = cache.rglob("*.bin")
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    assert torch.equal(load_data("omniglot").images.images, before)
    assert file.stat().st_size == len(whole)


def test_a_cache_that_cannot_be_written_only_warns(zips, cache):
    cache.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="cannot be cached"):
        assert len(load_data("omniglot").images.names) == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "images_background.zip is not a whole zip archive"),
        (archive("images_background", drawings=19), "holds 57 drawings of 3 characters"),
    ],
    ids=["page", "incomplete"],
)
def test_a_wrong_local_file_is_named_and_not_covered_up(zips, content, message):
    (zips / "images_background.zip").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_data()


def test_a_broken_drawing_is_named(root):
    for part in PARTS:
        zipfile.ZipFile(io.BytesIO(archive(part))).extractall(root / "omniglot")
    (root / "omniglot/images_evaluation/ULOG/character01/0001_07.png").write_bytes(drawing(20)[:50])
    with pytest.raises(InputError, match=r"ULOG/character01/0001_07\.png in .* is not a whole image"):
        load_data("omniglot")


def test_it_is_downloaded_once_and_into_the_cache(server, root, cache):
    for _ in range(2):
        assert load_data().name == "omniglot"
    assert server.requests == ["/images_background.zip", "/images_evaluation.zip"]
    assert files_in(root) == []
    (decoded,) = files_in(cache / "fslfast/decoded")
    assert files_in(cache) == sorted(["images_background.zip", "images_evaluation.zip", decoded])


@pytest.mark.parametrize("fault", ["page", "cut", "cut unannounced", "other content", "missing", "silence"])
def test_a_bad_download_is_never_kept(server, root, cache, monkeypatch, fault):
    server.fault = fault
    if fault == "silence":
        monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(DataUnavailableError, match="the download") as refusal:
        load_data("omniglot")
    assert f"put them in {root / 'omniglot'}" in str(refusal.value)
    assert files_in(cache) == []


def test_offline_asks_nobody_and_only_the_default_falls_back(server, monkeypatch):
    monkeypatch.setenv("FSLFAST_OFFLINE", "1")
    with pytest.raises(DataUnavailableError, match="FSLFAST_OFFLINE"):
        load_data("omniglot")
    with pytest.warns(UserWarning, match="generated 'glyphs'"):
        data = load_data()
    assert data.name == "glyphs" and "FSLFAST_OFFLINE" in data.fallback_reason
    assert server.requests == []


@pytest.mark.skipif(not (REAL / "omniglot").exists(), reason="needs Omniglot and its split lists beside the checkout")
def test_the_real_data_has_the_published_split(monkeypatch):
    monkeypatch.setenv("FSLFAST_DATA", str(REAL))
    data = load_data("omniglot")
    assert data.images.images.shape == (32_460, 1, 28, 28)
    for split, characters in {"train": 1028, "val": 172, "test": 423}.items():
        listed = (REAL / "omniglot" / "vinyals" / f"{split}.txt").read_text().split()
        assert sorted(data.split(split).names) == sorted(listed) and len(listed) == 4 * characters
