"""Each measurement counts once, in its own week, however its files are copied."""

import gzip
import json
import random
from collections import Counter
from datetime import date, timedelta

import pytest

from tests.calib.files import gemm_table, nccl_log, trace, write
from tests.calib.store import Store
from tests.calib.test_archives import tar

A, B, C = (nccl_log(3, latency_us) for latency_us in (10, 11, 12))  # of six measurements each


def table(times, column="", value=""):
    rows = [f"gemm,h100,bf16,{64 * (1 + row)},512,512,{time},{value}" for row, time in enumerate(times)]
    return "\n".join([f"op,device,dtype,m,n,k,time_us,{column}", *rows, ""])


@pytest.mark.parametrize("weeks", [(5, 12, 19), (19, 12, 5)])
def test_a_cumulative_log_in_weekly_folders_dates_each_sweep_by_its_first_copy(store, data, weeks):
    for day in weeks:
        store.statuses(write(data / f"2026-01-{day:02}/all.log", {5: A, 12: A + B, 19: A + B + C}[day]))
    assert store.by_day() == {5: 6, 12: 6, 19: 6}
    assert store.rows("select day(s.measured_at), min(time_us) from measurements join sources s using (source_id) "
                      "group by 1 order by 1") == [(5, 10.01), (12, 11.01), (19, 12.01)]  # fmt: skip


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (A + A, A + A + A, 18),
        (A + A, "# again\n" + A, 12),
        (A, A.replace("Pid     11", "Pid     99"), 12),
        (A, A.replace("10.02", "10.03"), 12),  # which shares all but one row
        (table([1, 2, 3]), table([1, 2, 3, 4]).replace("\n", "\r\n"), 4),
        (table([1, 2, 3, 4]), table([1, 2, 7, 8]), 8),
        (table([1.23456789012345]), table([1.23456789, 2]), 2),
        (table([1, 2], "date", "2026-01-05"), table([1, 2], "date", "2026-01-12"), 4),
        (table([1, 2]), table([1, 2]).replace("h100", "h200"), 4),
        (table([1, 2], "version", "1"), table([1, 2], "version", "2"), 4),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_what_is_a_copy_and_what_is_not(store, data, first, second, count):
    write(data / "a", first), write(data / "b", second)
    store.statuses(data)
    assert store.count() == count


def test_a_file_with_nothing_new_is_no_source(store, data):
    store.statuses(write(data / "a.log", A + B))
    write(data / "part.log", B)
    for _ in range(2):
        assert store.ingest(data, jobs=1).select("status", "source_id").rows() == [("unchanged", 1)] * 2
    assert len(store.sources()) == 1


@pytest.mark.parametrize("content", [A, trace().replace('"ts": ', '"ts": 1')], ids=["log", "trace"])
def test_a_dated_copy_outranks_an_undated_one_and_a_later_copy_does_not(store, data, content):
    for folder in ("latest", "2026-01-12", "2026-01-19"):
        store.statuses(write(data / folder / "a", content))
    assert list(store.by_day()) == [12]
    assert store.rows("select path, dated_by from sources") == [(str(data / "2026-01-12/a"), "path")]


def test_a_trace_saved_again_counts_once_at_its_earliest_date(store, data):
    saved = [json.dumps(json.loads(trace()), indent=indent, sort_keys=True) for indent in (1, 2, 3)]
    write(data / "latest/a.json", trace()), write(data / "latest/b.json", saved[0])
    assert store.statuses(data) == ["added", "unchanged"]
    write(data / "2026-01-12/a.json", saved[1])
    assert store.statuses(data) == ["unchanged"] * 3
    store.prune(older_than_days=0)
    assert store.statuses(write(data / "c.json", saved[2])) == ["unchanged"]
    assert store.by_day() == {12: 10}


@pytest.mark.parametrize(
    "change",
    [("gemm_kernel", "other"), ("512", "1024"), ('"traceEvents"', '"distributedInfo": {"rank": 1}, "traceEvents"')],
    ids=["kernel", "shape", "rank"],
)
def test_traces_of_one_span_that_differ_in_anything_else_both_count(store, data, change):
    write(data / "a.json", trace()), write(data / "b.json", trace().replace(*change))
    assert store.statuses(data) == ["added", "added"]


def test_a_new_source_never_takes_the_id_of_a_forgotten_one(store, data):
    store.statuses(write(data / "2026-01-12/a.log", A + B), write(data / "2026-01-05/a.log", A))
    store.forget(2)
    store.statuses(data / "2026-01-05/a.log")
    assert store.ingest(write(data / "c.log", C), jobs=1)["source_id"].item() > 2
    assert store.count() == 18


def test_a_forgotten_log_stays_forgotten_when_it_grows(store, data):
    store.statuses(write(data / "a.log", A))
    store.forget(1)
    write(data / "a.log", A + B)
    assert [store.statuses(data) for _ in range(2)] == [["skipped"]] * 2
    write(data / "elsewhere.log", A + C)
    assert store.statuses(data) == ["skipped", "added"]
    assert store.rows("select min(time_us), count(*) from measurements") == [(12.01, 6)]
    assert store.statuses(data / "a.log") == ["added"]
    assert store.count() == 18


