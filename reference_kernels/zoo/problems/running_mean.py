"""Subtracts each column's mean, and keeps a running mean in a buffer, as a batch norm does."""

import torch
from torch import Tensor, nn

batch_size = 16
features = 48


class Model(nn.Module):
    running_mean: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(features))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(0)
        self.running_mean.mul_(0.9).add_(0.1 * mean.detach())
        return x - mean


def get_inputs() -> list[Tensor]:
    return [torch.rand(batch_size, features)]


def get_init_inputs() -> list[int]:
    return [features]
