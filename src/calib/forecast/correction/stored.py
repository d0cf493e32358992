"""Corrections as a calibration stores them. Every parameter goes by its name, so that more can be added."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
import polars as pl
import xxhash

from calib.forecast.scenario.columns import PLAN_KEY
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.layer_costs import PRIOR_WIDTHS
from calib.warehouse.columns import REAL, TEXT, WHOLE, Schema
from calib.warehouse.devices import Positive
from calib.warehouse.errors import CalibError

Labels = tuple[str | None, str | None]  # cluster and framework
Theta = dict[str, float]

POOR_MAPE, POOR_ROUTED_MAPE = 20.0, 40.0  # worse than with no runs at all, for dense models and mixtures of experts
DIGITS = 8
# The first release stored its covariances in this order, and didn't say so.
FIRST_PARAMETERS = (
    "step", "attention", "memory_bound", "recomputation", "head", "host", "inside_nodes", "across_nodes",
    "head_size_exponent",
)  # fmt: skip
# Its step model hid nothing and had no casts. These values make today's the same, to within rounding.
FIRST_STEP_MODEL = {**{f"{part}_exposed": 40.0 for part in ("tp", "dp", "send", "head")}, "casts": -40.0}

RUN_RESULTS: Schema = {
    "run": TEXT,
    "n_gpus": WHOLE,
    **dict.fromkeys(("step_time_s", "predicted_step_time_s", "low_s", "high_s"), REAL),
}
HELD_OUT_COLUMNS: Schema = {**dict.fromkeys(("device", "cluster", "framework"), TEXT), **RUN_RESULTS}


class Pooled(msgspec.Struct, frozen=True, kw_only=True):
    """What a site has in common with others, for devices and software that have no runs."""

    shared: Theta
    device: Theta
    software: Theta  # with `shared`
    software_covariance: list[list[float]]  # on a device with no runs
    architectures: dict[str, Theta]  # what each mixture of experts adds
    releases: list[tuple[str | None, Theta]]  # from the latest: what each version adds


class Correction(msgspec.Struct, frozen=True, kw_only=True):
    """The correction for one device with certain labels, in their latest release."""

    device: str
    labels: list[Labels]  # only the first release stored several together
    runs: int
    theta: Theta
    covariance: list[list[float]]  # rows and columns in the order of `parameters`
    parameters: tuple[str, ...] = FIRST_PARAMETERS
    quantile: Positive  # a 90% interval reaches this many standard deviations
    mape: float  # held out
    held_out: dict[str, list[Any]]  # by column
    step_model: Literal[1, 2] = 1  # that it was fitted over
    datasheet_theta: Theta | None = None  # the first release's fit without operation models, for lending
    pooled: Pooled | None = None
    # By `configuration_keys`: the step time of its latest runs, their number, and the releases since.
    latest: dict[str, tuple[Positive, int, int]] = {}
    routed_share: float = 0.0  # of its runs, that are of mixtures of experts
    scatter: float = 1.0  # its runs' median error in the fit, over the usual noise; 1 at least
    slowdown: float = 1.0  # the median of its runs' times over the uncorrected model's
    repeat_sd: float = 0.0  # of the log times of one configuration's runs in one release

    @property
    def place(self) -> str:
        """The device, with the labels that all of its runs share."""
        return "/".join(filter(None, (self.device, *shared_labels(self.labels))))

    @property
    def misfit(self) -> float:
        """Above 1, the model explains its runs poorly."""
        return self.mape / (POOR_MAPE + self.routed_share * (POOR_ROUTED_MAPE - POOR_MAPE))

    def matrix(self, covariance: list[list[float]]) -> Floats:
        """A stored covariance in today's parameters. One that was added since the fit has its prior."""
        names, matrix = list(PRIOR_WIDTHS), np.diag(np.square(list(PRIOR_WIDTHS.values())))
        places = [names.index(name) for name in self.parameters]
        matrix[np.ix_(places, places)] = covariance
        return matrix


def as_array(theta: Mapping[str, float]) -> Floats:
    """Named parameters in the schedule's order."""
    return np.array([theta.get(name, 0.0) for name in PRIOR_WIDTHS])


def named(theta: Floats) -> Theta:
    """The parameters that are not 0, by name."""
    return {name: value for name, value in zip(PRIOR_WIDTHS, theta.round(DIGITS).tolist(), strict=True) if value}


def configuration_keys(plans: pl.DataFrame) -> list[str]:
    """For each resolved plan, a short digest of its settings. Those that are off are left out, as new ones are."""
    settings = [
        pl.when(pl.col(name).cast(TEXT).is_in(["0", "false"]).not_()).then(pl.format(f"{name}={{}}", name))
        for name in sorted(PLAN_KEY)
        if name != "network_stated"
    ]
    texts = plans.select(pl.concat_str(settings, separator=" ", ignore_nulls=True)).to_series()
    return [xxhash.xxh3_64_hexdigest(text.encode()) for text in texts]


def read_corrections(stored: Sequence[Mapping[str, Any]]) -> list[Correction]:
    """Corrections from their JSON form."""
    advice = "The stored correction from whole runs is unreadable ({}). Run `calib fit`."
    try:
        corrections = msgspec.convert(stored, list[Correction])
    except msgspec.ValidationError as error:
        raise CalibError(advice.format(error)) from None
    for each in corrections:
        if unknown := set(each.parameters) - PRIOR_WIDTHS.keys():
            raise CalibError(advice.format(f"a newer calib gave it the parameter {min(unknown)}"))
        matrices = [each.covariance, *([each.pooled.software_covariance] if each.pooled else [])]
        sides = {len(matrix) for matrix in matrices} | {len(row) for matrix in matrices for row in matrix}
        if sides != {len(each.parameters)} or not each.labels:
            raise CalibError(advice.format("its parts don't match in size"))
    return corrections


def held_out_runs(stored: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    """Each fitted run's measured step time, beside its forecast from a fit that left its architecture out."""
    frames = [
        pl.DataFrame(each.held_out, RUN_RESULTS).with_columns(
            device=pl.lit(each.device),
            cluster=pl.lit(each.labels[0][0], TEXT),
            framework=pl.lit(each.labels[0][1], TEXT),
        )
        for each in read_corrections(stored)
        if each.held_out
    ]
    return pl.concat([pl.DataFrame(schema=HELD_OUT_COLUMNS), *frames], how="diagonal")


def shared_labels(labels: Sequence[Labels]) -> Labels:
    """The cluster and the framework, where all of the labels agree on one."""
    cluster, framework = (values[0] if len(set(values)) == 1 else None for values in zip(*labels, strict=True))
    return cluster, framework


def describe_runs(count: int) -> str:
    """A number of runs, in words."""
    return f"{count:,} run{'s' * (count != 1)}"
