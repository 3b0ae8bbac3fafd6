"""A linear model's density as the samplers read it: its gradient, and its steps in the kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bnnkit.data.batches import Batch
from bnnkit.gradients.declining import DeclinedError, first_path
from bnnkit.gradients.gradient import Gradient
from bnnkit.gradients.joint import JointGradient
from bnnkit.gradients.native.linear import LinearSteps
from bnnkit.mcmc.linear.masses import Kronecker, Matrix
from bnnkit.mcmc.linear.model import LinearModel
from bnnkit.mcmc.target import Target


@dataclass(frozen=True)
class LinearTarget(Target):
    model: LinearModel
    steps: LinearSteps | None
    given: Matrix | None  # by the user, as `mass`

    @classmethod
    def of(
        cls, model: LinearModel, start: Tensor, temperature: float, steps: int, mass: object
    ) -> "LinearTarget":
        """`steps` is the length of the run, which decides whether compiling will repay."""
        run, position = model.run, start.double()
        given = model.given_matrix(mass)

        def in_kernel() -> LinearSteps:
            if not model.is_dense or isinstance(given, Kronecker):
                raise DeclinedError("the mass has Kronecker factors, which BLAS applies faster")
            if model.dtype != torch.float32 and run.batches.per_epoch > 1:
                raise DeclinedError("minibatches of a float64 net stay in torch")
            return LinearSteps(run, model.entries, position, steps)

        def objective(sites: dict[str, Tensor], batch: Batch) -> Tensor:
            x, y = batch
            assert isinstance(x, Tensor)
            w = run.layout.flatten(sites).index_select(0, model.entries).unsqueeze(0)
            return model.log_likelihood(w, Batch(x.unsqueeze(0), y.unsqueeze(0)))[0]

        def likelihood(weights: Tensor) -> Gradient | _Batched:
            if kernel is None and (run.compile is False or run.batches.per_epoch > 1):
                return Gradient(objective, run.layout, weights, run, steps=steps)
            return _Batched(model, weights, "batched" if kernel is None else "C++ kernel")

        kernel: LinearSteps | None = first_path(in_kernel, lambda: None)
        joint = JointGradient(run, position, likelihood=likelihood)
        return cls(run, position, joint, temperature, model, kernel, given)


@dataclass(frozen=True)
class _Batched:
    """As `Gradient`, with one product for all chains."""

    model: LinearModel
    weights: Tensor
    label: str

    def add_to(self, out: Tensor, batch: Batch, alpha: float) -> Tensor:
        model, is_whole = self.model, self.model.run.batches.per_epoch == 1
        w = self.weights[:, model.entries]
        values, gradient = model.with_gradient(w, None if is_whole else batch)
        out.index_add_(1, model.entries, gradient, alpha=alpha)
        return values

    def describe(self) -> str:
        return self.label
