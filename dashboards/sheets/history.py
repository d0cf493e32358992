"""Sheets about change over time."""

import polars as pl

from calib.dashboards.charts.history import CHANGE_VERDICTS
from calib.dashboards.contents import Contents, series_name
from calib.warehouse.columns import SERIES

NOTE_CHARACTERS = 32  # of a note on the plot; its tooltip and the table have all of it
MARK_GAP = "    "  # clears the ring around a change

_KEYS = ("series", *SERIES)
_IS_CHANGE = pl.col("verdict").is_in(CHANGE_VERDICTS)


def _urgent_first(periods: pl.DataFrame) -> pl.DataFrame:
    """Changes that wait to be accepted, then other changes, then the rest; of each, the latest week's largest first."""
    week, size = pl.col("after").str.split(" ").list.first(), pl.col("affected_ratio").log().abs()
    keys = (pl.col("gate").fill_null(False), _IS_CHANGE, week, size)
    return periods.with_columns(series_name()).sort(keys, descending=True, nulls_last=True, maintain_order=True)


def changes(contents: Contents) -> pl.DataFrame:
    """The changes found, the most urgent first."""
    return _urgent_first(contents["drift"].filter(_IS_CHANGE))


def drift(contents: Contents) -> pl.DataFrame:
    """Every comparison of periods: the most urgent first, with its `position` in time."""
    is_partial = pl.col("verdict") != "drift"
    part = pl.when(is_partial).then(pl.format("{}× in {}", pl.col("affected_ratio").round(2), "affected"))
    detail = pl.concat_str(part, "changed_with", separator="; ", ignore_nulls=True).replace("", None)
    moved = pl.when(_IS_CHANGE).then(pl.format("Moved most: {}", "moved_most"))
    return (
        _urgent_first(contents["drift"].with_row_index("position"))
        .with_columns(is_change=_IS_CHANGE, detail=detail, remark=pl.coalesce(moved, "to_settle"))
        .drop("summary", "affected", "changed_with", "moved_most", "to_settle")
    )


def lost(contents: Contents) -> pl.DataFrame:
    """The series that have stopped arriving."""
    return contents["lost"].with_columns(series_name())


def cost(contents: Contents) -> pl.DataFrame:
    """Each period's cost. A change's mark is written on the side of it that has more room."""
    note = pl.col("note")
    brief = pl.when(note.str.len_chars() > NOTE_CHARACTERS).then(note.str.head(NOTE_CHARACTERS) + "…").otherwise(note)
    mark = pl.concat_str("verdict", brief.str.replace_all(r"\s", " "), separator=": ", ignore_nulls=True)
    is_late = (2 * pl.int_range(pl.len()) >= pl.len()).over("series")
    rows = contents["cost"].with_columns(series_name())
    return rows.with_columns(
        pl.col("verdict", "note").fill_null("–"),
        mark=pl.when(_IS_CHANGE).then(MARK_GAP + mark + MARK_GAP),
        mark_left=pl.when(_IS_CHANGE & is_late).then("cost"),
        mark_right=pl.when(_IS_CHANGE & ~is_late).then("cost"),
    )


def prospective(contents: Contents) -> pl.DataFrame:
    """Each period's error under the model fitted before it."""
    return contents["prospective"].with_columns(series_name())


def lines(frame: str, value: str, contents: Contents) -> pl.DataFrame:
    """For each series, a value's line over the periods and the outline of its interval."""
    low, high = (pl.coalesce(f"{value}_{end}", value) for end in ("low", "high"))
    return (
        contents[frame]
        .drop_nulls(value)
        .group_by(series_name(), *SERIES, maintain_order=True)
        .agg(
            periods="period",
            values=value,
            ring_periods=pl.col("period").append(pl.col("period").reverse()),
            ring_values=low.append(high.reverse()),
        )
    )


def margins(contents: Contents) -> pl.DataFrame:
    """Two lines for each series: the margin around each period's baseline, level from the period before up to it."""
    level, margin = pl.col("baseline_cost"), pl.col("margin") / 100
    return (
        contents["cost"]
        .with_columns(series_name())
        .drop_nulls("cost")
        .with_columns(period=pl.concat_list(pl.col("period").shift().over("series"), "period"))
        .explode("period")
        .drop_nulls(["baseline_cost", "period"])
        .group_by(_KEYS, maintain_order=True)
        .agg(periods="period", above=level * (1 + margin), below=level * (1 - margin))
        .unpivot(["above", "below"], index=[*_KEYS, "periods"], value_name="values")
    )
