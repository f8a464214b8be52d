"""The built package works outside the checkout, with the three linked folders inside it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_an_installed_wheel_runs_the_loop(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("kgen_guard", "gates", "prompts", "reference_kernels"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shutil.rmtree(source)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "kgen_guard"}
    assert (site / "kgen_guard/worker/backends/launch_counter.c").is_file()

    def run(*args):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run([sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, check=True)

    assert run("-c", "import kgen_guard; print(kgen_guard.__file__)").stdout.decode().startswith(str(site))
    loop = run("-m", "kgen_guard", "loop", "--op", "matmul", "--model", "scripted", "--device", "cpu", "--json")
    assert [round["report"]["verdict"] for round in json.loads(loop.stdout)["rounds"]] == ["fail", "pass"]
    page = run("-m", "kgen_guard", "report", json.loads(loop.stdout)["folder"]).stdout.decode().strip()
    assert "Repair of matmul" in (tmp_path / page).read_text(encoding="utf-8")
