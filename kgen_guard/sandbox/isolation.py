"""What a worker inherits: an allow-listed environment and, where bubblewrap works, a read-only file system."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from kgen_guard.sandbox.processes import start_python

INHERITED = (
    "PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "LANG", "LC_ALL", "CC", "CXX", "CUDA_HOME", "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH",
    "TRITON_LIBCUDA_PATH", "PYTHONHOME", "OPENBLAS_CORETYPE",
)  # fmt: skip


def start(
    module: str, *arguments: object, scratch: Path, tool: Sequence[str] = (), **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module in the sandbox, with `scratch` as its working folder. `tool` is a command to run it under."""
    return start_python(
        module,
        *arguments,
        environment=environment(scratch),
        import_path=[str(scratch), *filter(os.path.isabs, sys.path)],
        wrapper=[*wrapper(scratch), *tool],
        cwd=scratch,
        **options,
    )


def environment(scratch: Path) -> dict[str, str]:
    """Return a worker's environment. It is built from nothing, so that no API key can be in it."""
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    return {
        **inherited,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), inherited.get("PATH", os.defpath)]),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
        **dict.fromkeys(("HOME", "TMPDIR"), str(scratch)),
        "TRITON_CACHE_DIR": str(scratch / "compiled"),
        "TORCH_EXTENSIONS_DIR": str(scratch / "build"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
    }


def gpu_nodes() -> list[str]:
    return sorted(glob.glob("/dev/nvidia*") + glob.glob("/dev/dxg"))


def wrapper(scratch: Path) -> list[str]:
    """Return the command prefix that leaves a process no network and nothing writable but `scratch`."""
    if os.environ.get("KGEN_GUARD_SANDBOX") == "off" or not (prefix := _bubblewrap()):
        return []
    devices = [word for node in gpu_nodes() for word in ("--dev-bind", node, node)]
    writable = ["--bind", str(scratch), str(scratch), "--bind", str(scratch), "/dev/shm"]
    return [*prefix, *devices, *writable, "--remount-ro", "/dev", "--"]


@cache
def _bubblewrap() -> tuple[str, ...]:
    program = shutil.which("bwrap")
    if program is None:
        return ()
    prefix = (
        program, "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc",
        "--unshare-net", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL",
    )  # fmt: skip
    try:
        subprocess.run([*prefix, sys.executable, "-I", "-S", "-c", ""], capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return prefix
