import polars as pl
import pytest
from polars.testing import assert_frame_equal

from calib import Warehouse
from calib.commands import drift as drifting
from calib.commands import history as module
from calib.commands.context import Context
from calib.commands.drift import judged_history
from calib.commands.fit_inputs import training_shapes
from calib.warehouse.store import drift as store
from tests.calib.store import updated_history
from tests.calibrate.drift.weeks import all_reduces, gemms, history, monday, saved
from tests.ingest.trace.building import comms, rank_trace


class Job(Warehouse):
    def run(self, *weeks):
        self.ingest(*(path for week in weeks for path in week), jobs=1)
        updated_history(self)
        return self

    def results(self):
        return (
            training_shapes(self._context).drop("source_id"),
            self.drift(),
            judged_history(self._context).prospective_errors(),
        )


def assert_same(job, results):
    for ours, theirs in zip(job.results(), results, strict=True):
        assert len(ours)
        assert_frame_equal(ours, theirs, check_exact=True)


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """Two files for each of five weeks. Both hold a series that steps in the fourth, and one a quiet series too."""
    folder, factors = tmp_path_factory.mktemp("weeks"), [1, 1, 1, 1.2, 1.2]
    both = zip(history(gemms(12), factors), history(all_reduces()[::2], [1] * 5), strict=True)
    first = saved(folder, [pl.concat(week, how="diagonal") for week in both])
    return list(zip(first, saved(folder, history(gemms(12), factors, seed=1), "again"), strict=True))


@pytest.fixture(scope="module")
def in_one_run(weeks, tmp_path_factory):
    return Job(tmp_path_factory.mktemp("once") / "calib.duckdb").run(*weeks[::-1]).results()


@pytest.fixture
def spy(monkeypatch):
    def watch(owner, name):
        real, calls = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
        return calls

    return watch


def test_weekly_runs_with_a_failure_between_end_as_one_run_over_all_files(weeks, in_one_run, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    weekly = Job(tmp_path / "calib.duckdb").run(*weeks[:2]).run(weeks[2])
    with monkeypatch.context() as broken:
        broken.setattr(store, "add_replays", fail)
        with pytest.raises(OSError, match="No space"):
            weekly.run(weeks[3])
    assert_same(weekly.run(weeks[4]), in_one_run)


def test_a_late_file_and_a_forgotten_one_rewrite_what_followed(weeks, in_one_run, tmp_path):
    stray = saved(tmp_path, history(gemms(12), [9] * 6)[5:])
    job = Job(tmp_path / "calib.duckdb").run(stray, weeks[0], weeks[1][:1], *weeks[2:])
    job.forget(job.sql(f"select source_id from sources where path = '{stray[0]}'").item())
    assert_same(job.run(weeks[1]), in_one_run)


def test_a_weekly_run_reads_and_scores_only_the_new_week_in_batches(weeks, in_one_run, tmp_path, spy, monkeypatch):
    job = Job(tmp_path / "calib.duckdb").run(*weeks[:4])
    monkeypatch.setattr(module, "BATCH_MEASUREMENTS", 10)
    reads, scorings = spy(module, "observations"), spy(drifting, "score_replays")
    stored = job.run(weeks[4]).path.read_bytes()
    assert [cells["week"].to_list() for _, cells in reads] == [[monday(4)]] * 2
    assert [len(replays) for (replays,) in scorings] == [2]

    updated_history(job)
    assert_same(job, in_one_run)
    assert (len(reads), len(scorings), job.path.read_bytes() == stored) == (2, 1, True)


def test_a_rank_that_comes_a_week_late_completes_the_collectives_of_the_week_before(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "BATCH_MEASUREMENTS", 1)  # so each rank is read without the other
    job = Job(tmp_path / "calib.duckdb")
    for number, time_us in enumerate((50, 80)):
        trace = rank_trace(number, 2).step(1, 1, 900)
        trace.collective(100, time_us, comms("allreduce", 1000, ranks=range(2)), runs_at=1000 - time_us)
        job.ingest(trace.write(tmp_path / f"rank{number}.json"), jobs=1, measured_at=monday(number))
        job.drift()
    assert training_shapes(Context.at(job.path)).filter(op="all_reduce").select("timing", "time_us").rows() == [
        ("kernel", 50)
    ]


def test_prospective_error_is_that_of_the_calibration_that_users_had(tmp_path):
    shapes = pl.concat([all_reduces()[::2], all_reduces()[1::4].with_columns(op=pl.lit("all_gather"))])
    weeks = history(shapes, [1, 1, 1.25])
    paths = saved(tmp_path, weeks)
    job = Job(tmp_path / "calib.duckdb").run(paths[:2])
    job.fit(jobs=1)
    signed = 100 * (job.predict(weeks[2].drop("time_us", "measured_at"))["predicted_us"] / weeks[2]["time_us"] - 1)
    errors = signed.filter(weeks[2]["op"] == "all_gather")

    job.ingest(paths[2], jobs=1)
    assert judged_history(job._context).prospective_errors()["period"].to_list() == ["2026-W03"] * 2
    scores = updated_history(job).prospective_errors()
    latest = scores.filter(op="all_gather").row(-1, named=True)
    assert (latest["mape"], latest["bias"]) == pytest.approx((errors.abs().mean(), errors.mean()), rel=1e-4)
    assert job.sql("select * from prospective_accuracy order by op, week").rows() == scores.rows()


def test_the_fit_follows_the_margin_of_the_settings(tmp_path):
    job = Job(tmp_path / "calib.duckdb")
    job.ingest(*saved(tmp_path, history(gemms(15), [1, 1, 1.1], call_sd=0, week_sd=0)), jobs=1)
    total_us = gemms(15)["time_us"].sum()
    job.drift(margin=20)
    assert training_shapes(Context.at(job.path))["time_us"].sum() == pytest.approx(1.1 * total_us)
    (tmp_path / "calib.toml").write_text("margin = 20")
    assert training_shapes(Context.at(job.path))["time_us"].sum() == pytest.approx(total_us)


def test_a_fit_uses_a_judged_history_only_while_the_warehouse_is_unchanged(tmp_path, weeks, spy):
    job, context = Job(tmp_path / "calib.duckdb").run(*weeks[:4]), Context.at(tmp_path / "calib.duckdb")
    judged = judged_history(context)
    before, frames = judged.shapes, spy(module, "training_frame")
    assert training_shapes(context, judged)["calls"].sum() == before["calls"].sum()
    assert not frames
    job.run(weeks[4])
    assert_frame_equal(training_shapes(context, judged), training_shapes(context))
    assert training_shapes(context, judged)["calls"].sum() > before["calls"].sum()
