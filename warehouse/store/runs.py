"""Storing runs, each of them once, and reading them back with the columns that their files added."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from calib.warehouse.runs import MODERN_COLUMNS
from calib.warehouse.store.database import Connection, query, registered
from calib.warehouse.store.run_matching import KnownRuns, Run

_PLACE = ("device", "cluster", "framework")
_ACCOUNTS = f"""
    select run_key, source_id, traits, runs.version, if(dated_by <> 'ingestion', runs.measured_at, null),
           {", ".join(f"runs.{name}" for name in _PLACE)}
    from _store.keyed_runs as runs join _store.sources using (source_id)
"""


def link_repeats(connection: Connection, first_new_id: int) -> None:
    """Give the runs of the newest sources the keys of the earlier runs that they repeat."""
    stored = connection.execute("select distinct source_id from _store.runs order by 1").fetchall()
    if len(stored) < 2:
        return
    known, links = KnownRuns(), []
    latest = "qualify row_number() over (partition by run_key order by recency desc) = 1"
    known.add(_accounts(connection, f"where source_id < ? {latest}", first_new_id))
    by_source = defaultdict(list)
    for run in _accounts(connection, "where source_id >= ?", first_new_id):
        by_source[run.source_id].append(run)
    for runs in by_source.values():
        keys = known.match(runs)
        links += [(run.key, key) for run, key in keys.items()]
        known.add(replace(run, key=keys[run]) if run in keys else run for run in runs)
    with registered(connection, "links", pl.DataFrame(links, {"own": pl.Int64, "earlier": pl.Int64}, orient="row")):
        connection.execute(
            "update _store.runs set run_key = earlier from links "
            "where run_key is null and own = (source_id::bigint << 32) + position"
        )


def all_runs(connection: Connection) -> pl.DataFrame:
    """The `runs` view, in an order that depends only on its content."""
    return query(connection, "select * from runs order by all")


def _accounts(connection: Connection, condition: str, source_id: int) -> list[Run]:
    rows = connection.execute(f"{_ACCOUNTS} {condition} order by source_id, position", [source_id]).fetchall()
    return [
        Run(key, source, _filled(traits), dict(zip(_PLACE, place, strict=True)), version, dated)
        for key, source, traits, version, dated, *place in rows
    ]


def _filled(cells: str | None) -> dict[str, Any]:
    return {name: value for name, value in msgspec.json.decode(cells or "{}").items() if value is not None}


def read_runs(connection: Connection) -> pl.DataFrame:
    """The `runs` view with each source's `path`, and `extra` spread into columns."""
    runs = query(
        connection,
        "select * exclude (place) from (select *, row_number() over () as place from runs) "
        "join (select source_id, path from _store.sources) using (source_id) order by place",
    )
    return runs.drop("extra").hstack(_spread(runs["extra"], runs.columns))


def _spread(extras: pl.Series, taken: list[str]) -> list[pl.Series]:
    """One column for each key. Exports that differ in a header's case or punctuation share its first spelling."""
    values: dict[str, list[Any]] = {}
    names: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for row, extra in enumerate(extras):
        for key, value in _filled(extra).items():
            if key in MODERN_COLUMNS:  # the view has it
                continue
            if key not in names:
                own = f"extra.{key}" if key in taken else key
                names[key] = spellings.setdefault(re.sub(r"[\s_-]", "", own.casefold()), own)
            if names[key] not in values:
                values[names[key]] = [None] * len(extras)
            values[names[key]][row] = value
    return [_column(name, cells) for name, cells in values.items()]


def _column(name: str, cells: list[Any]) -> pl.Series:
    types = {type(cell) for cell in cells if cell is not None}
    if types == {int, float}:
        return pl.Series(name, cells, pl.Float64, strict=False)
    if len(types) > 1:
        return pl.Series(name, [None if cell is None else str(cell) for cell in cells], pl.String)
    return pl.Series(name, cells)
