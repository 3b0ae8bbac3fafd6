import pytest

from bnnkit.gradients.traced import rewrites


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(rewrites, "_LARGE", 1)
    monkeypatch.setattr("bnnkit.gradients.gradient._TINY_CONVOLUTIONS", 0)
