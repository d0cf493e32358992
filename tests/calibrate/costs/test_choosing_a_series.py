import polars as pl
import pytest

from calib.calibrate.fitting.transfer import generation_errors
from calib.warehouse.errors import InputError
from tests.calibrate.costs.machines import attentions, collectives, gemm_us, gemms, labelled, mape, model_set, slower

GEMM = {"op": "gemm", "device": "h100", "dtype": "bf16", "m": 2048, "n": 2048, "k": 2048}
ALL_REDUCE = {"op": "all_reduce", "device": "h100", "dtype": "fp16", "bytes": 2**27, "ranks": 8}
GEMM_US, ALL_REDUCE_US = gemm_us(2048, 2048, 2048), 12 + 1.75 * 2**27 / 370e3


def ask(models, shape, **changes):
    return models.predict(pl.DataFrame([shape | changes])).row(0, named=True)


@pytest.fixture(scope="module")
def models():
    return model_set(
        labelled(gemms(60), cluster="east"),
        labelled(slower(gemms(30), 2), cluster="west", framework="jax"),
        gemms(60, device="a100_sxm_80gb"),
        collectives(),
        labelled(slower(collectives(octaves=range(10, 31)), 30), timing="upper_bound"),
        attentions(30).with_columns(device=pl.lit("h100_sxm")),
    )


def test_the_best_supported_series_answers_and_is_named(models):
    answer = ask(models, GEMM)
    assert answer["low_us"] < answer["predicted_us"] == pytest.approx(GEMM_US, rel=0.05)
    assert answer["basis"] == "gemm bf16 on h100_sxm (cluster east, benchmark, 60 shapes)"


@pytest.mark.parametrize("label", [{"cluster": "west"}, {"framework": "jax"}])
def test_a_label_chooses_the_series(models, label):
    assert ask(models, GEMM, **label)["predicted_us"] == pytest.approx(2 * GEMM_US, rel=0.05)


def test_an_unknown_cluster_gets_no_other_clusters_time(models):
    answer = ask(models, GEMM, cluster="north")
    assert answer["predicted_us"] is None
    assert "cluster north" in answer["basis"]
    assert "cluster east" in answer["basis"]


def test_a_series_that_measured_the_range_beats_a_larger_one_that_did_not():
    across = labelled(collectives(ranks=(16,), nodes=2, gb_per_s=40), cluster="wide")
    both = model_set(labelled(collectives(), cluster="narrow"), across)
    assert "cluster wide" in ask(both, ALL_REDUCE, ranks=32, nodes=4)["basis"]
    assert "cluster narrow" in ask(both, ALL_REDUCE)["basis"]


def test_a_collective_borrows_another_dtype_by_bytes(models):
    answer = ask(models, ALL_REDUCE, dtype="fp32")
    assert answer["predicted_us"] == ask(models, ALL_REDUCE)["predicted_us"]
    assert "borrowed by bytes from fp16" in answer["basis"]


def test_an_unmeasured_collective_borrows_from_the_devices_others(models):
    answer = ask(models, ALL_REDUCE, op="all_gather")
    assert answer["low_us"] < 12 + 0.875 * 2**27 / 370e3 < answer["high_us"]
    assert answer["extrapolated"]
    assert "all_gather was not measured" in answer["basis"]


def test_an_upper_bound_is_used_only_when_there_is_no_true_cost(models):
    assert ask(models, ALL_REDUCE)["predicted_us"] == pytest.approx(ALL_REDUCE_US, rel=0.03)
    assert models.find("all_reduce", "fp16", "h100_sxm").timing == "benchmark"
    alone = model_set(*(each for each in models.models if each.timing == "upper_bound"))
    assert "an upper bound" in ask(alone, ALL_REDUCE)["basis"]
    assert ask(alone, ALL_REDUCE, device="b200")["predicted_us"] is None


def test_a_device_with_no_shapes_borrows_with_a_wide_interval(models):
    test = gemms(100, seed=3, device="b200_sxm")
    answers = models.predict(test)
    assert mape(answers["predicted_us"], test) < 5
    assert (answers["high_us"] / answers["low_us"]).min() > 2
    assert answers["extrapolated"].all()
    assert "borrowed from h100_sxm, a100_sxm_80gb" in answers["basis"][0]
    assert models.find("gemm", "bf16", "b200_sxm") is None


def test_a_device_borrows_from_its_own_generation_alone_if_it_can(models):
    assert "borrowed from h100_sxm, scaled" in ask(models, GEMM, device="NVIDIA H200")["basis"]


def test_a_few_shapes_set_the_level_and_other_devices_the_rest(models):
    few, test = (
        slower(gemms(n, seed, device="b200_sxm", octaves=span), 1.5)
        for n, seed, span in ((3, 0, (12, 14)), (99, 1, (6, 14)))
    )
    own = labelled(few)
    alone, helped = model_set(own).predict(test), model_set(own, *models.models).predict(test)
    assert mape(helped["predicted_us"], test) < 0.7 * mape(alone["predicted_us"], test)
    assert "partly borrowed" in helped["basis"][0]


