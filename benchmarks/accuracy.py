"""The cost models' errors on real measurements, beside a linear regression and a random forest.

python benchmarks/accuracy.py CORPUS --write docs/accuracy.md
"""

import logging
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from cost_data import corpus_parser, forest_us, latest_aiconfigurator_tables
from threadpoolctl import threadpool_limits
from trace_accuracy import from_traces, spread

import calib
from calib.calibrate.accuracy import CROSS_VALIDATION_WIDENING, summarise
from calib.calibrate.fitting.baseline import linear_held_out_us, regressors
from calib.calibrate.model_set import ModelSet
from calib.calibrate.models import fit_and_validate
from calib.calibrate.prediction.series import FittedSeries, LabelledModel
from calib.commands.calibration import find_models, results
from calib.commands.context import Context
from calib.warehouse.columns import SERIES, SHAPE_COLUMNS, SHAPE_KEY, TEXT, conform
from calib.warehouse.operations import FAMILIES, work

LEFT_OUT = {"faults", "mi300x_sdpa"}
FOREST_TRAINING_SHARE = 0.9
GRIDS = {"gemm": ("bf16", "trtllm"), "attention": ("bf16", "vllm"), "collective": ("fp16", "nccl")}
SAMPLES = {"30 shapes": 30, "200 shapes": 200, "80% of the shapes": None, "the smallest 80%": None}
DRAWS, TEST_SHAPES = 5, 1000
NEW_DEVICE_SHAPES = (0, 5, 20)
TRAINING_BYTES = (2**20, 150 * 2**20)


def ingest(warehouse: calib.Warehouse, corpus: Path) -> None:
    """Each NCCL site is a cluster of its own."""
    traces = [path for path in (corpus / "traces").rglob("*.json*") if not LEFT_OUT & set(path.parts)]
    traces = [path for path in traces if path.name != "expected.json"]
    warehouse.ingest(latest_aiconfigurator_tables(corpus), corpus / "ops/vidur", traces)
    for site in sorted((corpus / "nccl").iterdir()):
        if site.is_dir() and site.name not in LEFT_OUT:
            warehouse.ingest(site, cluster=site.name, jobs=1)


def measured(series: FittedSeries, *, whole_model: bool = False) -> pl.DataFrame:
    shapes = series.model.measured.with_columns(dtype=pl.lit(series.dtype, TEXT), device=pl.lit(series.device))
    return conform(shapes if whole_model else shapes.filter(op=series.op), {"operator": TEXT, **SHAPE_COLUMNS})


def mape(predicted_us: np.ndarray | pl.Series, shapes: pl.DataFrame) -> float:
    return float(100 * np.nanmean(np.abs(np.asarray(predicted_us) / shapes["time_us"].to_numpy() - 1)))


def with_interval(shapes: pl.DataFrame) -> dict[str, str]:
    found = summarise(shapes["predicted_us"], shapes["time_us"], widening=CROSS_VALIDATION_WIDENING)
    ends = f"[{found.mape_low:.1f}, {found.mape_high:.1f}]"
    return {"MAPE": f"{found.mape:.1f} {ends}", "Median": f"{found.median_error:.1f}"}


def with_baselines(series: FittedSeries, held_out: pl.DataFrame) -> pl.DataFrame:
    """The held-out shapes, with the baselines' predictions from the series' other shapes."""
    shapes = measured(series)
    shapes = shapes.with_columns(linear_us=linear_held_out_us(shapes)).with_row_index()
    tested = held_out.join(shapes.select("index", "linear_us", *SHAPE_KEY), on=SHAPE_KEY, nulls_equal=True)
    tested = tested.sort("index").sample(fraction=1, shuffle=True, seed=0)
    folds = tested.iter_slices(int(np.ceil((1 - FOREST_TRAINING_SHARE) * len(shapes))))
    forest = [forest_us(shapes.join(fold, on="index", how="anti", maintain_order="left"), fold) for fold in folds]
    return tested.with_columns(forest_us=np.concatenate(forest))


def by_operation(warehouse: calib.Warehouse, models: ModelSet) -> Iterator[dict]:
    """A row pools all its dtypes and operators. The sites of nccl-tests logs share one."""
    parts = results(Context.at(warehouse.path), "held_out", None).partition_by(SERIES, as_dict=True)
    rows: dict[tuple[str, ...], list[pl.DataFrame]] = {}
    for series in models.series:
        held_out = parts.get(tuple(getattr(series, name) for name in SERIES))
        if held_out is not None and series.is_benchmark:
            place = ("several", "nccl-tests") if series.cluster else (series.device, series.framework)
            key = (FAMILIES[series.op], *place)
            rows.setdefault(key, []).append(with_baselines(series, held_out))
    families = list(dict.fromkeys(FAMILIES.values()))
    for key in sorted(rows, key=lambda key: (families.index(key[0]), key)):
        shapes = pl.concat(rows[key])
        baselines = {name.title(): mape(shapes[f"{name}_us"], shapes) for name in ("linear", "forest")}
        labels = dict(zip(("Operation", "Device", "Data"), key, strict=True))
        yield labels | {"Held out": len(shapes)} | with_interval(shapes) | baselines


def grids(models: ModelSet, family: str) -> list[FittedSeries]:
    """One series for each of AIConfigurator's devices; a collective's stands for those that share its model."""
    wanted = (family, *GRIDS[family])
    return list({s.device: s for s in models.series if (s.model.family, s.dtype, s.framework) == wanted}.values())


