"""How files and sources look in the terminal."""

import os
from pathlib import Path

import polars as pl

from calib.cli.output import COLUMN_GAP, cell, table_width

MOST_URGENT_FIRST = ("refused", "added", "relabelled", "reread", "skipped", "unchanged")
MOST_IDS = 10
MIN_PATH_WIDTH = 24


def short_path(paths: pl.Series) -> pl.Expr:
    """`path` without the folder that all rows share."""
    shared = os.path.commonpath([Path(path).parent for path in paths]) if len(paths) else ""
    return pl.col("path").str.strip_prefix(shared.rstrip("/") + "/")


def files_view(files: pl.DataFrame) -> pl.DataFrame:
    """The result of `ingest`, with what needs attention first. Refusals are explained on standard error."""
    urgency = pl.col("status").cast(pl.Enum(MOST_URGENT_FIRST))
    shown = files.sort(urgency, pl.col("message").is_null(), maintain_order=True).select(
        short_path(files["path"]),
        pl.col("kind").fill_null(""),
        "status",
        pl.when(pl.col("status") != "refused").then("message").fill_null("").alias("message"),
    )
    return shown if (shown["message"] != "").any() else shown.drop("message")


def sources_view(sources: pl.DataFrame) -> pl.DataFrame:
    """The result of `sources`, without the columns that no source has."""
    shown = sources.select(
        pl.col("source_id").alias("id"),
        short_path(sources["path"]),
        "device",
        "cluster",
        date=pl.when(pl.col("dated_by") != "ingestion").then(pl.col("measured_at").dt.date()),
        rows=pl.col("measurements") + pl.col("runs"),
        excluded="excluded",
        covered=pl.format("{}%", pl.col("covered_pct").floor().cast(pl.Int64)),
    )
    shown = shown.select(column for column in shown.iter_columns() if column.count() or column.name == "path")
    others = (column for column in shown.iter_columns() if column.name != "path")
    room = table_width() - sum(COLUMN_GAP + max(map(len, [column.name, *map(cell, column)])) for column in others)
    return shown.with_columns(path_tail(max(room, MIN_PATH_WIDTH)))


def path_tail(width: int) -> pl.Expr:
    """The end of `path`, which tells files apart."""
    text = pl.col("path")
    return pl.when(text.str.len_chars() > width).then("…" + text.str.tail(width - 1)).otherwise(text).alias("path")


def advice_lines(sources: pl.DataFrame) -> list[str]:
    """Each piece of advice on recording a better trace, with the sources that it is for."""
    advised = sources.drop_nulls("advice").group_by("advice", maintain_order=True).agg("source_id")
    return [
        f"Source {', '.join(map(str, ids[:MOST_IDS]))}{', ...' if len(ids) > MOST_IDS else ''}: {advice}"
        for advice, ids in advised.iter_rows()
    ]
