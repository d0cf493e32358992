"""The units of work in a fit: the shapes that share one model, batched so that each task is worth sending."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import polars as pl
import xxhash

from calib.calibrate.models.design import datasheet_rates, family_of
from calib.calibrate.prediction.borrowing import FEW_SHAPES
from calib.calibrate.prediction.document import format_version
from calib.warehouse.columns import FLAG, REAL, SERIES, SHAPE_KEY, TEXT, conform
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.operations import in_family

TIME_DIGITS = 7  # finer than any timer; it hides the order in which a database summed
SELF_SUFFICIENT_SHAPES = 100
MEASURED = ("time_us", "calls", "log_sd", "rescaled", "version", "path")

# Rough CPU seconds. They only decide how the work is divided.
FIT_S, FIT_S_PER_SHAPE, SHAPES_THAT_COST = 0.04, 3e-4, 2000
WORKER_START_S = 2.0
BATCH_S = 1.0


@dataclass(frozen=True, slots=True)
class Group:
    """One series, or the collectives of one device, dtype and place. Equal digests give equal fits."""

    shapes: pl.DataFrame
    device: Device
    seed: int
    digest: str

    @property
    def cost_s(self) -> float:
        """About how long its fit takes."""
        return FIT_S + FIT_S_PER_SHAPE * min(len(self.shapes), SHAPES_THAT_COST)


def group_shapes(training: pl.DataFrame, catalogue: Catalogue, *, seed: int, calib_version: str) -> list[Group]:
    """Split a frame of one row per series and shape."""
    shapes = (
        conform(training, {"log_sd": REAL, "rescaled": FLAG, "version": TEXT, "path": TEXT})
        .select(*SERIES, *SHAPE_KEY, *MEASURED)
        .with_columns(pl.col("time_us", "log_sd").round_sig_figs(TIME_DIGITS), pl.col("rescaled").fill_null(False))
        .with_columns(shared=pl.when(in_family("collective")).then(pl.lit("collective")).otherwise("op"))
        .sort(*SERIES, *SHAPE_KEY)
    )
    groups = []
    for part in (part for related in shapes.partition_by("shared", *SERIES[1:]) for part in _separated(related)):
        device = catalogue.resolve(part["device"][0])
        recipe = (calib_version, format_version(), seed, family_of(part), datasheet_rates(device, part["dtype"][0]))
        digest = xxhash.xxh3_128_hexdigest(msgspec.json.encode(recipe) + part.write_csv().encode())
        groups.append(Group(part.drop("shared"), device, seed, digest))
    return groups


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
    for group in sorted(groups, key=lambda group: -len(group.shapes)):
        if sum(member.cost_s for member in filled[-1]) >= BATCH_S:
            filled.append([])
        filled[-1].append(group)
    return filled