def splits(shapes: pl.DataFrame, sample: str) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    size = SAMPLES[sample] or len(shapes) * 4 // 5
    for seed in range(DRAWS if size < TEST_SHAPES and "smallest" not in sample else 1):
        drawn = shapes[np.random.default_rng(seed).permutation(len(shapes))]
        if "smallest" in sample:
            small = work() <= work().quantile(0.8, "linear")
            yield drawn.filter(small), drawn.filter(~small).head(TEST_SHAPES)
        else:
            yield drawn.head(size), drawn.slice(size, TEST_SHAPES)


def labelled(series: FittedSeries, train: pl.DataFrame, models: ModelSet) -> LabelledModel:
    model, _ = fit_and_validate(train, models.catalogue.resolve(series.device))
    return LabelledModel(device=series.device, cluster=None, framework=None, timing="benchmark", model=model)


def judged(models: ModelSet, test: pl.DataFrame) -> dict[str, float]:
    answers = models.predict(test)
    covered = answers.select(pl.col("time_us").is_between("low_us", "high_us").mean()).item()
    return {"MAPE": mape(answers["predicted_us"], test), "90% intervals cover": 100 * covered}


def linear_us(train: pl.DataFrame, test: pl.DataFrame) -> np.ndarray:
    from statsmodels.regression.linear_model import OLS

    sizes = regressors(pl.concat([train, test]))
    return OLS(train["time_us"].to_numpy(), sizes[: len(train)]).fit().predict(sizes[len(train) :])


def by_sample(_: calib.Warehouse, models: ModelSet) -> Iterator[dict]:
    for family in GRIDS:
        for sample in SAMPLES:
            cases = [
                judged(ModelSet([labelled(series, train, models)], models.catalogue), test)
                | {"Linear": mape(linear_us(train, test), test), "Forest": mape(forest_us(train, test), test)}
                for series in grids(models, family)
                for train, test in splits(measured(series, whole_model=True), sample)
            ]
            yield {"Operation": family, "Fitted to": sample} | pl.DataFrame(cases).mean().row(0, named=True)


def new_devices(_: calib.Warehouse, models: ModelSet) -> Iterator[dict]:
    for family in GRIDS:
        for series in grids(models, family):
            others = [grid.model for grid in grids(models, family) if grid is not series]
            lenders = [each for each in models.models if any(each.model is model for model in others)]
            shapes, row = measured(series, whole_model=True), {"Operation": family, "New device": series.device}
            for size in NEW_DEVICE_SHAPES:
                cases = []
                for seed in range(DRAWS if size else 1):
                    drawn = shapes[np.random.default_rng(seed).permutation(len(shapes))]
                    own = [labelled(series, drawn.head(size), models)] if size else []
                    cases.append(judged(ModelSet(lenders + own, models.catalogue), drawn.slice(size, TEST_SHAPES)))
                error, covered = pl.DataFrame(cases).mean().row(0)
                row[f"{size} shapes"] = f"{error:.1f} ({covered:.0f})"
            yield row


def generations(warehouse: calib.Warehouse, _: ModelSet) -> Iterator[dict]:
    rows = warehouse.report(generations=True).filter(
        pl.col("op").is_in(["gemm", "attention", "all_reduce", "norm"]),
        pl.col("framework").is_not_null(),
        pl.col("dtype").is_in(["bf16", "fp16"]),
    )
    successive = list(pairwise(("a100_sxm_80gb", "h100_sxm", "b200_sxm")))
    for row in (row for row in rows.to_dicts() if (row["from_device"], row["to_device"]) in successive):
        yield {
            "Operation": f"{row['op']} {row['dtype']}",
            "Data": row["framework"],
            "Model of": row["from_device"],
            "Predicts": row["to_device"],
            "MAPE": f"{row['mape']:.1f} [{row['mape_low']:.1f}, {row['mape_high']:.1f}]",
            "Bias": row["bias"],
        }


def training_sized_collectives(warehouse: calib.Warehouse, models: ModelSet) -> Iterator[dict]:
    nvlink = [device.id for device in models.catalogue.devices.values() if device.link == "nvlink"]
    rows = results(Context.at(warehouse.path), "held_out", None).filter(
        pl.col("cluster").is_not_null(), pl.col("bytes").is_between(*TRAINING_BYTES), pl.col("device").is_in(nvlink)
    )
    one_site = pl.col("cluster").str.contains("abhivijay96")
    for op, logs in (("all_gather", one_site), ("all_reduce", one_site), ("reduce_scatter", pl.lit(True))):
        shapes = rows.filter(logs, op=op)
        sites = ", ".join(shapes["cluster"].unique().sort())
        yield {"Collective": op, "Logs": sites, "Held out": len(shapes)} | with_interval(shapes)


def markdown(rows: list[dict]) -> str:
    def cell(value: object) -> str:
        return f"{value:,.{int(abs(value) < 100)}f}" if isinstance(value, float) else f"{value}"

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


TABLES = {
    table.__name__: table
    for table in (by_sample, by_operation, from_traces, spread, training_sized_collectives, new_devices, generations)
}


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace the tables of this page")
    parser.add_argument("--only", choices=TABLES, action="append", help="make only this table")
    parser.add_argument("--db", type=Path, help="keep the warehouse here, so that another run needn't fit again")
    arguments = parser.parse_args()
    logging.getLogger("calib").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        warehouse = calib.open(arguments.db or Path(scratch) / "calib.duckdb")
        ingest(warehouse, arguments.corpus)
        warehouse.fit()
        models = find_models(Context.at(warehouse.path))
        for name in arguments.only or TABLES:
            table = markdown(list(TABLES[name](warehouse, models)))
            print(f"{name}\n\n{table}\n", flush=True)
            if arguments.write:
                before, start, rest = arguments.write.read_text().partition(f"<!-- {name} -->")
                _, end, after = rest.partition("<!-- end -->")
                arguments.write.write_text(f"{before}{start}\n{table}\n{end}{after}" if end else before + start + rest)


if __name__ == "__main__":
    main()
