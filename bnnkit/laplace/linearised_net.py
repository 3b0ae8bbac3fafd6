"""The linearised net under fixed draws, as the module inside a predictor."""

import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from bnnkit.data.inputs import Inputs, map_inputs
from bnnkit.model.bnn import BNN
from bnnkit.posterior.batched_nets import AnyNet
from bnnkit.posterior.over_draws import Draw, agree

Named = dict[str, Tensor]

_STEP = 2.0**-26  # The root of float64's precision balances rounding against curvature.
_forward_mode = threading.RLock()  # torch keeps one level of forward derivatives for all threads.


class LinearisedNet(AnyNet):
    """scale (f(x, w) + J(x, w) d), at the centre w and for each draw's deviation d.

    Forward derivatives give J d. They do not export, and some layers lack them. A difference
    quotient in float64 then stands in, which is exact to float32's precision.
    """

    def __init__(
        self,
        bnn: BNN,
        centre: Draw,
        deviations: Mapping[str, Tensor],
        scale: float,
        *,
        is_linear: bool,
    ) -> None:
        self.scale, self.is_linear, self.logits = scale, is_linear, bnn.likelihood.logits
        self.has_derivatives = self.has_differences = True
        weights = {name: centre.weights[name] for name in bnn.net_sites}
        super().__init__(bnn, deviations, weights | dict(centre.statistics or {}))

    def try_on(self, x: Inputs) -> None:
        if not self.is_linear:
            draw, exact = {name: t[0] for name, t in self.each().items()}, None
            # On first use, torch warns of its own call to torch.jit.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                exact = self._by_derivative(draw, self.shared(), x)
            self.has_derivatives, self.has_differences = exact is not None, False
            with suppress(RuntimeError):  # A net that casts to float32 loses the tiny step.
                near = self._by_difference(draw, self.shared(), x)
                self.has_differences = exact is None or agree(near, exact)
        super().try_on(x)

    def one(self, each: Named, shared: Named, x: Inputs) -> Tensor:
        if self.is_linear:
            outputs = self._logits({name: shared[name] + d for name, d in each.items()}, shared, x)
        elif self.has_derivatives and not torch.compiler.is_exporting():
            outputs = self._by_derivative(each, shared, x)
        elif self.has_differences:
            outputs = self._by_difference(each, shared, x)
        else:
            raise ValueError(
                "This net does not run in float64, which its linearisation needs here. Remove "
                'its casts to float32, or fit Laplace with subset="last_layer".'
            )
        return self.scale * outputs

    def _by_derivative(self, each: Named, shared: Named, x: Inputs) -> Tensor:
        centre = {name: shared[name] for name in each}
        with _forward_mode:
            found = torch.func.jvp(lambda w: self._logits(w, shared, x), (centre,), (each,))
        return found[0] + found[1]

    def _by_difference(self, each: Named, shared: Named, x: Inputs) -> Tensor:
        wide, x = {name: _wide(tensor) for name, tensor in shared.items()}, map_inputs(_wide, x)
        moved = {name: wide[name] + _STEP * _wide(d) for name, d in each.items()}
        at_centre = self._logits({}, wide, x)
        change = (self._logits(moved, wide, x) - at_centre) / _STEP
        return (at_centre + change).to(next(iter(each.values())).dtype)

    def _logits(self, weights: Named, shared: Named, x: Inputs) -> Tensor:
        return self.logits(super().one(weights, shared, x), None)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
