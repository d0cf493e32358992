"""The few plain sentences that open the page and the summaries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import polars as pl

from calib.dashboards.contents import Contents, series_name
from calib.warehouse.runs import RUN_OP

GOOD_MAPE = 10.0
WELL_SUPPORTED_SHAPES = 20  # the error of fewer shapes may be chance
THIN_COVERAGE_PCT = 80.0
MOST_ACCEPTED = 2
MOST_EFFECTS = 3
NOTABLE_SHARE_PCT = 1.0
CHANGE_VERDICTS = ("drift", "local", "suspect")

_IS_CHANGE = pl.col("verdict").is_in(CHANGE_VERDICTS)
_CAUSE = pl.coalesce("cause_id", "change_id")
_ALL_NEW = "its series and jobs are all new. A job is matched by its name, or by its device, size and kernels."
_IS_TESTED = pl.col("method").is_not_null() & (pl.col("method") != "too few")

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
    return [
        *_gate(contents, gate_reasons, most),
        *_changes(contents, most),
        *_capped(list(_slow_from_the_start(contents)), most, "series"),
        *_accuracy(contents),
        *_gaps(contents),
    ]


def urgent_first(periods: pl.DataFrame) -> pl.DataFrame:
    """Changes that wait to be accepted, then other changes, then the rest: causes, then effects, each by cost."""
    cost = (pl.col("direction") == "slower", pl.col("delta_us").abs(), pl.col("affected_ratio").log().abs())
    leads = (pl.col("change_id") == _CAUSE).fill_null(True)
    keys = (pl.col("gate").fill_null(False), _IS_CHANGE, leads, *cost)
    return periods.with_columns(series_name()).sort(keys, descending=True, nulls_last=True, maintain_order=True)


def changes(contents: Contents) -> pl.DataFrame:
    """Every change. The most urgent finding is first, and the change that leads a finding precedes its others."""
    rows = urgent_first(contents["drift"].filter(_IS_CHANGE)).with_row_index()
    return rows.sort(pl.col("index").first().over(_CAUSE), maintain_order=True).drop("index")


def leading_changes(contents: Contents) -> pl.DataFrame:
    """One row for each finding, the most urgent first. `effects` has the other changes with the same cause."""
    effects = pl.struct("series", "verdict", "affected").slice(1)
    return changes(contents).group_by(cause=_CAUSE, maintain_order=True).agg(pl.all().first(), effects=effects)


def headline(contents: Contents, gate_reasons: Sequence[str]) -> Finding:
    """One line that is enough to act on: the costliest finding, or that there is none, or that nothing is known."""
    found, waiting = _changes(contents, most=1), len(waiting_ids(contents))
    urgent = [finding for finding in found if finding.change_id]
    if urgent:
        opening = "the gate tripped" if gate_reasons else f"{counted(waiting, 'change')} to review"
        count = f" (1 of {waiting})" if gate_reasons and waiting > 1 else ""
        return replace(urgent[0], text=f"{opening}{count}. {urgent[0].text}")
    if gate_reasons:
        return Finding("Gate", "alert", f"the gate tripped. {gate_reasons[0]}")
    slow = "".join(f" But {finding.text}" for finding in list(_slow_from_the_start(contents))[:1])
    if gap := no_evidence(contents):
        return Finding("Drift", "caution", gap + slow)
    latest, refused = _latest_week(contents), len(contents["refusals"].filter(status="refused"))
    text = "no change to review"
    if len(latest):
        tested = latest.filter(_IS_TESTED).select(series_name()).n_unique()
        total = latest.select(series_name()).n_unique()
        text += f" in {_week_of(latest)}, with {tested:,} of {total:,} series compared"
    text += f", and {counted(refused, 'file')} refused" if refused else ""
    return Finding("Drift", "fine", f"{text}.{slow or _doubt(latest)}")


def _doubt(latest: pl.DataFrame) -> str:
    """The largest slowdown that is beyond the margin but could still be chance, which "no change" must not hide."""
    rises = latest.filter(_IS_TESTED, verdict="undecided").with_columns(
        rise=pl.col("cost") / pl.col("baseline_cost") - 1
    )
    largest = rises.filter(100 * pl.col("rise") > pl.col("margin")).top_k(1, by=["rise", "series"])
    return "".join(
        f" But {series} is {rise:.1%} slower, which could still be chance."
        for series, rise in largest.select("series", "rise").iter_rows()
    )


def _latest_week(contents: Contents) -> pl.DataFrame:
    """The periods of the last week. One undated file says only when it was ingested, so it doesn't make that week."""
    periods = contents["cost"].with_columns(series_name())
    telling = periods.filter(~pl.col("undated").fill_null(False) | (pl.len().over("series") > 1))
    periods = periods.with_columns(is_first=pl.int_range(pl.len()).over("series") == 0)
    return periods.filter(week=(telling if len(telling) else periods)["week"].max()) if len(periods) else periods


