"""A judge on a Ray node: an actor that keeps the same judge process as a local run does."""

from __future__ import annotations

import socket
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kgen_guard import __version__
from kgen_guard.core import plugins
from kgen_guard.core.errors import UsageError
from kgen_guard.core.settings import Settings
from kgen_guard.core.sources import read_text
from kgen_guard.core.text import one_line
from kgen_guard.pool.judges.process import JudgeProcess
from kgen_guard.pool.judges.work import JudgeLost, Result, Unjudged, Work

_DISMISSAL_SECONDS = 15.0
_Files = dict[str, str]


class RayJudge:
    """Nodes need not share a file system, so the files of a user's op and gates travel with the work."""

    def __init__(self, settings: Settings, alone: bool = False, **needs: Any) -> None:
        files: _Files = {}
        gates = tuple(_packed(gate, files) if isinstance(gate, str) else gate for gate in settings.extra_gates)
        keeper: Any = ray.remote(_Keeper)
        self._actor = keeper.options(num_cpus=1, **needs).remote()
        self._opened = self._actor.open.remote(
            settings.model_copy(update={"extra_gates": gates}), alone, files, _versions()
        )

    def ready(self) -> bool:
        return bool(ray.wait([self._opened], timeout=1.0)[0] and fetched(self._opened))

    def do(self, work: Work) -> Result:
        files: _Files = {}
        try:
            work = replace(work, op=work.op and _packed(work.op, files))
        except UsageError as error:
            return Unjudged(str(error))
        result: Result = fetched(self._actor.do.remote(work, files))
        return result

    def dismiss(self) -> None:
        if ray.wait([self._opened], timeout=0)[0]:
            with suppress(RayError):
                ray.get(self._actor.close.remote(), timeout=_DISMISSAL_SECONDS)
        self.stop()

    def stop(self) -> None:
        ray.kill(self._actor)


def fetched(reference: Any) -> Any:
    """What a remote call returned, or what it raised."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, (UsageError, JudgeLost)):
            raise error.cause from None
        raise JudgeLost(one_line(f"its Ray node failed with {error.cause!r}", 600)) from None
    except RayError as error:
        raise JudgeLost(one_line(f"its Ray worker was lost, or lacks kgen-guard: {error}", 600)) from None


def _packed(spec: str, files: _Files) -> str:
    """The spec as a node will know it. A path below the working folder is kept, so replay commands still hold."""
    if (parts := plugins.split(spec)) is None:
        return spec
    path, name = parts
    source = read_text(path, "file")
    if path.is_absolute() or ".." in path.parts:
        path = Path(plugins.digest(source)[:12], path.name)
    files[str(path)] = source
    return f"{path}:{name}"


def _versions() -> str:
    builds = (f"{name} {version(name).partition('+')[0]}" for name in ("torch", "triton"))
    return ", ".join([f"kgen-guard {__version__}", *builds])


class _Keeper:
    """Runs on the node."""

    def open(self, settings: Settings, alone: bool, files: _Files, versions: str) -> bool:
        self._folder = TemporaryDirectory(prefix="kgen-guard-node-")
        self._judge = JudgeProcess(settings, alone, Path(self._folder.name))
        self._unpack(files)
        if _versions() != versions:
            raise UsageError(f"the Ray node {socket.gethostname()} has {_versions()}, but this machine has {versions}")
        return True

    def do(self, work: Work, files: _Files) -> Result:
        self._unpack(files)
        return self._judge.do(work)

    def close(self) -> None:
        self._judge.dismiss()
        self._folder.cleanup()

    def _unpack(self, files: _Files) -> None:
        for name, source in files.items():
            file = Path(self._folder.name, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source, encoding="utf-8")
