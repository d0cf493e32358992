import calib


def test_a_row_that_no_device_could_have_done_in_its_time_is_excluded(tmp_path):
    sizes = (4096, 9 * 10**18)
    rows = (f"gemm,h100,bf16,{size},{size},{size},200\n" for size in sizes)
    (tmp_path / "gemms.csv").write_text("".join(["op,device,dtype,m,n,k,time_us\n", *rows]))
    warehouse = calib.open(tmp_path / "calib.duckdb")
    warehouse.ingest(tmp_path / "gemms.csv", jobs=1)
    stored = warehouse.sql("select excluded from measurements order by m")
    assert stored["excluded"].to_list() == [None, "an implausible rate"]
