"""The process that compute-sanitizer runs: it imports the candidate, and makes the call saved in its folder."""

import resource

import torch

from kgen_guard.sandbox import arena, sanitizer
from kgen_guard.sandbox.limits import MAX_FILE_BYTES
from kgen_guard.worker.probe_worker import ProbeWorker

if __name__ == "__main__":
    shared = arena.Arena(arena.create())  # First, since the limit on files applies to it too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))
    load, run = torch.load(sanitizer.REQUESTS_FILE, weights_only=False)
    worker = ProbeWorker(load, shared)
    worker.load()
    worker.handle(run)
    print(sanitizer.FINISHED, flush=True)
