"""The native kernels wait for every product and copy, and the checker notices when they do not."""

import ast
import inspect
from functools import cache
from itertools import product

import pytest

from kgen_guard.reference_kernels.native import matrix
from support import gluon_hazards as rules
from support.gluon_dependences import Dependences
from support.gluon_hazards import ASYNCHRONOUS, WAITS, Event, Region, each_hazard, hazards
from support.gluon_simulator import simulated_launches
from support.gluon_traces import Recorder
from support.native_cases import Case

# Each kernel with and without the delta rule. Four steps bring each mbarrier to each parity twice.
PER_HEAD, PER_CHANNEL = ("gdn", "ssd"), ("kda", "gla")
MEMBERS = PER_HEAD + PER_CHANNEL
WALKS = ("outputs", "forwards", "backwards")
VARIANTS = [(member, width, tmem) for member in MEMBERS for width in (128, 64) for tmem in (True, False)]
VARIANTS += [(member, 64, tmem, part) for member, tmem, part in product(MEMBERS, (True, False), WALKS)]
VARIANTS += [(member, 64, tmem, "prepare") for member, tmem in product(MEMBERS, (True, False))]
VARIANTS += [("gdn", 64, tmem, "legs") for tmem in (True, False)]
PARTS = {
    None: (("reverse_heads", "chunk_gradients"), 0),
    "outputs": (("walk_outputs",), 0),
    "forwards": (("walk_both_ways",), -1),
    "backwards": (("walk_both_ways",), 0),
    "prepare": (("prepare_chunks", "prepare_decayed"), 0),
    "legs": (("walk_legs",), 0),
}
"""The kernels that have a part, and which of their programs shows it."""


@cache
def traces(case, tmem, result):
    """`result` only keys the cache."""
    recorder = Recorder()
    with simulated_launches(recorder):
        case.both(tmem)
    return list(zip(recorder.kernels, recorder.traces, strict=True))


def record(member, width, tmem, part=None):
    """The trace of the kernel that gives the gradients, or of another part.

    Four steps take a walk round its ring of tiles, and the decay takes two levels.
    """
    kernels, program = PARTS[part]
    case = Case(member, width, length=4 * 64 - 9, every=4, decay=1.5, processors=1)
    if part == "backwards" and member in PER_HEAD:  # Packed, so that it is one walk and not a relay.
        case = case._replace(length=5 * 64, every=1, bounds=(0, 5 * 64))
    if part == "legs":
        case = case._replace(length=5 * 64)
    return [trace for name, trace in traces(case, tmem, matrix.result.fn) if name in kernels][program]


@cache
def recorded(variant):
    program = Dependences(record(*variant))
    assert program.find("copy_out") or variant[-1] in ("backwards", "legs")
    return program


def slow_unless_first(variant):
    marks = () if variant == VARIANTS[0] else pytest.mark.slow
    return pytest.param(variant, id="-".join(map(str, variant)), marks=marks)


@pytest.fixture(params=[slow_unless_first(variant) for variant in VARIANTS])
def program(request):
    return recorded(request.param)


def without(trace, *positions):
    return [event for at, event in enumerate(trace) if at not in positions]


def counting(trace, at, more):
    return [*trace[:at], trace[at]._replace(count=trace[at].count + more), *trace[at + 1 :]]


def broken(trace):
    return {hazard.rule for hazard in hazards(trace)}


def breaks(trace, rule):
    return any(hazard.rule == rule for hazard in each_hazard(trace))


def test_the_kernels_are_free_of_hazards(program):
    assert not hazards(program.trace)


def test_every_product_and_copy_is_waited_for_before_its_memory_is_used_again(program):
    """And with those waits taken away, the checker names that very operation."""
    trace = program.trace
    assert program.find("tcgen05", "wgmma") and program.find("copy_in")
    for operation in program.find(*ASYNCHRONOUS):
        waits = program.timely_waits(operation)
        assert waits, trace[operation]
        found = each_hazard(without(trace, *waits))
        assert any(trace[operation] is (hazard.earlier or hazard.event) for hazard in found), trace[operation]


def test_no_wait_can_go_unless_another_covers_it(program):
    waits = program.find(*WAITS)
    noticed = [wait for wait in waits if any(each_hazard(without(program.trace, wait)))]
    assert {program.trace[at].kind for at in noticed} == {program.trace[at].kind for at in waits}
    for wait in waits:
        assert wait in noticed or not program.rely_on_wait(wait), program.trace[wait]


