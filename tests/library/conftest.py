import pytest

from fsl_fast.datasets import glyphs


@pytest.fixture(autouse=True)
def no_outside_data(monkeypatch):
    monkeypatch.setenv("FSLFAST_OFFLINE", "1")
    monkeypatch.delenv("FSLFAST_DATA", raising=False)


@pytest.fixture
def few_glyphs(monkeypatch):
    monkeypatch.setattr(glyphs, "CLASSES", {"train": 12, "val": 2, "test": 3})
