"""Stand-ins for torch's umbrella headers that declare only the operators which a source names.

Parsing torch/extension.h is most of an extension's build, and a kernel uses little of it.
"""

import re
from pathlib import Path
from typing import Any

import torch

_INCLUDE = Path(torch.__file__).with_name("include")
_TYPES = _INCLUDE / "torch/csrc/api/include/torch/types.h"
_BASICS = ("ATen/core/Tensor.h", "ATen/DeviceGuard.h", "ATen/Dispatch.h", "ATen/TensorOperators.h", "ATen/ops/zeros.h")
_ONLY_NAMED_OPERATORS = "#ifndef AT_PER_OPERATOR_HEADERS\n#define AT_PER_OPERATOR_HEADERS\n#endif\n"
"""Without this, several of ATen's headers include the declarations of all its operators."""
_VARIANT = re.compile(r"(?:_symint)?(?:_outf?|_)?$")
"""The ending by which a form of an operator, such as `relu_` or `add_out`, differs from its header's name."""
_BINDINGS = "#include <torch/csrc/Exceptions.h>\n#include <torch/csrc/utils/pybind.h>\n"
_NEEDS_THE_REAL_ONES = re.compile(
    # These would compile, but mean something else: torch's own factories differ from ATen's here.
    r"requires_grad|torch\s*::\s*tensor\b|using\s+namespace\s+(?:torch|at)\b"
    # These would not compile, or would gain nothing.
    r"|#\s*include\s*[<\"](?:torch/(?!extension\.h|types\.h)|ATen/ATen\.h)|torch\s*::\s*(?:nn|autograd)\b|TORCH_LIBRARY"
)
_INCLUDES_TORCH = re.compile(r"#\s*include\s*[<\"]torch/")


def with_light_headers(options: dict[str, Any], folder: Path) -> dict[str, Any] | None:
    """Write the stand-ins into `folder`, and return `load_inline`'s options with them on the include path.

    Returns None if they would not help, or if the source might mean something else with them.
    """
    cpp, cuda = _joined(options.get("cpp_sources")), _joined(options.get("cuda_sources"))
    uses_torch = not options.get("no_implicit_headers") or _INCLUDES_TORCH.search(cpp + cuda)
    if "cpp_sources" not in options or options.get("extra_include_paths") or not uses_torch or not _TYPES.is_file():
        return None
    if _NEEDS_THE_REAL_ONES.search(cpp + cuda) or _sets_a_macro_first(cpp) or _sets_a_macro_first(cuda):
        return None
    names = {_VARIANT.sub("", name) for name in re.findall(r"\b[a-z_]\w{0,80}\b", f"{cpp}\n{cuda}")}
    operators = (f"ATen/ops/{name}.h" for name in sorted(names))
    headers = [*_BASICS, *(header for header in operators if (_INCLUDE / header).is_file())]
    declarations = re.sub(r"^#include <(?:ATen|torch)/.*$", "", _TYPES.read_text(), flags=re.MULTILINE)
    bindings = _BINDINGS
    if not re.search(r"pybind11|PYBIND11|\bpy\s*::", cuda):
        bindings = f"#ifndef __CUDACC__\n{_BINDINGS}#endif\n"
    (folder / "torch").mkdir(parents=True, exist_ok=True)
    includes = "".join(f"#include <{header}>\n" for header in headers)
    (folder / "torch/types.h").write_text(_ONLY_NAMED_OPERATORS + includes + declarations)
    (folder / "torch/extension.h").write_text(
        f"#pragma once\n#include <torch/types.h>\n#include <Python.h>\n{bindings}"
    )
    return {**options, "extra_include_paths": [str(folder)]}


def _joined(sources: str | list[str] | None) -> str:
    return sources if isinstance(sources, str) else "\n".join(sources or ())


def _sets_a_macro_first(source: str) -> bool:
    """Return whether a `#define` comes before one of torch's headers. It could break the real one alone."""
    first = re.search(r"#\s*define\b", source)
    return first is not None and _INCLUDES_TORCH.search(source, first.end()) is not None
