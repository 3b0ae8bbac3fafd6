"""Decide whether the C++ kernel takes over a run."""

import torch
from torch import Tensor

from bnnkit.gradients.native.build import BuildError
from bnnkit.gradients.native.kernel import Kernel, knows_likelihood
from bnnkit.gradients.native.recognition import dense_stack
from bnnkit.model.network import Mode
from bnnkit.run.context import Run
from bnnkit.run.notes import note_uncompiled

_STEPS_THAT_REPAY = 2000  # over all chains
_MOST_WEIGHTS = 1_000_000  # Larger products outgrow the cache, and BLAS blocks them better.


def find_kernel(run: Run, position: Tensor, mode: Mode, steps: int) -> Kernel | None:
    """The kernel for a run of `steps` steps, if it can run this model and will repay its build."""
    bnn = run.bnn
    is_wanted = run.compile is True or (
        run.compile == "auto" and steps * len(position) >= _STEPS_THAT_REPAY
    )
    is_suited = (bnn.device.type, bnn.dtype, run.precision) == ("cpu", torch.float32, "fp32")
    if not (is_wanted and is_suited and knows_likelihood(bnn) and run.layout.size <= _MOST_WEIGHTS):
        return None
    x = next(run.batches.in_order()).x
    if not isinstance(x, Tensor):
        return None
    stack = dense_stack(bnn.network, bnn.net_weights(), x, mode)
    shortest = x[: run.num_rows // run.batches.per_epoch]  # A net may branch on the batch's size.
    if stack is None or stack != dense_stack(bnn.network, bnn.net_weights(), shortest, mode):
        return None
    try:
        kernel = Kernel(bnn, stack, position, run.workers if run.threads > 1 else None)
    except BuildError as error:
        note_uncompiled(str(error))
        return None
    torch.set_num_threads(1)  # until the run ends: torch's idle threads would spin on our cores
    return kernel
