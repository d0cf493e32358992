"""Stored coefficients and lengths refer to terms and features, so those may change only with the format's version."""

import polars as pl
import pytest

from calib.calibrate.models.design import PHYSICS, Rates, design_of
from calib.calibrate.models.shape_arrays import Shapes, sized_columns
from calib.calibrate.models.traced.design import design_calls
from calib.calibrate.prediction.document import format_version

HEADS = {"op": "attention", "batch": 3, "heads": 32, "kv_heads": 8, "head_dim": 64, "seq_kv": 3000, "causal": True}
SHAPES = {
    "gemm": [{"op": "gemm", "m": m, "n": 3001, "k": 5000, "batch": 2} for m in (1, 1001)],
    "attention": [HEADS | {"seq_q": 1, "window": None}, HEADS | {"seq_q": 1000, "window": 500}],
    "collective": [{"op": op, "bytes": 10**6, "ranks": 16, "nodes": 2} for op in ("all_reduce", "send_recv")],
    "convolution": [{"op": "convolution", "m": 900, "n": 64, "k": 576, "batch": 2, "bytes": 10**6}],
    "memory": [{"op": "norm", "bytes": 10**6}],
}
RECORDED_VERSION = 2
RECORDED = {
    "gemm": 295.995211,
    "attention": 713.935874,
    "collective": 410.318689,
    "convolution": 73.908121,
    "memory": 18.58562,
}


def fingerprint(family):
    design = design_of(sized_columns(Shapes.of(pl.DataFrame(SHAPES[family])), family, "bf16"), family, 132)
    columns = [*design.amounts.T, *design.features.T]
    return sum(place * abs(column.sum()) ** 0.25 for place, column in enumerate(columns, 1))


@pytest.mark.parametrize("family", PHYSICS)
def test_terms_and_features_are_those_of_the_formats_version(family):
    advice = "Append to UPGRADES in calibrate/prediction/document.py, then record the new version and figures here."
    assert (format_version(), fingerprint(family)) == (RECORDED_VERSION, pytest.approx(RECORDED[family])), advice


TRAITS = {
    "gemm": {"variant": "tn bias", "alignment_bytes": 4},
    "attention": {},
    "convolution": {"variant": "bias 3x3 few_channels"},
    "memory": {"variant": "outer", "elements": 10**5, "row_length": 2000, "tensors": 3},
}
RECORDED_OF_TRACES = {"gemm": 2086.913231, "attention": 726.704131, "convolution": 697.246898, "memory": 712.136673}


@pytest.mark.parametrize("family", TRAITS)
def test_the_pooled_models_times_and_traits_are_those_of_the_formats_version(family):
    shapes = pl.DataFrame([shape | TRAITS[family] for shape in SHAPES[family]])
    design = design_calls(Shapes.of(shapes), shapes["op"][0], "bf16", Rates(), "kernel")
    traits = (len(name) * values for name, values in sorted(design.traits.items()))
    columns = [*design.start_us.T, *design.features.T, *traits]
    found = sum(place * abs(column.sum()) ** 0.25 for place, column in enumerate(columns, 1))
    assert (format_version(), found) == (RECORDED_VERSION, pytest.approx(RECORDED_OF_TRACES[family]))
