"""CUDA C++ candidates: `load_inline` and `load` with a private build folder, a build cache and a launch counter."""

import ctypes
import hashlib
import importlib.util
import inspect
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from kgen_guard.core.chips import CHIPS
from kgen_guard.emulator.signals import CannotRun
from kgen_guard.sandbox.processes import oom_kills
from kgen_guard.sandbox.protocol import Load, Resources, Run
from kgen_guard.worker.backends import resources
from kgen_guard.worker.backends.base import Explain, LaunchLog, Mode
from kgen_guard.worker.backends.light_headers import with_light_headers

_COUNTER = Path(__file__).with_name("launch_counter.c")
_INCLUDED = (".h", ".hpp", ".cuh", ".inl", ".inc")
_STANDARD_HEADERS = "Python|cublas_v2|cublasLt|cudnn|cufft|curand|curand_kernel|cusolverDn|cusparse|nvrtc"
_BROKEN_TOOLCHAIN = re.compile(
    rf"cannot find -l(?:cudart|c10|torch)\w*|(?:{_STANDARD_HEADERS})\.h: No such file"
    r"|unsupported GNU version|Unsupported gpu architecture '\w+'|No space left on device|Killed signal"
)


@cache
def counts_its_launches(library: str) -> bool:
    """Return whether the loaded library at a path is an extension that has the launch counter."""
    try:
        return hasattr(ctypes.CDLL(library, os.RTLD_NOLOAD), "kgen_guard_launches")
    except OSError:
        return False


