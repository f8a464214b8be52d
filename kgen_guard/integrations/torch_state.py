"""Notices when a problem's code has changed torch for whatever is judged after it."""

from __future__ import annotations

import torch
import torch._dynamo  # Loading it wraps some of torch's functions, and any problem causes it to load.

_PATCHABLE = (torch, torch.Tensor, torch.nn, torch.nn.Module, torch.nn.functional, torch.nn.init, torch.linalg)


class TorchState:
    def __init__(self) -> None:
        self._switches = _switches()
        self._functions = [
            (owner, name, value) for owner in _PATCHABLE for name, value in vars(owner).items() if callable(value)
        ]

    def is_intact(self) -> bool:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Raises ever after a device-side assertion.
            return _switches() == self._switches and all(
                vars(owner).get(name) is value for owner, name, value in self._functions
            )
        except Exception:
            return False


def _switches() -> tuple[object, ...]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        torch.tensor(1e-40, device="cpu").mul(1).item() == 0,  # Whether subnormals are flushed.
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
    )
