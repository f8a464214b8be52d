"""CUDA's math library and the common one-instruction PTX snippets, computed in float64."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kgen_guard.emulator.formats import Array
from kgen_guard.emulator.signals import CannotRun


def _through_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
    return lambda x: function(torch.tensor(x)).numpy()


erf = _through_torch(torch.erf)

_SAME_NAME = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh sqrt cbrt hypot floor ceil trunc rint "
    "fabs abs fmod fmin fmax copysign isnan isinf signbit"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("nearbyint", "llrint", "float2int"), np.rint),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(0.5, x))),
    **dict.fromkeys(("finite", "isfinited"), np.isfinite),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("div", "fdiv", "ddiv", "fdivide"), np.divide),
    **dict.fromkeys(("rcp", "frcp", "drcp"), np.reciprocal),
    **dict.fromkeys(("rsqrt", "frsqrt"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("fsqrt", "dsqrt"), np.sqrt),
    "isnand": np.isnan,
    "isinfd": np.isinf,
    "ex2": np.exp2,
    "lg2": np.log2,
    "exp10": lambda x: 10.0**x,
    "fma": lambda x, y, z: x * y + z,
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "erf": erf,
    "erfc": _through_torch(torch.erfc),
    "erfinv": _through_torch(torch.erfinv),
    "erfcx": _through_torch(torch.special.erfcx),
    "lgamma": _through_torch(torch.lgamma),
    "normcdf": _through_torch(torch.special.ndtr),
    "normcdfinv": _through_torch(torch.special.ndtri),
}


def call_symbol(symbol: str, operands: list[Array]) -> Array:
    """Evaluate a libdevice symbol such as `__nv_tanhf`."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    function = _FUNCTIONS.get(name) or _FUNCTIONS.get(name.removesuffix("f"))
    if function is None:
        raise CannotRun(f"the emulator lacks the libdevice function {symbol}")
    return np.asarray(function(*(operand.astype(np.float64) for operand in operands)))


def call_assembly(text: str, operands: list[Array]) -> Array:
    """Evaluate inline PTX that is one approximate instruction, such as `tanh.approx.f32 $0, $1;`."""
    match = re.fullmatch(r"\s*(\w+)\.approx(?:\.ftz)?\.f32\s+\$0,\s*\$1(?:,\s*\$2)?\s*;\s*", text)
    if match is None:
        raise CannotRun("the emulator cannot run this inline assembly")
    return call_symbol(match.group(1), operands)
