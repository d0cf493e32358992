import numpy as np
import polars as pl
import pytest

from calib.calibrate.fitting.parameters import readable_parameters
from calib.calibrate.models import datasheet_us, fit_and_validate, fit_model, held_out_log_errors
from calib.warehouse.operations import COLLECTIVES
from tests.calibrate.costs.machines import CATALOGUE, H100, attentions, collectives, gemms, mape


def error(train, test, device=H100):
    return mape(fit_model(train, device).predict_us(test), test)


def test_thirty_gemms_predict_the_rest():
    assert error(gemms(30, noise=0.02), gemms(200, seed=1)) < 3


def test_small_gemms_predict_larger_ones():
    assert error(gemms(100, octaves=(6, 13)), gemms(50, seed=1, octaves=(13.5, 15))) < 5


def test_a_batch_of_products_costs_as_many_products():
    model, shapes = fit_model(gemms(50), H100), gemms(5, octaves=(12, 13))
    assert model.predict_us(shapes.with_columns(batch=16)) / model.predict_us(shapes) == pytest.approx(16, rel=0.1)


@pytest.mark.parametrize(
    "kind",
    [{}, {"op": "attention_backward"}, {"decoding": True}, {"windowed": True}, {"decoding": True, "windowed": True}],
)
def test_every_kind_of_attention_is_learnt(kind):
    assert error(attentions(40, **kind), attentions(100, seed=1, **kind)) < 3


@pytest.mark.parametrize("op", COLLECTIVES)
def test_every_collective_is_learnt(op):
    assert error(collectives(op), collectives(op, ranks=(3, 6), octaves=range(11, 30, 2))) < 4


def test_collectives_across_nodes_have_their_own_latency_and_bandwidth():
    across = {"ranks": (16,), "nodes": 2, "gb_per_s": 20, "latency_us": 60}
    model = fit_model(pl.concat([collectives(), collectives(**across)]), H100)
    for truth in ({}, across):
        test = collectives(octaves=(11, 21, 29, 32), **truth)
        assert mape(model.predict_us(test), test) < 5


@pytest.mark.parametrize("device", ["l40s", "h100_sxm"])
def test_a_machine_on_pcie_may_be_far_below_its_link_rate(device):
    def machine(octaves):
        return pl.concat(
            collectives(ranks=(g,), octaves=octaves, gb_per_s=rate) for g, rate in ((2, 22), (4, 14), (8, 6))
        )

    assert error(machine(range(10, 25)), machine(range(26, 31)), CATALOGUE.resolve(device)) < 6


def test_a_cpu_needs_no_datasheet():
    cpu = {"tflops": 0.4, "gb_per_s": 40, "overhead_us": 15, "octaves": (6, 11), "dtype": "fp32"}
    assert error(gemms(30, **cpu), gemms(100, seed=1, **cpu), CATALOGUE.resolve("Some CPU")) < 3


def test_convolutions_are_learnt_from_their_flops():
    def convolutions(seed):
        shapes = gemms(40, seed, octaves=(8, 13)).with_columns(
            op=pl.lit("convolution"), bytes=2 * pl.col("m") * pl.col("n")
        )
        return shapes.with_columns(time_us=8 + 2.0 * pl.col("m") * pl.col("n") * pl.col("k") / 3e8)

    assert error(convolutions(0), convolutions(1)) < 4


def test_operators_that_move_the_same_bytes_keep_their_own_speeds():
    def moved(octaves):
        rows = [(name, 2**i, 2 + 2**i / rate) for name, rate in (("add", 2.8e6), ("gelu", 1e6)) for i in octaves]
        shapes = pl.DataFrame(rows, ["operator", "bytes", "time_us"], orient="row")
        return shapes.with_columns(op=pl.lit("elementwise"), dtype=pl.lit("bf16"))

    assert error(moved(range(10, 31, 2)), moved(range(11, 30, 2))) < 3


@pytest.mark.parametrize("device", [H100, CATALOGUE.resolve("unknown")], ids=["datasheet", "none"])
@pytest.mark.parametrize("shapes", [gemms(1, overhead_us=300), attentions(1), collectives(gb_per_s=9).tail(1)])
def test_a_series_of_one_shape_predicts_that_shape(shapes, device):
    assert error(shapes, shapes, device) < 3


def test_warm_up_calls_do_not_bend_a_fit():
    shapes, test = gemms(80, noise=0.01), gemms(200, seed=1)
    cold = shapes.with_columns(pl.col("time_us") * pl.when(pl.int_range(pl.len()) < 4).then(50).otherwise(1))
    assert error(cold, test) < error(shapes, test) + 0.5
    assert error(cold, shapes.head(4)) < 3


