"""The public class. Each method imports its command when it is called, so that it loads only the libraries it needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import polars as pl

from calib.commands.context import Context
from calib.ingest.reading import ReadOptions
from calib.ingestion.outcome import FileOutcome, as_frame
from calib.options import Decimal, IngestOptions, PathLike, Paths, Progress, SeriesFilter, no_progress
from calib.warehouse.errors import CalibError, GateError


class Warehouse:
    """A warehouse, with a method for each command. It holds no connection, so it needs no closing.

    Args:
        path: The file; else `$CALIB_DB`, else `./calib.duckdb`. `ingest` creates it.
        progress: Called as `progress(items, total, label)` around each long loop; returns the items.

    >>> calib.Warehouse("calib.duckdb").path.name
    'calib.duckdb'
    """

    def __init__(self, path: PathLike | None = None, *, progress: Progress = no_progress) -> None:
        self._context = Context.at(path, progress)
        self.path = self._context.path

    def __repr__(self) -> str:
        return f"calib.open({str(self.path)!r})"

    def __enter__(self) -> Self:
        """`with calib.open() as warehouse` works, since that is how anything named `open` gets used."""
        return self

    def __exit__(self, *_: object) -> None:
        pass

    # Sources

    def ingest(
        self,
        *paths: Paths,
        relabel: bool = False,
        reread: bool = False,
        on_ingested: Callable[[Sequence[FileOutcome]], object] | None = None,
        **options: Unpack[IngestOptions],
    ) -> pl.DataFrame:
        """Read files, folders and archives into the warehouse. A refusal is a row with the reason, not an exception.

        Args:
            paths: Files and folders, one by one or in lists.
            relabel: Give the labels to sources that are stored already.
            reread: Read stored files again with today's readers; with no paths, all of them.
            on_ingested: Called with the rows as objects, which also have `is_new_refusal` and a `fault`'s traceback.
            options: Those of `calib ingest`: the labels `cluster`, `framework`, `software_version` and `measured_at`;
                `device`, `collective`, `map`, `set`, `decimal` and `date_order` for what a file leaves open; `jobs`
                and `scheduler`.

        >>> warehouse.ingest("new.csv", cluster="east", jobs=1).select("kind", "status").rows()
        [('op_table', 'added')]
        """
        from calib.commands.ingest import ingest

        outcomes = ingest(self._context, paths, options, relabel=relabel, reread=reread)
        if on_ingested:
            on_ingested(outcomes)
        return as_frame(outcomes)

    def sources(self) -> pl.DataFrame:
        """One row per source, with its labels, its rows counted and, for a trace, the share of its time in them.

        >>> warehouse.sources().filter(kind="nccl_tests")["device"].to_list()
        ['a100_sxm_80gb']
        """
        from calib.commands.ingest import list_sources

        return list_sources(self._context)

    def status(self, *, wait_s: float | None = None) -> pl.DataFrame:
        """One row that says, quickly, what there is to do. With no warehouse, its counts are 0.

        It counts the `sources`, the `traces` with timed work and the `traces_with_kernels`, and lists the
        `replayable_ids`, whose steps can be retimed. Of the latest calibration it gives the `calibration_id` and counts
        the `series`, `parameters` and `held_out_shapes`. `needs_fit` says that `fit` has something new to work on.

        Args:
            wait_s: How long to wait for a writer. The default is `$CALIB_WAIT_S`, else 600.

        >>> warehouse.status().select("calibration_id", "needs_fit").row(0)
        (1, False)
        """
        from calib.commands.status import status

        return status(self._context, wait_s)

    def forget(self, *source_ids: int | Iterable[int]) -> pl.DataFrame:
        """Remove sources and all their rows, and return them. Their files are ingested again only when named.

        Args:
            source_ids: As `sources` lists them, one by one or in lists.

        >>> warehouse.forget(1, 2)["source_id"].to_list()
        [1, 2]
        """
        from calib.commands.ingest import forget

        return forget(self._context, *source_ids)

    def prune(self, *, older_than_days: float) -> pl.DataFrame:
        """Delete old traces' events and kernels, and shrink the file. Measurements, steps and results stay.

        Args:
            older_than_days: Prune the traces that were measured this long ago, or longer.

        >>> warehouse.prune(older_than_days=36_500).is_empty()
        True
        """
        from calib.commands.ingest import prune

        return prune(self._context, older_than_days=older_than_days)

    def sql(self, query: str) -> pl.DataFrame:
        """The result of a read-only query on the warehouse's views.

        Args:
            query: A SELECT in DuckDB's SQL. `show tables` lists the views.

        >>> warehouse.sql("select count(*) from sources where kind = 'run_table'").item()
        1
        """
        from calib.warehouse.store.user_sql import read_only_query

        return self._context.read(read_only_query, query)

    # Cost models

    def fit(self, *, seed: int | None = None, jobs: int | None = None, scheduler: str | None = None) -> pl.DataFrame:
        """Refit the series that have changed, store a calibration and return its report.

        Args:
            seed: Of the folds and the bootstrap. The default is that of `calib.toml`, else 0.
            jobs: Worker processes. The default is one for each core.
            scheduler: The address of a Dask scheduler, to fit there.

        >>> "gemm" in warehouse.fit(jobs=1)["op"]
        True
        """
        from calib.commands.fit import fit

        return fit(self._context, seed, jobs, scheduler)

    def report(
        self,
        *,
        calibration: int | None = None,
        worst: bool = False,
        generations: bool = False,
        **only: Unpack[SeriesFilter],
    ) -> pl.DataFrame:
        """Held-out accuracy by series: whole runs, then traced series, then benchmarks, each by their time.

        Args:
            calibration: An earlier calibration's id. The default is the latest.
            worst: Give each series' worst-predicted shapes instead.
            generations: Give how well each generation's model predicts later ones instead.
            only: Keep one `op`, `device`, `dtype`, `cluster` or `framework`.

        >>> warehouse.report(op="gemm", device="A100")["shapes"].to_list()
        [30]
        """
        from calib.commands.calibration import report

        return report(self._context, calibration=calibration, worst=worst, generations=generations, **only)

    def parameters(self, *, calibration: int | None = None, **only: Unpack[SeriesFilter]) -> pl.DataFrame:
        """Each series' overheads and achieved rates, with their percentage of the datasheet's peak.

        Args:
            calibration: An earlier calibration's id. The default is the latest.
            only: Keep one `op`, `device`, `dtype`, `cluster` or `framework`.

        >>> "TFLOP/s" in warehouse.parameters(op="gemm")["unit"]
        True
        """
        from calib.commands.calibration import parameters

        return parameters(self._context, calibration=calibration, **only)

    def predict(
        self,
        table: PathLike | pl.DataFrame | None = None,
        *,
        calibration: int | None = None,
        map: Mapping[str, str] | None = None,
        set: Mapping[str, str] | None = None,
        decimal: Decimal | None = None,
        **columns: str | int | bool | None,
    ) -> pl.DataFrame:
        """Operations' times with 90% intervals, one row for each row asked.

        Args:
            table: An operation table, as a file or a frame. Without it, `columns` give one shape.
            calibration: An earlier calibration's id. The default is the latest.
            map: The table's own column names, and what calib calls them.
            set: Columns to add to the table, and their value.
            decimal: The table's decimal mark, where it is ambiguous.
            columns: `op`, `device`, `dtype`, labels, shape columns and traits. They fill what a table lacks or leaves
                empty. `timing="kernel"` asks for a call in a real job, and `"benchmark"` for one that runs alone.

        >>> row = warehouse.predict(op="gemm", device="a100", dtype="bf16", m=100, n=2048, k=1024)
        >>> row["low_us"].item() < row["predicted_us"].item() < row["high_us"].item()
        True
        """
        from calib.commands.calibration import predict

        return predict(self._context, table, calibration, _table_options(map, set, decimal), columns)

    def score(
        self,
        table: PathLike | pl.DataFrame,
        *,
        by: str | Sequence[str] | None = None,
        seed: int | None = None,
        map: Mapping[str, str] | None = None,
        set: Mapping[str, str] | None = None,
        decimal: Decimal | None = None,
    ) -> pl.DataFrame:
        """The accuracy of any simulator's predictions, with intervals. It needs no warehouse.

        Args:
            table: Rows with `time_us` and `predicted_us`, or `step_time_s` and `predicted_step_time_s`.
            by: The columns to group by. The default is the series.
            seed: Of the bootstrap.
            map: The table's own column names, and what calib calls them.
            set: Columns to add to the table, and their value.
            decimal: The table's decimal mark, where it is ambiguous.

        >>> table = pl.DataFrame({"time_us": [10.0, 20.0], "predicted_us": [11.0, 14.0]})
        >>> round(warehouse.score(table)["mape"].item())
        20
        """
        from calib.commands.calibration import score

        return score(self._context, table, by, seed, _table_options(map, set, decimal))

    def export(self, path: PathLike, *, calibration: int | None = None) -> pl.DataFrame:
        """Write a calibration as JSON for `calib.load_models`. Returns one row, which says what was written.

        Args:
            path: The file to write.
            calibration: An earlier calibration's id. The default is the latest.

        >>> warehouse.export("models.json")["calibration_id"].item()
        1
        """
        from calib.commands.calibration import export

        return export(self._context, path, calibration=calibration)

    def compare(
        self,
        *,
        op: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        baseline: str | None = None,
        seed: int | None = None,
    ) -> pl.DataFrame:
        """The speed-up on shared shapes between devices, and between clusters of one device, by operation and size.

        Args:
            op: Keep one operation.
            device: Keep the comparisons that this device is part of.
            dtype: Keep one dtype.
            baseline: Compare everything with this device. By default, each is compared with those older than it.
            seed: Of the bootstrap.

        >>> warehouse.compare(op="gemm", baseline="a100")["device"].unique().to_list()
        ['h100_sxm']
        """
        from calib.commands.compare import compare

        return compare(self._context, op=op, device=device, dtype=dtype, baseline=baseline, seed=seed)

    # Drift and the weekly job

    def drift(self, *, margin: float | None = None) -> pl.DataFrame:
        """Compare each period of each series with the periods before it, back to the series' last change.

        `gate` is true on each series' latest change until it is accepted. The results are kept for the next run and for
        the `drift` view, if the warehouse can be written.

        Args:
            margin: The smallest change that matters, in percent. The default is that of `calib.toml`, else 5.

        >>> warehouse.drift().filter("gate").select("op", "after").rows()
        [('gemm', '2026-W04')]
        """
        from calib.commands.drift import drift

        return drift(self._context, margin=margin)

    def accept(self, *change_ids: str, all: bool = False, note: str | None = None) -> pl.DataFrame:
        """Mark changes or lost coverage as known, so that the gate passes. Accepted slow hosts count in fits again.

        Args:
            change_ids: As `drift` lists them.
            all: Accept every change that isn't accepted yet.
            note: Why it happened. The dashboard shows it.

        >>> accepted = warehouse.accept(all=True, note="a new driver")
        >>> warehouse.drift()["gate"].any()
        False
        """
        from calib.commands.drift import accept

        return accept(self._context, *change_ids, all=all, note=note)

    def recalibrate(
        self,
        *paths: Paths,
        out: PathLike,
        gate: bool = False,
        margin: float | None = None,
        max_mape: float | None = None,
        seed: int | None = None,
        on_ingested: Callable[[Sequence[FileOutcome]], object] | None = None,
        on_finding: Callable[[str], object] | None = None,
        **options: Unpack[IngestOptions],
    ) -> pl.DataFrame:
        """The weekly job: ingest what is new, test for drift, refit and publish. Returns the report.

        Args:
            paths: Files and folders, one by one or in lists.
            out: The folder for the page, the summaries and the models.
            gate: Raise `GateError`, once all is written, if something needs a person.
            margin: The smallest change that matters, in percent.
            max_mape: The held-out MAPE above which a series trips the gate.
            seed: Of the folds and the bootstrap.
            on_ingested: As in `ingest`. Without it, new refusals are logged.
            on_finding: Called with each reason for which the gate trips, or would with `gate`.
            options: As in `ingest`.

        >>> report = warehouse.recalibrate("inputs", out="report", jobs=1)
        >>> sorted(path.name for path in Path("report").iterdir())
        ['index.html', 'models.json', 'summary.json', 'summary.md']
        """
        from calib.commands.recalibrate import recalibrate

        context = self._context.with_settings(margin=margin, max_mape=max_mape, seed=seed)
        report, reasons = recalibrate(context, paths, Path(out), options, gate=gate, on_ingested=on_ingested)
        if on_finding:
            for reason in reasons:
                on_finding(reason)
        if gate and reasons:
            raise GateError(reasons)
        return report

    def dashboard(self, out: PathLike) -> Path:
        """Write the page, one HTML file that needs no network, and return its path.

        Args:
            out: The file to write.

        >>> warehouse.dashboard("report.html").is_file()
        True
        """
        from calib.commands.page import dashboard

        return dashboard(self._context, out)

    def serve(self, host: str = "127.0.0.1", port: int = 8765) -> None:
        """Serve the page until interrupted. It follows the warehouse, and never makes a writer wait.

        Args:
            host: The address to serve on. The page asks for no password.
            port: The port; 0 picks a free one.

        >>> warehouse.serve(port=0)
        """
        from calib.commands.dashboard import serve

        serve(self._context, host, port)

    def plot(self, name: str, **where: object) -> Any:
        """One of the page's plots as a HoloViews object.

        Args:
            name: The plot. docs/dashboard.md lists the names.
            where: Draw the rows whose columns have these values.

        >>> type(warehouse.plot("roofline", op="gemm", device="A100")).__name__
        'Overlay'
        """
        from calib.commands.dashboard import plot

        return plot(self._context, name, **where)

    # Traced steps

    def steps(
        self,
        by: Literal["step", "operator", "annotation", "collective", "kernel", "shape"] = "step",
        *,
        source: int | Iterable[int] | None = None,
        step: int | None = None,
    ) -> pl.DataFrame:
        """Where each trace's device time went.

        Args:
            by: `step` gives compute, communication and idle time, with waiting told from transfer. `operator` and
                `annotation` give time, achieved rates and the latest calibration's prediction. `collective` says who
                waited for whom. `shape` gives the share of peak, the time to recover and a hint at its cause, and
                `kernel` each kernel's time.
            source: Only these traces, by source id.
            step: Only this step.

        >>> warehouse.steps("operator")["name"].str.starts_with("aten::").any()
        True
        """
        from calib.commands.steps import steps

        return steps(self._context, by, source=source, step=step)

    def diff(
        self,
        before: int | PathLike | Iterable[int | PathLike],
        after: int | PathLike | Iterable[int | PathLike],
        by: Literal["part", "operator", "kernel", "shape"] = "part",
    ) -> pl.DataFrame:
        """Compare the steps of two traces or jobs, the largest difference first. Times are for one step and rank.

        Args:
            before: A source id, a stored trace's path, a folder of them or a job such as `job-9`; or a list of these.
            after: The same.
            by: `part` gives the step, compute, exposed communication and idle time, and a `summary` in the step's row.
                `operator`, `kernel` and `shape` say where the difference lies.

        >>> trace = warehouse.steps()["source_id"][0]
        >>> warehouse.diff(trace, trace).select("name", "delta_us", "status").row(0)
        ('step', 0.0, 'unchanged')
        """
        from calib.commands.diff import diff

        return diff(self._context, before, after, by)

    def stragglers(self, *, source: int | Iterable[int] | None = None) -> pl.DataFrame:
        """For each job, the rank that the others waited for most over all steps, and the longest single wait.

        Args:
            source: Only the jobs of these traces, by source id.

        >>> warehouse.stragglers().select("job", "straggler", "caused_pct").width
        3
        """
        from calib.commands.steps import name_stragglers

        return name_stragglers(self._context, source)

    def replay(
        self,
        device: str | None = None,
        *,
        by: Literal["trace", "op", "step"] = "trace",
        source: int | Iterable[int] | None = None,
        step: int | None = None,
        cluster: str | None = None,
        framework: str | None = None,
        scale: Mapping[str, float] | None = None,
        trace: PathLike | None = None,
    ) -> pl.DataFrame:
        """The time that traces' calls would take on a device, or that their steps would take after a change.

        Args:
            device: The device to cost the calls on. Steps can be retimed without one.
            by: One row for each trace, for each operation and model, or for each step, retimed on its own graph.
            source: Only these traces, by source id.
            step: Only this step.
            cluster: Use this cluster's models.
            framework: Use this framework's models.
            scale: By step: factors for the times of ops, operators, or patterns of kernel names.
            trace: By step: write one job's retimed steps to this file, as a Chrome trace.

        >>> warehouse.replay("a100")["target_device"].unique().to_list()
        ['a100_sxm_80gb']
        >>> steps = warehouse.replay(by="step", scale={"gemm": 2})
        >>> steps["predicted_us"].sum() > steps["traced_us"].sum()
        True
        """
        from calib.commands.replay import replay

        return replay(
            self._context, device, by=by, source=source, step=step, cluster=cluster, framework=framework,
            scale=scale, trace=trace,
        )  # fmt: skip

    # Training runs

    def runs(
        self,
        by: str | Sequence[str] | None = None,
        metrics: str | Sequence[str] | None = None,
        *,
        seed: int | None = None,
    ) -> pl.DataFrame:
        """The quartiles of each metric in each group of runs, and a 95% bootstrap interval of its median.

        Args:
            by: Columns of the run tables, in a list or with commas between them. An empty one pools all runs.
            metrics: The columns to summarise. The default is the speeds.
            seed: Of the bootstrap.

        >>> warehouse.runs(by="device", metrics="step_time_s")["metric"].unique().to_list()
        ['step_time_s']
        """
        from calib.commands.runs import runs

        return runs(self._context, by, metrics, seed=seed)

    def forecast(
        self,
        scenario: PathLike | Mapping[str, Any] | None = None,
        *,
        table: PathLike | pl.DataFrame | None = None,
        sweep: bool = False,
        trace: PathLike | None = None,
        calibration: int | None = None,
        map: Mapping[str, str] | None = None,
        set: Mapping[str, object] | None = None,
        decimal: Decimal | None = None,
        as_run: int | PathLike | Iterable[int | PathLike] | None = None,
    ) -> pl.DataFrame:
        """A scenario's figures, one to a row; or the step time of each row of a run table. It needs no warehouse.

        Args:
            scenario: A TOML file, or a dictionary of its tables; see examples/.
            table: A run table, as a file or a frame, in place of a scenario.
            sweep: Give the scenario's step at each batch size instead.
            trace: Write the step's graph to this file, for Perfetto.
            calibration: An earlier calibration's id. The default is the latest.
            map: The table's own column names, and what calib calls them.
            set: Columns to add to the table, and their value.
            decimal: The table's decimal mark, where it is ambiguous.
            as_run: Stored traces of the scenario, by source id, job or path. The result is then their run table.

        >>> warehouse.forecast(table="inputs/runs.csv")["predicted_step_time_s"].null_count()
        0
        """
        from calib.commands.forecast import forecast

        return forecast(
            self._context,
            scenario,
            table=table,
            sweep=sweep,
            trace=trace,
            calibration=calibration,
            map=map,
            set=set,
            decimal=decimal,
            as_run=as_run,
        )

    def search(
        self,
        scenario: PathLike | Mapping[str, Any],
        *,
        keep: float = 0.99,
        plot: PathLike | None = None,
        calibration: int | None = None,
    ) -> pl.DataFrame:
        """The deployments that no other beats in both throughput and cost, from the fastest. It needs no warehouse.

        Args:
            scenario: A TOML file whose islands are pools of nodes, or a dictionary of its tables.
            keep: The share of the best throughput that the cheapest plan must keep.
            plot: Draw the front in this HTML file.
            calibration: An earlier calibration's id. The default is the latest.

        >>> warehouse.search("search.toml")["tokens_per_s"].is_sorted(descending=True)
        True
        """
        from calib.commands.forecast import search

        return search(self._context, scenario, keep=keep, plot=plot, calibration=calibration)

    # Measuring

    def measure(
        self,
        out: PathLike | None = None,
        *,
        minutes: float | None = None,
        configurations: int = 200,
        max_step_s: float = 1.0,
        max_mib: float = 150,
        dtype: str | None = None,
        cpu: bool = False,
        export: PathLike | None = None,
    ) -> pl.DataFrame:
        """Record operations, transformers and, under torchrun, collectives, as files for `ingest`.

        Args:
            out: The folder to write to. What it holds already is kept, not measured again.
            minutes: Start nothing that would end after this long.
            configurations: How many transformers, and shapes of each single operation; 0 leaves only collectives.
            max_step_s: Leave out transformers whose arithmetic takes longer a step.
            max_mib: The largest collective.
            dtype: The default is bf16 on a GPU that has it, and fp32 on a CPU.
            cpu: Measure the CPU even if there is a GPU.
            export: In place of measuring, write the recorder to this file. It needs only PyTorch to run.

        >>> rows = warehouse.measure("measured", configurations=1, max_step_s=0.05, cpu=True)
        >>> rows.filter(kind="transformer")["status"].to_list()
        ['measured']
        """
        from calib.commands.measure import export_recorder, measure
        from calib.measure.options import MeasureOptions
        from calib.warehouse.dtypes import canonical_dtype

        if export is not None and out is None:
            return export_recorder(self._context, export)
        if export is not None or out is None:
            raise CalibError("Give either out, to measure here, or export, to write the recorder as a file.")
        options = MeasureOptions(
            out=Path(out),
            minutes=minutes,
            configurations=configurations,
            max_step_s=max_step_s,
            max_mib=max_mib,
            dtype=dtype and canonical_dtype(dtype),
            cpu=cpu,
        )
        return measure(self._context, options)


def open(path: PathLike | None = None) -> Warehouse:
    """A warehouse. `ingest` creates its file.

    Args:
        path: The file; else `$CALIB_DB`, else `./calib.duckdb`.

    >>> len(calib.open("calib.duckdb").sources()) > 0
    True
    """
    return Warehouse(path)


def _table_options(
    renames: Mapping[str, str] | None, constants: Mapping[str, str] | None, decimal: Decimal | None
) -> ReadOptions:
    return ReadOptions(renames=renames or {}, constants=constants or {}, decimal=decimal)