class CudaCppBackend:
    """The `LaunchBackend` for torch's extensions. It links launch_counter.c into every extension."""

    def __init__(self, load: Load, emulated: bool) -> None:
        from torch.utils import cpp_extension  # Slow to import, and most candidates do without it.

        self._scratch, self._cache = Path(load.path).parent, load.cache
        self._chip, self._emulated, self._timed = CHIPS[load.built_for], emulated, load.timed
        self._libraries: dict[Path, ctypes.CDLL] = {}
        self._suppressing = False
        # torch takes the folder above nvcc for the toolkit, which is wrong if nvcc is a wrapper script.
        homes = filter(None, (cpp_extension.CUDA_HOME, "/usr/local/cuda"))
        self._cuda_home = next((home for home in homes if Path(home, "include", "cuda_runtime.h").exists()), None)
        cpp_extension.CUDA_HOME = self._cuda_home or cpp_extension.CUDA_HOME
        cpp_extension.load_inline = partial(self._load, cpp_extension.load_inline)
        cpp_extension.load = partial(self._load, cpp_extension.load)

    def begin(self, mode: Mode, run: Run, log: LaunchLog) -> None:
        self._suppressing, self._log = mode != "run", log
        for library in self._libraries.values():
            ctypes.c_int.in_dll(library, "kgen_guard_launches").value = 0
            ctypes.c_int.in_dll(library, "kgen_guard_suppress").value = self._suppressing

    def finish(self) -> None:
        for path, library in self._libraries.items():
            count = ctypes.c_int.in_dll(library, "kgen_guard_launches").value
            if ctypes.c_int.in_dll(library, "kgen_guard_has_launched").value:
                count += self._log.graph_replays
            if count:
                self._log.count(path.stem, launches=count)

    def measure(self, dry_run: Callable[[], None], explain: Explain) -> list[Resources]:
        """Read every kernel from the libraries built so far. Launch numbers are negative, apart from Triton's."""
        usages = (usage for library in self._libraries for usage in resources.of_binary(library))
        return [usage.model_copy(update={"launch": -1 - number}) for number, usage in enumerate(usages)]

    def _load(self, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(build).bind(*args, **kwargs).arguments
        for ignored in ("build_directory", "verbose"):
            options.pop(ignored, None)
        identity = (sorted(options.items()), torch.__version__, sys.version_info[:2], self._chip, _COUNTER.read_text())
        key = hashlib.sha256(repr((identity, _digest_of_files(options))).encode()).hexdigest()
        folders = [Path(root, key) for root in (self._scratch / "compiled", self._cache) if root]
        library = next((path for folder in folders for path in folder.glob("*.so")), None)
        if library is None:
            library, module = self._compile(build, options, key, folders[0])
        else:
            module = _import(library, options.get("is_python_module", True))
        if self._emulated and _has_cuda(options):
            raise CannotRun(f"the CUDA C++ compiles for {self._chip.name}, but only a GPU can run it")
        self._libraries[library] = ctypes.CDLL(str(library))
        if not self._timed and inspect.ismodule(module):
            for name, function in inspect.getmembers(module, inspect.isbuiltin):
                setattr(module, name, self._reporting(function))
        return module

    def _reporting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._suppressing:
                self._log.keep_arguments([*args, *kwargs.values()])
            return function(*args, **kwargs)

        # pybind11's functions do not bind to an instance when they are stored on a class. Neither does a partial.
        return partial(call)

    def _compile(self, build: Callable[..., Any], options: dict[str, Any], key: str, keep_in: Path) -> tuple[Path, Any]:
        needed = ["ninja", os.environ.get("CXX", "c++"), os.environ.get("CC", "cc")]
        if _has_cuda(options):
            needed.append(os.path.join(self._cuda_home or "/usr/local/cuda", "bin", "nvcc"))
        for program in needed:
            if shutil.which(program) is None:
                raise CannotRun(f"building the candidate's extension needs {Path(program).name}, which is missing")
        folder = self._scratch / "build" / key
        folder.mkdir(parents=True, exist_ok=True)
        counter = folder / "launch_counter.o"
        subprocess.run([needed[2], "-c", "-O2", "-fPIC", str(_COUNTER), "-o", str(counter)], check=True)
        wrapped = re.findall(r"^WRAP\w*\((\w+)", _COUNTER.read_text(), re.MULTILINE)
        # The counter's references are weak, so the linker would drop a library that only they need.
        flags = ["-Wl,--no-as-needed", *(options.get("extra_ldflags") or []), str(counter)]
        flags += [f"-Wl,--wrap={name}" for name in wrapped]
        major, minor = divmod(self._chip.capability, 10)
        # From Hopper on, instructions such as wgmma exist only in the chip's own variant of its architecture.
        os.environ["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}a" if major >= 9 else f"{major}.{minor}"
        kills = oom_kills()
        try:
            module = _build(build, {**options, "extra_ldflags": flags, "build_directory": str(folder)})
        except RuntimeError as error:
            if oom_kills() > kills:
                raise CannotRun("the machine ran out of memory while it built the extension") from None
            if fault := _BROKEN_TOOLCHAIN.search(str(error)):
                raise CannotRun(f"this machine cannot build extensions: {fault.group()}") from None
            raise
        library = next(folder.glob("*.so"))
        keep_in.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, keep_in)
        return library, module


def _build(build: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Build with light headers if they will do. An error always comes from a build with torch's real ones."""
    folder = Path(options["build_directory"])
    if light := with_light_headers(options, folder / "light_headers"):
        with suppress(RuntimeError, ImportError, OSError):
            return build(**light)
        for library in folder.glob("*.so"):
            library.unlink()
    return build(**options)


def _source_files(options: dict[str, Any]) -> list[Path]:
    """Return the files that a call of `load` names."""
    sources = options.get("sources", [])
    return [Path(source) for source in ([sources] if isinstance(sources, str) else sources)]


def _has_cuda(options: dict[str, Any]) -> bool:
    return bool(options.get("cuda_sources")) or any(file.suffix == ".cu" for file in _source_files(options))


def _digest_of_files(options: dict[str, Any]) -> str:
    """Hash the source files, and the headers in and below their folders and the include paths, so an edit rebuilds."""
    sources, digest = _source_files(options), hashlib.sha256()
    folders = {file.parent for file in sources} | {Path(path) for path in options.get("extra_include_paths") or ()}
    others = {file for folder in folders for file in folder.rglob("*.*") if file.suffix in _INCLUDED}
    for file in sorted({*sources, *others}):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _import(library: Path, is_python_module: bool) -> Any:
    if not is_python_module:
        torch.ops.load_library(str(library))
        return str(library)
    spec = importlib.util.spec_from_file_location(library.stem, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
