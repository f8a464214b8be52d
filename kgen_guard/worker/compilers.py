"""The kernel compilers other than Triton's and nvcc: whether a candidate uses one, and why it then cannot run."""

import sys
import traceback

from kgen_guard.sandbox.protocol import Failure

_GPU_ONLY = {
    "tilelang": "TileLang", "cutlass": "CuTe DSL", "cupy": "CuPy", "numba.cuda": "Numba", "pycuda": "PyCUDA",
    "cuda.tile": "cuTile", "tvm_ffi": "tvm-ffi",
}  # fmt: skip
"""Each language's name, by the module that is imported for it."""
_LANGUAGES = {**_GPU_ONLY, "helion": "Helion"}
_COMPILE_EACH_SHAPE = ("tilelang", "cutlass", "helion")


def imported() -> str | None:
    """Return the name of a language that only a GPU can run, if its compiler has been imported."""
    return next((language for module, language in _GPU_ONLY.items() if module in sys.modules), None)


def may_compile_each_shape() -> bool:
    return any(module in sys.modules for module in _COMPILE_EACH_SHAPE)


def needs_a_gpu(language: str) -> Failure:
    return Failure(kind="unsupported", message=f"only a GPU can run kernels that are written with {language}")


def raised_by(error: BaseException) -> str | None:
    """Return the language whose compiler an error has passed through, if any."""
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((name for top, name in _LANGUAGES.items() if any(m.startswith(f"{top}.") for m in modules)), None)


def cannot_run(error: BaseException, emulated: bool) -> Failure | None:
    """Return a failure that blames the machine, if an error means that it lacks a compiler or a GPU for one."""
    language, missing = raised_by(error), None
    if isinstance(error, ModuleNotFoundError):
        missing = next((top for top in _LANGUAGES if error.name in (top, top.partition(".")[0])), None)
        language = _LANGUAGES[missing] if missing else language
    if emulated and language is not None and language in _GPU_ONLY.values():
        return needs_a_gpu(language)
    if missing is not None:
        message = f"the kernel needs {language}, but `import {missing}` fails here"
        return Failure(kind="missing_compiler", message=message)
    lacks_a_program = language == "cuTile" and isinstance(error, FileNotFoundError) and "tileiras" in str(error)
    if language is not None and (isinstance(error, ImportError) or _is_from_its_import(error) or lacks_a_program):
        return Failure(kind="missing_compiler", message=f"{language} does not work as installed here: {error}"[:400])
    return None


def _is_from_its_import(error: BaseException) -> bool:
    """Return whether a compiler raised an error while one of its own modules was being imported."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>")
    return any(f"{frame.f_globals.get('__name__')}.".startswith(f"{top}.") for frame in frames for top in _LANGUAGES)
