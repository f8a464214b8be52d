import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)


batch_size, dim = 16, 256


def get_inputs():
    return [torch.randn(batch_size, dim)]


def get_init_inputs():
    return []