def _week_of(periods: pl.DataFrame) -> str:
    return str(periods["period"][0]).partition(" ")[0]


def no_evidence(contents: Contents) -> str | None:
    """Why nothing of the latest week could be compared, if so."""
    latest, unfitted = _latest_week(contents), " or fitted" * contents["accuracy"].is_empty()
    if latest.is_empty():
        return None if len(contents["drift"]) else f"nothing could be compared{unfitted}: {_why_unusable(contents)}"
    week = pl.col("measured_at").dt.strftime("%G-W%V")
    # A table's rows have dates of their own.
    later = contents["sources"].filter(week > _week_of(latest), ~pl.col("kind").str.contains("table"))
    if len(later):
        last = later.select(week.max()).item()
        is_used = contents["cost"]["period"].str.starts_with(last).any()
        reason = _ALL_NEW if is_used else "its files hold no new measurement that can be used."
        return f"nothing of {last} could be compared: {reason}"
    if len(latest.filter(_IS_TESTED)):
        return None
    if len(latest.filter(method="too few")):
        reason = "too few of its shapes or configurations were measured before."
    elif not latest["is_first"].all():
        reason = "its files have no dates, and no --cluster says that they come from one place."
    elif len(latest) < len(contents["cost"]):
        reason = _ALL_NEW
    else:
        reason = "this is the first week or version of every series."
    return f"nothing of {_week_of(latest)} could be compared{unfitted}: {reason}"


def _why_unusable(contents: Contents) -> str:
    exclusions, advice = (
        contents["exclusions"].sort("rows", descending=True),
        contents["coverage"]["advice"].drop_nulls(),
    )
    if len(exclusions):
        return f"every measurement is excluded, most as: {exclusions['reason'][0]}."
    if len(advice):
        return f"no trace holds a measurement. {advice[0]}"
    refused = len(contents["refusals"].filter(status="refused"))
    return f"no file holds a measurement{f', and {refused:,} could not be read' * bool(refused)}."


def waiting_ids(contents: Contents) -> list[str]:
    """The ids of the findings, and of the series that have stopped arriving, that nobody has accepted."""
    return [*leading_changes(contents).filter("gate")["change_id"], *contents["lost"].filter("gate")["change_id"]]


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
        text += _effects(row.get("effects", ()))
        text += f" Note: {row['note']}" if row["note"] else ""
        place = {"view": "cause", "change": row["change_id"]} if "verdict" in row else {"view": "changes"}
        return Finding(topic, tone, text, place, None if row["accepted"] else row["change_id"])

    def listed(rows: pl.DataFrame, topic: str, tone: Tone, most: int, noun: str) -> list[Finding]:
        return _capped(
            [finding(row, topic, tone) for row in rows.iter_rows(named=True)], most, noun, {"view": "changes"}
        )

    found = leading_changes(contents)
    waiting = found.filter("gate")
    yield from listed(waiting, "Changed", "alert", most, "change")
    yield from listed(contents["lost"].filter("gate").with_columns(series_name()), "Stopped", "alert", most, "series")
    if waiting.is_empty():
        yield _no_change(contents, earlier=len(found))
    latest = contents["drift"].filter(_IS_CHANGE).group_by(series_name()).agg(pl.col("change_id").last())
    ungated = found.join(latest, on="change_id", how="semi").filter(
        ~pl.col("gate"), ~pl.col("accepted"), direction="slower"
    )
    for older in listed(ungated, "Before the upgrade", "caution", MOST_ACCEPTED, "such change"):
        yield replace(older, change_id=None)
    yield from listed(found.filter("accepted"), "Accepted", "plain", MOST_ACCEPTED, "accepted change")


