"""The parts of an event that calib reads. The decoder skips the rest without building it."""

import re
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, field

CHUNK_BYTES = 1 << 17  # small enough that a chunk and its events stay in the processor's cache
# Only a guess, since a string or a nested list can look the same. The decoder confirms it: text that starts at an
# event and stops anywhere but after one is not a valid list.
BETWEEN_EVENTS = re.compile(rb'\}\s*+,\s*+(?=\{\s*+"(?:ph|name|cat|args|ts|dur|pid|tid|id|bp)")')

ABSENT = Raw()
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_OTHER_PHASES = "sftMiICBEbneSTpFPNODVvRc()"
_MAX_DIGITS = len(str(2**63))

Record = TypeVar("Record", bound=msgspec.Struct)


class Args(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """An event's arguments. Shapes stay JSON text until a call turns out to need them."""

    correlation: int = 0
    dims: Raw = field(default=ABSENT, name="Input Dims")
    types: Raw = field(default=ABSENT, name="Input type")
    values: Raw = field(default=ABSENT, name="Concrete Inputs")
    strides: Raw = field(default=ABSENT, name="Input Strides")
    early_dims: Raw = field(default=ABSENT, name="Input dims")
    collective: str = field(default="", name="Collective name")
    elements_in: Raw = field(default=ABSENT, name="In msg nelems")
    elements_out: Raw = field(default=ABSENT, name="Out msg nelems")
    dtype: Raw = ABSENT
    group_size: Raw = field(default=ABSENT, name="Group size")
    group_name: Raw = field(default=ABSENT, name="Process Group Name")
    group_ranks: Raw = field(default=ABSENT, name="Process Group Ranks")
    first_rank: Raw = field(default=ABSENT, name="Global rank start")
    rank_stride: Raw = field(default=ABSENT, name="Global rank stride")
    destination: Raw = field(default=ABSENT, name="Dst Rank")
    source: Raw = field(default=ABSENT, name="Src Rank")
    sequence: Raw = field(default=ABSENT, name="Seq")
    node: int = field(default=-1, name="Sequence number")  # of an autograd node, shared by its two passes
    waited_stream: int = field(default=-1, name="wait_on_stream")
    waited_record: int = field(default=-1, name="wait_on_cuda_event_record_corr_id")

    @property
    def has_shapes(self) -> bool:
        """Whether the event was recorded with `record_shapes`."""
        return bool(self.dims or self.early_dims)


class Event(msgspec.Struct, gc=False, tag_field="ph", tag="X"):
    """A complete event of `traceEvents`. `ts` stays text, because a float can't hold its digits."""

    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Raw = ABSENT
    dur: float = -1.0
    args: Args = Args()


class _Phase(msgspec.Struct):
    ph: Raw = ABSENT


# A third of a trace's entries are flows. The decoder passes over them, as it does the format's other phases.
_Entry: Any = reduce(
    or_, (msgspec.defstruct("Other", (), tag_field="ph", tag=phase, gc=False) for phase in _OTHER_PHASES), Event
)
_decode_entries = msgspec.json.Decoder(list[_Entry], strict=False).decode
_decode_entry = msgspec.json.Decoder(_Entry, strict=False).decode
decode_args = msgspec.json.Decoder(Args).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


def decode_events(text: bytes) -> list[Event]:
    """The complete events in a list of entries, each of a known phase."""
    return [entry for entry in _decode_entries(text) if type(entry) is Event]


def decode_event(text: bytes) -> Event | None:
    """One entry; None if it has any other phase, or none."""
    try:
        entry = _decode_entry(text)
    except msgspec.ValidationError:
        if loaded(msgspec.json.decode(text, type=_Phase).ph) == "X":
            raise
        return None
    return entry if type(entry) is Event else None


def salvage(text: bytes | Raw, record: type[Record]) -> Record:
    """A record from a valid JSON object, leaving out the fields whose values have the wrong type."""
    members, kept = _decode_members(text), dict[str, Any]()
    for its in msgspec.structs.fields(record):
        if (value := members.get(its.encode_name)) is not None:
            with suppress(*UNDECODABLE):
                nested = its.type is Args
                kept[its.name] = (
                    salvage(value, Args) if nested else msgspec.json.decode(value, type=its.type, strict=False)
                )
    return record(**kept)


def loaded(text: bytes | Raw) -> Any:
    """The value of some JSON text that was kept for later; None if it is absent or can't be held."""
    try:
        return msgspec.json.decode(bytes(text).decode(errors="replace")) if text else None
    except UNDECODABLE:
        return None


def whole_number(value: object) -> int | None:
    """A count that a trace wrote as `8`, `8.0` or `"8"`; None if it is anything else."""
    if type(value) is int:
        return value if 0 <= value < 2**63 else None
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= _MAX_DIGITS:
        return whole_number(int(value))
    return whole_number(int(value)) if isinstance(value, float) and value.is_integer() else None
