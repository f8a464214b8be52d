"""Before a native variant first runs on a Blackwell GPU, another process must see it match the oracle there.

A pass is kept on disk. A failure, which may be the moment's and not the kernel's, lasts as long as this process.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import signal
import subprocess
import sys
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

VERDICT = "kgen-guard probation: "
_SECONDS = 180.0
"""For the trial to import torch, compile and run."""
_DYING_SECONDS = 10.0
# Not `-m`, which would put the working folder on the import path.
_PROGRAM = "import sys; del sys.path[0]; from kgen_guard.reference_kernels.trial import main; main()"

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
    """Why the variant may not run on the device, or None if it may. The first call can take a minute."""
    if (variant, device) not in _faults:
        with _lock:
            if (variant, device) not in _faults:
                _faults[variant, device] = _recall_or_try(variant, device)
    return _faults[variant, device]


def run_trial(variant: Variant, device: torch.device | str) -> str | None:
    """Try the variant now, on a GPU of any kind, and remember nothing. Returns what went wrong, if anything did."""
    command = [sys.executable, "-c", _PROGRAM, json.dumps([variant, str(device), _SECONDS])]
    import_path = os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).absolute().parents[2])])
    environment = {**os.environ, "PYTHONPATH": import_path, "OMP_NUM_THREADS": "1"}
    try:
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            ended = _wait(process)
            log.seek(0)
            output = log.read().decode(errors="replace")
    except OSError as error:
        return f"its trial could not start: {error}"
    verdicts = [line.removeprefix(VERDICT) for line in output.splitlines() if line.startswith(VERDICT)]
    if verdicts and (found := json.loads(verdicts[-1])):
        return one_line(found)
    if not ended:
        return f"its trial did not finish within {_SECONDS:g} s"
    if process.returncode or not verdicts:
        return one_line(f"its trial died with status {process.returncode}: {output[-250:]}").removesuffix(":")
    return None


def _wait(process: subprocess.Popen[bytes]) -> bool:
    """Whether it ended in time. One that is stuck in the driver is not waited for, even when killed."""
    try:
        process.wait(_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    finally:
        if process.poll() is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(_DYING_SECONDS)
    return True


def _recall_or_try(variant: Variant, device: torch.device) -> str | None:
    folder, driver = cache_folder(), driver_version()
    if folder is None or driver is None:
        return run_trial(variant, device)
    record = Pass(
        variant=variant, device=_describe(device), driver=driver, triton=triton.__version__, source_sha256=_digest()
    )
    text = record.model_dump_json().encode()
    file = folder / "probation" / f"{hashlib.sha256(text).hexdigest()}.json"
    with suppress(OSError):
        if file.read_bytes() == text:
            return None
    if found := run_trial(variant, device):
        return found
    with suppress(OSError):  # A torn file only costs another trial.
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
    """Of the kernels and of their trial."""
    root = Path(__file__).parent
    files = [*sorted(root.glob("native/*.py")), *sorted(root.glob("recurrence/*.py")), root / "trial.py"]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
