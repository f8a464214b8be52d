"""A solution file of flashinfer-bench or SOL-ExecBench: source files, an entry point and a language, as JSON."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field, ValidationError

from kgen_guard.core import cuda_solution, sources
from kgen_guard.core.entry_points import Located, is_dotted_name
from kgen_guard.core.errors import UsageError
from kgen_guard.core.source_tree import UNNAMED, SourceTree, imported_names, is_module_name, join
from kgen_guard.core.text import one_line

_CUDA_CPP = ("cuda", "cpp", "cuda_cpp", "cublas")


class SourceFile(BaseModel):
    path: str
    content: str | None = None
    """If absent, the file lies beside the solution."""


class Spec(BaseModel):
    entry_point: str
    """As "FILE::NAME"."""
    language: str | None = None
    languages: list[str] = Field(default_factory=list)
    destination_passing_style: bool = True
    binding: str | None = None
    """How C++ is called. By default "tvm-ffi" with flashinfer-bench's `language`, and "torch" with `languages`."""
    dependencies: list[str] = Field(default_factory=list)
    compile_options: cuda_solution.CompileOptions | None = None


class Solution(BaseModel):
    """The fields that kgen-guard uses. Others are ignored."""

    name: str = ""
    definition: str = ""
    spec: Spec
    sources: list[SourceFile]

    @classmethod
    def parse(cls, text: str, path: Path | None = None) -> Solution:
        """Return the solution in a JSON text. With the `path` of that text, sources may lie beside it."""
        label = f"the solution {one_line(str(path), 200)}" if path else "the solution"
        try:
            solution = cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise UsageError(one_line(f"{label} is unusable: {field} {first['msg']}".replace("  ", " "), 600)) from None
        if problem := solution._problem():
            raise UsageError(one_line(f"{label} is unusable: {problem}", 600))
        for file in solution.sources:
            if file.content is None and path is None:
                raise UsageError(one_line(f"{label} is unusable: sources: {file.path} has no content", 600))
            if file.content is None and path is not None:
                file.content = sources.read_text(path.parent / file.path, "solution's source")
        return solution

    @property
    def entry_file(self) -> str:
        return join(".", self.spec.entry_point.partition("::")[0])

    @property
    def entry(self) -> str:
        return self.spec.entry_point.partition("::")[2]

    @property
    def binding(self) -> str:
        return self.spec.binding or ("torch" if self.spec.languages else "tvm-ffi")

    @property
    def unsupported(self) -> str | None:
        """Why the solution cannot be run, if it cannot."""
        if self.entry_file.endswith(".py"):
            return None
        declared = filter(None, [self.spec.language, *self.spec.languages])
        if others := [name for name in declared if name.lower() not in _CUDA_CPP]:
            language = one_line(others[0], 60)
            return f"the solution is written in {language}; only solutions in Python and plain CUDA C++ can be run"
        if self.binding not in cuda_solution.BINDINGS:
            return f"the solution's C++ is bound with {one_line(self.binding, 60)}; only torch and tvm-ffi can be run"
        return None

    def locate(self) -> Located:
        """Return the files as one package. They may import each other relatively or by their bare names."""
        files = {join(".", file.path): sources.checked(file.content or "", "solution") for file in self.sources}
        entry, modules = PurePosixPath(self.entry_file), {UNNAMED: "."}
        if entry.suffix != ".py":
            options = self.spec.compile_options or cuda_solution.CompileOptions()
            binding = "torch" if self.unsupported else self.binding
            code = cuda_solution.as_python(files, self.entry, options, self.spec.dependencies, binding)
            return Located(f"{UNNAMED}.build", SourceTree(None, {"build.py": code}, modules))
        for name in filter(is_module_name, sorted(imported_names("\n".join(files.values())))):
            for folder in (".", str(entry.parent)):
                if path := SourceTree(None, files, {UNNAMED: folder}).path_of(f"{UNNAMED}.{name}"):
                    modules.setdefault(name, path)
        module = ".".join([UNNAMED, *entry.with_suffix("").parts]).removesuffix(".__init__")
        return Located(module, SourceTree(None, files, modules))

    def _problem(self) -> str | None:
        paths = [PurePosixPath(file.path) for file in self.sources]
        folders = {folder for path in paths for folder in path.parents}
        for path in paths:
            is_writable = str(path).isprintable() and len(str(path).encode()) < 256
            if path.is_absolute() or ".." in path.parts or path in folders or not path.name or not is_writable:
                return f"sources: '{path}' is not the path of a file within the solution"
        if len(set(paths)) < len(paths):
            return "sources: two files have the same path"
        if not is_dotted_name(self.entry):
            return f"spec.entry_point must be FILE::NAME, not '{self.spec.entry_point}'"
        if PurePosixPath(self.entry_file) not in paths:
            return f"spec.entry_point names {self.entry_file}, which is not among the sources"
        return None
