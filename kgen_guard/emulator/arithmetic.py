# mypy: disable-error-code="misc"
"""The interpreter's arithmetic, corrected to round and treat NaN as the GPU does."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from kgen_guard.emulator import libdevice
from kgen_guard.emulator.formats import Array, as_integers, flushed, storage_type, stored, truncated_to_tf32, values

_LOG2_E = np.float32(1.4426950408889634)
_MMA_DEPTH = 16


class Handle:
    """A value in every running program. `data` has shape (programs or 1, *block shape)."""

    __slots__ = ("data", "dtype")

    def __init__(self, data: Array, dtype: Any) -> None:
        self.data = data
        self.dtype = dtype


def rounded(numbers: Array, dtype: Any) -> Handle:
    return Handle(stored(numbers, dtype), dtype)


class Arithmetic(interpreter.InterpreterBuilder):
    """The stock builder's many one-line operations all funnel into the methods replaced here."""

    def __init__(self) -> None:
        super().__init__()
        self.options = interpreter.InterpreterOptions(
            sanitize_overflow=False,
            allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
        )
        self.used_tf32 = False
        self.libdevice_flushes = True

    def get_bf16(self, value: float) -> Handle:
        return rounded(np.array([value], np.float32), tl.bfloat16)

    def get_null_value(self, dtype: Any) -> Handle:
        return Handle(np.zeros(1, storage_type(dtype.scalar)), dtype.scalar)

    def unary_op(self, arg: Handle, op: Callable[[Array], Array]) -> Handle:
        return rounded(op(values(arg)), arg.dtype)

    def binary_op(self, lhs: Handle, rhs: Handle, op: Callable[[Array, Array], Array]) -> Handle:
        left, right = values(lhs), values(rhs)
        if left.dtype == bool and op in (np.add, np.subtract):
            op = np.bitwise_xor
        result = op(left, right)
        return Handle(result, tl.int1) if result.dtype == bool else rounded(result, lhs.dtype)

    def cast_impl(self, src: Handle, dst_type: Any) -> Handle:
        return rounded(values(src), dst_type.scalar)

    def create_fp_to_si(self, src: Handle, dst_type: Any) -> Handle:
        if dst_type.scalar.is_bool():
            return self.cast_impl(src, dst_type)
        return Handle(as_integers(values(src), dst_type.scalar), dst_type.scalar)

    create_fp_to_ui = create_fp_to_si

    def create_fp_to_fp(self, src: Handle, dst_type: Any, rounding: Any) -> Handle:
        toward_zero = rounding is not None and rounding.name == "RTZ"
        return Handle(stored(values(src), dst_type.scalar, toward_zero), dst_type.scalar)

    def create_bitcast(self, src: Handle, dst_type: Any) -> Handle:
        return Handle(src.data.view(storage_type(dst_type.scalar)), dst_type.scalar)

    create_int_to_ptr = create_ptr_to_int = create_bitcast

    def create_select(self, condition: Handle, lhs: Handle, rhs: Handle) -> Handle:
        return Handle(np.where(condition.data, lhs.data, rhs.data), lhs.dtype)

    def create_ashr(self, lhs: Handle, rhs: Handle) -> Handle:
        signed = np.dtype(f"i{lhs.data.itemsize}")
        return rounded(lhs.data.astype(signed) >> rhs.data.astype(signed), lhs.dtype)

    def create_minnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_fcmpONE(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, lambda a, b: (a < b) | (a > b))

    def create_clampf(self, arg: Handle, low: Handle, high: Handle, propagate_nan: Any) -> Handle:
        floor, cap = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(arg, low, floor), high, cap)

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        return rounded(values(x).astype(np.float64) * values(y) + values(z), z.dtype)

    def create_exp(self, arg: Handle) -> Handle:
        if arg.data.dtype != np.float32:
            return self.unary_op(arg, np.exp)
        return self.unary_op(arg, lambda x: np.exp2(x * _LOG2_E))

    def create_sqrt(self, arg: Handle) -> Handle:
        return self.unary_op(arg, lambda x: np.sqrt(flushed(x)))

    def create_rsqrt(self, arg: Handle) -> Handle:
        return self.unary_op(arg, lambda x: 1 / np.sqrt(flushed(x)))

    def create_erf(self, arg: Handle) -> Handle:
        return self._in_libdevice(libdevice.erf, [arg], arg.dtype)

    def create_exp2(self, arg: Handle) -> Handle:
        return self._in_libdevice(np.exp2, [arg], arg.dtype)

    def _in_libdevice(self, function: Callable[..., Array], args: list[Handle], dtype: Any) -> Handle:
        """Apply a libdevice function. Unless the launch opts out, these flush fp32 subnormals to zero."""
        flush = flushed if self.libdevice_flushes else np.asarray
        result = function(*(flush(values(arg)) for arg in args))
        return Handle(flush(stored(result, dtype)), dtype)

    def create_extern_elementwise(
        self, _library: str, _path: str, symbol: str, args: list[Handle], ret_type: Any, _pure: bool
    ) -> Handle:
        def call(*operands: Array) -> Array:
            return libdevice.call_symbol(symbol, [*operands])

        if args[0].dtype.is_floating() and ret_type.scalar.is_int():
            return self.create_fp_to_si(self._in_libdevice(call, args, args[0].dtype), ret_type)
        return self._in_libdevice(call, args, ret_type.scalar)

    def create_inline_asm(self, text: str, _constraints: str, args: list[Handle], *_: Any) -> Any:
        return _Results(rounded(libdevice.call_assembly(text, [values(arg) for arg in args]), tl.float32))

    def create_dot(self, a: Handle, b: Handle, acc: Handle, precision: Any, _imprecise: int) -> Handle:
        wide = np.float32 if acc.data.dtype == np.float16 else acc.data.dtype
        left, right = (np.ascontiguousarray(values(operand), wide) for operand in (a, b))
        if a.dtype.is_fp32() and precision.name == "TF32":
            self.used_tf32 = True
            left, right = truncated_to_tf32(left), truncated_to_tf32(right)
        if acc.data.dtype != np.float16:
            return Handle(np.matmul(left, right) + acc.data, acc.dtype)
        total = acc.data
        for start in range(0, left.shape[-1], _MMA_DEPTH):
            part = slice(start, start + _MMA_DEPTH)
            total = (np.matmul(left[..., part], right[..., part, :]) + total).astype(np.float16)
        return Handle(total, acc.dtype)


class _Results:
    """Stands in for an IR operation with one result."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def get_result(self, _index: int) -> Handle:
        return self._handle
