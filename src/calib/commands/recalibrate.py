"""The weekly job."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import polars as pl

from calib.calibrate.fitting.report import gated_series
from calib.commands.calibration import export
from calib.commands.contents import contents_of
from calib.commands.context import Context
from calib.commands.dashboard import PUBLISHED_FILES, publish
from calib.commands.drift import updating_history
from calib.commands.fit import fit
from calib.commands.ingest import ingest
from calib.commands.outputs import safe_output
from calib.commands.page import chart_renderer
from calib.dashboards.contents import Contents, series_name
from calib.dashboards.findings import leading_changes, no_evidence
from calib.dashboards.views import CHARTS
from calib.ingestion.outcome import FileOutcome
from calib.options import IngestOptions, Paths
from calib.warehouse.errors import CalibError

MODELS_FILE = "models.json"

log = logging.getLogger("calib")


def recalibrate(
    context: Context,
    paths: Iterable[Paths],
    out: Path,
    options: IngestOptions,
    *,
    gate: bool,
    on_ingested: Callable[[Sequence[FileOutcome]], object] | None,
) -> tuple[pl.DataFrame, list[str]]:
    """The report, and the reasons why the gate trips, or would."""
    folder = out.expanduser()
    if folder.exists() and not folder.is_dir():
        raise CalibError(f"{folder}: --out must be a folder, and this is a file.")
    outputs = [folder / name for name in (*PUBLISHED_FILES, MODELS_FILE)]
    outcomes = ingest(context, paths, options, outputs=outputs)
    (on_ingested or _log_new_refusals)(outcomes)
    for output in outputs:  # after ingesting, which may have made the warehouse
        safe_output(context, output)
    jobs, scheduler = options.get("jobs"), options.get("scheduler")
    with chart_renderer(jobs or context.settings.jobs) as render:
        if any(outcome.status == "added" for outcome in outcomes):  # a page is due, and drift leaves a core idle
            for name in CHARTS:
                render(name)
        with updating_history(context, jobs, scheduler) as history:
            report = fit(context, None, jobs, scheduler, history)
        contents = contents_of(context, history)
        reasons = _gate_reasons(context, contents, report)
        if gap := no_evidence(contents):
            log.info("Drift: %s", gap)
        export(context, folder / MODELS_FILE)
        publish(context, history, folder, reasons if gate else [], render)
    return report, reasons


def _gate_reasons(context: Context, contents: Contents, report: pl.DataFrame) -> list[str]:
    named = pl.concat_str(series_name().replace("", None), "summary", separator=": ", ignore_nulls=True)
    reasons = [
        f"{finding} If that is expected: calib accept {change_id}"
        for rows in (leading_changes(contents), contents["lost"])
        for finding, change_id in rows.filter("gate").select(named, "change_id").iter_rows()
    ]
    if (limit := context.settings.max_mape) is not None:
        over = gated_series(report).filter(pl.col("mape") > limit).select(series_name(), "mape")
        reasons += [f"{name} has a held-out MAPE of {mape:.1f}%, over {limit:g}%." for name, mape in over.iter_rows()]
    return reasons


def _log_new_refusals(outcomes: Sequence[FileOutcome]) -> None:
    for outcome in outcomes:
        if outcome.is_new_refusal:
            log.warning("%s: %s", outcome.path, outcome.message)
