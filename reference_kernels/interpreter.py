"""What Triton's own interpreter needs in order to run the gold kernels."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from triton.runtime import interpreter

_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def with_loop_bounds() -> Iterator[None]:
    """Triton 3.6 reads a loop's bound as `int(array)`, which recent NumPy refuses for an array of one element."""
    with _ONE_AT_A_TIME:
        install = interpreter._patch_lang_tensor

        def corrected(tensor: Any, scope: Any) -> None:
            install(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        with patch.object(interpreter, "_patch_lang_tensor", corrected):
            yield
