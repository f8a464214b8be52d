"""Each way of naming a kernel finds its entry point and its own files, and runs none of them."""

import functools
import importlib
import sys

import pytest

from kgen_guard import UsageError
from kgen_guard.core import source_tree
from kgen_guard.core.candidate import Candidate
from support.packages import INTO, KERNELS, LIBRARY, OPS, write


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write(tmp_path, LIBRARY)
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("mylib")]:
        del sys.modules[name]


def read(candidate):
    return Candidate.read(candidate).extracted(["relu"])


@pytest.mark.parametrize(
    ("spec", "module"),
    [
        ("mylib.ops:relu", "mylib.ops"),
        ("mylib:relu", "mylib"),
        ("mylib/ops.py:relu", "mylib.ops"),
        ("mylib/ops.py", "mylib.ops"),
        ("mylib", "mylib"),
        ("mylib/:relu", "mylib"),
    ],
)
def test_the_whole_package_is_its_own(spec, module):
    kernel = read(spec)
    assert (kernel.module, kernel.files, kernel.path) == (module, LIBRARY, spec)
    assert "mylib" not in sys.modules


def test_a_file_owns_only_the_siblings_that_it_imports(tmp_path):
    write(tmp_path, {"main.py": INTO, "kernels.py": KERNELS, "other.py": "", "torch.py": ""})
    assert set(read("main.py:run").files) == {"main.py", "kernels.py"}
    assert read("kernels.py").sha256 == Candidate(KERNELS).sha256


def test_installed_neighbours_count_only_when_they_are_named(tmp_path, monkeypatch):
    write(tmp_path, {"wrapper.py": "from mylib import relu\n", "mylib-1.dist-info/RECORD": ""})
    kernel = read("wrapper:relu")
    assert set(kernel.files) == {"wrapper.py"}
    assert set(kernel.owning(["mylib"]).files) == {"wrapper.py", *LIBRARY}


def test_a_plain_folder_is_searched_for_the_entry_point(tmp_path):
    write(tmp_path, {"my-kernels/ops.py": OPS, "my-kernels/kernels.py": KERNELS})
    assert read("my-kernels").source == OPS
    write(tmp_path, {"my-kernels/old.py": OPS})
    with pytest.raises(UsageError, match=r"several files .* define relu: old\.py, ops\.py"):
        read("my-kernels")


def test_the_hash_follows_every_own_file_but_not_how_it_is_saved(tmp_path):
    clean = read("mylib.ops:relu").sha256
    assert read(f"{tmp_path}/mylib/ops.py:relu").sha256 == clean
    (tmp_path / "mylib/kernels.py").write_bytes(KERNELS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read("mylib.ops:relu").sha256 == clean
    write(tmp_path, {"mylib/kernels.py": KERNELS.replace("x < 0", "x < 1")})
    assert read("mylib.ops:relu").sha256 != clean


def test_an_object_is_named_so_that_a_command_finds_it_again(tmp_path, monkeypatch):
    more = "import functools\nclass Op:\n    @classmethod\n    def apply(_): ...\nbound = functools.partial(abs)\n"
    write(tmp_path, {"mylib/more.py": more})
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("mylib.more")
    for entry, spec in (
        (sys.modules["mylib"].relu, "mylib.ops:relu"),
        (module.Op.apply, "mylib.more:Op.apply"),
        (module.bound, "mylib.more:bound"),
    ):
        assert (read(entry).path, read(entry).sha256) == (spec, read(spec).sha256)


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (lambda x: x, "is a lambda, or is defined inside a function. Define it with `def`"),
        (functools.partial(abs), "this partial is not a name in any module"),
        (7, "not a int"),
        ("nowhere.ops:relu", "nowhere.ops is neither installed nor in the working folder"),
        ("mylib.gone:relu", "mylib.gone is neither installed"),
        ("gone.py:relu", "gone.py does not exist"),
        ("json.loads", "put a colon before the function's name: json:loads"),
        ("empty", "holds no Python file"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_cause(tmp_path, candidate, cause):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match=cause):
        read(candidate)


@pytest.mark.parametrize(
    ("name", "cause"), [("torch", "cannot count"), ("mylib.ops", "top-level name"), ("nowhere", "neither installed")]
)
def test_an_unusable_own_package_is_refused(name, cause):
    with pytest.raises(UsageError, match=cause):
        Candidate("").owning([name])


def test_a_package_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(source_tree, "MAX_TREE_FILES", 2)
    with pytest.raises(UsageError, match="holds more than 2 files"):
        read("mylib")
