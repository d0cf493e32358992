"""What calib can't trust is excluded or refused with its cause, and the user's tables teach it more."""

import pytest

import calib
from tests.ingest.trace.building import Trace, calls, shapes, time_by_reason

MM = shapes([4096, 4096], [4096, 4096])
OWN_TABLES = """
[[operators]]
name = "acme::linear"
op = "gemm"
layout = "nt"

[[operators]]
name = "Flash"
op = "attention"
causal = true

[[operators]]
name = "acme::sum_ranks"
op = "all_reduce"

[[kernels]]
name = "^acme_swap"
op = "all_to_all"
"""


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        ("void cutlass::device_kernel<GemmUniversal<Sm90>>(Params)", "unknown_operator"),
        ("Cijk_Alik_Bljk_BBS_BH", "unknown_operator"),
        ("triton_tem_fused_7", "unknown_operator"),
        ("fmha_fwd_hd128", "unknown_operator"),
        ("fbgemm_gpu::permute_kernel", "measured"),
        ("gemma_rmsnorm_kernel", "measured"),
        ("triton_poi_fused_matmul_attention_3", "measured"),
    ],
)
def test_an_unknown_operator_that_multiplies_is_not_fitted_by_its_bytes(tmp_path, kernel, reason):
    reading = Trace().call("acme::fused", 10, 500, MM, kernel=kernel).launched(15, 5, runs_at=2000).read(tmp_path)
    assert time_by_reason(reading) == {reason: 505}
    [(size, excluded)] = calls(reading, "bytes", "excluded")
    assert (size is None) == (excluded is not None) == (reason == "unknown_operator")
    assert reading.tables["kernel_totals"]["time_ns"].sum() == 505_000


def test_a_rate_beyond_the_devices_peak_is_excluded(tmp_path):
    # An H100 takes at least 139 us for these 137 GFLOP.
    path = Trace().call("aten::mm", 10, 150, MM).call("aten::mm", 500, 60, MM).write(tmp_path / "trace.json")
    warehouse = calib.Warehouse(tmp_path / "calib.duckdb")
    warehouse.ingest(path)
    fast, slow = warehouse.sql("select excluded from measurements order by time_us")["excluded"]
    assert "impossible rate" in fast
    assert slow is None


def test_a_kernel_that_overruns_its_stream_is_cut_and_excluded(tmp_path):
    trace = Trace().call("aten::mm", 10, 90_000, MM, runs_at=1000).call("aten::mm", 30, 300, MM, runs_at=1300)
    trace.call("aten::mm", 50, 300, MM, runs_at=1550)  # a dependent launch starts early
    reading = trace.call("aten::mm", 70, 5000, MM, runs_at=900, stream=2).read(tmp_path)
    assert [(time_us, bool(why)) for time_us, why in calls(reading, "time_us", "excluded")] == [
        (300, True), (300, False), (300, False), (5000, False),
    ]  # fmt: skip
    assert "far past" in reading.warnings[0]
    assert reading.tables["steps"]["compute_us"].to_list() == [5000]


@pytest.mark.parametrize("second_pid", [7, 8])
def test_ranks_merged_into_one_file_are_refused(tmp_path, second_pid):
    trace = Trace(gpus=2).call("aten::mm", 10, 300, MM)
    trace.events += [event | {"pid": 1 if event["cat"] == "kernel" else second_pid} for event in trace.events]
    with pytest.raises(calib.InputError, match="2 ranks"):
        trace.read(tmp_path)


def test_one_process_may_drive_several_devices(tmp_path):
    trace = Trace(gpus=2).call("aten::mm", 10, 300, MM).call("aten::mm", 30, 300, MM)
    trace.events[-1]["pid"] = 1
    assert calls(trace.read(tmp_path), "time_us") == [(300,), (300,)]


def test_calib_toml_describes_the_users_own_operators_and_kernels(tmp_path):
    trace = Trace().call("acme::linear", 10, 50, shapes([2, 8, 16], [48, 16]), kernel="acme_gemm")
    trace.call("Flash", 100, 50, shapes(*[[1, 64, 2, 8]] * 3) | {"Sequence number": 4}, kernel="acme_attention")
    trace.call("FlashBackward", 200, 50, shapes([1, 64, 2, 8]) | {"Sequence number": 4}, kernel="acme_attention")
    trace.call("acme::sum_ranks", 300, 50, shapes([100])).call("Route", 400, 50, shapes([100]), kernel="acme_swap_1")
    (tmp_path / "calib.toml").write_text(OWN_TABLES)
    warehouse = calib.Warehouse(tmp_path / "calib.duckdb")
    warehouse.ingest(trace.write(tmp_path / "trace.json"))
    assert warehouse.sql("select op, flops, bytes from measurements order by call_id").rows() == [
        ("gemm", 2 * 16 * 48 * 16, None),
        ("attention", 4 * 2 * 8 * 64 * 65 / 2, None),
        ("attention_backward", 10 * 2 * 8 * 64 * 65 / 2, None),
        ("all_reduce", None, 200),
        ("all_to_all", None, None),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('[[operators]]\nname = "a"\nop = "gem"', r"entry 1 \(a\): `op` must be one of gemm"),
        ('[[operators]]\nname = "a"\nop = "gemm"\nquery = 1', "unknown field `query`.*the keys are name, op, left"),
        ('[[operators]]\nname = "a"\nop = "gemm"\nleft = -1', "left"),
        ('[[operators]]\nname = "a"\nop = "gemm"\ndtype = "fp5"', "`dtype` must be one of"),
        ('[[kernels]]\nname = "a("\nop = "gemm"', r"\[\[kernels\]\].*not a regular expression"),
    ],
)
def test_a_wrong_entry_is_named_with_its_fault(tmp_path, entry, message):
    (tmp_path / "calib.toml").write_text(entry)
    with pytest.raises(calib.InputError, match=f"calib.toml: .*{message}"):
        calib.Warehouse(tmp_path / "calib.duckdb").ingest(tmp_path)
