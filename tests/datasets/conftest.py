import os
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pooch
import pytest

from bnnkit.datasets import cifar, idx, tables

REAL_ROOT = os.environ.get("BNNKIT_DATA")


@pytest.fixture
def real():
    """Loads a real data set from BNNKIT_DATA, or skips the test."""

    def load(dataset, **options):
        if not REAL_ROOT:
            pytest.skip("BNNKIT_DATA is not set")
        try:
            return dataset(REAL_ROOT, **options)
        except FileNotFoundError:
            pytest.skip(f"BNNKIT_DATA does not hold {dataset.__name__}")

    return load


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", folder
        http.shutdown()


@pytest.fixture(autouse=True)
def published(server, tmp_path, monkeypatch) -> Path:
    """An empty folder that stands in for every set's address, so no test can reach the real one."""
    url, folder = server
    (folder / tmp_path.name).mkdir()
    sources = [(idx, "MNIST"), (idx, "FASHION_MNIST"), (cifar, "CIFAR10"), (tables, "WINE")]
    for module, name in sources:
        local = replace(getattr(module, name), url=f"{url}/{tmp_path.name}")
        monkeypatch.setattr(module, name, local)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("BNNKIT_DATA", raising=False)
    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path / "cache" / project)
    return folder / tmp_path.name
