"""Says of one wait, fence or barrier of a trace whether anything relies on it alone.

It searches the trace and keeps no state, so it is a second opinion on the checker's silences.
"""

from support.gluon_hazards import ASYNCHRONOUS, WAITS


def overlap(these, those):
    return any(this.overlaps(that) for this in these for that in those)


def conflict(first, second):
    return overlap(first.writes, second.reads + second.writes) or overlap(first.reads, second.writes)


class Dependences:
    """Events are named by their positions."""

    def __init__(self, trace):
        self.trace = trace
        self.covers = {wait: self.covered_by(wait, trace[wait].count) for wait in self.find(*WAITS)}
        self.next_use = {operation: self._next_use(operation) for operation in self.find(*ASYNCHRONOUS)}

    def find(self, *kinds, start=0, stop=None):
        return [at for at in range(len(self.trace))[start:stop] if self.trace[at].kind in kinds]

    def covered_by(self, wait, pending):
        """The products and copies that are certain to be over after a wait."""
        event = self.trace[wait]
        if event.kind != "signal_wait":
            queue = self.find("wgmma" if event.kind == "wgmma_wait" else "copy_out", stop=wait)
            return set(queue[::-1][pending:])
        own = [at for at in self.find("commit", "copy_in", stop=wait) if self.trace[at].signal == event.signal]
        return set(self.find("tcgen05", stop=own[-1]) if own and self.trace[own[-1]].kind == "commit" else own)

    def _next_use(self, operation):
        """The first event that needs an operation to be over, or else the exit."""
        event = self.trace[operation]
        for at, later in enumerate(self.trace[operation + 1 :], operation + 1):
            if conflict(event, later) and not (event.kind == later.kind == "tcgen05" and later.count):
                return at
        return len(self.trace)

    def timely_waits(self, operation):
        return [wait for wait, over in self.covers.items() if operation in over and wait < self.next_use[operation]]

    def rely_on_wait(self, wait):
        return {operation for operation in self.covers[wait] if self.timely_waits(operation) == [wait]}

    def _stretch(self, at):
        """From the last event of the same kind to the next."""
        others = self.find(self.trace[at].kind)
        return max((x for x in others if x < at), default=0), min((x for x in others if x > at), default=None)

    def _fenced_by(self, fence):
        stores = (self.trace[at] for at in self.find("store", start=self._stretch(fence)[0], stop=fence))
        return [store for store in stores if store.writes[0].space == "shared"]

    def rely_on_fence(self, fence):
        """The products and copies that read a store, or signal an mbarrier, that only this fence publishes."""
        start, stop = self._stretch(fence)
        stores = self._fenced_by(fence)
        signals = {self.trace[at].signal for at in self.find("init", start=start, stop=fence)}
        users = {at: self.trace[at] for at in self.find(*ASYNCHRONOUS, start=fence, stop=stop)}
        return {at for at, user in users.items() if user.signal in signals or any(conflict(x, user) for x in stores)}

    def rely_on_barrier(self, barrier):
        start, stop = self._stretch(barrier)
        accessed = [self.trace[at] for at in self.find("load", "store", start=start, stop=barrier)]
        accessed = [event for event in accessed if (event.reads + event.writes)[0].space != "registers"]
        fenced = [store for at in self.find("fence", start=start, stop=barrier) for store in self._fenced_by(at)]
        waited = (at for at in self.next_use if start < min(self.timely_waits(at)) < barrier)
        freed = [region for at in waited if not self.trace[at].by_producer for region in self.trace[at].reads]

        def relies(event):
            others = [x for x in accessed if x.share is None or x.share != event.share]
            others += fenced if event.kind in ASYNCHRONOUS else []
            return overlap(freed, event.writes) or any(conflict(other, event) for other in others)

        return {
            at for at in self.find("load", "store", *ASYNCHRONOUS, start=barrier, stop=stop) if relies(self.trace[at])
        }
