"""The few plain sentences that open the page and the summaries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from calib.dashboards.contents import RUN_OP, Contents, series_name
from calib.dashboards.sheets.history import changes

GOOD_MAPE = 10.0
WELL_SUPPORTED_SHAPES = 20  # the error of fewer shapes may be chance, so the worst series with more is named too
THIN_COVERAGE_PCT = 80.0
MOST_ACCEPTED = 2

Tone = Literal["alert", "caution", "fine", "plain"]


@dataclass(frozen=True, slots=True)
class Finding:
    """A sentence, and the place on the page that shows it."""

    topic: str
    tone: Tone
    text: str
    place: Mapping[str, str] | None = None
    change_id: str | None = None  # of a change that waits to be accepted


def findings(contents: Contents, gate_reasons: Sequence[str], most: int) -> list[Finding]:
    """Why the gate tripped, what changed, what is least accurate and what is missing, naming `most` of each kind."""
    return [*_gate(contents, gate_reasons, most), *_changes(contents, most), *_accuracy(contents), *_gaps(contents)]


def waiting_ids(contents: Contents) -> list[str]:
    """The ids of the changes, and of the series that have stopped arriving, that nobody has accepted."""
    return [change_id for name in ("drift", "lost") for change_id in contents[name].filter("gate")["change_id"]]


def _gate(contents: Contents, reasons: Sequence[str], most: int) -> list[Finding]:
    """Reasons that name a change are only counted, since each change has a sentence of its own."""
    ids = waiting_ids(contents)
    others = [reason for reason in reasons if not any(change_id in reason for change_id in ids)]
    if named := len(reasons) - len(others):
        others.insert(0, f"{counted(named, 'change')} {'has' if named == 1 else 'have'} not been accepted.")
    return _capped([Finding("Gate", "alert", reason) for reason in others], most, "reason")


def counted(count: int, noun: str) -> str:
    """`1 file`, `2 files`, `3 series`."""
    return f"{count:,} {noun}{'' if count == 1 or noun.endswith('series') else 's'}"


def _capped(found: list[Finding], most: int, noun: str, place: Mapping[str, str] | None = None) -> list[Finding]:
    if len(found) <= most:
        return found
    return [
        *found[:most],
        Finding(found[0].topic, found[0].tone, f"And {counted(len(found) - most, f'more {noun}')}.", place),
    ]


def _changes(contents: Contents, most: int) -> Iterator[Finding]:
    def finding(row: dict[str, Any], topic: str, tone: Tone) -> Finding:
        text = f"{row['series']}: {row['summary']}" if row["series"] else row["summary"]
        text += f" Note: {row['note']}" if row["note"] else ""
        place = {"view": "changes", "series": row["series"]}
        return Finding(topic, tone, text, place, None if row["accepted"] else row["change_id"])

    def listed(rows: pl.DataFrame, topic: str, tone: Tone, most: int, noun: str) -> list[Finding]:
        return _capped(
            [finding(row, topic, tone) for row in rows.iter_rows(named=True)], most, noun, {"view": "changes"}
        )

    found = changes(contents)
    waiting = found.filter("gate")
    yield from listed(waiting, "Changed", "alert", most, "change")
    yield from listed(contents["lost"].filter("gate").with_columns(series_name()), "Stopped", "alert", most, "series")
    if waiting.is_empty():
        yield _no_change(contents, earlier=len(found))
    yield from listed(found.filter("accepted"), "Accepted", "plain", MOST_ACCEPTED, "accepted change")


def _no_change(contents: Contents, earlier: int) -> Finding:
    latest = contents["drift"].group_by(series_name()).agg(pl.col("verdict").last())
    if latest.is_empty():
        return Finding("Drift", "plain", "No series has two weeks or versions to compare yet.")
    text = f"No {'new ' if earlier else ''}change in the {counted(len(latest), 'series')} with a history."
    if undecided := len(latest.filter(verdict="undecided")):
        text += f" For {undecided:,}, the latest data could not settle it."
    return Finding("Drift", "fine", text, {"view": "changes"})


def _accuracy(contents: Contents) -> Iterator[Finding]:
    if contents["accuracy"].is_empty():
        yield Finding("Accuracy", "plain", "No model has been fitted.")
        return
    scored = contents["accuracy"].drop_nulls("mape").with_columns(series_name())
    if scored.is_empty():
        return
    good = len(scored.filter(pl.col("mape") < GOOD_MAPE))
    text = f"Held-out MAPE is under {GOOD_MAPE:g}% for {good:,} of {counted(len(scored), 'scored series')}."
    yield Finding("Accuracy", "fine" if 2 * good >= len(scored) else "caution", text)
    ranked = scored.sort("mape", "series", descending=True)
    yield _least_accurate(ranked.row(0, named=True), "")
    supported = ranked.filter(pl.col("shapes") >= WELL_SUPPORTED_SHAPES, pl.col("mape") >= GOOD_MAPE)
    if ranked["shapes"][0] < WELL_SUPPORTED_SHAPES and len(supported):
        yield _least_accurate(supported.row(0, named=True), f", the worst with {WELL_SUPPORTED_SHAPES} or more")


def _least_accurate(row: dict[str, Any], ending: str) -> Finding:
    is_run = row["op"] == RUN_OP
    interval = "" if row["mape_low"] is None else f" (95% interval {row['mape_low']:.1f} to {row['mape_high']:.1f})"
    support = counted(row["shapes"], "setup" if is_run else "shape")
    return Finding(
        "Least accurate",
        "plain" if row["mape"] < GOOD_MAPE else "caution",
        f"{row['series']}: MAPE {row['mape']:.1f}%{interval} over {support}{ending}.",
        {"view": "runs", "device": row["device"]} if is_run else {"view": "series", "series": row["series"]},
    )


def _gaps(contents: Contents) -> Iterator[Finding]:
    thin = contents["coverage"].filter(pl.col("covered_pct") < THIN_COVERAGE_PCT)
    gaps = (
        (contents["accuracy"]["mape"].null_count(), "series", "with too few shapes to score"),
        (len(thin), "trace", f"with under {THIN_COVERAGE_PCT:g}% of the time measured"),
        (int(contents["exclusions"]["rows"].sum()), "measurement", "excluded"),
        (len(contents["refusals"].filter(status="refused")), "file", "refused"),
    )
    if parts := [f"{counted(count, noun)} {what}" for count, noun, what in gaps if count]:
        yield Finding("Not covered", "caution", "; ".join(parts) + ".", {"view": "inventory"})
