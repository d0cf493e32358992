"""Events packed into columns of bytes. It uses no Polars, so that a forked process can do it."""

import struct
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from calib.ingest.trace.kineto.schema import Args, Event

TOO_LARGE = -(2**63)  # stands for a whole number that 64 bits can't hold

_encode = msgspec.json.Encoder().encode
NO_SIGNATURE = _encode(Args())


def numbering() -> defaultdict[Any, int]:
    """Numbers its keys from 0, as they are first looked up."""
    return defaultdict(count().__next__)


@dataclass
class Packed:
    """Some complete events. `label` and `signature` are places in `labels` and `signatures`."""

    events: int = 0
    labels: list[tuple[str, str, int | str, int | str]] = field(default_factory=list)  # category, name, pid and tid
    signatures: list[bytes] = field(default_factory=list)
    # Little-endian, but for `ts`, whose texts each end in a zero byte.
    columns: defaultdict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    waits: list[tuple[int, int, int]] = field(default_factory=list)


class Packer:
    """Packs each batch at once. No object outlives its batch, so the next one reuses memory that is still cached."""

    def __init__(self) -> None:
        self._packed = Packed()
        self._label_ids, self._signature_ids = numbering(), numbering()
        self._signature_ids[NO_SIGNATURE]  # takes number 0

    def __len__(self) -> int:
        return self._packed.events

    def add(self, events: list[Event]) -> None:
        """Take a batch. Every line here runs once per event, so each is a tight loop."""
        if not events:
            return
        label_ids, signature_ids, columns = self._label_ids, self._signature_ids, self._packed.columns
        arguments = [event.args for event in events]
        labels = [label_ids[event.cat, event.name, event.pid, event.tid] for event in events]
        signatures = [
            signature_ids[_encode(args if args.node < 0 else replace(args, node=-1))]
            if args.dims or args.collective or args.early_dims
            else 0
            for args in arguments
        ]
        columns["label"] += _pack("I", labels)
        columns["signature"] += _pack("I", signatures)
        columns["ts"] += b"\0".join([event.ts for event in events]) + b"\0"
        columns["dur"] += _pack("d", [event.dur for event in events])
        columns["correlation"] += _pack("q", [args.correlation for args in arguments])
        columns["node"] += _pack("q", [args.node for args in arguments])
        self._packed.waits += [
            (args.correlation, args.waited_stream, args.waited_record) for args in arguments if args.waited_record > 0
        ]
        self._packed.events += len(events)

    def packed(self) -> Packed:
        """All that was added."""
        self._packed.labels, self._packed.signatures = list(self._label_ids), list(self._signature_ids)
        return self._packed


def _pack(code: str, values: list[Any]) -> bytes:
    pack = struct.Struct(f"<{len(values)}{code}").pack
    try:
        return pack(*values)
    except struct.error:
        return pack(*(value if abs(value) < 2**63 else TOO_LARGE for value in values))
