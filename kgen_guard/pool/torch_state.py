"""Notices when a problem's code has changed torch for whatever is verified after it."""

from typing import Any

import torch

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
                (now := vars(owner).get(name)) is value or _is_torchs_wrapper(now, value)
                for owner, name, value in self._functions
            )
        except Exception:
            return False


def _is_torchs_wrapper(function: Any, original: object) -> bool:
    """Return whether torch itself wrapped the function, as it does `manual_seed` when its compiler loads."""
    is_wrapper = getattr(function, "__wrapped__", None) is original
    return is_wrapper and function.__code__.co_filename.startswith(torch.__path__[0])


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