def test_no_wait_can_leave_more_pending_unless_another_covers_it(program):
    noticed, waits = 0, program.find("wgmma_wait", "store_wait")
    for wait in waits:
        found = any(each_hazard(counting(program.trace, wait, 1)))
        exposed = program.rely_on_wait(wait) - program.covered_by(wait, program.trace[wait].count + 1)
        assert found or not exposed, program.trace[wait]
        noticed += found
    assert noticed or not waits


@pytest.mark.parametrize("kind", ["barrier", "fence"])
def test_no_barrier_or_fence_can_go_unless_others_cover_it(program, kind):
    needed = list(filter(program.rely_on_barrier if kind == "barrier" else program.rely_on_fence, program.find(kind)))
    assert needed
    for at in needed:
        assert any(each_hazard(without(program.trace, at))), program.trace[at]


def test_every_wrong_phase_and_byte_count_is_noticed(program):
    for wait in program.find("signal_wait"):
        assert breaks(counting(program.trace, wait, 1), rules.NEVER_COMPLETES), program.trace[wait]
    for expect in program.find("expect"):
        for more in (-16, 16):
            assert breaks(counting(program.trace, expect, more), rules.WRONG_BYTES), program.trace[expect]


class Unwaiting(ast.NodeTransformer):
    """Drops each `mbarrier.wait`. Gluon yields no registers without a wgmma wait, so that one lets all go on."""

    def visit_Call(self, call):
        name = ast.unparse(call.func)
        if name == "hopper.warpgroup_mma_wait":
            call.args[0] = ast.Constant(1000)
        return ast.Constant(None) if name == "mbarrier.wait" else call


@pytest.mark.slow
@pytest.mark.parametrize("tmem", [True, False])
@pytest.mark.parametrize("member", MEMBERS)
def test_removing_the_wait_for_a_product_from_the_source_is_noticed(member, tmem, monkeypatch):
    tree, scope = Unwaiting().visit(ast.parse(inspect.getsource(matrix.result.fn))), dict(vars(matrix))
    tree.body[0].decorator_list = []
    exec(compile(ast.fix_missing_locations(tree), matrix.__file__, "exec"), scope)
    monkeypatch.setattr(matrix.result, "fn", scope["result"])
    expected = {rules.ACCUMULATOR_IN_FLIGHT, rules.SOURCE_IN_FLIGHT, rules.IN_FLIGHT_AT_EXIT}
    assert broken(record(member, 64, tmem)) >= expected


TILE, LEFT, RIGHT = (Region("shared", 0, cells) for cells in (0b11, 0b01, 0b10))
ROOM, OTHER_ROOM, REGISTERS = Region("tensor", 1), Region("tensor", 2), Region("registers", 3)
SIGNALS = {"a": Region("shared", 4, 0b01), "b": Region("shared", 4, 0b10)}
WORDS = {
    "fence": Event("fence"),
    "barrier": Event("barrier"),
    "load": Event("load", (TILE,), share="rows"),
    "store": Event("store", writes=(TILE,), share="rows"),
    "store_columns": Event("store", writes=(TILE,), share="columns"),
    "store_left": Event("store", writes=(LEFT,)),
    "store_right": Event("store", writes=(RIGHT,)),
    "load_room": Event("load", (ROOM,), share="rows"),
    "store_room": Event("store", writes=(ROOM,), share="rows"),
    "load_registers": Event("load", (REGISTERS,)),
    "mma": Event("tcgen05", (TILE,), (ROOM,)),
    "add": Event("tcgen05", (TILE,), (ROOM,), count=1),
    "other_mma": Event("tcgen05", (TILE,), (OTHER_ROOM,)),
    "wgmma": Event("wgmma", (TILE,), (REGISTERS,)),
    "expect": Event("expect", signal=SIGNALS["a"], count=64),
    "copy_in": Event("copy_in", writes=(TILE,), signal=SIGNALS["a"], count=64),
    "copy_out": Event("copy_out", (TILE,)),
    **{f"{kind}{pending}": Event(kind, count=pending) for kind in ("wgmma_wait", "store_wait") for pending in (0, 1)},
    **{f"init_{name}": Event("init", signal=signal, count=1) for name, signal in SIGNALS.items()},
    **{f"commit_{name}": Event("commit", signal=signal) for name, signal in SIGNALS.items()},
    **{
        f"wait_{name}{p}": Event("signal_wait", signal=signal, count=p)
        for name, signal in SIGNALS.items()
        for p in (0, 1)
    },
    **{f"arrive_{name}": Event("arrive", signal=signal) for name, signal in SIGNALS.items()},
}
WORDS |= {f"P:{word}": event._replace(by_producer=True) for word, event in WORDS.items()}
"""With P: before it, a word is the producer warp's."""


