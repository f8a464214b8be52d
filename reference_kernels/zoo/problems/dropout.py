"""Dropout."""

import torch
from torch import Tensor, nn

count = 4096


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.dropout(x, 0.25, self.training)


def get_inputs() -> list[Tensor]:
    return [torch.rand(count)]


def get_init_inputs() -> list[int]:
    return []
