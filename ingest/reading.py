"""What every reader is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from calib.ingest.operator_tables import OperatorTables
from calib.ingest.spool import Table

Kind = Literal["pytorch_trace", "nccl_tests", "op_table", "run_table"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The user's answers to what a file leaves open."""

    device: str | None = None
    collective: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # --map THEIRS=OURS
    constants: Mapping[str, str] = field(default_factory=dict)  # --set COLUMN=VALUE
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    # From calib.toml. They hold for every file alike, so they aren't among the options that a file was read with.
    operators: OperatorTables = field(default=OperatorTables(), repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One file's content, as far as the file itself tells.

    `tables` holds rows by the name of their warehouse table. Rows too many for memory are a folder of Arrow IPC
    streams in the scratch folder. In `measurements` and `runs`, devices are spelt as the file spells them, and any
    column may be left out or null: labels fall back on the fields below, and FLOPs and bytes are derived.
    """

    kind: Kind
    tables: Mapping[str, Table]
    device_name: str | None = None
    rank: int | None = None
    world_size: int | None = None
    hosts: str | None = None  # sorted and comma-separated
    job: str | None = None
    driver: str | None = None
    version: str | None = None
    measured_at: datetime | None = None  # naive UTC
    warnings: tuple[str, ...] = ()
