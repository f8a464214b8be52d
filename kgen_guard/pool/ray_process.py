"""A verifier process on a Ray node, kept by an actor."""

import socket
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kgen_guard import __version__
from kgen_guard.core import plugins
from kgen_guard.core.errors import UsageError, VerifierError
from kgen_guard.core.records import Progress
from kgen_guard.core.sources import read_text
from kgen_guard.core.text import one_line
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.process import Call, Check, ProcessLost, VerifierProcess

_FALSE_STARTS = 5
_STOP_SECONDS = 15.0


class RayProcess:
    """Has the methods of `VerifierProcess`, but reports no progress. `placement` holds the actor's options."""

    def __init__(self, **placement: Any) -> None:
        self._placement, self._false_starts = placement, list[ProcessLost]()
        self._actor: Any = None
        self._pending: Any = None
        """The call that the actor has yet to answer."""

    def start(self) -> bool:
        """Return whether the actor answers within a second. It waits for a node if the cluster is full."""
        if len(self._false_starts) >= _FALSE_STARTS:
            raise VerifierError(f"no verifier process can be started: {self._false_starts[-1]}")
        self._actor = self._actor or ray.remote(_Actor).options(**self._placement).remote()
        self._pending = self._pending or self._actor.check_versions.remote(_versions())
        if not ray.wait([self._pending], timeout=1.0)[0]:
            return False
        try:
            self._answer()
        except ProcessLost as lost:
            self._false_starts.append(lost)
            return False
        self._false_starts.clear()
        return True

    def run(self, call: Call, check: Check, progress: Progress | None = None) -> Any:
        """Run the call on the node. The user's op and gate files go with it, as nodes need share no file system."""
        files: dict[str, str] = {}
        op, settings = call.task.op, call.task.settings
        if isinstance(op, OpRef) and isinstance(op.spec, str):
            op = replace(op, spec=_pack(op.spec, files))
        settings = settings.model_copy(
            update={"extra_gates": tuple(_pack(gate, files) for gate in settings.extra_gates)}
        )
        task = replace(call.task, op=op, settings=settings)
        self._pending = self._actor.run_with_files.remote(replace(call, task=task), files)
        try:
            while not ray.wait([self._pending], timeout=0.25)[0]:
                check()
        except BaseException:
            self.close()
            raise
        return self._answer()

    def stop(self) -> None:
        """Stop an idle actor's process, and keep the actor."""
        if actor := self._actor:
            with suppress(RayError):
                ray.get(actor.stop.remote(), timeout=_STOP_SECONDS)

    def close(self) -> None:
        if self._pending is None:
            self.stop()
        if self._actor is not None:
            ray.kill(self._actor)
        self._actor = self._pending = None

    def _answer(self) -> Any:
        try:
            return fetch(self._pending)
        except ProcessLost:
            self.close()
            raise
        finally:
            self._pending = None


class _Actor(VerifierProcess):
    def check_versions(self, expected: str) -> None:
        if _versions() != expected:
            raise UsageError(f"the Ray node {socket.gethostname()} has {_versions()}, but this machine has {expected}")

    def run_with_files(self, call: Call, files: dict[str, str]) -> Any:
        with TemporaryDirectory(prefix="kgen-guard-node-") as folder:
            for name, source in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_text(source, encoding="utf-8")
            return self.run(replace(call, folder=folder), check=lambda: None)


def fetch(reference: Any) -> Any:
    """Return a remote call's result, or raise its error. Raise ProcessLost if its worker or node failed."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, (UsageError, VerifierError)):
            raise error.cause from None
        message = f"its Ray node failed with {error.cause!r}"
    except RayError as error:
        message = f"its Ray worker was lost, or lacks kgen-guard: {error}"
    raise ProcessLost(one_line(message, 600), "process_lost")


def _pack(spec: str, files: dict[str, str]) -> str:
    """Add the spec's file, if it has one, to `files`, and return the spec as a node will know it."""
    if (parts := plugins.split(spec)) is None:
        return spec
    path, name = parts
    source = read_text(path, "file")
    # A path below the working folder is kept, so that replay commands still hold.
    if path.is_absolute() or ".." in path.parts:
        path = Path(plugins.digest(source)[:12], path.name)
    files[str(path)] = source
    return f"{path}:{name}"


@cache
def _versions() -> str:
    """Return the versions without loading torch. Nightly torch installs Triton under another name."""
    names = {name: packages_distributions().get(name, [name])[0] for name in ("torch", "triton")}
    builds = (f"{name} {version(distribution).partition('+')[0]}" for name, distribution in names.items())
    return ", ".join([f"kgen-guard {__version__}", *builds])
