"""`calib compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.hints import ONWARD, Hint, suggest
from calib.cli.messages import say
from calib.cli.options import AllOption, DbOption, Format, FormatOption, SeedOption

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()


@app.command()
def compare(
    op: Annotated[str | None, typer.Option("--op", help="Only this operation.")] = None,
    device: Annotated[str | None, typer.Option("--device", help="Only comparisons with this device in them.")] = None,
    dtype: Annotated[str | None, typer.Option("--dtype", help="Only this dtype.")] = None,
    baseline: Annotated[
        str | None, typer.Option("--baseline", help="Compare with this device. [default: the older of each two]")
    ] = None,
    seed: SeedOption = None,
    show_all: AllOption = False,
    db: DbOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show what new hardware bought: speed-ups on shared shapes, beside the datasheets'."""
    from calib.api import Warehouse
    from calib.cli.output import DEFAULT_ROWS, emit

    rows = Warehouse(db).compare(op=op, device=device, dtype=dtype, baseline=baseline, seed=seed)
    emit(rows, format, view=_sizes_side_by_side, limit=None if show_all else DEFAULT_ROWS)
    if rows.is_empty():
        say("No two devices or clusters share a shape here that was timed in the same way.")
        suggest(db, Hint("ingest", "PATH", cluster="NAME", why="the same shapes, measured elsewhere"))
        return
    if format is Format.TABLE and rows["caveat"].is_not_null().any():
        say("* The frameworks differ, so the speed-up is the software's as well as the hardware's.")
    suggest(db, *ONWARD)


def _sizes_side_by_side(rows: "pl.DataFrame") -> "pl.DataFrame":
    """One row per comparison, the best supported first."""
    import polars as pl

    from calib.calibrate.generations import ALL_SIZES, SIZES
    from calib.cli.output import with_interval

    hundredths = pl.Decimal(scale=2)

    def place(prefix: str) -> pl.Expr:
        return pl.concat_str(f"{prefix}device", f"{prefix}cluster", separator=" ", ignore_nulls=True)

    def at_size(size: str) -> pl.Expr:
        return pl.col("speedup").filter(pl.col("size") == size).first().over("comparison").cast(hundredths).alias(size)

    whole = pl.col("size") == ALL_SIZES
    source = pl.when(pl.col("caveat").is_null()).then("framework").otherwise(pl.lit("*"))
    return (
        rows.with_columns(comparison=whole.cum_sum())
        .with_columns(at_size(SIZES[0]), at_size(SIZES[-1]))
        .filter(whole)
        .sort("shapes", descending=True, maintain_order=True)
        .select(
            pl.concat_str("op", "dtype", source, separator=" ", ignore_nulls=True).alias("operation"),
            place("baseline_").alias("baseline"),
            place("").alias("against"),
            "shapes",
            with_interval("speedup", "speedup_low", "speedup_high", decimals=2),
            SIZES[0],
            SIZES[-1],
            pl.col("datasheet_speedup").cast(hundredths).alias("datasheet"),
        )
    )
