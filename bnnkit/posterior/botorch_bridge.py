"""A posterior as a BoTorch model. Only `bk.botorch_model` imports this, as BoTorch is an extra."""

from typing import Any

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models.model import Model
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling.get_sampler import GetSampler
from botorch.sampling.normal import SobolQMCNormalSampler
from torch import Size, Tensor

from bnnkit.posterior.predictor import Predictor


class DrawsPosterior(EnsemblePosterior):
    """The draws' functions at some points, as `values` [batch..., draws, q, outputs].

    BoTorch's own ensembles pick other members for each batch of candidates, so a candidate's score
    depends on its neighbours. Here one normal base sample picks the draw for all, by its quantile.
    Any further base samples are the observation noise, whose sd is `noise`.
    """

    def __init__(self, values: Tensor, noise: Tensor | None = None) -> None:
        super().__init__(values)
        self.noise = noise

    @property
    def variance(self) -> Tensor:
        spread = self.values.var(-3, correction=0)
        return spread if self.noise is None else spread + self.noise.square().mean(-3)

    @property
    def base_sample_shape(self) -> Size:
        extra = 0 if self.noise is None else self.values.shape[-2:].numel()
        return Size([*self.values.shape[:-3], 1 + extra])

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        shape = Size([1] if sample_shape is None else sample_shape)
        normals = torch.randn(shape + self.base_sample_shape, dtype=self.dtype, device=self.device)
        return self.rsample_from_base_samples(shape, normals)

    def rsample_from_base_samples(self, sample_shape: Size, base_samples: Tensor) -> Tensor:
        if not base_samples.is_floating_point():  # from an IndexSampler
            return super().rsample_from_base_samples(sample_shape, base_samples)
        count, size = self.ensemble_size, self.values.shape[-2:].numel()
        shape, batches = self._extended_shape(sample_shape), self.values.shape[:-3].numel()
        normals = base_samples.expand(sample_shape + self.base_sample_shape)
        normals = normals.reshape(sample_shape.numel(), batches, self.base_sample_shape[-1])
        draws = (torch.special.ndtr(normals[..., 0]) * count).long().clamp(max=count - 1)
        at = torch.arange(batches, device=self.device), draws
        samples = self.values.reshape(batches, count, size)[at]
        if self.noise is not None:
            samples = samples + self.noise.reshape(batches, count, size)[at] * normals[..., 1:]
        return samples.reshape(shape)


@GetSampler.register(DrawsPosterior)
def _sampler(posterior: DrawsPosterior, sample_shape: Size, seed: int | None = None) -> Any:
    return SobolQMCNormalSampler(sample_shape, seed=seed)


class DrawsModel(Model):
    def __init__(self, predictor: Predictor, example: Tensor) -> None:
        super().__init__()
        self.predictor, self._row_shape = predictor, example.shape[1:]
        self._outputs = predictor(example)[0, 0].numel()

    @property
    def num_outputs(self) -> int:
        return self._outputs

    @property
    def batch_shape(self) -> Size:
        return Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        if X.ndim < 2 or X.shape[-1] != self._row_shape.numel():
            raise ValueError(
                f"X has shape {tuple(X.shape)}, and the model needs [..., points, "
                f"{self._row_shape.numel()}]: a column for each input of the net."
            )
        rows, noise = X.reshape(-1, *self._row_shape), None
        columns = slice(None) if output_indices is None else output_indices

        def laid_out(draws: Tensor) -> Tensor:
            points = draws.reshape(len(draws), *X.shape[:-1], self._outputs)
            return points.movedim(0, -3)[..., columns].to(X)

        if observation_noise is True:
            values, noise = map(laid_out, self.predictor.with_noise(rows))
        else:
            values = laid_out(self.predictor(rows))
        if isinstance(observation_noise, Tensor):  # variances, as [..., points, outputs]
            noise = observation_noise.sqrt().unsqueeze(-3).expand_as(values)
        if isinstance(posterior_transform, ScalarizedPosteriorTransform):  # It takes only GPs.
            weights = posterior_transform.weights.to(X).unsqueeze(1)
            noise = None if noise is None else (noise.square() @ weights.square()).sqrt()
            return DrawsPosterior(posterior_transform.offset + values @ weights, noise)
        found = DrawsPosterior(values, noise)
        return found if posterior_transform is None else posterior_transform(found, X=X)
