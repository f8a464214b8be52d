"""Turns a solution in CUDA C++ into one Python file, which builds it with torch's or tvm-ffi's `load_inline`."""

import posixpath
import re
from collections.abc import Mapping

from pydantic import BaseModel

BINDINGS = {
    "torch": "from torch.utils.cpp_extension import load_inline",
    "tvm-ffi": "from torch.utils.cpp_extension import CUDA_HOME\nfrom tvm_ffi.cpp import load_inline",
}
"""Each way of calling C++ that can be built, with its imports."""
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">].*$', re.MULTILINE)
_DRIVER_CALL = re.compile(r"\bcu[A-Z]\w+\s*\(")
_PRAGMA_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*$", re.MULTILINE)


class CompileOptions(BaseModel):
    cflags: list[str] = []
    cuda_cflags: list[str] = []
    ld_flags: list[str] = []


def as_python(
    files: Mapping[str, str], entry: str, options: CompileOptions, dependencies: list[str], binding: str
) -> str:
    """Return code that builds `files`, and binds the name `entry` to the function that their module exports."""
    text = "\n".join(files.values())
    uses_cublas = "cublas" in map(str.lower, dependencies) or "<cublas" in text
    libraries = ["-lcublas", "-lcublasLt"] if uses_cublas else []
    arguments = {
        "name": "solution",
        "cpp_sources": _unit(files, (".cpp", ".cc", ".cxx", ".c")),
        "cuda_sources": _unit(files, (".cu",)),
        "extra_cflags": options.cflags,
        "extra_cuda_cflags": options.cuda_cflags,
        "extra_ldflags": [*options.ld_flags, *libraries],
    }
    values = {name: repr(value) for name, value in arguments.items()}
    if binding == "torch":
        values["no_implicit_headers"] = "True"
    elif _DRIVER_CALL.search(text):
        values["extra_ldflags"] += ' + [f"-L{CUDA_HOME}/lib64/stubs", "-lcuda"]'
    listed = "".join(f"    {name}={value},\n" for name, value in values.items())
    return f"{BINDINGS[binding]}\n\n{entry} = load_inline(\n{listed}).{entry}\n"


def _unit(files: Mapping[str, str], suffixes: tuple[str, ...]) -> str:
    """Join the files of one language, since `load_inline` takes no more, with each own header at its first use.

    `#line` keeps the files' own names and line numbers in the compiler's messages.
    """
    done: set[str] = set()

    def text_of(path: str) -> str:
        if path in done:
            return ""
        done.add(path)
        text, label = _PRAGMA_ONCE.sub("", files[path]), re.sub(r'["\\]', "_", path)

        def include(match: re.Match[str]) -> str:
            places = (posixpath.normpath(posixpath.join(folder, match[1])) for folder in (posixpath.dirname(path), ""))
            if (header := next((place for place in places if place in files), None)) is None:
                return match[0]
            next_line = text.count("\n", 0, match.end()) + 2
            return f'{text_of(header)}#line {next_line} "{label}"'

        return f'#line 1 "{label}"\n{_INCLUDE.sub(include, text)}\n'

    return "".join(text_of(path) for path in files if path.endswith(suffixes))
