"""Finds the Triton calls that are known to cause a kind of fault, for findings that name no line themselves."""

import ast

from kgen_guard.core.parsing import parse_or_none
from kgen_guard.core.records import Kind

_CALLS: dict[Kind, dict[str, tuple[str, ...]]] = {
    "tf32": {"dot": ("input_precision", "allow_tf32")},
    "swallowed_non_finite": {
        **dict.fromkeys(("maximum", "minimum", "clamp"), ("propagate_nan",)),
        **dict.fromkeys(("max", "min"), ()),
    },
    "nondeterministic": {"atomic_add": ()},
    "flushed_subnormal": {"exp2": (), "atomic_add": ()},
}
"""For each kind, the functions of `triton.language`, each with the keywords that can avoid the fault."""
_UNSAFE_VALUES = ("'tf32'", "True", "tl.PropagateNan.NONE")


def suspect_lines(kind: Kind, source: str) -> list[int]:
    """Return the lines of `source` that hold such a call."""
    if kind not in _CALLS or (tree := parse_or_none(source)) is None:
        return []
    try:
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        return sorted({call.lineno for call in calls if _is_suspect(call, _CALLS[kind])})
    except (ValueError, RecursionError, MemoryError):  # `ast.unparse` can fail on a tree that parsed.
        return []


def _is_suspect(call: ast.Call, functions: dict[str, tuple[str, ...]]) -> bool:
    module, _, name = ast.unparse(call.func).rpartition(".")
    if module not in ("tl", "tl.math", "triton.language") or name not in functions:
        return False
    remedies = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg in functions[name]]
    return all(value in _UNSAFE_VALUES for value in remedies)
