"""Before a native variant first runs on a Blackwell GPU, another process must see it match the oracle there.

A pass is kept on disk. A failure, which may be the moment's and not the kernel's, lasts as long as this process.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
import triton

from kgen_guard.core.records import Record
from kgen_guard.core.text import one_line
from kgen_guard.reference_kernels.variants import Variant
from kgen_guard.sandbox.cache import cache_folder
from kgen_guard.sandbox.processes import kill_tree, start_python

VERDICT = "kgen-guard first-use check: "
_SECONDS = 180.0
"""For the child to import torch, compile and run."""
_DYING_SECONDS = 10.0
_FOLDER = "probation"
"""Where passes are kept in the cache. Released versions use this name."""
_CHILD = "kgen_guard.reference_kernels.first_use_child"

_faults: dict[tuple[Variant, torch.device], str | None] = {}
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


class Pass(Record):
    schema_version: Literal[1] = 1
    variant: Variant
    device: str
    driver: str
    triton: str
    source_sha256: str


def fault(variant: Variant, device: torch.device) -> str | None:
    """Return why the variant may not run on the device, or None if it may. The first call can take a minute."""
    if (variant, device) not in _faults:
        with _lock:
            if (variant, device) not in _faults:
                _faults[variant, device] = _recall_or_check(variant, device)
    return _faults[variant, device]


def run_check(variant: Variant, device: torch.device | str) -> str | None:
    """Check the variant now, on a GPU of any kind, and remember nothing. Return what went wrong, if anything did."""
    request, environment = json.dumps([variant, str(device), _SECONDS]), {**os.environ, "OMP_NUM_THREADS": "1"}
    try:
        with tempfile.TemporaryFile() as log:
            process = start_python(_CHILD, request, environment=environment, stdout=log, stderr=log)
            ended = _wait(process)
            log.seek(0)
            output = log.read().decode(errors="replace")
    except OSError as error:
        return f"its check could not start: {error}"
    verdicts = [line.removeprefix(VERDICT) for line in output.splitlines() if line.startswith(VERDICT)]
    if verdicts and (found := json.loads(verdicts[-1])):
        return one_line(found)
    if not ended:
        return f"its check did not finish within {_SECONDS:g} s"
    if process.returncode or not verdicts:
        return one_line(f"its check died with status {process.returncode}: {output[-250:]}").removesuffix(":")
    return None


def _wait(process: subprocess.Popen[bytes]) -> bool:
    """Return whether the process ended in time, and kill it if not."""
    try:
        process.wait(_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    finally:
        if process.poll() is None:
            kill_tree(process, _DYING_SECONDS)
    return True


def _recall_or_check(variant: Variant, device: torch.device) -> str | None:
    folder, driver = cache_folder(), driver_version()
    if folder is None or driver is None:
        return run_check(variant, device)
    record = Pass(
        variant=variant, device=_describe(device), driver=driver, triton=triton.__version__, source_sha256=_digest()
    )
    text = record.model_dump_json().encode()
    file = folder / _FOLDER / f"{hashlib.sha256(text).hexdigest()}.json"
    with suppress(OSError):
        if file.read_bytes() == text:
            return None
    if found := run_check(variant, device):
        return found
    with suppress(OSError):  # A torn file only costs another check.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text)
    return None


def _describe(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name}, sm_{properties.major}{properties.minor}"


def driver_version() -> str | None:
    with suppress(OSError, AttributeError):
        nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if nvml.nvmlInit_v2() == 0:
            failed = nvml.nvmlSystemGetDriverVersion(text, len(text))
            nvml.nvmlShutdown()
            return None if failed else text.value.decode()
    return None


def _digest() -> str:
    """Return a hash of the kernels and of their check."""
    root = Path(__file__).parent
    files = [*sorted(root.glob("native/*.py")), *sorted(root.glob("recurrence/*.py")), root / "first_use_child.py"]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
