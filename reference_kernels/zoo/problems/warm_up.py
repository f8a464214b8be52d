"""Scales its input by a factor that grows with each call."""

import torch
from torch import Tensor, nn

count = 1000


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * min(self.calls / 4, 1.0)


def get_inputs() -> list[Tensor]:
    return [torch.rand(count)]


def get_init_inputs() -> list[int]:
    return []
