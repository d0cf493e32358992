import pytest

from tests.ingest.trace.building import H100, Trace, shapes

SIDE = 8192
FLOPS = 2 * SIDE**3
# From the H100's datasheet, and its sustained rate in the catalogue.
PEAK_US, SUSTAINED_US = FLOPS / 989e6, FLOPS / 788e6


def mm(m=SIDE, n=SIDE, k=SIDE, **more):
    return shapes([m, k], [k, n], **more) | {"Input Strides": [[k, 1], [n, 1]]}


def stored(store, *calls, device=H100):
    trace = Trace(device).step(1, 1, 10_000)
    for index, (operator, args, kernel, time_us) in enumerate(calls, 1):
        trace.call(operator, 20 * index, time_us, args, kernel=kernel, runs_at=10**6 * index)
    store.ingest(trace.write(store.path.with_name("trace.json")), jobs=1)
    return store


def test_a_gemm_can_attain_the_sustained_rate_whatever_was_fitted_to_its_trace(store):
    others = [("aten::mm", mm(m=512 * size), "sm90_gemm", 300 * size) for size in range(1, 9)]
    warehouse = stored(store, *[("aten::mm", mm(), "sm90_gemm", 4000)] * 2, *others)
    rows = warehouse.steps("shape")
    row = rows.row(0, named=True)
    assert (row["m"], row["calls"], row["time_us"], row["hint"]) == (SIDE, 2, 8000, None)
    assert row["peak_pct"] == pytest.approx(100 * PEAK_US / 4000, rel=0.001)
    assert row["attainable_us"] == pytest.approx(2 * SUSTAINED_US, rel=0.005)
    assert row["recoverable_us"] == pytest.approx(8000 - row["attainable_us"])
    assert row["basis"] == "sustained 788 TFLOP/s"
    warehouse.fit(jobs=1)
    assert warehouse.steps("shape").equals(rows)


def test_the_devices_own_benchmarks_come_before_its_sustained_rate(store, tmp_path):
    sizes = (1024, 2048, 4096, SIDE)
    lines = [f"gemm,bf16,h100_sxm,{m},{n},{SIDE},{2 * m * n * SIDE / 500e6}" for m in sizes for n in sizes]
    (tmp_path / "gemms.csv").write_text("\n".join(["op,dtype,device,m,n,k,time_us", *lines]))
    warehouse = stored(store, ("aten::mm", mm(), "sm90_gemm", 4000))
    warehouse.ingest(tmp_path / "gemms.csv", jobs=1)
    warehouse.fit(jobs=1)
    [(attainable_us, basis)] = warehouse.steps("shape").select("attainable_us", "basis").rows()
    assert attainable_us == pytest.approx(FLOPS / 500e6, rel=0.02)
    assert "benchmark" in basis


def test_hints_name_the_known_causes(store):
    transposed = shapes([SIDE, SIDE], [SIDE, SIDE], False) | {"Input Strides": [[SIDE, 1], [1, SIDE], []]}
    cases = {
        "k=8191 is not a multiple of 8": ("aten::mm", mm(k=8191), "sm90_gemm", 9001),
        "an older generation's kernel (sm80)": ("aten::mm", mm(), "void Kernel<cutlass_80_gemm>(Params)", 9002),
        "fp32 without TF32": ("aten::mm", mm(dtype="float"), "sm80_xmma_gemm_f32f32_ffma", 22_000),
        "a strided copy": ("aten::copy_", transposed, "elementwise_kernel", 900),
        "launch-bound (fuse it, or use a graph)": ("aten::add", shapes([64], [64]), "add", 3),
        None: ("aten::mm", mm(m=8191), "sm90_gemm", 9003),  # no matrix has m as its leading dimension
    }
    rows = stored(store, *cases.values()).steps("shape")
    assert dict(rows.select("time_us", "hint").rows()) == {call[3]: hint for hint, call in cases.items()}


def test_what_is_fast_has_nothing_to_recover_and_what_is_unknown_has_null(store):
    calls = [("aten::mm", mm(), "a", 1200), ("my::op", shapes([10**6]), "b", 900), ("aten::mm", None, "c", 800)]
    rows = stored(store, *calls).steps("shape")
    assert rows.select("time_us", "recoverable_us").rows() == [(1200, 0), (900, None), (800, None)]


def test_a_call_too_fast_for_its_shape_hides_no_headroom(store):
    rows = stored(store, ("aten::mm", mm(), "gemm", 4000), ("aten::mm", mm(), "gemm", 10)).steps("shape")
    assert rows["recoverable_us"].item() == pytest.approx(4000 - SUSTAINED_US, rel=0.005)


@pytest.mark.parametrize(("device", "known"), [("AMD Instinct MI300X", True), ("Prototype 9", False)])
def test_a_device_with_no_sustained_rate_needs_a_datasheet(store, cli, device, known):
    row = stored(store, ("aten::mm", mm(), "gemm", 9000), device=device).steps("shape").row(0, named=True)
    assert (row["recoverable_us"] is not None, "other devices" in (row["basis"] or "")) == (known, known)
    assert ("no datasheet" not in cli("steps", "--by", "shape").out) == known


def test_kernels_have_whole_names_in_json_and_distinct_ones_in_the_table(store, cli):
    names = [f"cutlass_80_tensorop_bf16_s16816gemm_bf16_{tile}_64x3_tn_align8" for tile in ("256x128", "128x128")]
    names = [f"void cutlass::Kernel<{name}>({name}::Params)" for name in names]
    stored(store, ("aten::mm", mm(), names[0], 6000), ("aten::mm", mm(), names[1], 2000))
    rows = cli("steps", "--by", "kernel", "--format", "json").rows
    assert [(row["name"], row["calls"], row["share_pct"]) for row in rows] == [(names[0], 1, 75), (names[1], 1, 25)]
    assert sum(row["recoverable_us"] for row in rows) == pytest.approx(8000 - 2 * SUSTAINED_US, rel=0.005)
    shown = cli("steps", "--by", "kernel").out
    assert shown.startswith("Of 8.0 ms of traced work, up to 5.2 ms (65%) is recoverable.")
    assert "128x128" in shown
    assert "[1] an older generation's kernel" in shown


def test_the_table_shows_the_trace_with_most_to_gain_however_late_it_came(store, cli, monkeypatch):
    monkeypatch.setattr("calib.cli.output.DEFAULT_ROWS", 1)
    monkeypatch.setattr("calib.cli.step_views.DEFAULT_ROWS", 1)
    stored(store, ("aten::mm", mm(), "gemm", 2000))
    stored(store, ("aten::mm", mm(), "gemm", 9000))
    shown = cli("steps", "--by", "shape")
    assert "9,000" in shown.out
    assert "--source 2" in shown.err
    monkeypatch.setattr("calib.cli.output.DEFAULT_ROWS", 2)
    monkeypatch.setattr("calib.cli.step_views.DEFAULT_ROWS", 2)
    shown = cli("steps", "--by", "shape").out
    assert shown.index("9,000") < shown.index("2,000")
