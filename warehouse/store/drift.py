"""The stored drift verdicts and states, and the changes that were accepted."""

from collections.abc import Mapping, Sequence
from datetime import date

import polars as pl

from calib.warehouse.store.database import Connection, insert, query, registered


def fingerprints(connection: Connection) -> pl.DataFrame:
    """Each stored `week` in order, with its fingerprint (`mark`), and whether its states are `kept`."""
    return query(
        connection,
        "select *, week in (select week from _store.drift_memories) as kept from _store.drift_weeks order by week",
    )


def periods(connection: Connection) -> pl.DataFrame:
    """Every stored period."""
    return query(connection, "from _store.drift_periods")


def replays(connection: Connection) -> pl.DataFrame:
    """Every stored prospective score."""
    return query(connection, "from _store.drift_replays")


def states(connection: Connection, week: date, fingerprint: str) -> list[bytes]:
    """Each series' packed state at the end of a week, if the week still has this fingerprint."""
    sql = "select memory from _store.drift_memories join _store.drift_weeks using (week) where week = ? and mark = ?"
    return query(connection, sql, [week, fingerprint])["memory"].to_list()


def acceptances(connection: Connection) -> pl.DataFrame:
    """Every accepted change."""
    return query(connection, "from _store.acceptances order by change_id")


def settled(connection: Connection) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The weeks, and the changes in them, as of the last upgrade or rereading."""
    return query(connection, "from _store.settled_weeks"), query(connection, "from _store.settled_changes")


def settle(connection: Connection, weeks: pl.DataFrame, changes: pl.DataFrame) -> None:
    """Replace what is settled. The caller holds the transaction."""
    for table, rows in (("settled_weeks", weeks), ("settled_changes", changes)):
        connection.execute(f"delete from _store.{table}")
        insert(connection, table, rows)


def replace_weeks(
    connection: Connection,
    after: date,
    weeks: pl.DataFrame,
    new_periods: pl.DataFrame,
    new_states: Mapping[date, Sequence[bytes]],
    kept_weeks: int,
) -> None:
    """Replace the results of all weeks after one. The caller holds the transaction."""
    for table in ("drift_weeks", "drift_periods", "drift_memories"):
        connection.execute(f"delete from _store.{table} where week > ?", [after])
    insert(connection, "drift_weeks", weeks)
    insert(connection, "drift_periods", new_periods)
    for week, packed in new_states.items():
        memory = pl.DataFrame({"memory": packed}, {"memory": pl.Binary})
        insert(connection, "drift_memories", memory.with_columns(week=week))
    connection.execute(
        "delete from _store.drift_memories "
        "where week not in (select week from _store.drift_weeks order by week desc limit ?)",
        [kept_weeks],
    )


def add_replays(connection: Connection, scores: pl.DataFrame) -> None:
    """Store the scores that are new."""
    with registered(connection, "scores", scores):
        connection.execute(
            "insert into _store.drift_replays by name from scores anti join _store.drift_replays using (replay)"
        )


def drop_unused_replays(connection: Connection) -> None:
    """Delete the scores that no period has any more."""
    connection.execute(
        "delete from _store.drift_replays "
        "where replay not in (select replay from _store.drift_periods where replay is not null)"
    )


def accept(connection: Connection, rows: pl.DataFrame) -> None:
    """Record acceptances. One that is there already keeps its date, and its note unless it gets a new one."""
    with registered(connection, "accepted", rows):
        connection.execute(
            """
            merge into _store.acceptances as old using accepted as new on old.change_id = new.change_id
            when matched then update set note = coalesce(new.note, old.note), verdict = new.verdict
            when not matched then insert by name
            """
        )
