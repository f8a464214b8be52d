import os

import pytest
import torch

from kgen_guard import verify
from kgen_guard.sandbox import arena
from kgen_guard.sandbox.gpu_window import GpuWindow
from kgen_guard.sandbox.protocol import Differentiate, Invocation, TensorRef
from support.kernels import edited
from support.languages import PROBLEM, candidate


@pytest.fixture
def shared():
    descriptor = arena.create()
    yield arena.Arena(descriptor)
    os.close(descriptor)


def test_a_request_arrives_with_its_type_and_its_tensors(shared):
    x, dy = torch.arange(5.0), torch.ones(3, dtype=torch.bfloat16)
    request = shared.unpack(shared.pack(Differentiate(Invocation({"x": x, "scale": 2}), [None, dy])))
    assert (type(request), request.call.inputs["scale"], request.upstream[0]) == (Differentiate, 2, None)
    assert torch.equal(request.call.inputs["x"], x) and torch.equal(request.upstream[1], dy)


@pytest.mark.parametrize(("dtype", "offset"), [("torch.float32", 4), ("torch.float32", arena.CAPACITY), ("object", 0)])
def test_a_reference_that_is_not_valid_is_refused(shared, dtype, offset):
    with pytest.raises(ValueError, match="cannot be transferred"):
        shared.view(TensorRef(dtype=dtype, shape=[1], offset=offset))


def test_the_arena_is_sealed_even_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = arena.create()
    try:
        assert not os.get_inheritable(descriptor)
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, 0)
    finally:
        os.close(descriptor)


def test_tensors_go_into_the_window_while_they_fit(shared):
    shared.window = torch.zeros(128, dtype=torch.uint8)
    tensors = [torch.arange(5.0), torch.arange(100.0), torch.ones(2, 3, dtype=torch.bfloat16).T]
    refs = [shared.put(x) for x in tensors]
    assert [(ref.on_gpu, ref.offset) for ref in refs] == [(True, 0), (False, 0), (True, 64)]
    assert all(torch.equal(shared.view(ref), x) for ref, x in zip(refs, tensors, strict=True))
    with pytest.raises(ValueError, match="cannot be transferred"):
        shared.view(TensorRef(dtype="torch.float32", shape=[17], offset=64, on_gpu=True))
    shared.window = None
    with pytest.raises(ValueError, match="cannot be transferred"):
        shared.view(refs[0])


@pytest.mark.gpu
@pytest.mark.parametrize("can_be_opened", [True, False])
def test_large_tensors_stay_on_the_gpu_if_the_worker_can_open_its_window(tmp_path, monkeypatch, can_be_opened):
    (problem := tmp_path / "problem.py").write_text(edited(PROBLEM, ("100_003", "10_000_019")))
    through_the_host, put = [], arena.Arena.put

    def noting_put(self, tensor):
        ref = put(self, tensor)
        through_the_host.append(0 if ref.on_gpu else tensor.numel())
        return ref

    monkeypatch.setattr(arena.Arena, "put", noting_put)
    if not can_be_opened:
        monkeypatch.setattr(GpuWindow, "handle", lambda self: bytes(64))
    for fault, passes in (("none", True), ("a dropped tail", False)):
        assert verify(candidate("a Triton handle", fault), problem, device="cuda", checks="loose").passed == passes
    assert (max(through_the_host) == 0) == can_be_opened
