"""A layer norm and an activation."""

import torch
from torch import Tensor, nn

batch_size = 32
features = 192


class Model(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(features)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(self.norm(x))


def get_inputs() -> list[Tensor]:
    return [torch.rand(batch_size, features)]


def get_init_inputs() -> list[int]:
    return [features]
