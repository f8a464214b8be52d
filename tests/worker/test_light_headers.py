"""Extensions build against light stand-ins for torch's headers, wherever that cannot change what they mean."""

from pathlib import Path

import pytest

from kgen_guard import verify
from kgen_guard.worker.backends.cuda_cpp import _build
from kgen_guard.worker.backends.light_headers import with_light_headers
from support.problems import problem, saved

PLAIN = "#include <torch/extension.h>\n#define TILE 32\ntorch::Tensor f(torch::Tensor x) { return torch::relu(x); }"


def test_only_the_operators_that_the_source_names_are_declared(tmp_path):
    options = with_light_headers({"cpp_sources": ["// nothing"], "cuda_sources": PLAIN}, tmp_path)
    declared = (tmp_path / "torch/types.h").read_text()
    assert options["extra_include_paths"] == [str(tmp_path)]
    assert "<ATen/ops/relu.h>" in declared and "kFloat32" in declared
    assert "softmax" not in declared and "ATen/ATen.h" not in declared


@pytest.mark.parametrize(
    ("called", "header"),
    [("relu_", "relu"), ("add_out", "add"), ("zeros_symint_outf", "zeros"), ("_softmax", "_softmax")],
)
def test_each_form_of_an_operator_brings_its_header(called, header, tmp_path):
    with_light_headers({"cpp_sources": f"at::{called}(x);"}, tmp_path)
    assert f"<ATen/ops/{header}.h>" in (tmp_path / "torch/types.h").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"cpp_sources": "#define N 4\n" + PLAIN},
        {"cpp_sources": PLAIN + "auto y = torch::tensor({1, 2});"},
        {"cpp_sources": PLAIN + "auto y = torch::ones({1}, torch::requires_grad());"},
        {"cpp_sources": "", "cuda_sources": [PLAIN, "using namespace at;"]},
        {"cpp_sources": "#include <torch/torch.h>"},
        {"cpp_sources": PLAIN, "extra_include_paths": ["headers"]},
        {"cpp_sources": "int x;", "no_implicit_headers": True},
        {"sources": ["kernel.cu"]},
    ],
)
def test_a_source_that_could_tell_the_difference_gets_the_real_headers(options, tmp_path):
    assert with_light_headers(options, tmp_path) is None


def test_an_error_comes_from_a_build_with_the_real_headers(tmp_path):
    def build(build_directory, cpp_sources, extra_include_paths=None):
        if extra_include_paths:
            Path(build_directory, "left_over.so").touch()
            raise ImportError("light")
        raise RuntimeError("real")

    with pytest.raises(RuntimeError, match="real"):
        _build(build, {"cpp_sources": PLAIN, "build_directory": str(tmp_path)})
    assert not list(tmp_path.glob("*.so"))


IN_CPP = '''
from pathlib import Path

from torch.utils.cpp_extension import load_inline

extension = load_inline("doubling", """
torch::Tensor twice(torch::Tensor x) {
    TORCH_CHECK(x.dtype() == torch::kFloat32, "only fp32");
    auto y = torch::zeros_like(x) + x;
    AT_DISPATCH_FLOATING_TYPES(y.scalar_type(), "twice", [&] {
        for (int64_t at = 0; at < y.numel(); at++) y.data_ptr<scalar_t>()[at] *= 2;
    });
    return y;
}""", functions=["twice"])
assert "light_headers" in Path(extension.__file__).with_name("build.ninja").read_text()


class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        return extension.twice(x)
'''


@pytest.mark.slow
def test_an_ordinary_extension_builds_with_them_and_runs(tmp_path):
    report = verify(IN_CPP, saved(tmp_path, problem("return x * 2")), device="cpu", checks="loose")
    assert report.passed, report.loose