def test_a_slow_shape_that_was_measured_many_times_is_believed():
    shapes = gemms(80).with_columns(
        pl.col("time_us") * pl.when(pl.int_range(pl.len()) == 0).then(5).otherwise(1), calls=500
    )
    assert error(shapes, shapes.head(1)) < 1


def test_the_order_of_the_shapes_changes_nothing():
    shapes = gemms(40, noise=0.05)
    (model, held_out), (again, reversed_held_out) = (
        fit_and_validate(each, H100) for each in (shapes, shapes.reverse())
    )
    assert model == again
    assert held_out.equals(reversed_held_out.reverse())


@pytest.mark.parametrize("count", [20, 2000], ids=["small", "dense"])
def test_a_held_out_prediction_has_not_seen_its_own_time(count):
    shapes = gemms(count, noise=0.05)
    before = fit_and_validate(shapes, H100)[1]["predicted_us"]
    row = before.is_not_null().arg_max()
    shapes[row, "time_us"] *= 1.5
    assert fit_and_validate(shapes, H100)[1]["predicted_us"][row] == pytest.approx(before[row], rel=1e-9)


def test_held_out_errors_of_pure_noise_are_that_noise():
    assert held_out_log_errors(gemms(200, noise=0.1), H100).std() == pytest.approx(0.1, rel=0.15)
    assert len(held_out_log_errors(gemms(4), H100)) == 0


def test_ninety_percent_intervals_cover_about_ninety_percent():
    covered = []
    for seed in range(12):
        model, test = fit_and_validate(gemms(60, seed, noise=0.06), H100)[0], gemms(200, seed + 50, noise=0.06)
        found = model.predict(test)
        covered.append(np.abs(found.log_us - test["time_us"].log().to_numpy()) <= found.log_half_width)
    assert 0.86 <= np.concatenate(covered).mean() <= 0.95


def test_intervals_widen_with_the_distance_from_the_data():
    model = fit_and_validate(gemms(60, noise=0.03, octaves=(6, 11)), H100)[0]
    sizes = [2**9, 2**12, 2**15, 2**18]
    found = model.predict(pl.DataFrame({"op": "gemm", "m": sizes, "n": sizes, "k": sizes}))
    assert (np.diff(found.log_half_width) > 0).all()
    assert found.extrapolated.tolist() == [False, True, True, True]


def test_flops_beyond_the_measured_ones_are_extrapolation_even_if_no_dimension_is():
    measured = pl.DataFrame({"op": "gemm", "dtype": "bf16", "m": [64, 4096], "n": [4096, 64], "k": 512, "time_us": 6.0})
    asked = pl.DataFrame({"op": "gemm", "m": [64, 4096], "n": 4096, "k": 512})
    assert fit_model(measured, H100).covers(asked).tolist() == [True, False]


def test_the_datasheet_alone_gives_a_roofline_and_nan_without_one():
    shapes = pl.DataFrame({"op": "gemm", "dtype": ["bf16", "fp4"], "m": 2**15, "n": 2**15, "k": 2**15})
    known, unknown = datasheet_us(shapes, H100)
    assert known == pytest.approx(1.3 * 2 * 2**45 / 989e6, rel=0.01)
    assert np.isnan(unknown)


def figures(shapes):
    return {row["parameter"]: row for row in readable_parameters(fit_model(shapes, H100), shapes, H100)}


def test_a_gemms_parameters_are_those_of_the_machine():
    found = figures(
        pl.concat(
            [
                gemms(200),
                gemms(20, octaves=(15, 16)).with_columns(
                    m=pl.lit(64, pl.Int64), time_us=4 + pl.col("n") * pl.col("k") / 1.34e6
                ),
            ]
        )
    )
    assert found["launch_overhead"]["value"] == pytest.approx(4, rel=0.1)
    assert found["compute_rate"]["share_of_peak"] == pytest.approx(70, rel=0.03)
    assert found["memory_bandwidth"]["value"] == pytest.approx(0.8 * 3350, rel=0.03)


def test_a_collectives_parameters_are_those_of_the_link_and_the_network():
    found = figures(pl.concat([collectives(), collectives(ranks=(16,), nodes=2, gb_per_s=45, latency_us=70)]))
    values = {name: row["value"] for name, row in found.items()}
    truth = {"latency": 12, "bus_bandwidth": 370, "network_latency": 70, "network_bus_bandwidth": 45}
    assert values == pytest.approx(truth, rel=0.03)
    assert found["network_bus_bandwidth"]["share_of_peak"] is None


def test_no_rate_is_claimed_from_shapes_too_small_to_show_it():
    assert list(figures(gemms(20, octaves=(6, 8)))) == ["launch_overhead"]
