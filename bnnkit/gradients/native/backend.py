"""Decide whether the C++ kernel takes over a run."""

import torch
from torch import Tensor

from bnnkit.gradients.declining import DeclinedError
from bnnkit.gradients.native.build import has_compiler, noting_build_errors
from bnnkit.gradients.native.kernel import Kernel, knows_likelihood
from bnnkit.gradients.native.recognition import Dense, dense_layers
from bnnkit.model.network import Mode
from bnnkit.run.context import Run

_STEPS_THAT_REPAY = 2000  # over all chains
_MOST_WEIGHTS = 1_000_000  # Larger products outgrow the cache, and BLAS blocks them better.

# Multiplications that one core does while a GPU runs the shortest step: estimates, of 0.3 and 1 ms.
# The samplers for full batches launch several times as many kernels.
_WORK_OF_LAUNCHES, _WORK_OF_FULL_BATCH_LAUNCHES = 5e6, 2e7


def native_kernel(run: Run, position: Tensor, mode: Mode, steps: int) -> Kernel:
    """The kernel for a run of `steps` steps, if it can run this model and will repay its build."""
    bnn = run.bnn
    check_repays(run, position, steps)
    if (bnn.device.type, bnn.dtype, run.precision) != ("cpu", torch.float32, "fp32"):
        raise DeclinedError("the kernel works in float32 on the CPU")
    if run.chain_states is not None or bnn.network.template.generators:
        raise DeclinedError("the net changes as it runs")
    if not knows_likelihood(bnn):
        raise DeclinedError("the kernel lacks this likelihood")
    if run.layout.size > _MOST_WEIGHTS or (layers := dense_layers(run, mode)) is None:
        raise DeclinedError(f"the net is no stack of dense layers up to {_MOST_WEIGHTS:,} weights")
    return built_kernel(run, layers, position)


def outruns_gpu(chains: int, run: Run, mode: Mode) -> bool:
    """Whether the kernel would end a step of this CPU run before a GPU had launched its own."""
    if not (run.precision == "fp32" and knows_likelihood(run.bnn) and has_compiler()):
        return False
    if (layers := dense_layers(run, mode)) is None:
        return False
    is_linear = len(layers) == 1  # The sampler then takes all rows, and float64 in the kernel too.
    if run.bnn.dtype != torch.float32 and not is_linear:
        return False
    rows = run.num_rows if is_linear and mode == "sample" else run.batches.batch_size
    work = -(-chains // run.threads) * rows * run.layout.size
    return work <= (_WORK_OF_FULL_BATCH_LAUNCHES if rows == run.num_rows else _WORK_OF_LAUNCHES)


def check_repays(run: Run, position: Tensor, steps: int) -> None:
    is_long = steps * len(position) >= _STEPS_THAT_REPAY
    if not (is_long if run.compile == "auto" else run.compile):
        raise DeclinedError("the run is short, or has compile=False")


def built_kernel(run: Run, layers: list[Dense], position: Tensor) -> Kernel:
    with noting_build_errors([] if position.is_meta else run.slow_path):
        kernel = Kernel(
            run.bnn,
            layers,
            position,
            run.batches.rows.weighted,
            run.workers if run.threads > 1 else None,
        )
    run.keep_to_one_thread()  # torch's idle threads would spin on our cores
    return kernel
