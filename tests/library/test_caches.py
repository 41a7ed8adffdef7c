"""The size limit of the caches, and clearing them."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from fsl_fast._utils.errors import InputError
from fsl_fast.datasets import cache
from fsl_fast.store.caches import cache_limit, cache_usage, clear_caches
from fsl_fast.store.embedding_cache import EmbeddingCache

pytestmark = pytest.mark.filterwarnings("error")
SHAPE = (100, 1, 25, 40)  # 100 kB
ENCODER, OTHER = "a" * 64, "b" * 64


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FSLFAST_CACHE_LIMIT", raising=False)
    return tmp_path / "fslfast"


@pytest.fixture
def limit(monkeypatch):
    return lambda text: monkeypatch.setenv("FSLFAST_CACHE_LIMIT", text)


def on_disk(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def later():
    time.sleep(0.02)  # than a tick of the file system's clock


def images(name, shape=SHAPE):
    """The data set, and whether it came from the cache."""
    later()
    batches = iter([np.full(shape, ord(name), np.uint8)])
    return cache.cached_images(name, "0" * 64, shape, batches), next(batches, None) is not None


def small_sets():
    """What had to be computed, of a data set with metadata and of metadata alone."""
    later()
    computed = []
    cache.cached("omniglot 28", "0" * 64, lambda: computed.append("drawings") or (np.zeros(SHAPE, np.uint8), ["a"]))
    cache.cached("faults", "0" * 64, lambda: computed.append("faults") or (np.empty(0, np.uint8), [None]))
    return computed


def put(store, numbers):
    store.put([b"%d" % number for number in numbers], torch.tensor(numbers).float()[:, None].repeat(1, 384))


def embed(key, numbers):
    later()
    with closing(EmbeddingCache(key)) as store:
        put(store, numbers)


def found(key, numbers):
    later()
    with closing(EmbeddingCache(key)) as store:
        rows = {number: row for number in numbers if (row := store.get(b"%d" % number)) is not None}
    assert all(row.tolist() == [number] * 384 for number, row in rows.items())
    return list(rows)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("", 20e9),
        ("0", 0),
        ("0GB", 0),
        ("500MB", 5e8),
        (" 1.5 gb ", 1.5e9),
        ("2G", 2e9),
        ("1GiB", 2**30),
        ("1TB", 1e12),
    ],
)
def test_the_limit_is_read(text, size, limit):
    limit(text)
    assert cache_limit() == size


@pytest.mark.parametrize("text", ["lots", "-1GB", "500", "1,5GB", "GB"])
@pytest.mark.parametrize("use", [lambda: images("a"), small_sets, lambda: EmbeddingCache(ENCODER)])
def test_a_bad_limit_is_named(text, use, limit):
    limit(text)
    with pytest.raises(InputError, match=f"FSLFAST_CACHE_LIMIT must be .* not '{text}'"):
        use()


def test_zero_neither_writes_nor_reads_nor_deletes(root, limit):
    def use():
        hits = found(ENCODER, [1]), images("a")[1], small_sets()
        embed(ENCODER, [1])
        return hits

    limit("0")
    assert use() == ([], False, ["drawings", "faults"]) and not root.exists()
    limit("")
    use()
    limit("0")
    assert use() == ([], False, ["drawings", "faults"])
    limit("")
    assert use() == ([1], True, [])


@pytest.mark.parametrize("oldest", ["images", "drawings", "embeddings"])
def test_what_was_used_least_recently_goes_first(oldest, root, limit):
    are_cached = {
        "images": lambda: images("a")[1],
        "drawings": lambda: not small_sets(),
        "embeddings": lambda: len(found(ENCODER, range(40))) == 40,
    }
    images("a"), small_sets(), embed(ENCODER, range(40))
    for name in sorted(are_cached, key=lambda name: name != oldest):
        assert are_cached[name]()
    limit("350kB")
    images("b")
    assert on_disk(root) <= 350_000
    limit("")
    assert [name for name, is_cached in are_cached.items() if not is_cached()] == [oldest]


def test_one_database_keeps_the_limit_while_it_is_written(root, limit):
    limit("300kB")
    with closing(EmbeddingCache(ENCODER)) as store:
        for start in range(0, 1000, 20):
            put(store, range(start, start + 20))
            assert on_disk(root) <= 300_000
            assert store.get(b"0") is not None
    kept = found(ENCODER, range(1000))
    assert len(kept) > 100 and kept == [0, *range(1001 - len(kept), 1000)]


def test_a_lowered_limit_shrinks_the_files_at_the_next_use(root, limit):
    embed(OTHER, range(500)), embed(ENCODER, range(500))
    limit("200kB")
    assert found(ENCODER, [3]) == [3] and 150_000 < on_disk(root) <= 200_000
    assert found(ENCODER, [3, 4, 499]) == [3, 499]


def test_shrinking_a_database_is_no_use_of_it(limit):
    embed(ENCODER, range(200))
    limit("500kB")
    assert [images(name)[1] for name in "abcabc"] == [False] * 3 + [True] * 3
    limit("")
    assert 199 in found(ENCODER, range(200))


def test_a_database_of_the_first_release_is_evicted(root, limit):
    (root / "embeddings").mkdir(parents=True)
    with closing(sqlite3.connect(old := root / "embeddings" / f"{ENCODER[:32]}-v1.sqlite")) as database, database:
        database.execute("CREATE TABLE rows (key BLOB PRIMARY KEY, row BLOB, crc INT)")
        database.execute("INSERT INTO rows VALUES ('', zeroblob(200000), 0)")
    limit("210kB")
    embed(ENCODER, [1])
    assert found(ENCODER, [1]) == [1] and not old.exists()


def test_a_data_set_over_the_limit_pushes_nothing_out(root, limit, monkeypatch):
    limit("150kB")
    images("a")
    assert images("b", (200, 1, 25, 40))[0].unique().tolist() == [ord("b")]
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", 0)
    with pytest.raises(InputError, match=r"take 200\.0 kB.*limit is 150\.0 kB.*FSLFAST_CACHE_LIMIT"):
        images("b", (200, 1, 25, 40))
    assert images("a")[1] and on_disk(root) <= 150_000
    limit("50kB")
    small_sets()
    assert on_disk(root) <= 50_000


def test_room_is_made_before_a_data_set_is_written(root, limit, monkeypatch):
    def batches():
        assert on_disk(root) < 50_000
        yield np.zeros(SHAPE, np.uint8)

    limit("150kB")
    images("a")
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", 0)
    cache.cached_images("b", "0" * 64, SHAPE, batches())


def test_a_data_set_stays_while_it_streams(root, limit, monkeypatch):
    monkeypatch.setattr(cache, "MAX_IN_MEMORY", 0)
    streamed, _ = images("a")
    limit("150kB")
    embed(ENCODER, range(100))
    assert on_disk(root) <= 150_000
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "fsl_cli", "cache", "--clear"], check=True, env=environment)
    assert [path.suffix for path in root.glob("*/*")] == [".bin"] and streamed.stored.unique().tolist() == [ord("a")]
    del streamed
    assert clear_caches() > 100_000 and on_disk(root) == 0


@pytest.mark.skipif(os.name != "posix", reason="an open database cannot be deleted")
def test_a_job_goes_on_caching_after_a_clear():
    with closing(EmbeddingCache(ENCODER)) as store:
        put(store, [1])
        assert clear_caches() > 0
        put(store, [2])
    assert found(ENCODER, [1, 2]) == [2]


def test_clearing_deletes_only_what_the_caches_wrote(root):
    images("a"), small_sets(), embed(ENCODER, [1])
    for name, age in (("killed", 3600), ("running", 0)):
        (partial := root / f"decoded/.{name}.fslfast-partial/content").parent.mkdir()
        partial.write_bytes(b"half")
        os.utime(partial, (time.time() - age,) * 2)
    others = ["decoded/model-v1.safetensors", "embeddings/mine.sqlite", "downloads/omniglot/a.zip", "native/a.so"]
    for name in others:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"mine")
    before = on_disk(root)
    assert cache_usage()["size"] == before - 4 * len(others)
    assert clear_caches() == before - on_disk(root)
    assert {path for path in root.rglob("*") if path.is_file()} == {partial, *(root / name for name in others)}
    assert not (root / "decoded/.killed.fslfast-partial").exists()


def test_changed_metadata_is_noticed(root):
    small_sets()
    for path in root.glob("decoded/*"):
        path.write_bytes(path.read_bytes().replace(b'["a"]', b'["b"]'))
    assert small_sets() == ["drawings"]


def test_decoded_files_of_earlier_releases_are_cleared(root):
    (root / "decoded").mkdir(parents=True)
    for name in ("omniglot-28px-v1.safetensors", f"{'a' * 16}-{'0' * 16}-v1.npy"):
        (root / "decoded" / name).write_bytes(b"old")
    assert clear_caches() == 6 and on_disk(root) == 0