def test_a_correction_says_what_to_forget_and_then_nothing_is_missing(store, data):
    store.statuses(write(data / "t.csv", table([1, 2, 3, 4000])))
    [message] = store.ingest(write(data / "t.csv", table([1, 2, 3, 4])), jobs=1)["message"]
    assert "`calib forget 1`" in message
    store.forget(1)
    assert store.rows("select list(time_us order by m) from measurements") == [([1, 2, 3, 4],)]


def test_a_table_overwritten_with_another_weeks_times_is_no_correction(store, data):
    store.statuses(write(data / "t.csv", table([1, 2], "date", "2026-01-05")))
    assert store.ingest(write(data / "t.csv", table([3, 4], "date", "2026-01-12")), jobs=1)["message"][0] is None


def test_a_date_in_the_future_is_excluded_until_it_is_relabelled(cli, store, data):
    path = write(data / "t.csv", table([1, 2], "date", "2026-01-05").replace("2,2026", "2,2162"))
    assert "warning: " in (warning := cli("ingest", path, "--jobs", 1).err)
    assert "2162-01-05 is in the future" in warning
    store.statuses(reread=True)
    assert store.rows("select year(measured_at), excluded from measurements order by m") == [
        (2026, None),
        (2026, "dated in the future"),
    ]
    store.statuses(path, measured_at="2026-01-06", relabel=True)
    assert store.by_day() == {6: 2}


def test_a_folder_dated_in_the_future_is_excluded_until_it_is_renamed(store, data):
    store.statuses(write(data / "2039-01-05/a.log", A))
    store.statuses(reread=True)
    assert store.by_day() == {}
    (data / "2039-01-05").rename(data / "2026-01-05")
    store.statuses(data)
    assert store.by_day() == {5: 6}


def test_a_run_table_that_grows_keeps_its_labels(store, data):
    store.statuses(write(data / "runs.csv", "id,tokens_per_s\na,1\n"), cluster="east")
    store.statuses(write(data / "runs.csv", "id,tokens_per_s\na,1\nb,2\n"))
    assert store.rows("select run_id, cluster from runs") == [("a", "east"), ("b", "east")]


WEEKS = [date(2026, 1, 5) + timedelta(weeks=week) for week in range(5)]
SLOWDOWNS = [1, 1.002, 0.999, 1.4, 1.401]
LOGS = [nccl_log(12, 10 * factor) for factor in SLOWDOWNS]
TABLES = [gemm_table(20, 3 * factor).splitlines(keepends=True) for factor in SLOWDOWNS]


def shuffled_history(rng):
    """Files in which each week's measurements first appear in that week's folder, among copies of all kinds."""
    files = {}
    for week, day in enumerate(WEEKS):
        since = rng.randrange(week + 1)
        log = "".join(LOGS[since : week + 1])
        rows = [row for its in TABLES[since : week + 1] for row in its[1:]]
        rng.shuffle(rows)
        files |= {f"{day}/nccl.log": log, f"{day}/gemm.csv": TABLES[0][0] + "".join(rows)}
    for number, (name, text) in enumerate(rng.sample(sorted(files.items()), 6)):
        folder = rng.choice(["latest", f"backup-{WEEKS[-1]}"])
        files[f"{folder}/{number}-{name.split('/')[1]}"] = rng.choice([text, text.replace("\n", "\r\n")])
    packed = {name: files.pop(name) for name in rng.sample(sorted(files), 4)}
    files = {name: rng.choice([bytes, gzip.compress])(text.encode()) for name, text in files.items()}
    return rng.sample(sorted((files | {"old.tar": tar(packed)}).items()), len(files) + 1)


def outcome(folder, rounds):
    store = Store(folder / "calib.duckdb")
    for files in rounds:
        store.statuses([write(folder / name, content) for name, content in files], cluster="east")
    verdicts = store.drift().select("change_id", "op", "after", "verdict").sort("change_id").rows()
    return Counter(store.rows("select op, measured_at, bytes, m, time_us from measurements")), verdicts


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    logs = [(f"{day}/nccl.log", log) for day, log in zip(WEEKS, LOGS, strict=True)]
    tables = [(f"{day}/gemm.csv", "".join(lines)) for day, lines in zip(WEEKS, TABLES, strict=True)]
    return outcome(tmp_path_factory.mktemp("tidy"), [logs + tables])


@pytest.mark.parametrize("seed", range(3))
def test_order_grouping_and_copying_change_no_verdict(tmp_path, tidy, seed):
    rng = random.Random(seed)
    files = shuffled_history(rng)
    cut = rng.randrange(len(files))
    measurements, verdicts = outcome(tmp_path, [files[:cut], files[cut:]])
    assert measurements.total() == len(WEEKS) * (24 + 20)
    assert {after for *_, after, verdict in verdicts if verdict in ("drift", "local")} == {"2026-W05"}
    assert (measurements, verdicts) == tidy
