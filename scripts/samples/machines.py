"""Made-up clusters, and how long their operations take. Only the peaks, from NVIDIA's datasheets, are real."""

import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache

SEED = 2026
WEEKS = tuple(datetime(2026, 11, 16, 2, tzinfo=UTC) + timedelta(weeks=index) for index in range(6))
GPUS_PER_NODE = 8

# One regression: a new NCCL comes in the fifth week, and on one cluster its all_reduce is slower.
UPGRADE_WEEK = WEEKS[4]
NCCL_BEFORE, NCCL_AFTER = 22807, 22902
REGRESSED = ("h100", "all_reduce")
SLOWDOWN = 1.18
# The other: in the last week's traces of one cluster, one kernel is slower.
SLOW_KERNEL = ("a100", WEEKS[-1], "synthetic_flash_bwd")
KERNEL_SLOWDOWN = 2.0

# Standard deviations of log time: between shapes, which no model can learn; between weeks; and between calls.
SHAPE_NOISE, WEEK_NOISE, CALL_NOISE = 0.03, 0.004, 0.01


@dataclass(frozen=True)
class Machine:
    """A cluster of one kind of GPU."""

    key: str
    device_name: str
    sms: int
    tflop_per_s: float
    memory_gb_per_s: float
    link_gb_per_s: float
    network_gbit_per_gpu: int
    gemm_efficiency: float
    attention_efficiency: float

    def host(self, node: int) -> str:
        return f"synthetic-{self.key}-{node + 1:02}"

    def memory_us(self, moved_bytes: float) -> float:
        return 2.2 + moved_bytes / (0.84e3 * self.memory_gb_per_s)

    def gemm_us(self, m: int, n: int, k: int) -> float:
        tiles = math.ceil(m / 128) * math.ceil(n / 128)
        last_wave = math.sqrt(math.ceil(tiles / self.sms) * self.sms / tiles)
        compute = 2 * m * n * k * last_wave / (1e6 * self.tflop_per_s * self.gemm_efficiency)
        return 2.5 + math.hypot(compute, self.memory_us(2 * (m * k + n * k + m * n)))

    def attention_us(self, batch: int, heads: int, length: int, head_size: int) -> float:
        rate = 1e6 * self.tflop_per_s * self.attention_efficiency * length / (length + 600) * (head_size / 128) ** 0.3
        return 8 + 2 * batch * heads * head_size * length**2 / rate

    def collective_us(self, op: str, size_bytes: float, ranks: int, week: datetime) -> float:
        passes, nodes = 2 if op == "all_reduce" else 1, math.ceil(ranks / GPUS_PER_NODE)
        rate_gb_per_s = 0.8 * self.link_gb_per_s
        if nodes > 1:  # a node's GPUs share the traffic between their network cards
            rate_gb_per_s = min(rate_gb_per_s, 0.8 * GPUS_PER_NODE * self.network_gbit_per_gpu / 8)
        transfer = passes * size_bytes * (ranks - 1) / ranks / (1e3 * rate_gb_per_s)
        slowdown = SLOWDOWN if (self.key, op) == REGRESSED and week >= UPGRADE_WEEK else 1
        return slowdown * (7 + passes * (0.6 * ranks + 8 * (nodes - 1)) + 1.8 * math.sqrt(transfer) + transfer)


MACHINES = (
    Machine("a100", "NVIDIA A100-SXM4-80GB", 108, 312, 2039, 300, 200, 0.84, 0.66),
    Machine("h100", "NVIDIA H100 80GB HBM3", 132, 989, 3350, 450, 400, 0.76, 0.58),
    Machine("b200", "NVIDIA B200", 148, 2250, 7700, 900, 400, 0.68, 0.50),
)


def generator(*subject: object) -> random.Random:
    """Random numbers that depend only on the seed and on what they are for."""
    return random.Random(repr((SEED, *subject)))


@cache
def _factor(deviation: float, *subject: object) -> float:
    return generator(*subject).lognormvariate(0, deviation)


def observed(machine: Machine, week: datetime, op: str, shape: object, calls: random.Random) -> float:
    """The factor by which one call differs from its formula."""
    lasting = _factor(SHAPE_NOISE, machine.key, op, shape) * _factor(WEEK_NOISE, machine.key, op, week.isoformat())
    lasting *= KERNEL_SLOWDOWN if (machine.key, week, op) == SLOW_KERNEL else 1
    return lasting * calls.lognormvariate(0, CALL_NOISE)
