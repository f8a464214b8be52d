"""`--ray`, on two nodes that the tests start on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

from kgen_guard import UsageError
from kgen_guard.pool.placement import open_scheduler
from kgen_guard.pool.ray_connection import connected
from support import ray_nodes
from support.example_runner import eventually
from support.kernels import edited
from support.problems import AFFINE, AFFINE_KERNEL, saved

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")
IGNORES_SCALE = edited(AFFINE_KERNEL, ("x * scale", "x"))
# It stops at the problem's first line for as long as the file is there, and says which process it is in.
HELD = """import os, pathlib, time
if os.path.exists({hold!r}):
    pathlib.Path({hold!r} + f"-{{os.getpid()}}").touch()
while os.path.exists({hold!r}):
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def cluster():
    """The head claims two GPUs, which only Ray's accounting ever sees."""
    with ray_nodes.empty_cluster() as cluster:
        ray_nodes.add_node(cluster, num_gpus=2)
        yield cluster


def verdicts(folder):
    def verdict(report):
        return report and (report["verdict"], report["loose"], [gate["status"] for gate in report["gates"]])

    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    return sorted((row["id"], verdict(row["report"]), row["error"]) for row in rows)


@pytest.mark.slow
def test_killing_a_node_mid_audit_loses_and_repeats_no_row(cluster, cli, tmp_path):
    hold = tmp_path / "hold"
    saved(tmp_path, AFFINE, "plain.py")
    saved(tmp_path, HELD.format(hold=str(hold)) + AFFINE, "held.py")
    kernels = ["x = (\n", IGNORES_SCALE, AFFINE_KERNEL, IGNORES_SCALE + "#\n", "y = (\n", None]
    lines = (
        json.dumps({"id": n, "kernel": kernel, "problem_path": "held.py" if n in (2, 3) else "plain.py"})
        for n, kernel in enumerate(kernels)
    )
    saved(tmp_path, "\n".join(lines), "set.jsonl")
    arguments = ["audit", "set.jsonl", "--device", "cpu", "--fail-fast", "--json"]
    assert cli(*arguments, "--out", "local", "--jobs", "1").returncode == 1

    hold.touch()
    second = ray_nodes.add_node(cluster)
    command = [sys.executable, "-m", "kgen_guard", *arguments, "--out", "spread", "--ray", cluster.address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as audit:
        try:
            deadline = time.monotonic() + 300
            while len(held := [int(file.name[5:]) for file in tmp_path.glob("hold-*")]) < 2:
                assert audit.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            assert len({process.pid for process in ray_nodes.processes(second)}.intersection(held)) == 1
            ray_nodes.kill(second)
            hold.unlink()
            summary = json.loads(audit.communicate(timeout=300)[0])
        finally:
            ray_nodes.kill(second)
            audit.kill()
    assert (audit.returncode, summary["rows"], summary["unusable"], summary["loose_pass_strict_pass"]) == (1, 6, 1, 1)
    assert verdicts(tmp_path / "spread") == verdicts(tmp_path / "local")


@pytest.mark.slow
def test_the_slots_of_a_gpu_wait_until_all_of_it_is_free_and_then_keep_others_off(cluster):
    with connected(cluster.address):
        import ray

        from kgen_guard.pool.ray_cluster import gpu_slots

        class Neighbour:
            def gpu(self):
                return os.environ["CUDA_VISIBLE_DEVICES"]

        def neighbour():
            return ray.remote(num_cpus=0, num_gpus=0.1)(Neighbour).remote()

        def gpu_of(slot):
            eventually(slot.process.start)
            return ray.get(slot.process._actor.__ray_call__.remote(Neighbour.gpu))

        before = neighbour()
        taken = ray.get(before.gpu.remote())
        slots = gpu_slots([{"CPU": 1, "GPU": 2}], model=[], jobs=3)
        first, second, third = slots
        assert first.lock is third.lock is not second.lock
        assert [slot.shares_device for slot in slots] == [True, False, True]
        assert gpu_of(first) == gpu_of(third) != taken
        assert not second.process.start()
        ray.kill(before)
        assert gpu_of(second) == taken
        after = neighbour()
        assert not ray.wait([after.gpu.remote()], timeout=2)[0]
        for slot in slots:
            slot.process.close()


@pytest.mark.slow
def test_the_nodes_listen_and_connect_on_loopback_only(cluster):
    hosts = set()
    for process in ray_nodes.processes(cluster.head_node):
        with suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("address", "cause"),
    [("local", "HOST:PORT"), ("ray://127.0.0.1:1", "HOST:PORT"), ("127.0.0.1:{port}", "no Ray cluster answers")],
)
def test_an_unusable_address_is_refused(address, cause):
    with socket.socket() as deaf, pytest.raises(UsageError, match=cause):
        deaf.bind(("127.0.0.1", 0))
        open_scheduler({}, ray=address.format(port=deaf.getsockname()[1])).__enter__()


def test_the_command_line_and_the_reader_of_comparisons_load_neither_ray_nor_torch():
    check = (
        'import sys, kgen_guard.cli, kgen_guard.evals.compare.store; sys.exit({"ray", "torch"} & {*sys.modules} or 0)'
    )
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
