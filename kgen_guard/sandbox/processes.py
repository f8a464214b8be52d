"""Clearing up after a worker, and learning why it died."""

import contextlib
import os
import shutil
from pathlib import Path

import psutil


def kill_descendants(pid: int) -> None:
    """Kill everything below a process, again and again, since its children may be forking."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        while living := [child for child in root.children(recursive=True) if _is_alive(child)]:
            for child in living:
                with contextlib.suppress(psutil.Error):
                    child.kill()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def oom_kills() -> int:
    """How many processes the system has killed for lack of memory since it started."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def empty_folder(folder: Path) -> None:
    """Remove a folder's contents, whatever permissions they were left with. Links are not followed."""
    with contextlib.suppress(OSError):
        folder.chmod(0o700)
        for parent, folders, _ in os.walk(folder):
            for child in (Path(parent, name) for name in folders):
                if not child.is_symlink():
                    child.chmod(0o700)
        for entry in folder.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink()
