"""Verifiers share a GPU's memory. A made-up GPU of 80 GiB stands in for the real one."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch

from kgen_guard import define_op
from kgen_guard.core.records import Probe
from kgen_guard.core.settings import Settings
from kgen_guard.gates import by_id
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.probing import gpu_memory
from kgen_guard.probing.client import CandidateClient
from kgen_guard.sandbox.protocol import Failure
from kgen_guard.verifier.loose import loose_check
from kgen_guard.verifier.preparation import compile_ahead
from support.in_process import context_for
from support.kernels import edited
from support.problems import AFFINE, saved

GIB = 2**30
ON_GPU = Settings().model_copy(update={"device": "cuda:0"})


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    made_up = SimpleNamespace(total_memory=80 * GIB, uuid=uuid.uuid4(), free=80 * GIB, ours=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: made_up)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (made_up.free, made_up.total_memory))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: made_up.ours)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    return made_up


def room(gibibytes):
    return gpu_memory.room_for(gibibytes * GIB, ON_GPU)


def enters(gibibytes, entered):
    with room(gibibytes):
        entered.set()


@pytest.mark.parametrize(
    ("held", "wanted", "waits"), [(40, 40, False), (45, 40, True), (500, 1, False), (5, 500, True)]
)
def test_a_probe_waits_only_while_the_others_leave_it_no_room(held, wanted, waits):
    entered = threading.Event()
    with ThreadPoolExecutor(1) as other:
        with room(held):
            other.submit(enters, wanted, entered)
            assert entered.wait(0.2 if waits else 30) != waits
        assert entered.wait(30)


@pytest.mark.parametrize(("patience", "overtakes"), [(60.0, True), (0.0, False)])
def test_a_small_probe_overtakes_a_large_one_only_until_that_has_waited_long(monkeypatch, patience, overtakes):
    monkeypatch.setattr(gpu_memory, "_PATIENCE", patience)
    large, small = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as others:
        with room(5):
            others.submit(enters, 80, large)
            assert not large.wait(0.5)
            others.submit(enters, 5, small)
            assert small.wait(30 if overtakes else 0.2) == overtakes
        assert large.wait(30) and small.wait(30)


def test_arithmetic_asks_for_no_memory(tmp_path):
    path = saved(tmp_path, edited(AFFINE, ("= 256", "= 8192"), ("1024, 2 * 256", "8192, 8192")))

    @define_op("M K, K N -> M N", dict.fromkeys("MKN", 8192))
    def product(a, b):
        return a @ b

    for op in map(resolve_op, (path, product)):
        assert op.largest_tensor(op.nominal) == 8192 * 8192 < op.work(op.nominal)
        assert gpu_memory.bytes_for(op, Probe(sizes=op.nominal)) == 40 * 8192 * 8192


def test_a_repeated_batch_asks_for_room_by_its_inputs_and_outputs():
    probe = Probe(sizes={"M": 4, "N": 8}, dtype="bf16", repeats=1000)
    assert gpu_memory.bytes_for(resolve_op("softmax"), probe) == 4 * (64 + 64) * 1000


def test_many_verifiers_never_hold_more_than_the_gpu_and_all_get_their_turn():
    inside, totals = [], []

    def probe(gibibytes):
        with room(gibibytes), room(80):
            inside.append(gibibytes)
            threading.Event().wait(0.01)
            totals.append(sum(inside))
            inside.remove(gibibytes)

    with ThreadPoolExecutor(8) as verifiers:
        list(verifiers.map(probe, [50, 20, 80, 5, 35, 50] * 4))
    assert len(totals) == 24 and max(totals) == 80


def test_a_failed_probe_gives_its_room_back_and_no_wait_lasts_for_ever(monkeypatch):
    entered = threading.Event()
    with ThreadPoolExecutor(1) as other, ExitStack() as stuck:
        with pytest.raises(ZeroDivisionError), room(80):
            raise ZeroDivisionError
        other.submit(enters, 80, entered).result(30)
        stuck.enter_context(room(80))
        monkeypatch.setattr(gpu_memory, "_LONGEST_WAIT", 0.0)
        assert other.submit(enters, 80, entered).result(30) is None


@pytest.mark.parametrize(
    "run",
    [
        lambda context: by_id("ORD-02").run(context, context.base),
        lambda context: context.outcome(context.base),
        loose_check,
    ],
    ids=["a gate", "a comparison", "the loose check"],
)
def test_the_candidate_is_called_only_once_its_probe_has_room(monkeypatch, run):
    has_room, seen = [], []

    @contextmanager
    def room_for(needed, settings):
        has_room.append(needed)
        yield
        has_room.pop()

    def relu(x):
        seen.append(has_room[:1] == [40 * x.numel()])
        return x.relu()

    monkeypatch.setattr(gpu_memory, "room_for", room_for)
    context = context_for("relu", relu)
    client = context.client
    client.start, client.run_loose = lambda: None, lambda case, meanwhile, _: client.run(None, case, meanwhile, None)
    run(context)
    assert seen and all(seen)


@pytest.mark.parametrize(
    ("ours", "hoards", "crowded"), [(10 * GIB, False, True), (70 * GIB, False, False), (10 * GIB, True, False)]
)
def test_an_oracle_that_finds_no_room_says_whether_others_took_it(gpu, ours, hoards, crowded):
    def no_room(x):
        raise torch.OutOfMemoryError

    context = context_for("relu", no_room)
    context.settings, gpu.free, gpu.ours = ON_GPU, GIB, ours
    context.client.crowded, context.client.session = False, SimpleNamespace(hoards_gpu=hoards)
    assert by_id("CMP-01").run(context, context.base).void
    assert context.client.crowded == crowded


@pytest.mark.parametrize("repeats", [1, 1000])
@pytest.mark.parametrize("taken_by_others", [True, False])
def test_a_kernel_that_finds_the_gpu_taken_marks_the_run_as_crowded(repeats, taken_by_others):
    op = resolve_op("relu")
    client = CandidateClient(None, op)
    failure = Failure(kind="out_of_memory", message="full", shortage=taken_by_others)
    client.error_for(failure, Probe(sizes=op.aligned, repeats=repeats))
    assert client.crowded == taken_by_others


@pytest.mark.parametrize(("repeats", "prepared"), [(21_900, 348), (1024, 16), (1025, 17), (1000, 1000)])
def test_a_vast_probe_is_compiled_ahead_at_a_small_size_with_the_same_remainder(repeats, prepared):
    context, seen = context_for("relu", torch.relu), []
    context.client.session = SimpleNamespace(running=True)
    context.client.prepare = lambda probe, case: seen.append(probe.repeats)
    compile_ahead(context, [context.base, context.base.but(repeats=repeats), context.base.but(seed=1)])
    assert seen == [1, prepared]