def _effects(effects: Sequence[Mapping[str, str]]) -> str:
    """The other series of a finding, which are all at one place."""
    names = [
        its["series"].partition(" on ")[0] + (f" on {its['affected']}" if its["verdict"] == "suspect" else "")
        for its in effects
    ]
    more = f" and {len(names) - MOST_EFFECTS} more" if len(names) > MOST_EFFECTS else ""
    return f" It also shows in {', '.join(names[:MOST_EFFECTS])}{more}." if names else ""


def _slow_from_the_start(contents: Contents) -> Iterator[Finding]:
    """A series' first period is compared with nothing, but its hosts and jobs are with each other."""
    firsts = contents["cost"].with_columns(series_name()).filter(pl.len().over("series") == 1).drop_nulls("summary")
    for series, summary in firsts.select("series", "summary").iter_rows():
        yield Finding("Slow at first sight", "caution", f"{series}: {summary}", {"view": "series", "series": series})


def _no_change(contents: Contents, earlier: int) -> Finding:
    if gap := no_evidence(contents):
        return Finding("Drift", "caution", gap[0].upper() + gap[1:])
    latest = contents["drift"].group_by(series_name()).agg(pl.col("verdict").last())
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
    share = pl.col("time_share_pct")
    timed, untimed = scored.drop_nulls("time_share_pct"), scored.filter(share.is_null())
    longest = timed.top_k(1, by=[share, "series"])
    for row in longest.iter_rows(named=True):
        yield _error_of(row, "Most time")
    # An opaque operator's time doesn't follow from its shapes, so no model of it is expected to do well.
    timed, untimed = (rows.filter(~pl.col("opaque").fill_null(False)) for rows in (timed, untimed))
    costly = timed.filter(share >= NOTABLE_SHARE_PCT, pl.col("mape") >= GOOD_MAPE).top_k(
        1, by=[share * pl.col("mape"), "series"]
    )
    costly = costly.join(longest, on="series", how="anti")  # that one has been named
    supported = untimed.filter(pl.col("shapes") >= WELL_SUPPORTED_SHAPES)
    others = supported if len(supported) or len(timed) else untimed
    support = f" with {WELL_SUPPORTED_SHAPES} or more" if len(supported) else ""
    among = " among benchmarks and runs" if len(timed) else ""
    for row in pl.concat([costly, others.top_k(1, by=["mape", "series"])]).iter_rows(named=True):
        is_worst = row["time_share_pct"] is not None or row["mape"] == scored["mape"].max()
        yield _error_of(row, "Least accurate", "" if is_worst else f", the worst{support}{among}")


def _error_of(row: dict[str, Any], topic: str, ending: str = "") -> Finding:
    is_run = row["op"] == RUN_OP
    interval = "" if row["mape_low"] is None else f" (95% interval {row['mape_low']:.1f} to {row['mape_high']:.1f})"
    share = "" if row["time_share_pct"] is None else f" takes {row['time_share_pct']:.0f}% of the fitted traced time"
    support = counted(row["shapes"], "setup" if is_run else "shape")
    return Finding(
        topic,
        "plain" if row["mape"] < GOOD_MAPE else "caution",
        f"{row['series']}{share}: MAPE {row['mape']:.1f}%{interval} over {support}{ending}.",
        {"view": "runs", "device": row["device"]} if is_run else {"view": "series", "series": row["series"]},
    )


def _gaps(contents: Contents) -> Iterator[Finding]:
    thin = contents["coverage"].filter(pl.col("covered_pct") < THIN_COVERAGE_PCT)
    # A collective in which a rank waited is covered: by the rank that came last.
    excluded = contents["exclusions"].filter(~pl.col("reason").str.starts_with("waiting for rank"))
    gaps = (
        (contents["accuracy"]["mape"].null_count(), "series", "with too few shapes to score"),
        (len(thin), "trace", f"with under {THIN_COVERAGE_PCT:g}% of the time measured"),
        (int(excluded["rows"].sum()), "measurement", "excluded"),
        (len(contents["refusals"].filter(status="refused")), "file", "refused"),
    )
    if parts := [f"{counted(count, noun)} {what}" for count, noun, what in gaps if count]:
        yield Finding("Not covered", "caution", "; ".join(parts) + ".", {"view": "inventory"})
