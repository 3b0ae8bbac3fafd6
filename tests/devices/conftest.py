import warnings

import pytest
import torch

from tests.devices import simulator

CUDA = pytest.param(
    "cuda",
    marks=[
        pytest.mark.cuda,
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS"),  # torch's first backward
    ],
)


@pytest.fixture(params=["cpu", CUDA])
def real_device(request):
    """For runs that are too long to simulate."""
    return request.param


@pytest.fixture(params=["simulated", CUDA])
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with simulator.simulated_device() as request.node.waits:
            yield simulator.DEVICE


@pytest.fixture
def waits(device, request):
    """A function that tells how often the host has waited for the device so far."""
    if device == simulator.DEVICE:
        yield lambda: len(request.node.waits)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        yield lambda: len(caught)
        torch.cuda.set_sync_debug_mode("default")
