"""Compiling ahead imports the candidate a second time, and must disturb neither the first import nor the emulator."""

import sys
from concurrent.futures import wait

import pytest
import torch
import triton
import triton.language as tl

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.chips import CHIPS
from kgen_guard.core.records import Probe
from kgen_guard.core.settings import Settings
from kgen_guard.emulator.launch import Emulator
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.probing.client import open_client
from kgen_guard.probing.context import ProbeContext
from kgen_guard.toolchain.compilation import LANGUAGE_LOCK, Specialisation, compile_pool
from kgen_guard.worker.backends.compile_ahead import CompileAhead

CUSTOM_OP = """
import torch


@torch.library.custom_op("test::relu", mutates_args=())
def custom(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


def relu(x):
    # Calling a replaced op reads freed memory, which fails only now and then.
    assert torch._library.custom_ops.OPDEFS["test::relu"] is custom
    return custom(x)
"""


@pytest.mark.slow
def test_a_custom_op_still_runs_after_compiling_ahead():
    op, settings = resolve_op("relu"), Settings()
    probe = Probe(sizes=op.ragged, pattern="signed")
    with open_client(Candidate(CUSTOM_OP), op, settings) as client:
        context = ProbeContext(op, settings, client)
        assert context.passes(probe)
        client.prepare(probe, context.case(probe))
        assert context.passes(probe.but(seed=1))


@triton.jit
def fill_kernel(x_ptr, VALUE: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, 16), VALUE)


def test_the_compilers_front_end_waits_while_the_emulator_has_changed_the_language(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launch = Specialisation.bind(fill_kernel, CHIPS["sm_90"], (torch.zeros(16), 7), {})
    with compile_pool() as threads:
        with LANGUAGE_LOCK, Emulator(launch.chip).language.installed():
            job = threads.submit(launch.compile)
            assert not wait([job], 0.5).done
        assert job.result().asm["cubin"]


def test_a_config_is_compiled_ahead_from_an_autotuners_keywords(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "setswitchinterval", lambda seconds: None)
    ahead = CompileAhead(CHIPS["sm_90"], emulated=True)
    ahead.begin(fill_kernel, (torch.zeros(16),), {"grid": (1,), "warmup": False, "VALUE": 8, "num_warps": 2})
    ahead.finish()
    assert len(list(tmp_path.glob("*/fill_kernel.cubin"))) == 1
