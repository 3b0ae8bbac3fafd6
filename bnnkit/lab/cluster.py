"""Cells on a Dask cluster. Imported only for a sweep that is given a `Client`."""

from collections.abc import Generator
from typing import Any

import distributed

from bnnkit.lab.worker import Answer, PackedJob, forget, work


class _Supply(distributed.WorkerPlugin):
    """The scheduler hands it once to each worker, also to those that start later.

    Scattered data would need a worker from the start, and be lost with the last one that held it.
    """

    def __init__(self, packed: PackedJob) -> None:
        self.name, self.content = packed.token, packed.content

    def teardown(self, worker: Any) -> None:
        forget(self.name)


def on_cluster(
    client: distributed.Client, packed: PackedJob, count: int
) -> Generator[tuple[int, Answer], None, None]:
    client.register_plugin(_Supply(packed))
    indices: dict[Any, int] = {}
    try:
        for index in range(count):
            key = f"bnnkit_cell-{packed.token}-{index}"
            indices[client.submit(_work, packed.token, index, key=key, priority=-index)] = index
        for future in distributed.as_completed(indices, loop=client.loop):
            yield indices[future], future.result()
            future.release()  # Or Dask would compute it again if its worker died.
    finally:
        if client.status == "running":
            client.cancel(list(indices))
            client.unregister_worker_plugin(packed.token)


def _work(token: str, index: int) -> Answer:
    supply: Any = distributed.get_worker().plugins[token]
    return work(token, index, supply.content)
