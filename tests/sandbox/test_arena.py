import os

import pytest
import torch

from kgen_guard.sandbox import arena
from kgen_guard.sandbox.protocol import Differentiate, Invocation, TensorRef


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
