"""ptxas 12.8 can compute a descriptor of a tile 32 elements wide from a register that it has not yet set.

The product then reads the wrong shared memory. Whether that happens depends on the scheduling, so every variant
of the gradient kernels that has such tiles is read here. Run this under Triton 3.6 after changing one.
"""

from itertools import product

import pytest
import torch
import triton
from triton.runtime.jit import JITFunction

from kgen_guard.core.chips import CHIPS
from kgen_guard.reference_kernels.recurrence import passes
from kgen_guard.toolchain.compilation import Specialisation
from support.machine_code import disassembled, unset_descriptors

needs_old_assembler = pytest.mark.skipif(
    triton.knobs.nvidia.ptxas.version != "12.8", reason="only ptxas 12.8 is known to miscompile this"
)

SOUND = """
    /*0010*/ UMOV UR7, URZ ;
    /*0020*/ UIADD3.X UR15, UR7, -0x7fffffe0, URZ, UP0, !UPT ;
    /*0030*/ HGMMA.64x32x16.F32.BF16 R40, R92, gdesc[UR12].tnspB, R40 ;
"""


def test_a_descriptor_from_an_unset_register_is_found():
    assert not unset_descriptors(SOUND)
    assert unset_descriptors(SOUND.replace("UMOV UR7", "UMOV UR8"))


def variants():
    gates = [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]
    for (decay, delta), size, packed, wide_b, wide_w in product(gates, (64, 128, 256), *[(False, True)] * 3):
        if (delta or not wide_b) and (delta == 2 or not wide_w):
            yield decay, delta, size, packed, wide_b, wide_w


@pytest.mark.slow
@needs_old_assembler
@pytest.mark.parametrize(("decay", "delta", "size", "packed", "wide_b", "wide_w"), list(variants()))
def test_every_descriptor_is_set(decay, delta, size, packed, wide_b, wide_w, monkeypatch, tmp_path):
    listings = []

    def read(kernel, *args, grid, warmup, **options):
        if options.get("BK") == 32:
            cubin = Specialisation.bind(kernel, CHIPS["sm_90"], args, options).compile().asm["cubin"]
            (tmp_path / "cubin").write_bytes(cubin)
            listings.append(disassembled(tmp_path / "cubin"))

    def tensor(*channels, wide=False):
        return torch.empty(1, 64, 2, *channels, dtype=torch.float32 if wide else torch.bfloat16)

    monkeypatch.setattr(JITFunction, "run", read)
    q, v = tensor(size), tensor(128)
    g = tensor(*[size][: decay - 1], wide=True) if decay else None
    b = tensor(*[size][: delta - 1], wide=wide_b) if delta else None
    w = tensor(128, wide=wide_w) if delta == 2 else None
    passes.backward(q, q, v, g, b, w, v, None, None, None, torch.tensor([0, 64]) if packed else None)
    (listing,) = listings
    assert "HGMMA" in listing
    assert not unset_descriptors(listing)
