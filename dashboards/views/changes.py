"""What changed, and when? One series over time."""

from dataclasses import replace

import polars as pl

from calib.dashboards.charts import (
    AS_TENTHS,
    AS_TEXT,
    AS_WHOLE,
    DASHED,
    Chart,
    Layer,
    X,
    beside,
    over_time,
    ringed,
)
from calib.dashboards.contents import Contents, series_name
from calib.dashboards.findings import CHANGE_VERDICTS, urgent_first
from calib.dashboards.rows import with_previous
from calib.dashboards.theme import ALERT, MUTED

NOTE_CHARACTERS = 32  # of a note on the plot; its tooltip and the table have all of it
MARK_GAP = "    "  # clears the ring around a change

_IS_CHANGE = pl.col("verdict").is_in(CHANGE_VERDICTS)


def drift(contents: Contents) -> pl.DataFrame:
    """Every comparison of periods: the most urgent first, with its `position` in time."""
    costliest = pl.col("affected").str.split("; ").list.first()
    factor = pl.when(verdict="suspect").then(pl.format("{}× on", pl.col("affected_ratio").round(2)))
    part = pl.when(_IS_CHANGE).then(
        pl.concat_str(factor, costliest, separator=" ", ignore_nulls=True).replace("", None)
    )
    detail = pl.concat_str(part, "changed_with", separator="; ", ignore_nulls=True).replace("", None)
    moved = pl.when(_IS_CHANGE).then(pl.format("Moved most: {}", "moved_most"))
    return (
        urgent_first(contents["drift"].with_row_index("position"))
        .with_columns(
            pl.when(_IS_CHANGE).then("summary"),
            is_change=_IS_CHANGE,
            detail=detail,
            remark=pl.coalesce(moved, "to_settle"),
        )
        .drop("affected", "changed_with", "moved_most", "to_settle")
    )


def lost(contents: Contents) -> pl.DataFrame:
    """The series that have stopped arriving."""
    return contents["lost"].with_columns(series_name())


def cost(contents: Contents) -> pl.DataFrame:
    """Each period's cost. A change's mark is written on the side of it that has more room."""
    note = pl.col("note").str.strip_chars().replace("", None)
    brief = pl.when(note.str.len_chars() > NOTE_CHARACTERS).then(note.str.head(NOTE_CHARACTERS) + "…").otherwise(note)
    mark = pl.concat_str("verdict", brief.str.replace_all(r"\s", " "), separator=": ", ignore_nulls=True)
    is_late = (2 * pl.int_range(pl.len()) >= pl.len()).over("series")
    level, margin = pl.col("baseline_cost"), pl.col("margin") / 100
    return with_previous(
        contents["cost"].drop("summary", "hosts", "method").with_columns(series_name()), "period", "cost"
    ).with_columns(
        pl.col("verdict", "note").fill_null("–"),
        above=level * (1 + margin),
        below=level * (1 - margin),
        mark=pl.when(_IS_CHANGE).then(MARK_GAP + mark + MARK_GAP),
        mark_left=pl.when(_IS_CHANGE & is_late).then("cost"),
        mark_right=pl.when(_IS_CHANGE & ~is_late).then("cost"),
    )


def prospective(contents: Contents) -> pl.DataFrame:
    """Each period's error under the model fitted before it."""
    return with_previous(contents["prospective"].with_columns(series_name()), "period", "mape")


SHEETS = {"drift": drift, "lost": lost, "cost": cost, "prospective": prospective}

_COST_HOVER = {"Cost": ("cost", "0.000"), "Verdict": ("verdict", AS_TEXT), "Note": ("note", AS_TEXT)}
_MARGIN = Layer(
    sheet="cost", element="Segments", at=("previous_cost_at", "below", "period", "below"), colour=MUTED, style=DASHED
)
_MARK = Layer(sheet="cost", element="Labels", at=("period", "cost"), colour=ALERT, text="mark")


CHARTS = {
    "cost": Chart(
        title="Cost over time",
        about="Time on like shapes. Higher is slower.",
        labels=("Week and version", "Time (× the first period's)"),
        layers=(
            *over_time("cost", "period", "cost", _COST_HOVER, "cost"),
            replace(_MARGIN, at=("previous_cost_at", "above", "period", "above")),
            replace(_MARGIN, label="margin around the baseline"),
            ringed("cost", "period", "cost"),
            replace(_MARK, at=("period", "mark_left"), style={"text_align": "right", "text_baseline": "bottom"}),
            replace(_MARK, at=("period", "mark_right"), style={"text_align": "left", "text_baseline": "bottom"}),
        ),
        units=("", "×"),
        categories=X,
        one_of=("series",),
    ),
    "prospective": Chart(
        title="Prospective error",
        about="Each period, scored by the model fitted before it.",
        labels=("Week and version", "Error (% of the measured time)"),
        layers=(
            *over_time(
                "prospective",
                "period",
                "mape",
                {"MAPE, %": ("mape", AS_TENTHS), "Shapes": ("shapes", AS_WHOLE)},
                "MAPE",
            ),
            replace(beside("prospective", "median_error", "median error"), at=("period", "median_error")),
        ),
        units=("", "%"),
        includes=((), (0,)),
        categories=X,
        one_of=("series",),
    ),
}
