"""The tables of accuracy.py that concern traced calls."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from cost_data import forest_us

import calib
from calib.calibrate.accuracy import summarise
from calib.calibrate.fitting.inputs import SHAPE
from calib.calibrate.fitting.report import IS_TRACED
from calib.calibrate.fitting.transfer import benchmarked_calls
from calib.calibrate.model_set import ModelSet
from calib.calibrate.models.model import INTERVAL_SIDES
from calib.calibrate.models.traced import fit_and_validate_traces
from calib.calibrate.models.traced.design import group_of
from calib.calibrate.models.traced.fit import TracedCalls
from calib.calibrate.prediction.spread import BAND_EDGES_US, Spreads, learn_spreads
from calib.commands.context import Context
from calib.commands.fit_inputs import fit_inputs
from calib.warehouse.operations import in_family

SHARED_DEVICES = ("h100_sxm", "mi300x")  # each has several jobs, so that a new one has others to go by
GROUPS = ("gemm", "attention", "convolution", "memory")


def traced_calls(warehouse: calib.Warehouse) -> pl.DataFrame:
    """Each job's compute calls. Jobs whose files have one name are one workload, on whichever device."""
    calls = fit_inputs(Context.at(warehouse.path))[1].filter(~in_family("collective"), timing="kernel")
    names = {
        digest: Path(path).name for digest, path in warehouse.sql("select digest, path from _store.sources").rows()
    }
    return calls.with_columns(workload=pl.col("job").replace_strict(names), job=pl.col("job").rank("dense"))


def in_folds(calls: pl.DataFrame, models: ModelSet) -> pl.DataFrame:
    devices = {name: models.catalogue.resolve(name) for name in calls["device"].unique()}
    tested = calls.hstack(fit_and_validate_traces(calls, devices)[1])
    folds = TracedCalls(calls, devices).folds(seed=0)
    parts = [(calls.filter(folds != fold), tested.filter(folds == fold)) for fold in np.unique(folds)]
    return pl.concat(test.with_columns(forest_us=forest_us(train, test)) for train, test in parts)


def as_new_jobs(calls: pl.DataFrame, models: ModelSet) -> pl.DataFrame:
    """Each workload's calls, from all the others'. A shape that those ran on its device is not scored."""
    devices, tested = {name: models.catalogue.resolve(name) for name in calls["device"].unique()}, []
    shared = calls.filter(pl.col("device").is_in(SHARED_DEVICES))
    for workload in shared["workload"].unique().sort():
        train = calls.filter(pl.col("workload") != workload)
        test = shared.filter(workload=workload).join(train, on=SHAPE, how="anti", nulls_equal=True)
        answers = ModelSet([fit_and_validate_traces(train, devices)[0]], models.catalogue).predict(test)
        tested.append(test.hstack(answers.select(*INTERVAL_SIDES)).with_columns(forest_us=forest_us(train, test)))
    return pl.concat(tested)


def errors(calls: pl.DataFrame) -> dict[str, object]:
    ours, forest = (
        summarise(calls[name], calls["time_us"], calls=calls["calls"]) for name in ("predicted_us", "forest_us")
    )
    return {
        "Held out": len(calls),
        "MAPE": f"{ours.mape:.0f} [{ours.mape_low:.0f}, {ours.mape_high:.0f}]",
        "Median": ours.median_error,
        "Weighted": ours.weighted_error,
        "90% intervals cover": 100 * calls["time_us"].is_between(calls["low_us"], calls["high_us"]).mean(),
        "Forest": forest.mape,
    }


def from_traces(warehouse: calib.Warehouse, models: ModelSet) -> Iterator[dict]:
    calls = traced_calls(warehouse)
    group = pl.col("op").replace_strict({op: group_of(op) for op in calls["op"].unique()})
    for protocol, tested, groups in (("Folds", in_folds, GROUPS), ("New job", as_new_jobs, ())):
        rows = tested(calls, models)
        chosen = {name: group == name for name in groups} | {"all": group != "opaque", "opaque": group == "opaque"}
        for name, is_chosen in chosen.items():
            yield {"Test": protocol, "Calls": name} | errors(rows.filter(is_chosen))
    repeats = warehouse.report().filter(IS_TRACED, timing="kernel").drop_nulls("repeat_error")
    weighted = repeats.select(pl.col("repeat_error").dot("measured_time_s") / pl.col("measured_time_s").sum()).item()
    print(f"repeat_error of the traced series, weighted by their time: {weighted:.1f}%\n")


def spread(_: calib.Warehouse, models: ModelSet) -> Iterator[dict]:
    """The coverage of benchmarks' intervals on traced GEMMs. Each series' spread is learnt from the other series."""
    pairs = [pair for pair in benchmarked_calls(models) if pair[0] == "gemm"]
    rows = []
    for held_out in pairs:
        family, alone, log_us = held_out
        learnt = learn_spreads(pair for pair in pairs if pair is not held_out)
        ways = {
            "Alone": alone,
            "Usual spread": Spreads().widened(alone, family),
            "Learnt": learnt.widened(alone, family),
        }
        covered = {name: 100.0 * (np.abs(log_us - its.log_us) <= its.log_half_width) for name, its in ways.items()}
        rows.append(pl.DataFrame({"MAPE": 100 * np.abs(np.exp(alone.log_us - log_us) - 1), **covered}))
    print(f"the spread of all of them, parted at {BAND_EDGES_US} us: {learn_spreads(pairs).log_reaches}\n")
    yield {"Traced GEMMs": sum(map(len, rows))} | pl.concat(rows).mean().row(0, named=True)
