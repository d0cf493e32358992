"""Small traces, written event by event."""

import json
from itertools import count

from calib.ingest.content import Content
from calib.ingest.reading import ReadOptions
from calib.ingest.trace import reader

H100 = "NVIDIA H100 80GB HBM3"
BF16 = "c10::BFloat16"
EPOCH_NS = 1_767_225_600 * 10**9  # 2026-01-01


class Typed(list):
    """The dimensions of a tensor that has a dtype of its own."""

    def __init__(self, dims, dtype):
        super().__init__(dims)
        self.dtype = dtype


def shapes(*dims, dtype=BF16, values=None):
    """An operator's arguments. A slot that isn't a list is a scalar with that value, or None."""
    scalar_types = ["" if slot is None else "Scalar" for slot in dims]
    return {
        "Input Dims": [slot if isinstance(slot, list) else [] for slot in dims],
        "Input type": [
            getattr(slot, "dtype", dtype) if isinstance(slot, list) else scalar
            for slot, scalar in zip(dims, scalar_types, strict=True)
        ],
        "Concrete Inputs": values or ["" if slot is None or isinstance(slot, list) else str(slot) for slot in dims],
    }


def comms(name, elements_in, elements_out=None, ranks=(0, 1), group="0", **more):
    return {
        "Collective name": name,
        "In msg nelems": elements_in,
        "Out msg nelems": elements_out or elements_in,
        "Group size": len(ranks),
        "dtype": "Float",
        "Process Group Name": group,
        "Process Group Ranks": str(list(ranks)),
        **more,
    }


class Trace:
    def __init__(self, device=H100, gpus=1, **envelope):
        devices = [{"id": index, "name": device} for index in range(gpus)] if device is not None else []
        self.envelope = {"schemaVersion": 1, "deviceProperties": devices, **envelope}
        self.events = []
        self._correlations = count(1)

    def event(self, cat, name, ts, dur, args=None, pid=7, tid=7):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
        self.events.append(event | ({"args": args} if args else {}))
        return self

    def op(self, name, ts, dur, args=None, tid=7):
        return self.event("cpu_op", name, ts, dur, args, tid=tid)

    def annotation(self, name, ts, dur, args=None, tid=7):
        return self.event("user_annotation", name, ts, dur, args, tid=tid)

    def step(self, number, ts, dur):
        return self.annotation(f"ProfilerStep#{number}", ts, dur)

    def launch(self, ts, correlation, name="cudaLaunchKernel", tid=7, cat="cuda_runtime"):
        return self.event(cat, name, ts, 1, {"correlation": correlation}, tid=tid)

    def kernel(self, ts, dur, correlation=0, name="kernel", stream=1, args=None, cat="kernel"):
        return self.event(cat, name, ts, dur, {"correlation": correlation, **(args or {})}, pid=0, tid=stream)

    def launched(self, at, dur, runs_at=None, tid=7, **kernel):
        """A launch and its kernel."""
        correlation = next(self._correlations)
        self.launch(at, correlation, tid=tid)
        return self.kernel(at + 1000 if runs_at is None else runs_at, dur, correlation, **kernel)

    def call(self, name, at, dur, args=None, tid=7, kernel="kernel", **more):
        """An operator that launches one kernel."""
        return self.op(name, at, 10, args, tid).launched(at + 2, dur, tid=tid, name=kernel, **more)

    def collective(self, at, dur, args, **more):
        return self.call("record_param_comms", at, dur, args, kernel="ncclDevKernel_Generic", **{"stream": 20} | more)

    def text(self, **layout):
        return json.dumps({**self.envelope, "traceEvents": self.events}, **layout)

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text())
        return path

    def read(self, folder, **options):
        return read_text(self.text(), folder, **options)


def rank_trace(rank, world_size=2, began_s=0, backend="nccl", **envelope):
    distributed = {"backend": backend, "rank": rank, "world_size": world_size}
    return Trace(distributedInfo=distributed, baseTimeNanoseconds=EPOCH_NS + int(began_s * 1e9), **envelope)


def read_text(text, folder, **options):
    path = folder / "trace.json"
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    content = Content(path)
    assert reader.recognises(content)
    return reader.read(content, ReadOptions(**options), folder)


def calls(reading, *columns):
    return reading.tables["measurements"].select(columns).rows()


def described(folder, name, args, *columns, **more):
    """Some columns of the one call of a trace."""
    [row] = calls(Trace().call(name, 10, 50, args, **more).read(folder), *columns)
    return row


def time_by_reason(reading):
    return dict(reading.tables["coverage"].select("reason", "time_us").group_by("reason").sum().rows())


def one_gemm():
    return Trace().step(1, 50, 100).call("aten::mm", 100, 12.5, shapes([8, 16], [16, 32]))
