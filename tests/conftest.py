import gc
import os
import signal
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pytest

from kgen_guard.sandbox.processes import keep_freed_memory

# Set before torch and NumPy load. Their threads spin while they wait, which takes the core of another test process.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
keep_freed_memory()

# xdist hands out whole files. The longest go first, so that no core is left idle at the end.
LONGEST_FILES = ("test_native_selfcheck.py", "test_zoo_controls.py", "test_zoo_faults.py")


def pytest_collection_modifyitems(items):
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name not in LONGEST_FILES, item.path not in slow_files))

    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in needing_gpu:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would go through all that the tests have imported.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's caches of compiled kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KGEN_GUARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test emulated, and again on a GPU if there is one."""
    return request.param


@pytest.fixture(scope="session")
def warm_processes():
    from support.warm_processes import WarmProcesses

    with closing(WarmProcesses()) as processes:
        yield processes


@pytest.fixture
def cli(tmp_path, capfd, warm_processes):
    """Run `kgen-guard` in this process, in `tmp_path`. Keywords are environment variables.

    Commands that use a pool share its processes with those of earlier tests.
    """
    from kgen_guard.cli import main

    def run(*args, **env):
        command = ["kgen-guard", *map(str, args)]
        capfd.readouterr()
        with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, {"COLUMNS": "200", **env}):
            patch.chdir(tmp_path)
            patch.setattr(sys, "argv", command)
            patch.setattr("kgen_guard.pool.placement.VerifierProcess", warm_processes.take)
            with pytest.raises(SystemExit) as exited:
                main()
        return subprocess.CompletedProcess(command, exited.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def cli_process(tmp_path):
    """As `cli`, but in a process of its own, which has to import torch twice. For tests about the process."""

    def run(*args, **env):
        command = [sys.executable, "-m", "kgen_guard", *map(str, args)]
        environment = {**os.environ, "COLUMNS": "200", **env}
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, check=False)

    return run
