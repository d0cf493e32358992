"""Training steps of one configuration, timed or recorded."""

import json
import os
import re
import tempfile
import time
from pathlib import Path

import torch
from torch import profiler

from calib.measure.catalogue import Configuration
from calib.measure.machine import TORCH_DTYPES, Machine, host_name
from calib.measure.tables import timestamp
from calib.measure.transformer import Transformer
from calib.warehouse.errors import CalibError

WARM_UP_STEPS = 2  # the first allocates the optimizer's state, and the second the memory that later ones reuse
RECORDED_STEPS = 10
LEARNING_RATE = 1e-5
SILENT_LOG_LEVEL = "6"  # at any lower one, the profiler prints two lines for every recording

_KERNEL = re.compile(rb'"cat":\s*"kernel"')


class Trainer:
    """Weights and AdamW in 32 bits, with autocast to the machine's type, on one batch of random tokens."""

    def __init__(self, machine: Machine, configuration: Configuration) -> None:
        self._machine = machine
        shape = (2, configuration.micro_batch, configuration.seq_len)
        with machine.device:
            self._model = Transformer(configuration.architecture)
            self._tokens, self._targets = torch.randint(configuration.architecture.vocab_size, shape)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=LEARNING_RATE, fused=True)
        # Unscaled, most fp16 gradients are zeros, which a GPU multiplies faster than real numbers.
        self._scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.dtype == "fp16")
        warmed = 0
        while warmed < WARM_UP_STEPS:
            scale = self._scaler.get_scale()
            self.step()
            warmed += self._scaler.get_scale() >= scale or scale <= 1  # a step that overflowed updated nothing

    def step(self) -> float:
        """Train once, and give the seconds that it took."""
        start = time.perf_counter()
        device, dtype = self._machine.device.type, self._machine.dtype
        with profiler.record_function("forward"), torch.autocast(device, TORCH_DTYPES[dtype], enabled=dtype != "fp32"):
            loss = self._model(self._tokens, self._targets)
        with profiler.record_function("backward"):
            self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._machine.synchronise()
        return time.perf_counter() - start

    def record(self, steps: int = RECORDED_STEPS) -> tuple[bytes, list[float]]:
        """The profiler's trace of some steps, with shapes, and the seconds that each took."""
        os.environ.setdefault("KINETO_LOG_LEVEL", SILENT_LOG_LEVEL)
        activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * self._machine.on_gpu]
        plan = profiler.schedule(wait=0, warmup=1, active=steps, repeat=1)
        session = profiler.profile(activities=activities, schedule=plan, record_shapes=True)
        session.preset_metadata_json("calib", json.dumps(self._labels()))
        seconds = []
        with session:
            for _ in range(1 + steps):
                seconds.append(self.step())
                session.step()
        with tempfile.TemporaryDirectory(prefix="calib-") as folder:
            path = Path(folder, "trace.json")
            session.export_chrome_trace(str(path))
            trace = path.read_bytes()
        if self._machine.on_gpu and not _KERNEL.search(trace):
            raise CalibError(
                "the profiler recorded no kernels. Stop any other profiler, and set KINETO_LOG_LEVEL=2 to see why."
            )
        return trace, seconds[1:]

    def _labels(self) -> dict[str, str | None]:
        software = self._machine.software()
        return {
            "device": self._machine.name,
            "version": software["torch"],
            "driver": software["driver"],
            "measured_at": timestamp(),
            "host": host_name(),
        }
