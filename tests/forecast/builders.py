"""Small made-up runs, scenarios and costs. Nothing here is a measurement."""

import numpy as np
import polars as pl

from calib.calibrate.model_set import ModelSet
from calib.calibrate.models import fit_model
from calib.calibrate.prediction.series import LabelledModel
from calib.forecast.correction.fitting import learn_corrections
from calib.forecast.correction.forecaster import Forecaster
from calib.forecast.report.report import forecast_job
from calib.forecast.scenario.defaults import resolve_plans
from calib.forecast.scenario.job import resolve_job
from calib.forecast.scenario.schema import parse_scenario
from calib.forecast.step.config_arrays import PlanArrays
from calib.forecast.step.layer_costs import step_operations
from calib.forecast.step.op_costs import uncalibrated
from calib.forecast.step.schedule import UNCORRECTED, schedule
from calib.warehouse.devices import built_in_catalogue

CATALOGUE = built_in_catalogue()
RUN = {
    "gpu": "a100",
    "n_gpus": 1,
    "n_layers": 8,
    "d_model": 1024,
    "n_heads": 8,
    "vocab_size": 1024,
    "seq_len": 1024,
    "micro_batch": 1,
    "global_batch": 1,
}
EXPERTS = {"n_experts": 16, "experts_per_token": 2, "d_ff_expert": 512}
SCENARIO = """
[model]
preset = "llama-3.2-1b"
[training]
tokens = 1e10
seq_len = 2048
global_batch = 64
micro_batch = 2
[[island]]
gpu = "H100"
nodes = 1
usd_per_gpu_hour = 2
"""


def runs(*changes):
    return pl.DataFrame([RUN | change for change in changes], infer_schema_length=None)


def plans(**changes):
    resolved = resolve_plans(runs(changes), CATALOGUE)
    assert resolved["refusal"].item() is None
    return PlanArrays.of(resolved)


class PaperCosts:
    """Round costs: 100 TFLOP/s, 1 ms an attention, 1 TB/s of memory, and 100 GB/s for whatever stays on a node."""

    narrow_share = None

    def __init__(self, host_timed=True):
        self.host_timed = host_timed

    def gemm(self, *, m, n, k, batch=1.0):
        return uncalibrated(2.0 * m * n * k * batch / 1e14)

    def layer_gemm(self, **shape):
        return self.gemm(**shape)

    def attention(self, op, **shape):
        return uncalibrated(1e-3 * shape["batch"] * shape.get("window", shape["seq_kv"]) / shape["seq_kv"])

    def moving(self, work, size_bytes):
        return uncalibrated(size_bytes / 1e12)

    def inside_node(self, op, size_bytes, ranks):
        return uncalibrated(size_bytes * (ranks > 1) / 1e11)

    def over_link(self, size_bytes):
        return size_bytes / 1e11

    def is_calibrated(self, op):
        return False

    is_calibrated_across_nodes = is_calibrated


def on_paper(*, launches=False, theta=UNCORRECTED, **changes):
    arrays = plans(**changes)
    return schedule(arrays, step_operations(arrays, PaperCosts(host_timed=not launches)), theta)


def predict(table, models=None):
    return Forecaster(models, CATALOGUE).table(table)


def timed(table, slowdown=1.0, noise=0.0):
    """The runs with the datasheet's step times, scaled."""
    wobble = np.exp(noise * np.random.default_rng(0).standard_normal(len(table)))
    return table.with_columns(step_time_s=predict(table)["predicted_step_time_s"] * slowdown * wobble)


def learnt_from(table, operations=()):
    corrections = learn_corrections(table, ModelSet(operations, CATALOGUE), CATALOGUE).corrections
    return ModelSet(operations, CATALOGUE, corrections)


def operation_model(shapes, device="a100_sxm_80gb", timing="benchmark", cluster=None):
    model = fit_model(shapes, CATALOGUE.resolve(device))
    return LabelledModel(device=device, cluster=cluster, framework=None, timing=timing, model=model)


def gemms(tflops, dtype="bf16"):
    sizes = (512, 1024, 4096)
    shapes = pl.DataFrame([{"m": m, "n": n, "k": k} for m in sizes for n in sizes for k in sizes])
    time_us = 2.0 * pl.col("m") * pl.col("n") * pl.col("k") / tflops / 1e6
    return shapes.with_columns(op=pl.lit("gemm"), dtype=pl.lit(dtype), batch=1, time_us=time_us)


def job_of(text, models=None):
    job = resolve_job(parse_scenario(text), CATALOGUE)
    return job, Forecaster(models, job.catalogue)


def report_of(text, models=None):
    return forecast_job(*job_of(text, models))


def figures(report, island=None, column="value"):
    rows = report.figures.filter(pl.col("island").eq_missing(island))
    return dict(rows.select("figure", column).rows())
