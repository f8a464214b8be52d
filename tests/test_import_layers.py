"""Imports between the package's folders run one way, and the innermost folder needs no torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import kgen_guard

PACKAGE = Path(kgen_guard.__file__).parent
LAYERS = [
    "core", "toolchain", "ops", "numerics", "emulator", "sandbox", "worker", "reference_kernels", "prompts", "probing",
    "gates", "verifier", "providers", "loop", "pool", "evals", "reporting", "integrations", "cli",
]  # fmt: skip


def imported_folders(path):
    """The package's folders that a file imports from, wherever in the file it does."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("kgen_guard.")} & set(LAYERS)


def test_every_folder_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("folder", LAYERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    later = set(LAYERS[LAYERS.index(folder) + 1 :])
    upward = {str(path): imported_folders(path) & later for path in (PACKAGE / folder).rglob("*.py")}
    assert {path: names for path, names in upward.items() if names} == {}


def test_core_imports_no_torch():
    modules = ", ".join(f"kgen_guard.core.{path.stem}" for path in (PACKAGE / "core").glob("[a-z]*.py"))
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
