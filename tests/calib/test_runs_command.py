import pytest

import calib

HEADER = (
    "id,method,horizon,steady,training,elapsed,validationSeconds,sessionSeconds,peakGiB,jobId,measurementDate,artifacts"
)
REST = '101.5,410.5,39.48,7,2026-03-02,"{}"'


@pytest.fixture
def campaign(cli, tmp_path):
    """Synthetic runs under the GH200 campaign's header. A group's rates are its base plus 0 to 4 thousand."""
    lines = [
        f"{method}-{horizon}-{run},{method},{horizon},{rate},{rate - 2e5},{rate - 4e5},{REST}"
        for method, base in (("sync", 1_750_000), ("awc4", 1_600_000))
        for horizon in (20, 40)
        for run, rate in enumerate(range(base, base + 5000, 1000))
    ]
    (tmp_path / "runs.csv").write_text("\n".join([HEADER, *lines]))
    assert cli("ingest", "runs.csv", "--jobs", 1).status == 0


def test_the_campaigns_table_keeps_its_three_rates_apart(campaign, cli):
    rows = cli("runs", "--by", "method,horizon", "--format", "json").rows
    assert list(rows[0]) == ["method", "horizon", "metric", "runs", "q1", "median", "q3", "median_low", "median_high"]
    sync = {row["metric"]: (row["runs"], row["q1"], row["median"]) for row in rows if row["method"] == "sync"}
    assert sync["steady"] == (5, 1_751_000, 1_752_000)
    assert (sync["training"][2], sync["elapsed"][2]) == (1_552_000, 1_352_000)
    assert calib.open().runs(by=["method", "horizon"]).to_dicts() == rows


def test_the_terminal_has_a_row_for_each_group_within_100_columns(campaign, cli):
    result = cli("runs")
    lines = result.out.splitlines()
    assert lines[-1].split() == ["sync", "40", "5", "1.752", "1.751–1.753", "1.552", "1.352", "101.5", "410.5", "39.48"]
    assert len(lines) == 2 + 4
    assert max(map(len, lines)) <= 100
    assert "Next (its quartiles and interval): calib runs" in result.err


def test_a_named_metric_is_shown_with_its_interval(campaign, cli):
    lines = cli("runs", "--by", "Method", "--metric", "steady").out.splitlines()
    assert "95% interval" in lines[0]
    assert lines[-1].split()[:5] == ["sync", "steady", "10", "1,752,000", "1,751,000–1,753,000"]


def test_a_files_own_columns_can_be_queried(campaign, cli):
    query = (
        "select extra->>'method' as method, max((extra->>'training')::double) as best from runs group by 1 order by 1"
    )
    assert cli("sql", query, "--format", "json").rows == [
        {"method": "awc4", "best": 1_404_000},
        {"method": "sync", "best": 1_554_000},
    ]


def test_an_unknown_column_is_refused(campaign, cli):
    result = cli("runs", "--by", "horizn")
    assert result.status == 1
    assert "Did you mean 'horizon'" in result.err


def test_exports_that_differ_in_case_and_type_share_a_column_and_failures_are_pointed_out(cli, tmp_path):
    (tmp_path / "a.csv").write_text("Warm Up,path,tokens_per_s,status\n10,x,1,crashed\n")
    (tmp_path / "b.csv").write_text("warm_up,tokens_per_s\nauto,2\n")
    cli("ingest", "a.csv", "b.csv", "--jobs", 1)
    result = cli("runs", "--by", "warmup,extra.path", "--format", "json")
    assert [(row["Warm Up"], row["extra.path"]) for row in result.rows] == [("10", "x"), ("auto", None)]
    assert "1 of the runs counted failed" in result.err


def test_a_warehouse_without_runs_says_what_to_ingest(cli, tmp_path):
    (tmp_path / "ops.csv").write_text("op,device,dtype,m,n,k,time_us\ngemm,H100,bf16,1,1,1,2\n")
    cli("ingest", "ops.csv", "--jobs", 1)
    result = cli("runs", "--format", "json")
    assert (result.status, result.rows) == (0, [])
    assert "calib ingest" in result.err