@pytest.mark.parametrize(
    ("rule", "script"),
    [
        (rules.ACCUMULATOR_IN_FLIGHT, "mma add commit_a [wait_a0] load_room wait_a0"),
        (rules.ACCUMULATOR_IN_FLIGHT, "mma commit_a [wait_a0] store_room wait_a0"),
        (rules.ACCUMULATOR_IN_FLIGHT, "mma commit_a [wait_a0] add commit_b wait_b0"),
        (rules.ACCUMULATOR_IN_FLIGHT, "mma commit_a other_mma commit_b [wait_b0] load_room wait_b0"),
        (rules.ACCUMULATOR_IN_FLIGHT, "other_mma commit_a mma commit_b wait_a0 [wait_b0] load_room wait_b0"),
        (rules.ACCUMULATOR_IN_FLIGHT, "wgmma wgmma_wait1 [wgmma_wait0] load_registers wgmma_wait0"),
        (rules.SOURCE_IN_FLIGHT, "mma commit_b [wait_b0] barrier expect copy_in wait_a0 wait_b0"),
        (rules.SOURCE_IN_FLIGHT, "wgmma [wgmma_wait0] barrier store_left wgmma_wait0"),
        (rules.SOURCE_IN_FLIGHT, "copy_out store_wait1 [store_wait0] barrier store store_wait0"),
        (rules.NOT_ARRIVED, "expect copy_in [wait_a0] load wait_a0"),
        (rules.NOT_ARRIVED, "expect copy_in [wait_a0] wgmma wgmma_wait0 wait_a0"),
        (rules.FREED_WITHOUT_BARRIER, "wgmma barrier wgmma_wait0 [barrier] store"),
        (rules.FREED_WITHOUT_BARRIER, "copy_out store_wait0 [barrier] expect copy_in wait_a0"),
        (rules.UNPUBLISHED, "store [fence] barrier copy_out store_wait0"),
        (rules.UNPUBLISHED, "store barrier fence [barrier] wgmma wgmma_wait0"),
        (rules.UNPUBLISHED, "init_a fence [barrier] commit_a wait_a0"),
        (rules.WARPS_RACE, "load store [barrier] store_columns"),
        (rules.WARPS_RACE, "store_left store_right [barrier] load"),
        (rules.WARPS_RACE, "load [barrier] expect copy_in wait_a0"),
        (rules.WARPS_RACE, "load_room [barrier] mma commit_a wait_a0"),
        (rules.WARPS_RACE, "store_room [barrier] add commit_a wait_a0"),
        (rules.ARMED_EARLY, "commit_a wait_a0 [barrier] commit_a wait_a1"),
        (rules.ARMED_EARLY, "commit_a [wait_a0] barrier commit_a wait_a1"),
        (rules.NEVER_COMPLETES, "[commit_a] wait_a0"),
        (rules.WRONG_BYTES, "expect [copy_in] wait_a0"),
        (rules.IN_FLIGHT_AT_EXIT, "copy_out [store_wait0]"),
        (rules.IN_FLIGHT_AT_EXIT, "expect copy_in [wait_a0]"),
        (rules.IN_FLIGHT_AT_EXIT, "P:copy_out [P:store_wait0]"),
        (rules.SOURCE_IN_FLIGHT, "P:copy_out P:store_wait0 P:arrive_b [wait_b0] barrier store"),
        (rules.SOURCE_IN_FLIGHT, "P:copy_out [P:store_wait0] P:arrive_b P:store_wait0 wait_b0 barrier store"),
        (rules.SOURCE_IN_FLIGHT, "P:copy_out [P:store_wait0] P:expect P:copy_in P:store_wait0 wait_a0"),
        (rules.PRODUCER_AHEAD, "P:fence load barrier arrive_b [P:wait_b0] P:expect P:copy_in wait_a0"),
        (rules.WARPS_RACE, "P:fence load [barrier] arrive_b P:wait_b0 P:expect P:copy_in wait_a0"),
        (rules.UNPUBLISHED, "P:fence store [fence] barrier arrive_b P:wait_b0 P:copy_out P:store_wait0"),
        (rules.ARMED_EARLY, "arrive_b P:wait_b0 P:arrive_a [wait_a0] arrive_b P:wait_b1"),
    ],
)
def test_each_rule_alone(rule, script):
    """A script is sound, and breaks one rule without its word in brackets."""
    words = f"init_a init_b fence barrier {script}".split()
    assert not hazards([WORDS[word.strip("[]")] for word in words])
    assert broken([WORDS[word] for word in words if word in WORDS]) == {rule}
