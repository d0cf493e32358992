import os
import socket
import subprocess
import sys

LOOPBACK = "127.0.0.1"


def run_two_ranks(torch, arguments, *, nodes, **environment):
    """Run Python twice, as torchrun would but meeting on the loopback address only. Gives what rank 0 printed."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = os.environ | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": str(2 // nodes),
        **environment,
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=shared | {"RANK": str(rank), "GROUP_RANK": str(rank % nodes)},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        leader, other = (rank.communicate(timeout=240)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert ([rank.returncode for rank in ranks], other) == ([0, 0], b"")
    return leader
