"""Valid layers that are no pure function of their weights and one row, or not a plain one."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class RunningNorm(nn.Module):
    def __init__(self, width, in_place=False):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.in_place = in_place

    def forward(self, x):
        if not self.training:
            return x - self.mean
        mean = x.mean(0)
        if self.in_place:
            self.mean.data.lerp_(mean.detach(), 0.1)
        else:
            self.mean = 0.9 * self.mean + 0.1 * mean.detach()
        return x - mean


class LateBlock(nn.Module):
    """Python counts its steps, and turns it on after three."""

    def __init__(self, width, always_counts=False):
        super().__init__()
        self.linear, self.always_counts = nn.Linear(width, width), always_counts
        self.steps, self.gate = 0, 0.0

    def forward(self, x):
        self.steps += self.training or self.always_counts
        if self.steps > 3:
            self.gate = 0.5
        return x + self.gate * self.linear(x)


class Recomputed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Squeeze(nn.Module):
    def forward(self, x):
        return x.squeeze()


class Half(nn.Sequential):
    """Fixed layers in bfloat16, inside a net that is not."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.requires_grad_(False).bfloat16()

    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype)).to(x.dtype)


class LoRA(nn.Module):
    """As PEFT's: it takes and gives the dtype of its fixed layer."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False).bfloat16()
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x.float()))).to(x.dtype)


class WithSlope(nn.Module):
    """u(t) and du/dt."""

    def __init__(self, only_in_training=False):
        super().__init__()
        self.first, self.last = nn.Linear(1, 3), nn.Linear(3, 1)
        self.only_in_training = only_in_training

    def forward(self, t):
        u = self.last(self.first(t.requires_grad_()).tanh())
        keeps_graph = self.training or not self.only_in_training
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=keeps_graph)
        return torch.cat([u, slope], dim=1)


class WithSlopeByHand(WithSlope):
    def forward(self, t):
        hidden = self.first(t).tanh()
        slope = (1 - hidden.square()) * self.first.weight[:, 0] @ self.last.weight.T
        return torch.cat([self.last(hidden), slope], dim=1)
