import json
from pathlib import Path

from tests.library.parts import write_classes


def test_the_caches_are_shown_and_cleared(fslfast, monkeypatch):
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "500MB")
    assert "0 bytes of 500.0 MB used" in fslfast("cache")[1] and not Path("cache").exists()
    write_classes(Path("photos"), 10, 3)
    assert not fslfast("train proto --data photos --episodes 1 --out run")[0]
    assert not fslfast("embed photos --model run --out rows.npz")[0]
    (download := Path("cache/fslfast/downloads/omniglot/a.zip")).parent.mkdir(parents=True)
    download.write_bytes(bytes(1500))
    shown, text = json.loads(fslfast("cache --json")[1]), fslfast("cache")[1]
    for name in ("embeddings", "decoded"):
        part = shown["parts"][name]
        assert part["size"] == sum(path.stat().st_size for path in Path(part["folder"]).iterdir()) > 0
        assert part["folder"] in text
    assert shown["limit"] == 500_000_000 and shown["parts"]["downloads"]["size"] == 1500 and "1.5 kB" in text
    cleared = json.loads(fslfast("cache --clear --json")[1])
    assert (cleared["freed"], cleared["size"]) == (shown["size"], 0) and download.exists()
    assert fslfast("cache --clear")[1] == "Freed 0 bytes.\n"


def test_off_and_a_bad_limit(fslfast, monkeypatch):
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    assert "Caching is off" in fslfast("cache")[1]
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "lots")
    status, out, err = fslfast("cache")
    assert status and not out and "FSLFAST_CACHE_LIMIT must be a size" in err
