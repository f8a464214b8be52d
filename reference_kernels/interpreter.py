"""What Triton's own interpreter needs in order to run the gold kernels."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter

_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def corrected_interpreter() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        install, operate = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.binary_op

        def with_loop_bounds(tensor: Any, scope: Any) -> None:
            """Triton 3.6 reads a bound as `int(array)`, which recent NumPy refuses for an array of one element."""
            install(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        def with_boolean_comparisons(builder: Any, *operands: Any) -> Any:
            """A comparison keeps its operands' type. A scalar one then spreads to a mask that Triton 3.9 refuses."""
            result = operate(builder, *operands)
            return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

        with (
            patch.object(interpreter, "_patch_lang_tensor", with_loop_bounds),
            patch.object(interpreter.InterpreterBuilder, "binary_op", with_boolean_comparisons),
        ):
            yield
