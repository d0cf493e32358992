"""The units of work in a fit: the shapes that share one model, batched so that each task is worth sending."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import polars as pl
import xxhash

from calib.calibrate.models.design import family_of
from calib.calibrate.prediction.borrowing import FEW_SHAPES
from calib.calibrate.prediction.document import format_version
from calib.warehouse.columns import SERIES, SHAPE_KEY, WHOLE
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.operations import in_family

TIME_DIGITS = 7  # finer than any timer; it hides the order in which a database summed
SELF_SUFFICIENT_SHAPES = 100
MEASURED = ("time_us", "calls", "log_sd", "rescaled", "version", "path", "later_us", "later_miss_us")
POOLED_TIMINGS = ("kernel", "host")

# Rough CPU seconds. They only decide how the work is divided.
FIT_S, FIT_S_PER_SHAPE, SHAPES_THAT_COST = 0.04, 2e-4, 2000
POOL_S_PER_CALL = 1e-3
WORKER_START_S = 2.0
BATCH_S = 1.0


@dataclass(frozen=True, slots=True)
class Group:
    """One series, the collectives of one device, dtype and place, or all traced compute calls of one timing.

    Equal digests give equal fits.
    """

    shapes: pl.DataFrame
    devices: dict[str, Device]
    seed: int
    digest: str
    traced_calls: pl.DataFrame | None = None

    @property
    def cost_s(self) -> float:
        """About how long its fit takes."""
        if self.traced_calls is not None:
            return FIT_S + POOL_S_PER_CALL * len(self.traced_calls)
        return FIT_S + FIT_S_PER_SHAPE * min(len(self.shapes), SHAPES_THAT_COST)


def group_shapes(
    training: pl.DataFrame, calls: pl.DataFrame, catalogue: Catalogue, *, seed: int, calib_version: str
) -> list[Group]:
    """Split a frame of one row per series and shape, in order. `calls` has each job's calls of the `traced` ones."""

    def group(shapes: pl.DataFrame, its_calls: pl.DataFrame | None = None) -> Group:
        devices = {name: _datasheet(catalogue.resolve(name)) for name in shapes["device"].unique().sort()}
        recipe = msgspec.json.encode((calib_version, format_version(), seed, devices))
        content = "".join(frame.write_csv() for frame in (shapes, its_calls) if frame is not None)
        return Group(shapes, devices, seed, xxhash.xxh3_128_hexdigest(recipe + content.encode()), its_calls)

    rounded = pl.col(pl.Float64).round_sig_figs(TIME_DIGITS)
    pooled = pl.col("traced") & pl.col("timing").is_in(POOLED_TIMINGS) & ~in_family("collective")
    shapes = training.select(*SERIES, *SHAPE_KEY, *MEASURED, "traced").with_columns(rounded)
    shared = pl.when(in_family("collective")).then(pl.lit("collective")).otherwise("op")
    families = shapes.filter(~pooled).with_columns(shared=shared).partition_by("shared", *SERIES[1:])
    groups = [group(part.drop("shared")) for related in families for part in _separated(related)]
    for part in shapes.filter(pooled).partition_by("timing"):
        its_calls = calls.join(part, on=SERIES, how="semi", nulls_equal=True, maintain_order="left")
        groups.append(group(part, its_calls.with_columns(rounded, pl.col("job").rank("dense").cast(WHOLE))))
    return groups


def _datasheet(device: Device) -> Device:
    """Only the figures that a fit uses, so that a new alias or source refits nothing."""
    used = ("id", "name", "peak_tflops", "memory_gb_per_s", "link", "link_gb_per_s", "sms", "l2_mib")
    return Device(**{name: getattr(device, name) for name in used})


def _separated(related: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """A collective with many shapes is better off alone, unless that would leave the others too few."""
    counts = Counter(related["op"]) if family_of(related) == "collective" else Counter()
    for op, shapes in counts.most_common():
        if shapes >= SELF_SUFFICIENT_SHAPES and len(related) - shapes >= FEW_SHAPES:
            yield related.filter(op=op)
            related = related.filter(pl.col("op") != op)
    yield related


def batches(groups: Sequence[Group]) -> list[list[Group]]:
    """The largest first, so that workers finish together. Too little work to repay starting them is one batch."""
    if sum(group.cost_s for group in groups) <= 2 * WORKER_START_S:
        return [list(groups)] if groups else []
    filled: list[list[Group]] = [[]]
    for group in sorted(groups, key=lambda group: (-group.cost_s, -len(group.shapes))):
        if sum(member.cost_s for member in filled[-1]) >= BATCH_S:
            filled.append([])
        filled[-1].append(group)
    return filled
