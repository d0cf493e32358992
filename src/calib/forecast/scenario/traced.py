"""Traced steps as rows of a run table, with the model and the layout of their scenario."""

import polars as pl

from calib.forecast.scenario.job import Job
from calib.warehouse.columns import LABEL_COLUMNS
from calib.warehouse.devices import UNNAMED_PREFIX
from calib.warehouse.errors import InputError

col = pl.col

US_PER_S = 1e6


def traced_runs(job: Job, steps: pl.DataFrame, sources: pl.DataFrame) -> pl.DataFrame:
    """One run for each traced job. Its time is the median step's, and a step lasts as long as its slowest rank."""
    if why_not := job.why_no_step() or (len(job.sites) > 1 and "it has several islands"):
        raise InputError(f"it can't describe a run: {why_not}.")
    [site] = job.sites
    if fault := job.plan(site.run, global_batch=job.sequences)["refusal"].item():
        raise InputError(f"{fault}.")
    marked = steps.filter(col("step_time_us") > 0).join(
        sources.select("source_id", "world_size", *LABEL_COLUMNS), on="source_id"
    )
    if marked.is_empty():
        raise InputError("the traces have no ProfilerStep markers, so the length of a step is not known.")
    for path, device, ranks in marked.select("path", "device", "world_size").unique(maintain_order=True).rows():
        if device and not device.startswith(UNNAMED_PREFIX) and device != site.device.id:
            raise InputError(f"its island has {site.device.id}, but {path} was traced on {device}.")
        if ranks and ranks != site.n_gpus:
            raise InputError(f"its island has {site.n_gpus} GPUs, but {path} is one of {ranks} ranks.")
    runs = (
        marked.with_columns(col("job").fill_null(col("path")))
        .sort("step_time_us")
        .unique(["job", "step"], keep="last")
        .group_by("job")
        .agg(col(*LABEL_COLUMNS).min(), step_time_s=col("step_time_us").median() / US_PER_S, run_id=col("path").min())
        .drop("job")
        .sort("measured_at", "run_id")
    )
    stated = site.run.with_columns(
        global_batch=job.sequences, model=pl.lit(job.scenario.model.preset, pl.String), gpu="device"
    )
    labelled = runs.with_columns(
        pl.coalesce(pl.lit(stated[name].item(), dtype), name).alias(name) for name, dtype in LABEL_COLUMNS.items()
    )
    rows = stated.drop("device", *runs.columns).join(labelled, how="cross")
    return rows.select(column.name for column in rows if column.count())
