"""Ray nodes that a test starts on loopback. Run as a program, this file is one such node."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray finds its own address by opening a socket to a public host, and listens on that address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_period_ms": "1000",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Node:
    def __init__(self, folder, *arguments):
        log = folder / f"node-{time.monotonic_ns()}.log"
        common = ("--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=80000000", "--block")
        ports = ("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0")
        with log.open("w") as output:
            self.process = psutil.Popen(
                [sys.executable, "-u", __file__, "start", *common, *ports, *arguments],
                cwd=folder,
                env={**os.environ, **ENVIRONMENT, "RAY_TMPDIR": str(folder), "TMPDIR": str(folder)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        deadline = time.monotonic() + 180
        while "Ray runtime started" not in log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(log.read_text())
            time.sleep(0.1)

    def family(self):
        with suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def kill(self):
        """As a power cut would: none of its processes gets to see another die."""
        family = self.family()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in family:
                with suppress(psutil.Error):
                    action(process)
        self.process.wait()


def head(folder, *arguments):
    port = free_port()
    quiet = ("--disable-usage-stats", "--include-dashboard=false", "--no-monitor")
    node = Node(folder, "--head", f"--port={port}", *quiet, *arguments)
    node.address = f"127.0.0.1:{port}"
    return node


if __name__ == "__main__":
    from ray._private.node import Node as RayNode
    from ray.scripts.scripts import main

    # Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
    assert callable(RayNode.start_api_server)
    RayNode.start_api_server = lambda *_, **__: None
    main()
