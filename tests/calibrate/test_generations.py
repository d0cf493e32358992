import numpy as np
import polars as pl
import pytest

from calib.calibrate.generations import compare, speedup_interval
from calib.warehouse.columns import MEASUREMENT_COLUMNS, conform
from calib.warehouse.devices import built_in_catalogue

CATALOGUE = built_in_catalogue()
A100, H100, B200 = "a100_sxm_80gb", "h100_sxm", "b200_sxm"


def gemms(device, times_us, **labels):
    """Large square GEMMs, each of its own size, in growing order."""
    sides = 4096 + 128 * np.arange(len(times_us))
    columns = {"op": "gemm", "dtype": "bf16", "device": device, "timing": "benchmark", "batch": 1}
    columns |= {"m": sides, "n": sides, "k": sides, "time_us": np.asarray(times_us, float)}
    return conform(pl.DataFrame(columns | labels), MEASUREMENT_COLUMNS)


def compared(*series, **options):
    return compare(pl.concat(series, how="diagonal"), CATALOGUE, **options)


def whole(*series, **options):
    return compared(*series, **options).filter(size="all").to_dicts()


def test_the_speedup_is_the_geometric_mean_over_shared_shapes_only():
    [row] = whole(gemms(H100, [100, 100]), gemms(A100, [200, 800, 99999]))
    assert (row["baseline_device"], row["device"], row["shapes"]) == (A100, H100, 2)
    assert row["speedup"] == pytest.approx(4)
    assert (row["speedup_low"], row["speedup_high"]) == (None, None)


def test_large_gemms_are_promised_the_ratio_of_the_peaks():
    [row] = whole(gemms(A100, [1000]), gemms(H100, [500]))
    assert row["datasheet_speedup"] == pytest.approx(989 / 312, rel=1e-3)
    assert row["baseline_share_of_peak"] == pytest.approx(100 * 2 * 4096**3 / 312e12 / 1e-3)


def test_thin_gemms_are_promised_the_ratio_of_the_memory_bandwidths():
    [row] = whole(gemms(A100, [30], m=1), gemms(H100, [20], m=1))
    assert row["datasheet_speedup"] == pytest.approx(3350 / 2039, rel=1e-3)


@pytest.mark.parametrize(("nodes", "promise"), [(1, 450 / 300), (2, None)])
def test_collectives_are_promised_the_links_ratio_only_inside_a_node(nodes, promise):
    shape = {"op": "all_reduce", "bytes": 2**20, "ranks": 8, "nodes": nodes, "m": None, "n": None, "k": None}
    [row] = whole(gemms(A100, [30], **shape), gemms(H100, [20], **shape))
    assert row["datasheet_speedup"] == pytest.approx(promise)


def test_a_device_with_no_datasheet_is_compared_without_a_promise():
    [row] = whole(gemms("Prototype X", [10]), gemms(H100, [20]))
    assert (row["device"], row["speedup"], row["datasheet_speedup"]) == ("Prototype X", pytest.approx(2), None)


def test_sizes_are_thirds_by_work():
    rows = compared(gemms(A100, [100] * 5 + [200] * 5 + [300] * 5), gemms(H100, [100] * 15))
    assert dict(rows.select("size", "speedup").rows()) == pytest.approx(
        {"all": 6 ** (1 / 3), "small": 1, "medium": 2, "large": 3}
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"timing": "kernel"}, {}),
        ({"dtype": "fp8"}, {}),
        ({"timing": "upper_bound"}, {"timing": "upper_bound"}),
        ({"device": "unnamed-1a2b"}, {}),
    ],
)
def test_times_that_are_not_comparable_are_not_compared(first, second):
    def changed(shapes, labels):
        return shapes.with_columns(**{name: pl.lit(value) for name, value in labels.items()})

    assert compared(changed(gemms(A100, [2]), first), changed(gemms(H100, [1]), second)).is_empty()


def test_like_frameworks_are_paired_and_unlike_ones_only_with_a_caveat():
    old = [gemms(A100, [40], framework="vllm"), gemms(A100, [90, 90], framework="trtllm")]
    [alike] = whole(*old, gemms(H100, [10, 10], framework="vllm"))
    [unlike] = whole(*old, gemms(H100, [10, 10], framework="sglang"))
    assert (alike["speedup"], alike["caveat"]) == (pytest.approx(4), None)
    assert (unlike["speedup"], unlike["caveat"]) == (pytest.approx(9), "frameworks differ: trtllm and sglang")


def test_two_clusters_of_one_device_are_promised_parity():
    [row] = whole(gemms(H100, [30], cluster="east"), gemms(H100, [20], cluster="west"))
    assert (row["baseline_cluster"], row["cluster"]) == ("east", "west")
    assert (row["speedup"], row["datasheet_speedup"]) == pytest.approx((1.5, 1))


def test_a_named_baseline_stands_against_older_and_newer_devices():
    rows = whole(gemms(A100, [40]), gemms(H100, [20]), gemms(B200, [10]), baseline=H100)
    assert {row["device"]: row["speedup"] for row in rows} == pytest.approx({A100: 0.5, B200: 2})


def test_of_many_clusters_each_is_compared_with_the_eight_before_it():
    rows = whole(*(gemms(H100, [10], cluster=name) for name in "abcdefghijk"))
    assert [row["baseline_cluster"] for row in rows if row["cluster"] == "k"] == list("cdefghij")


def test_the_interval_depends_on_the_seed_and_not_on_the_order_of_rows():
    old, new = gemms(A100, np.random.default_rng(0).uniform(100, 300, 30)), gemms(H100, [100] * 30)
    assert whole(old, new) == whole(new.reverse(), old.reverse())
    assert whole(old, new)[0]["speedup_low"] != whole(old, new, seed=1)[0]["speedup_low"]


def test_the_interval_covers_a_known_speedup_when_shapes_of_a_family_move_together():
    generator, families = np.random.default_rng(0), np.repeat(np.arange(12), 6)

    def covers(seed):
        noise = generator.normal(0, 0.2, 12)[families] + generator.normal(0, 0.02, len(families))
        low, high = speedup_interval(np.log(2) + noise, families, seed)
        return low <= 2 <= high

    assert 0.92 <= np.mean([covers(seed) for seed in range(500)]) <= 0.98


def test_more_token_counts_of_the_same_weights_do_not_narrow_the_interval():
    def width(tokens):
        shape = {"n": np.repeat(1024 * np.arange(1, 13), tokens), "k": 4096}
        old = gemms(A100, np.repeat(np.linspace(150, 250, 12), tokens), **shape)
        [row] = whole(old, gemms(H100, [100] * len(old), **shape))
        return row["speedup_high"] - row["speedup_low"]

    assert width(tokens=20) == pytest.approx(width(tokens=1))