def test_each_generation_is_scored_on_later_ones():
    devices = (gemms(40, device="a100_sxm_80gb"), gemms(40), slower(gemms(40, device="b200_sxm"), 1.25))
    errors = generation_errors(model_set(*devices))
    pairs = [("a100_sxm_80gb", "h100_sxm"), ("a100_sxm_80gb", "b200_sxm"), ("h100_sxm", "b200_sxm")]
    assert errors.select("from_device", "to_device").rows() == pairs
    assert errors["bias"].to_list() == pytest.approx([0, -20, -20], abs=2)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"op": "fft"}, "'fft' is not an operation"),
        ({"device": None}, "device is missing"),
        ({"device": "tpu"}, "no datasheet"),
        ({"dtype": "fp8"}, "no other device"),
        ({"k": None}, "gemm needs k"),
        ({"k": 0}, "k must be a whole number"),
        ({"k": 1.5}, "k must be a whole number"),
        ({"k": "wide"}, "k must be a whole number"),
        ({"k": float("inf")}, "k must be a whole number"),
        (ALL_REDUCE | {"ranks": 1}, "ranks must be at least 2"),
    ],
)
def test_a_row_that_no_model_covers_has_nulls_and_the_reason(models, changes, reason):
    answer = ask(models, GEMM, **changes)
    assert [answer[name] for name in ("predicted_us", "low_us", "high_us", "extrapolated")] == [None] * 4
    assert reason in answer["basis"]


def test_rows_keep_their_order_and_their_own_columns(models):
    rows = [ALL_REDUCE | {"id": 0}, GEMM | {"id": 1, "k": -1}, GEMM | {"id": 2, "basis": "old"}, ALL_REDUCE | {"id": 3}]
    answers = models.predict(pl.from_dicts(rows))
    assert answers["id"].to_list() == [0, 1, 2, 3]
    assert answers["predicted_us"].fill_null(0).to_list() == pytest.approx(
        [ALL_REDUCE_US, 0, GEMM_US, ALL_REDUCE_US], rel=0.05
    )
    assert models.predict(pl.from_dicts(rows).clear()).columns == answers.columns


def test_attention_fills_in_its_usual_defaults(models):
    short = {"op": "attention", "device": "h100", "dtype": "bfloat16", "heads": 32, "seq_q": 1024, "head_dim": 128}
    full = short | {"batch": 1, "kv_heads": 32, "seq_kv": 1024, "causal": True}
    assert ask(models, short, causal="yes", window=0)["predicted_us"] == ask(models, full)["predicted_us"]
    assert ask(models, full, causal=False)["extrapolated"]


def test_a_table_without_a_device_is_refused(models):
    with pytest.raises(InputError, match="no 'device' column"):
        models.predict(pl.DataFrame([GEMM]).drop("device"))


def moved(dtype, rows):
    shapes = pl.DataFrame(rows, ["operator", "bytes", "time_us"], orient="row")
    return shapes.with_columns(op=pl.lit("elementwise"), dtype=pl.lit(dtype), device=pl.lit("h100_sxm"))


TINY = moved("fp32", [("fill", 100, 1.5), ("mask", 225, 1.5), ("add", 207_360, 4.4)])
STREAM = moved("bf16", [("add", 2**octave, 2 + 2**octave / 2.7e6) for octave in range(10, 32)])
GIGABYTE = {"op": "elementwise", "device": "h100", "dtype": "fp32", "bytes": 2**30}
GIGABYTE_US = 2 + 2**30 / 2.7e6


@pytest.mark.parametrize("operator", ["add", "mul", None])
@pytest.mark.parametrize("others", [[], [STREAM]], ids=["alone", "beside another dtype"])
def test_a_few_tiny_shapes_do_not_set_the_bandwidth(others, operator):
    assert ask(model_set(TINY, *others), GIGABYTE, operator=operator)["predicted_us"] == pytest.approx(
        GIGABYTE_US, rel=0.35
    )


def test_unmeasured_memory_bound_work_borrows_from_the_devices_other_work():
    answer = ask(model_set(STREAM), GIGABYTE, op="softmax", dtype="bf16")
    assert answer["predicted_us"] == pytest.approx(GIGABYTE_US, rel=0.05)
    assert answer["extrapolated"]
    assert answer["high_us"] / answer["low_us"] > 4
    assert "softmax was not measured" in answer["basis"]


@pytest.mark.parametrize("octaves", [range(10, 31, 2), range(10, 31)], ids=["few shapes", "many"])
def test_a_slow_network_is_not_taken_for_the_link_inside_a_node(octaves):
    ethernet = collectives(ranks=(16,), octaves=octaves, nodes=2, gb_per_s=10, latency_us=40)
    answer = ask(model_set(ethernet, collectives().with_columns(device=pl.lit("h200_sxm"))), ALL_REDUCE)
    assert answer["predicted_us"] == pytest.approx(ALL_REDUCE_US, rel=0.5)
    assert answer["low_us"] < ALL_REDUCE_US < answer["high_us"]
    assert "nothing was measured inside one node" in answer["basis"]


def test_a_network_that_was_never_measured_is_a_stated_guess_with_a_wide_interval(models):
    asked = pl.DataFrame([ALL_REDUCE | {"ranks": 16, "nodes": 2}, ALL_REDUCE | {"nodes": 1}])
    across, inside = models.predict(asked).iter_rows(named=True)
    assert "200 Gbit/s for each GPU is assumed" in across["basis"]
    assert across["low_us"] < 30 + 1.875 * 2**27 / 90e3 < across["high_us"]  # half of that network
    assert "assumed" not in inside["basis"]
    assert inside["high_us"] < 1.2 * inside["low_us"]


def test_another_devices_network_is_lent_with_a_wide_interval():
    lender = model_set(collectives(ranks=(16, 32), nodes=2, gb_per_s=300))
    answer = ask(lender, ALL_REDUCE, device="h200", ranks=16, nodes=2)
    assert answer["low_us"] < 12 + 1.875 * 2**27 / 150e3 < answer["high_us"]
