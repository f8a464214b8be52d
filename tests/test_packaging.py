"""Builds are whole and work outside the checkout, whether or not the checkout has symbolic links."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.kernels import all_but

ROOT = Path(__file__).parents[1]
LINKED = ("gates", "prompts", "reference_kernels")

pytestmark = pytest.mark.slow


def checkout(folder, links):
    """Without links, git and `zipfile` leave a text file that holds the target in the place of each."""
    for name in ("kgen_guard", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in LINKED:
        place = folder / "kgen_guard" / name
        place.unlink()
        if links:
            place.symlink_to(f"../{name}")
        else:
            place.write_text(f"../{name}")
    return folder


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, check=True)
    (built,) = (source / "dist").iterdir()
    return built


def assert_whole(wheel):
    expected = {
        Path(folder, name).relative_to(ROOT).as_posix()
        for folder, _, names in os.walk(ROOT / "kgen_guard", followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }
    assert {Path(name).suffix for name in expected} >= {".py", ".j2", ".c", ".js", ".css"}
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(name for name in archive.namelist() if ".dist-info/" not in name) == sorted(expected)


def test_a_wheel_built_without_links_is_whole_and_runs_the_loop(tmp_path):
    source, site = checkout(tmp_path / "source", links=False), tmp_path / "site"
    wheel = build("wheel", source)
    assert_whole(wheel)
    shutil.unpack_archive(wheel, site, "zip")
    shutil.rmtree(source)
    assert "kgen-guard = kgen_guard.cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    def run(*args):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, env=environment, text=True)

    assert run("-c", "import kgen_guard; print(kgen_guard.__file__)").startswith(str(site))
    waivers = [f"--waive={gate}" for gate in all_but("CMP-03")]
    job = ["--op", "relu", "--model", "scripted", "--device", "cpu", "--fuzz", "0", *waivers]
    result = json.loads(run("-m", "kgen_guard", "loop", *job, "--json"))
    assert [round["report"]["verdict"] for round in result["rounds"]] == ["fail", "pass"]
    page = run("-m", "kgen_guard", "report", result["folder"]).strip()
    assert "Repair of relu" in (tmp_path / page).read_text(encoding="utf-8")


def test_an_sdist_built_with_links_gives_a_whole_wheel(tmp_path):
    with tarfile.open(build("sdist", checkout(tmp_path / "source", links=True))) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    assert_whole(build("wheel", unpacked))


@pytest.mark.parametrize("links", [True, False])
def test_an_editable_install_imports_the_linked_folders_from_the_checkout(tmp_path, links):
    source, site = checkout(tmp_path / "source", links), tmp_path / "site"
    shutil.unpack_archive(build("editable", source), site, "zip")
    code = (
        "import importlib.util, site, sys; site.addsitedir(sys.argv[1])\n"
        "for name in sys.argv[2:]: print(importlib.util.find_spec(f'kgen_guard.{name}').origin)"
    )
    found = subprocess.check_output([sys.executable, "-I", "-S", "-c", code, site, *LINKED], text=True)
    expected = [source.resolve() / name / "__init__.py" for name in LINKED]
    assert [Path(line).resolve() for line in found.splitlines()] == expected
