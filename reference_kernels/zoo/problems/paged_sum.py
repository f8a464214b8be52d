"""The sum of each sequence's tokens, which lie in the pages that a table lists."""

import torch
from torch import Tensor, nn

batch_size = 4
pages_each = 3
page_size = 8
width = 16


class Model(nn.Module):
    def forward(self, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        tokens = cache[table.long()].flatten(1, 2)
        return torch.stack(
            [sequence[:length].sum(0) for sequence, length in zip(tokens, lengths.tolist(), strict=True)]
        )


def get_inputs() -> list[Tensor]:
    table = torch.arange(batch_size * pages_each, dtype=torch.int32).view(batch_size, pages_each)
    lengths = torch.full((batch_size,), pages_each * page_size, dtype=torch.int32)
    return [torch.randn(batch_size * pages_each, page_size, width), table, lengths]


def get_init_inputs() -> list[int]:
    return []
