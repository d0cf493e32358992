"""Collectives. The network takes the place of compute in the base, so the slower of network and link sets the pace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.calibrate.models.physics import Array, Columns, Flags, Physics, Term, kilobytes

# No datasheet of a GPU gives its cluster's network. These are only where the fit starts.
ASSUMED_NIC_GB_PER_S = 25.0  # one 200 Gbit/s adapter for each GPU
ASSUMED_NODE_GB_PER_S = 400.0
SWITCH_RANKS, SOCKET_RANKS = 2, 4
DIRECT = ("all_to_all", "send_recv", "gather", "scatter")  # no ring: ranks send to each other, all at once
UNDIVIDED = ("broadcast", "reduce", "send_recv")  # no rank has a share of the buffer


def _is_one_of(ops: NDArray[Any], names: tuple[str, ...]) -> Flags:
    return np.fromiter((op in names for op in ops), bool, len(ops))


def _amounts(shape: Columns, sms: int) -> dict[str, Array]:
    ranks, nodes = shape["ranks"], shape["nodes"]
    passes = 1.0 + (shape["op"] == "all_reduce")
    local_ranks = np.maximum(ranks / nodes, 1)
    link_kb = kilobytes(shape["link_bytes"])
    node_kb, network_kb = link_kb * (local_ranks > 1), link_kb * (nodes > 1)
    direct, divided = _is_one_of(shape["op"], DIRECT), ~_is_one_of(shape["op"], UNDIVIDED)
    # Rings spread a node's traffic over all its adapters; a direct send has only its own.
    adapter_kb = network_kb * np.where(direct, 1 - 1 / nodes, 1 / local_ranks)
    return {
        "launch": np.ones_like(link_kb),
        "hop": ~direct * passes * (local_ranks - 1),
        "peer": direct * np.log2(local_ranks),
        # Protocols and channels change with size, so bandwidth keeps rising up to hundreds of megabytes.
        "ramp": np.sqrt(node_kb),
        "link": node_kb,
        # Bus bandwidth leaves out a rank's own share, which it must still copy. It matters most with two ranks.
        "own_share": divided * kilobytes(shape["bytes"]) / ranks,
        # On PCIe, more ranks mean traffic through shared switches, and then between sockets.
        "shared_switch": node_kb * (local_ranks > SWITCH_RANKS),
        "shared_socket": node_kb * (local_ranks > SOCKET_RANKS),
        "network_hop": passes * np.log2(nodes),
        "network_ramp": np.sqrt(adapter_kb / ASSUMED_NIC_GB_PER_S),
        "adapter": adapter_kb / ASSUMED_NIC_GB_PER_S,
        "node_uplink": network_kb / ASSUMED_NODE_GB_PER_S,
    }


def _features(shape: Columns, sms: int) -> dict[str, Array]:
    return {
        "bytes": np.log2(shape["bytes"]),
        "chunk": np.log2(shape["bytes"] / shape["ranks"]),  # NCCL picks its protocol by this
        "ranks": 2 * np.log2(shape["ranks"]),
        "nodes": 2 * np.log2(shape["nodes"]),
        "across_nodes": 8 * (shape["nodes"] > 1),
    }


# The starting values were chosen on AIConfigurator's NCCL tables and on public nccl-tests logs, V100 to B200.
# Stored models refer to these terms and features. To change one, add an upgrade in calibrate/prediction/document.py.
COLLECTIVE = Physics(
    terms={
        "launch": Term("overhead", 7.0),
        "hop": Term("overhead", 0.7),
        "peer": Term("overhead", 1.0),
        "ramp": Term("overhead", 2.0, "link_gb_per_s", power=0.5),
        "link": Term("memory", 1.1, "link_gb_per_s", prior_weight=30),
        "own_share": Term("memory", 0.25, "link_gb_per_s", prior_weight=5),
        "shared_switch": Term("memory", 0.03, "link_gb_per_s", prior_weight=30),
        "shared_socket": Term("memory", 0.03, "link_gb_per_s", prior_weight=30),
        "network_hop": Term("overhead", 8.0),
        "network_ramp": Term("overhead", 2.0),
        "adapter": Term("compute", 1.1),
        "node_uplink": Term("compute", 0.5),
    },
    amounts=_amounts,
    features=_features,
    start_sharpness=4.0,
    category="op",
)
