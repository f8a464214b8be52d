"""A bf16 linear layer whose weights are packed two to a byte, with an fp16 scale for each output."""

import torch
from torch import Tensor, nn

batch_size = 8
in_features = 64
out_features = 32


class Model(nn.Module):
    packed: Tensor
    scales: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.register_buffer("packed", torch.randint(0, 256, (out_features, in_features // 2), dtype=torch.uint8))
        self.register_buffer("scales", (torch.rand(out_features) / 8).half())

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.stack([self.packed & 15, self.packed >> 4], dim=-1).flatten(1).float() - 8
        return (x.float() @ levels.T * self.scales.float()).to(x.dtype)


def get_inputs() -> list[Tensor]:
    return [torch.randn(batch_size, in_features, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return [in_features, out_features]
