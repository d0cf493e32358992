"""What a collective or a send costs, given where its ranks lie: in one NVLink domain, or across the network."""

import numpy as np

from calib.forecast.step.config_arrays import Flags, Floats, PlanArrays
from calib.forecast.step.op_costs import OperationCosts, uncalibrated
from calib.forecast.step.operation import Transfer

# Both were chosen on the published runs of llm-foundry, vTrain and Megatron (A100 and H100, 2022-23).
LINK_EFFICIENCY = 0.8  # of a link's or a network's line rate
HOP_LATENCY_S = 10e-6
BYTES_PER_GBIT = 1e9 / 8


class Fabric:
    """The links of some plans. A group's ranks lie `stride` GPUs apart."""

    def __init__(self, plans: PlanArrays, costs: OperationCosts) -> None:
        self._plans, self._costs = plans, costs
        self._port_rate = plans.network_gbit_per_gpu * BYTES_PER_GBIT

    def _in_domain(self, ranks: Floats, stride: Floats | float) -> Floats:
        return np.asarray(np.clip(self._plans.nvlink_domain // stride, 1, ranks))

    def ring(
        self, op: str, size: Floats, ranks: Floats, stride: Floats | float, *, one_port: Flags | bool = False
    ) -> Transfer:
        """A ring collective of `size` bytes. It leaves a domain by the ports of all its ranks there, or by one."""
        near, rounds = self._in_domain(ranks, stride), 2 if op == "all_reduce" else 1
        line_s = rounds * size * (ranks - 1) / ranks / (np.where(one_port, 1, near) * self._port_rate)
        return self._transfer(op, size, size, ranks, stride, line_s, rounds * (np.ceil(ranks / near) - 1))

    def all_to_all(self, size: Floats, ranks: Floats, stride: Floats | float, remote: Floats | None = None) -> Transfer:
        """Each rank shares out `size` bytes. `remote` of them leave its domain: by default, an even share."""
        away = 1 - 1 / self.domains(ranks, stride)
        remote = size * away if remote is None else remote
        even_size = remote / np.where(away > 0, away, 1.0)  # of a plain all-to-all that loads the network as much
        return self._transfer("all_to_all", size, even_size, ranks, stride, remote / self._port_rate, 1.0)

    def domains(self, ranks: Floats, stride: Floats | float) -> Floats:
        """The NVLink domains that a group spans."""
        return np.asarray(np.ceil(ranks / self._in_domain(ranks, stride)))

    def _transfer(
        self,
        op: str,
        size: Floats,
        network_size: Floats,
        ranks: Floats,
        stride: Floats | float,
        line_s: Floats,
        hops: Floats | float,
    ) -> Transfer:
        plans, costs = self._plans, self._costs
        crosses = (self.domains(ranks, stride) > 1) & (size > 0)
        if not costs.is_calibrated_across_nodes(op):
            across_s = crosses * (line_s / LINK_EFFICIENCY + HOP_LATENCY_S * hops)
            return Transfer(costs.inside_node(op, size, self._in_domain(ranks, stride)), uncalibrated(across_s))
        nodes = np.ceil(ranks / np.clip(plans.gpus_per_node // stride, 1, ranks))
        measured = costs.across_nodes(op, np.where(crosses, network_size, size) * (nodes > 1), ranks, nodes)
        # The measurements may be of a faster network than the one that is asked about, or of one NVLink domain.
        floor = uncalibrated(line_s * crosses * (plans.network_stated | (plans.nvlink_domain > plans.gpus_per_node)))
        inside = costs.inside_node(op, size * (nodes == 1), ranks)
        return Transfer(inside, np.where(measured[0] >= floor[0], measured, floor))

    def send(self, size: Floats, ports: Floats | float) -> Transfer:
        """A send between pipeline stages. Between domains it is split over the ports of several ranks."""
        sent, spans = (self._plans.pp > 1) & (size > 0), self._plans.n_gpus > self._plans.nvlink_domain
        inside, across = sent & ~spans, sent & spans
        return Transfer(
            uncalibrated(inside * (HOP_LATENCY_S + self._costs.over_link(size * inside) / LINK_EFFICIENCY)),
            uncalibrated(across * (HOP_LATENCY_S + size / ports / self._port_rate / LINK_EFFICIENCY)),
        )
