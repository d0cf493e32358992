import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

LOOPBACK = "127.0.0.1"
MIB = 1 << 20


@pytest.fixture
def store(torch):
    """The meeting point that torchrun would provide, but listening on the loopback address only."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def test_two_gloo_ranks_time_three_collectives_that_ingest_reads(store, cli):
    command = [
        sys.executable,
        "-m",
        "calib",
        "measure",
        "--out",
        "out",
        "--cpu",
        "--max-mib",
        "1.5",
        "--format",
        "json",
    ]
    shared = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",  # each rank plays a node
    }
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": rank, "GROUP_RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        leader, other = (rank.communicate(timeout=240)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert ([rank.returncode for rank in ranks], other) == ([0, 0], b"")
    assert [(row["kind"], row["status"]) for row in json.loads(leader)] == [("collective", "measured")] * 3

    assert cli("ingest", "out", "--jobs", 1).status == 0
    query = "select op, bytes, ranks, nodes, timing from measurements where excluded is null and hosts is not null"
    assert {tuple(row.values()) for row in cli("sql", query, "--format", "json").rows} == {
        (op, size, 2, 2, "benchmark")
        for op in ("all_reduce", "all_gather", "reduce_scatter")
        for size in (MIB, 3 * MIB // 2)
    }


def test_collectives_are_found_under_the_names_that_older_releases_give_them(torch, monkeypatch):
    from calib.measure.collectives import CALLS

    older = SimpleNamespace(
        all_gather_into_tensor=lambda into, source, group: (into, source),
        reduce_scatter_tensor=lambda into, source, group: (into, source),
    )
    monkeypatch.setattr("calib.measure.collectives.distributed", older)
    assert CALLS["all_gather"]("whole", "share", None) == ("whole", "share")
    assert CALLS["reduce_scatter"]("whole", "share", None) == ("share", "whole")
