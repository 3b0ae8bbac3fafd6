"""Users' inputs to the device and dtypes that a net runs on."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bnnkit.data.inputs import Inputs, count_rows, map_inputs, named_inputs, slice_rows

_TRIAL_ROWS = 3


@dataclass(frozen=True)
class Conversion:
    """Floats take the net's dtype, and so do the integer and boolean inputs in `features`."""

    device: torch.device
    dtype: torch.dtype
    features: tuple[str, ...] = ()

    def __call__(self, x: Inputs) -> Inputs:
        converted = [self._convert(name, tensor) for name, tensor in named_inputs(x).items()]
        return dict(zip(x, converted, strict=True)) if isinstance(x, dict) else converted[0]

    def _convert(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or name in self.features:
            return tensor.to(self.device, self.dtype)
        return tensor.to(self.device, torch.bool if tensor.dtype == torch.bool else torch.int64)


def find_conversion(
    run: Callable[[Inputs], Tensor], x: Inputs, device: torch.device, dtype: torch.dtype
) -> Conversion:
    """Only the net knows whether integers are indices or features, so it is tried on both."""
    trial = slice_rows(x, 0, _TRIAL_ROWS)
    discrete = [name for name, tensor in named_inputs(x).items() if not tensor.is_floating_point()]
    failures = []
    for count in range(len(discrete) + 1):
        for features in itertools.combinations(discrete, count):
            conversion = Conversion(device, dtype, features)
            try:
                with torch.no_grad():
                    outputs = run(map_inputs(Tensor.clone, conversion(trial)))
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                failures.append(error)
                continue
            if outputs.shape[:1] == (count_rows(trial),):
                return conversion
            raise ValueError(
                f"For {count_rows(trial)} rows the net returns shape {tuple(outputs.shape)}. "
                f"Rows must come first, in x and in the outputs.{_vector_hint(x)}"
            )
    shapes = ", ".join(f"{name} of shape {tuple(t.shape)}" for name, t in named_inputs(x).items())
    causes = "; ".join(dict.fromkeys(str(error).partition("\n")[0] for error in failures))
    raise ValueError(
        f"The net cannot run on {shapes}: {causes}. Check that x has the features that the net "
        f"expects, with rows first.{_vector_hint(x)}"
    ) from failures[0]


def _vector_hint(x: Inputs) -> str:
    if isinstance(x, Tensor) and x.ndim == 1:
        return " For one feature pass x.reshape(-1, 1), and for one row x.reshape(1, -1)."
    return ""
