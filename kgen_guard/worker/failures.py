"""Turns a candidate's exception into a short message that points at its own line."""

import dis
import errno
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from kgen_guard.core.errors import is_out_of_memory
from kgen_guard.core.text import clip
from kgen_guard.emulator.signals import CannotRun, TooSlow
from kgen_guard.sandbox.protocol import Failure
from kgen_guard.worker import compilers
from kgen_guard.worker.own_code import OwnCode, Place

_MESSAGE_LIMIT = 700
_COMPILER_ERROR = re.compile(
    r"\w[(:]\d+\)?(?::\d+)?: (?:fatal )?error:? (?P<reason>.*)(?=\n(?: +\d+ \|)? +(?P<quoted>.*)|)"
)
_MLIR_ERROR = re.compile(r"^error: (?:unknown: )?(?P<reason>.*)", re.MULTILINE)
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENFILE)
_SHORTAGE_WORDS = re.compile(
    "No space left on device|can't allocate memory|can't start new thread|failed to map segment"
)
_REQUESTED = re.compile(r"Tried to allocate ([\d.]+) GiB")


class WorkerFault(BaseException):
    """The worker's own code failed in the middle of a call. The candidate's `except Exception` cannot swallow it."""


@contextmanager
def our_own_code() -> Iterator[None]:
    """Mark code that runs inside the candidate's call, but whose errors are not the candidate's."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or "CUDA error" in str(error):  # Its kernels' faults show in whatever runs next.
            raise
        raise WorkerFault from error


def describe_own(error: BaseException) -> Failure:
    """Describe an error of the worker's own code."""
    if is_out_of_memory(error):
        return Failure(kind="out_of_memory", message=clip(_summary(error), 120), shortage=_gpu_is_taken(error))
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{_summary(error)} at {place.filename.rpartition('/')[2]}:{place.lineno}"
    return Failure(kind="internal", message=message, shortage=_is_shortage(error))


def describe(error: BaseException, own: OwnCode, loading: bool = False) -> Failure:
    """Describe an error that came out of the candidate's code."""
    if isinstance(error, WorkerFault) and error.__cause__ is not None:
        return describe_own(error.__cause__)
    failure = _classify(error, own, loading)
    if _is_made_up(error, own):
        return failure
    if is_out_of_memory(error) and torch.cuda.is_initialized():  # The emulator has no GPU to fill.
        changes = {"kind": "out_of_memory", "message": clip(failure.message, 120), "shortage": _gpu_is_taken(error)}
        return failure.model_copy(update=changes)
    return failure.model_copy(update={"shortage": any(map(_is_shortage, _chain(error)))})


def _is_made_up(error: BaseException, own: OwnCode) -> bool:
    """Return whether a `raise` statement of the candidate's began the error, and no library's error led to it."""
    while error.__context__ is not None:
        error = error.__context__
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_filename not in own.files:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_shortage(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return True
    return isinstance(error, MemoryError) or bool(_SHORTAGE_WORDS.search(str(error)))


def _gpu_is_taken(error: BaseException) -> bool:
    """Return whether the GPU had no room although the worker wanted less than half of it."""
    requested = _REQUESTED.search(str(error))
    wanted = torch.cuda.memory_reserved() + (float(requested.group(1)) * 2**30 if requested else 0)
    try:
        free, total = torch.cuda.mem_get_info()
    except RuntimeError:  # There is no room even for a context.
        return True
    return wanted < total / 2 and free < wanted + 2**30


def _classify(error: BaseException, own: OwnCode, loading: bool) -> Failure:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own.files]
    place = own.place(frames[-1].filename, frames[-1].lineno) if frames else own.place(None, None)
    if isinstance(error, TooSlow):
        return Failure(kind="too_slow", message=str(error), **place)
    if isinstance(error, CannotRun):
        return Failure(kind="unsupported", message=clip(str(error), _MESSAGE_LIMIT), **place)
    if isinstance(error, SyntaxError) and error.filename in own.files:
        place = own.place(error.filename, error.lineno)
        return Failure(kind="load_error", message=f"{type(error).__name__}: {error.msg}", **place)
    if isinstance(error, CompilationError):
        return _triton_failure(error, own, place)
    text = _summary(error)
    if "Error building extension" in text:
        return _cpp_failure("the extension", str(error), own, place)
    language = compilers.raised_by(error)
    if language and _COMPILER_ERROR.search(str(error)):
        return _cpp_failure(f"the {language} kernel", str(error), own, place)
    if language == "CuTe DSL" and (reason := getattr(error, "message", None)):
        if (filename := getattr(error, "filename", None)) in own.files:
            place = own.place(filename, getattr(error, "line", None))
        if refusal := _MLIR_ERROR.search(str(getattr(error, "cause", ""))):
            reason = refusal["reason"]  # Its own message says only that the intermediate code is invalid.
        return Failure(kind="compile_error", message=clip(f"CuTe DSL's compiler: {reason}", _MESSAGE_LIMIT), **place)
    if language == "TileLang":
        text = text.partition("\n")[0]  # The rest is a dump of its intermediate code.
    if isinstance(error, OutOfResources):
        return Failure(kind="over_resources", message=text, **place)
    if isinstance(error, PTXASError) or "PassManager::run failed" in text:
        return Failure(kind="compile_error", message=text, **place)
    return Failure(kind="load_error" if loading else "exception", message=text, **place)


def reports_bad_address(text: str) -> bool:
    """Return whether CUDA's error text tells of a stray or misaligned access."""
    return "illegal memory access" in text or "misaligned address" in text


def _summary(error: BaseException) -> str:
    text = re.split(r"\n(?:CUDA kernel errors might|Search for `cuda|Exception raised from)", str(error))[0]
    return clip(f"{type(error).__name__}: {text.strip()}".removesuffix(": "), _MESSAGE_LIMIT)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _cpp_failure(what: str, output: str, own: OwnCode, place: Place) -> Failure:
    """Return the first errors in a C++ compiler's output, at the line that the first one quotes if it is found."""
    errors = list(_COMPILER_ERROR.finditer(output))
    reasons = list(dict.fromkeys(match["reason"] for match in errors))
    said = [line for line in output.splitlines() if re.search("error|cannot|undefined", line) and len(line) < 300]
    if errors and (quoted := (errors[0]["quoted"] or "").strip()):
        place = own.find_line(quoted) or place
    message = f"{what} does not compile: " + "; ".join((reasons or said)[:4])
    return Failure(kind="compile_error", message=clip(message, _MESSAGE_LIMIT), **place)


def _triton_failure(error: CompilationError, own: OwnCode, place: Place) -> Failure:
    """Return the root cause, at the innermost line that belongs to the candidate rather than to Triton's library.

    `place` is that of the launch, which is given if no line of a kernel is the candidate's.
    """
    reason = "the kernel does not compile"
    for link in _chain(error):
        if not isinstance(link, CompilationError):
            reason = _summary(link)
            continue
        reason = link.error_message or reason
        if link.src and hasattr(link.node, "lineno") and (start := own.find_function(link.src)):
            place = own.place(start[0], start[1] + link.node.lineno - 1)
    return Failure(kind="compile_error", message=clip(f"Triton's compiler: {reason}", _MESSAGE_LIMIT), **place)
