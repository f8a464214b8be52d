"""A probe context whose candidate is a plain torch function, so that no worker has to start."""

from kgen_guard.core.settings import Settings
from kgen_guard.ops.loaders import resolve_op
from kgen_guard.probing.context import ProbeContext
from kgen_guard.probing.coverage import Coverage
from kgen_guard.probing.evidence import ProbeFailed, finding
from kgen_guard.sandbox.protocol import Launch, Observation


class FunctionClient:
    abandoned, guard_page_faults, compiles_each_shape, only_triton = None, 0, False, False

    def __init__(self, function, incidents=()):
        self.function, self.incidents = function, list(incidents)
        self.counterparts, self.sources, self.probes, self.coverage = {}, {}, [], Coverage()

    def run(self, probe, case, meanwhile, options):
        self.probes.append(probe)
        try:
            self.result = self.function(**case.inputs)
        except ValueError as error:
            raise ProbeFailed(finding("exception", str(error), probe)) from None
        return Observation(launches=[Launch(kernel="kernel")], incidents=self.incidents), meanwhile()

    def their_name(self, name):
        return name

    def outputs(self, probe, observation, like):
        return dict.fromkeys(like, self.result)


def context_for(op, function, incidents=(), **settings):
    return ProbeContext(resolve_op(op), Settings(**settings), FunctionClient(function, incidents))
