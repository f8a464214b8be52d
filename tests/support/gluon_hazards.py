"""Finds the races in one program's trace, had its products and copies taken as long as they may.

Every warp executes the events in order, but may lag the others by any amount until the next barrier. No credit
is given for the barriers and fences that the compiler adds.

A producer warp's events stand as early as they can happen: at the start, or straight after the arrival that it waits
for. The consumers know what it has waited for only once they wait for an mbarrier that it armed later.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class Region(NamedTuple):
    space: str
    """shared, tensor or registers."""
    allocation: int
    cells: int = 1
    """One bit for each element of the allocation."""

    def overlaps(self, other):
        return self.allocation == other.allocation and bool(self.cells & other.cells)


class Event(NamedTuple):
    """
    kind          fields
    load, store   reads or writes, share
    tcgen05       reads, writes, count (1 if it adds to its accumulator)
    wgmma         reads, writes
    copy_in       writes, signal, count (bytes)
    copy_out      reads
    init          signal, count (arrivals)
    expect        signal, count (bytes)
    commit        signal
    arrive        signal
    signal_wait   signal, count (parity)
    wgmma_wait    count (how many may go on)
    store_wait    count (likewise)
    fence, barrier
    """

    kind: str
    reads: tuple[Region, ...] = ()
    writes: tuple[Region, ...] = ()
    signal: Region | None = None
    count: int = 0
    share: object = None
    """Equal for accesses in which each element belongs to the same one warp. None if that is not known."""
    location: str = ""
    by_producer: bool = False

    def __str__(self):
        return f"{self.kind} at {self.location}"


class Hazard(NamedTuple):
    rule: str
    event: Event
    earlier: Event | None = None

    def __repr__(self):
        return f"{self.rule}: {self.event}" + (f", after {self.earlier}" if self.earlier else "")


ASYNCHRONOUS = ("tcgen05", "wgmma", "copy_in", "copy_out")
WAITS = ("signal_wait", "wgmma_wait", "store_wait")

ACCUMULATOR_IN_FLIGHT = "an accumulator is used before a wait for its product"
SOURCE_IN_FLIGHT = "a tile is overwritten before a wait for the product or copy that reads it"
NOT_ARRIVED = "a tile is used before a wait for its copy"
FREED_WITHOUT_BARRIER = "a tile is overwritten with no barrier after the wait that freed it"
UNPUBLISHED = "a thread's store reaches the tensor cores or the copy engine with no fence and barrier between"
WARPS_RACE = "another warp may not have made its access yet"
ARMED_EARLY = "an mbarrier is armed before every thread can have seen its last phase"
NEVER_COMPLETES = "a wait is for a phase that never completes"
WRONG_BYTES = "an mbarrier expects other than the bytes that are copied"
PRODUCER_AHEAD = "the producer copies without a wait for what the consumers did before"
IN_FLIGHT_AT_EXIT = "still in flight at exit"


@dataclass
class _Step:
    """An event that has been passed. Times are counted in barriers."""

    event: Event
    at: int
    fenced: int | None = None
    finished: int | None = None
    """When a wait of the consumers first covered it."""
    awaited_by_producer: bool = False
    committed: bool = False


@dataclass
class _Phase:
    arming: _Step
    covers: list[_Step]
    copied: int = 0
    last_wait: int | None = None


def hazards(trace):
    return list(each_hazard(trace))


def each_hazard(trace):
    """Yield the hazards as they are found, so that a search for one can stop there."""
    checker = _Checker()
    for event in trace:
        checker.step(event)
        yield from checker.found
        checker.found.clear()
    for step in checker.in_flight():
        yield Hazard(IN_FLIGHT_AT_EXIT, step.event)


class _Checker:
    def __init__(self):
        self.found, self.now = [], 0
        self.by_kind, self.accesses = defaultdict(list), defaultdict(list)
        self.initialised, self.phases = {}, defaultdict(list)
        self.consumers_latest = self.producer_follows = None
        self.known_to_producer = []

    def in_flight(self):
        steps = (step for kind in (*ASYNCHRONOUS, "commit") for step in self.by_kind[kind])
        return [step for step in steps if step.finished is None and not step.awaited_by_producer]

    def step(self, event):
        step = _Step(event, self.now)
        self.by_kind[event.kind].append(step)
        self._keep_order(step)
        self._access(step)
        if event.kind == "barrier":
            self.now += 1
            self._forget_settled_accesses()
        elif event.kind == "fence":
            for store in self.by_kind["store"] + self.by_kind["init"]:
                store.fenced = self.now if store.fenced is None else store.fenced
        elif event.kind in ("wgmma_wait", "store_wait"):
            queue = self.by_kind["wgmma" if event.kind == "wgmma_wait" else "copy_out"]
            self._finish(queue[: max(len(queue) - event.count, 0)], event)
        elif event.kind == "init":
            assert event.count == 1, "only mbarriers of one arrival are modelled"
            self.initialised[event.signal] = step
        elif event.signal is not None:
            self._signal(step)

    def _flag(self, rule, step, earlier=None):
        self.found.append(Hazard(rule, step.event, earlier and earlier.event))

    def _keep_order(self, step):
        """A producer's copy may stand after the consumers' events only if it has waited for the latest of them."""
        if not step.event.by_producer:
            self.consumers_latest = step
        elif self.producer_follows is None:
            self.producer_follows = self.consumers_latest
        elif step.event.kind in ASYNCHRONOUS and self.producer_follows is not self.consumers_latest:
            self._flag(PRODUCER_AHEAD, step, self.consumers_latest)

    def _finish(self, steps, wait):
        for step in steps:
            if wait.by_producer and not step.awaited_by_producer:
                step.awaited_by_producer = True
                self.known_to_producer.append(step)
            if not wait.by_producer and step.finished is None:
                step.finished = self.now

    def _published(self, store):
        return store.fenced is not None and store.fenced < self.now

    def _forget_settled_accesses(self):
        """After a barrier, drop the accesses that `_broken_rule` can no longer object to. This only saves time."""
        for accesses in self.accesses.values():
            accesses[:] = [access for access in accesses if not self._is_settled(*access)]

    def _is_settled(self, step, region, wrote):
        if step.event.kind in ASYNCHRONOUS:
            return step.finished is not None
        return not wrote or region.space != "shared" or self._published(step)

    def _access(self, step):
        touched = [(region, False) for region in step.event.reads] + [(region, True) for region in step.event.writes]
        for region, writes in touched:
            for earlier, other, wrote in self.accesses[region.allocation]:
                conflict = (writes or wrote) and region.overlaps(other)
                if conflict and (rule := self._broken_rule(earlier, wrote, step.event, region)):
                    self._flag(rule, step, earlier)
        for region, writes in touched:
            self.accesses[region.allocation].append((step, region, writes))

    def _broken_rule(self, earlier, wrote, event, region):
        """Of two accesses to the same elements, at least one of which writes."""
        kind = earlier.event.kind
        if kind not in ASYNCHRONOUS:
            if wrote and region.space == "shared" and event.kind in ASYNCHRONOUS:
                return None if self._published(earlier) else UNPUBLISHED
            same_warps = event.share is not None and event.share == earlier.event.share
            return None if same_warps or earlier.at < self.now else WARPS_RACE
        if earlier.awaited_by_producer and (event.by_producer or earlier.finished is not None):
            return None  # No barrier is needed: the producer is one warp, and every consumer waits for an mbarrier.
        if earlier.finished is not None:
            return FREED_WITHOUT_BARRIER if not wrote and earlier.finished == self.now else None
        if not wrote:
            return SOURCE_IN_FLIGHT
        if kind == event.kind == "tcgen05" and region in event.writes and event.count and not earlier.committed:
            return None  # The terms of one sum are pipelined in order.
        return NOT_ARRIVED if kind == "copy_in" else ACCUMULATOR_IN_FLIGHT

    def _signal(self, step):
        event, phases = step.event, self.phases[step.event.signal]
        last = phases[-1] if phases else None
        init = self.initialised.get(event.signal)
        if init is None or not self._published(init):
            self._flag(UNPUBLISHED, step, init)
        if event.kind == "signal_wait":
            if event.count % 2 == len(phases) % 2:
                self._flag(NEVER_COMPLETES, step)
            elif last:
                if last.copied != last.arming.event.count:
                    self._flag(WRONG_BYTES, step, last.arming)
                if not event.by_producer:
                    last.last_wait = self.now
                elif last.arming is self.consumers_latest:
                    self.producer_follows = last.arming
                self._finish(last.covers, event)
        elif event.kind == "copy_in":
            if last is None or last.arming.event.kind != "expect" or last.arming.finished is not None:
                self._flag(WRONG_BYTES, step)
            else:
                last.covers.append(step)
                last.copied += event.count
        else:
            if last and (last.arming.finished is None or last.last_wait == self.now):
                self._flag(ARMED_EARLY, step, last.arming)
            covers = self.by_kind["tcgen05"] + self.by_kind["commit"] if event.kind == "commit" else [step]
            for covered in covers:
                covered.committed = True
            phases.append(_Phase(step, covers + self.known_to_producer if event.by_producer else covers))
