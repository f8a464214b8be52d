"""Imports run one way. They are read from the source, so lazy and TYPE_CHECKING imports count too."""

import ast
import os
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
LAYERS = (
    "core", "toolchain", "ops", "numerics", "emulator", "sandbox", "worker", "reference_kernels", "prompts", "probing",
    "gates", "verifier", "kernelbench", "providers", "loop", "pool", "evals", "reporting", "integrations", "cli",
    "__main__",
)  # fmt: skip


@cache
def modules():
    """Each module's file, by its dotted name. A package's name ends in `__init__`."""
    files = (
        Path(folder, name) for folder, _, names in os.walk(ROOT / "kgen_guard", followlinks=True) for name in names
    )
    return {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in files if file.suffix == ".py"}


@cache
def tree_of(module):
    return ast.parse(modules()[module].read_text(encoding="utf-8"))


def folder_of(module):
    return module.rpartition(".")[0]


def imported_names(module):
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), folder_of(module))
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def module_of(name):
    """The module of ours that `name` is, or is defined in. None for another package's."""
    while name:
        for module in (name, f"{name}.__init__"):
            if module in modules():
                return module
        name = folder_of(name)
    return None


@cache
def imports():
    """Each importer, name and imported module, but for the version number, which anything may read from the top."""
    return {
        (module, name, target)
        for module in modules()
        for name in imported_names(module)
        if name != "kgen_guard.__version__" and (target := module_of(name))
    }


def test_each_folder_imports_only_those_before_it():
    rank = {name: at for at, name in enumerate((*LAYERS, "__init__"))}
    assert {module.split(".")[1] for module in modules()} == set(rank)
    backwards = [(a, b) for a, _, b in imports() if rank[a.split(".")[1]] < rank[b.split(".")[1]]]
    assert sorted(backwards) == []


def test_core_imports_no_torch():
    core = [module for module in modules() if module.startswith("kgen_guard.core.")]
    packages = {name.partition(".")[0] for module in core for name in imported_names(module)}
    assert "pydantic" in packages and not packages & {"torch", "triton", "numpy"}
