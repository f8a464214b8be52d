"""Two random weights of one shape, which a candidate may create in the other order."""

import torch
from torch import Tensor, nn

batch_size = 8
features = 48


class Model(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.randn(features))
        self.shift = nn.Parameter(torch.randn(features))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


def get_inputs() -> list[Tensor]:
    return [torch.rand(batch_size, features)]


def get_init_inputs() -> list[int]:
    return [features]
