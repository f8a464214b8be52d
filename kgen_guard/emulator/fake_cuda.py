"""Makes CPU tensors look like CUDA tensors, and keeps track of those that a GPU would find on the host."""

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime import driver

from kgen_guard.core.chips import MAX_REGISTERS, MAX_THREADS, Chip
from kgen_guard.toolchain.compilation import gpu_target
from kgen_guard.toolchain.dispatch import is_tracing

_CUDA, _CPU = torch.device("cuda", 0), torch.device("cpu")
_MARK = "_kgen_guard_on_host"
_DEVICE_QUERIES: dict[str, tuple[object, object]] = {
    "device": (_CUDA, _CPU),
    "is_cuda": (True, False),
    "is_cpu": (False, True),
    "get_device": (0, -1),
}


def on_host(tensor: torch.Tensor) -> bool:
    """Return whether the tensor would be in host memory if the GPU were real."""
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), _MARK, False)


def _is_valueless(args: Any) -> bool:
    """Return whether a call is a compiler's, on tensors that hold no values and may really be on any device."""
    if args and isinstance(args[0], torch.Tensor):
        return isinstance(args[0], FakeTensor) or args[0].is_meta
    return is_tracing()


def _is_device(value: object) -> bool:
    return isinstance(value, (str, torch.device)) or type(value) is int


def _names_gpu(device: Any) -> bool:
    return type(device) is int or torch.device(device).type == "cuda"


class FakeCuda(TorchFunctionMode):
    """Every tensor counts as on the GPU, unless it was made without a device or moved to the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.exposed: dict[int, torch.UntypedStorage] = {}
        """Storages whose address the candidate took, and so may hand to a kernel as a number."""
        self.on_download: Callable[[torch.Tensor], None] = lambda _: None
        """Is told of each tensor that is moved from the GPU to the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if _is_valueless(args):
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _DEVICE_QUERIES:
            return _DEVICE_QUERIES[name][on_host(args[0])]
        if name == "data_ptr":
            self.exposed[args[0].untyped_storage().data_ptr()] = args[0].untyped_storage()
        if name in ("cuda", "cpu"):
            return self._move(args[0], args[0], to_gpu=name == "cuda")
        if name in ("item", "tolist", "__bool__", "__int__", "__float__") and not on_host(args[0]):
            result = func(*args, **kwargs)
            torch.cuda.current_stream().synchronize()
            return result
        if name == "to":
            return self._to(args, kwargs)
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name in ("numpy", "__array__") and not on_host(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if device is not None and _names_gpu(device):
            kwargs["device"] = _CPU
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            sources = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            made_on_host = all(map(on_host, sources)) if device is None else not _names_gpu(device)
            if made_on_host:
                setattr(result.untyped_storage(), _MARK, True)
        return result

    def _to(self, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        tensor, *rest = args
        to_gpu = not on_host(tensor)
        if rest and isinstance(rest[0], torch.Tensor):
            to_gpu = not on_host(rest[0])
        elif rest and _is_device(rest[0]):
            to_gpu, rest[0] = _names_gpu(rest[0]), _CPU
        elif kwargs.get("device") is not None:
            to_gpu, kwargs["device"] = _names_gpu(kwargs["device"]), _CPU
        return self._move(tensor, tensor.to(*rest, **kwargs), to_gpu)

    def _move(self, source: torch.Tensor, result: torch.Tensor, to_gpu: bool) -> torch.Tensor:
        if result is source and on_host(source) == to_gpu:
            result = source.clone()
        if not to_gpu and not on_host(source):
            torch.cuda.current_stream().synchronize()
            self.on_download(source)
        setattr(result.untyped_storage(), _MARK, not to_gpu)
        return result


class _DeviceGuard(nullcontext[None]):
    """Stands in for `torch.cuda.device`. It does nothing, since there is only one device."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def pretend_to_have(chip: Chip) -> None:
    """Make `torch.cuda` and Triton's driver describe `chip`, for the rest of this process's life."""
    capability = divmod(chip.capability, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA {chip.product} (emulated)",
        major=capability[0],
        minor=capability[1],
        multi_processor_count=chip.multiprocessors,
        total_memory=80 * 2**30,
        warp_size=32,
        max_threads_per_block=MAX_THREADS,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=MAX_REGISTERS,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=chip.shared_bytes,
        shared_memory_per_multiprocessor=chip.shared_bytes + 1024,
        L2_cache_size=50 * 2**20,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": chip.capability >= 80,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (properties.total_memory,) * 2,
        **dict.fromkeys(("set_device", "empty_cache", "manual_seed", "manual_seed_all", "init")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    for name in ("device", "device_of"):
        setattr(torch.cuda, name, _DeviceGuard)
    torch.backends.cudnn.enabled = False
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # It flushes, and its gelu(inf) is NaN.
    _redirect_autocast_to_cpu()
    _mark_numpys_tensors()
    limits = {
        "max_shared_mem": chip.shared_bytes,
        "max_num_regs": MAX_REGISTERS,
        "multiprocessor_count": chip.multiprocessors,
        "warpSize": 32,
    }
    driver.set_active(
        SimpleNamespace(
            get_current_target=_always(gpu_target(chip)),
            get_current_device=_always(0),
            get_current_stream=_always(0),
            get_active_torch_device=_always(_CUDA),
            get_device_capability=_always(capability),
            get_device_interface=_always(torch.cuda),
            utils=SimpleNamespace(get_device_properties=_always(limits)),
        )
    )


def _mark_numpys_tensors() -> None:
    """Have `torch.from_numpy`, which no function mode sees, give tensors that are on the host."""
    from_numpy = torch.from_numpy

    def marking(array: Any, /) -> torch.Tensor:
        tensor = from_numpy(array)
        with torch._C.DisableTorchFunction():
            setattr(tensor.untyped_storage(), _MARK, True)
        return tensor

    torch.from_numpy = marking  # type: ignore[assignment]


def _redirect_autocast_to_cpu() -> None:
    construct = torch.autocast.__init__

    def redirected(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        construct(self, "cpu", dtype or torch.float16, *args, **kwargs)

    torch.autocast.__init__ = redirected  # type: ignore[method-assign]


def _always(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer
