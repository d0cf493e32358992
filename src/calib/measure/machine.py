"""The device to measure, and the software on it. ROCm builds of PyTorch answer to `cuda`, so GPUs share one path."""

import math
import os
import platform
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from calib.warehouse.errors import CalibError

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The share of free memory that a step may take. A CPU that runs out has its process killed, so it gets more room.
MEMORY_SHARES = {"cuda": 0.85, "cpu": 0.5}
PROBE_SIZES = (1024, 2048, 4096, 8192)
LONG_ENOUGH_PROBE_S = 0.01
PROBE_REPEATS = 3
KIB = 1024
OLDEST_TORCH = (2, 4)  # the first with RMSNorm

_MEMORY_LIMITS = ("memory.max", "memory.limit_in_bytes")  # cgroups, versions 2 and 1
_DRIVER_FILES = ("/sys/module/nvidia/version", "/sys/module/amdgpu/version")


@dataclass(frozen=True, slots=True)
class Machine:
    """One device, and the type that it trains in."""

    device: torch.device
    dtype: str

    @property
    def on_gpu(self) -> bool:
        """Whether work is queued, and runs after its call has returned."""
        return bool(self.device.type == "cuda")

    @property
    def name(self) -> str:
        """As the driver spells it. A CPU with more threads is another device."""
        if self.on_gpu:
            return str(torch.cuda.get_device_name(self.device))
        threads = torch.get_num_threads()
        return f"{_processor()} ({threads} thread{'s' * (threads > 1)})"

    @property
    def fp8_type(self) -> torch.dtype:
        """AMD's MI300 series has an fp8 of its own."""
        on_mi300 = (
            self.on_gpu and torch.version.hip and "gfx94" in torch.cuda.get_device_properties(self.device).gcnArchName
        )
        return torch.float8_e4m3fnuz if on_mi300 else torch.float8_e4m3fn

    def software(self) -> dict[str, str | None]:
        """The versions that the times depend on."""
        return {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
            "nccl": self.nccl_version(),
            "driver": next(filter(None, map(_text_of, _DRIVER_FILES)), None) if self.on_gpu else None,
            "system": platform.platform(),
        }

    def nccl_version(self) -> str | None:
        """That of RCCL, on ROCm."""
        if not (self.on_gpu and torch.distributed.is_available() and torch.distributed.is_nccl_available()):
            return None
        return ".".join(map(str, torch.cuda.nccl.version()))

    def synchronise(self) -> None:
        """Wait for the work that is queued."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def responds(self) -> bool:
        """Whether the device still works. After an illegal access, a GPU fails every call until the process ends."""
        try:
            self.synchronise()
        except RuntimeError:
            return False
        return True

    def usable_memory_bytes(self) -> float:
        """What one training step may take."""
        free = torch.cuda.mem_get_info(self.device)[0] if self.on_gpu else _free_host_bytes()
        return float(MEMORY_SHARES[self.device.type] * free)

    def flops_per_s(self) -> float:
        """The rate of a large product, rounded down to a power of two so that noise seldom changes the catalogue."""
        for size in PROBE_SIZES:
            matrix = torch.ones(size, size, device=self.device, dtype=TORCH_DTYPES[self.dtype])
            seconds = min(self._product_s(matrix) for _ in range(PROBE_REPEATS))
            if seconds > LONG_ENOUGH_PROBE_S:
                break
        return math.pow(2, math.floor(math.log2(2 * size**3 / seconds)))

    def _product_s(self, matrix: torch.Tensor) -> float:
        self.synchronise()
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        self.synchronise()
        return time.perf_counter() - start


def find_machine(*, cpu: bool, dtype: str | None, index: int = 0) -> Machine:
    """A GPU if PyTorch sees one, else the CPU. By default a GPU trains in 16 bits and a CPU in 32."""
    # Only the first two numbers count: a vendor's `2.4.0a0+nv24.07` would sort before 2.4.
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise CalibError(f"measuring needs PyTorch {oldest} or later, and this is {torch.__version__}.")
    if dtype is not None and dtype not in TORCH_DTYPES:
        raise CalibError(f"can't measure in {dtype!r}. Choose one of {', '.join(TORCH_DTYPES)}.")
    if cpu or not torch.cuda.is_available():
        return Machine(torch.device("cpu"), dtype or "fp32")
    if index >= (count := torch.cuda.device_count()):
        raise CalibError(f"this node has {count} GPUs, too few for local rank {index}. Lower --nproc-per-node.")
    torch.cuda.set_device(index)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if dtype == "bf16" and not has_bf16:
        raise CalibError(f"{torch.cuda.get_device_name(index)} has no bf16 arithmetic. Pass --dtype fp16.")
    return Machine(torch.device("cuda", index), dtype or ("bf16" if has_bf16 else "fp16"))


def host_name() -> str:
    """Without the domain, as nccl-tests prints it."""
    return socket.gethostname().partition(".")[0]


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed. Only a GPU's own allocator has a type of error for that."""
    words = "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc"
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or re.search(words, str(error)) is not None


def _text_of(path: str | Path) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def _processor() -> str:
    named = re.search(r"^model name\s*:(.+)", _text_of("/proc/cpuinfo"), re.MULTILINE)
    return " ".join(named[1].split()) if named else f"{platform.processor() or platform.machine()} CPU"


def _free_host_bytes() -> int:
    """The free memory, or the limit of the container or the Slurm job if that is lower."""
    available = re.search(r"MemAvailable:\s*(\d+)", _text_of("/proc/meminfo"))
    free = KIB * int(available[1]) if available else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = []
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)", _text_of("/proc/self/cgroup"), re.MULTILINE):
        for part in (Path(group), *Path(group).parents):
            limits += [_text_of(Path("/sys/fs/cgroup", controller, part, name)) for name in _MEMORY_LIMITS]
    return min([free, *(int(limit) for limit in limits if limit.isdigit())])
