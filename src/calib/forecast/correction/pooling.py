"""How runs share a correction: it is a sum of effects, each shrunk towards 0 and shared by some of the runs."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from calib.forecast.step.config_arrays import Flags, Floats
from calib.forecast.step.layer_costs import PRIOR_WIDTHS

Indices = NDArray[np.intp]
Site = tuple[str, str | None, str | None]  # device, cluster and framework
Effect = tuple[Hashable, ...]  # its level, and what its runs have in common

SITE = ("device", "cluster", "framework")
WIDTHS = np.array(list(PRIOR_WIDTHS.values()))
# These were chosen on published runs of 2022-26. A level's share of each prior's variance:
LEVEL_SHARES = {"shared": 0.2, "software": 0.45, "device": 0.1, "site": 0.25}
# The widths of one release's change, on all of a framework's sites and on each besides; and of one model's own effect.
RELEASE_WIDTHS = {"step": 0.015, "routed_step": 0.07}
SITE_RELEASE_WIDTHS = {"step": 0.01, "routed_step": 0.04}
ARCHITECTURE_WIDTHS = {"routed_step": 0.12}
MOST_RELEASES = 12  # of a framework; all before those count as one

# What tells two mixtures of experts apart. A dense model has no effect of its own.
ARCHITECTURE = pl.when(pl.col("n_experts") > 0).then(pl.format("{}x{}x{}", "n_layers", "d_model", "n_experts"))


def with_ages(runs: pl.DataFrame) -> pl.DataFrame:
    """The runs with the `age` of their version: 0 for their framework's latest release, 1 for the one before."""
    dated = runs.group_by("framework", "version").agg(pl.col("measured_at").min().dt.epoch().fill_null(0))
    ages = []
    for (framework,), releases in dated.group_by("framework"):
        # Numbered releases go by number, since a late ingestion can't be told from a late run.
        numbered = releases["version"].str.contains(r"^v?\d+(\.\d+)*($|[-+]|rc\d|[ab]\d+($|\+)|\.(dev|post))").all()
        latest_first = sorted(
            releases.select("version", "measured_at").rows(),
            key=lambda release: (0 if numbered else release[1], _version_order(release[0] or "")),
            reverse=True,
        )
        ages += [(framework, version, min(age, MOST_RELEASES)) for age, (version, _) in enumerate(latest_first)]
    table = pl.DataFrame(ages, {"framework": pl.String, "version": pl.String, "age": pl.Int64}, orient="row")
    return runs.join(table, on=("framework", "version"), nulls_equal=True)


def _version_order(version: str) -> tuple[list[int], bool, list[int], str]:
    number, rest = re.findall(r"^v?((?:\d+\.)*\d*)(.*)", version, re.DOTALL)[0]
    early = bool(re.match(r"-?(rc|a|b|dev)", rest))
    return [*map(int, re.findall(r"\d+", number))], not early, [*map(int, re.findall(r"\d+", rest))], version


def site_effects(site: Site, *, pooled: bool = True) -> dict[str, Effect]:
    """The effects that all runs of a site have, by level.

    Runs that name no framework may be of any age, so they have nothing in common with those that do. Nor has a
    device with no datasheet, such as a CPU, which is not `pooled`.
    """
    device, _, framework = site
    if not pooled:
        return {level: (level, site) for level in LEVEL_SHARES}
    return {
        "shared": ("shared", framework is None),
        "software": ("software", framework),
        "device": ("device", device, framework is None),
        "site": ("site", site),
    }


def release_effects(site: Site, age: int) -> list[Effect]:
    """What sets a release apart from the one after it. A correction without these is the latest release's."""
    return [("release", site[2], age), ("site release", site, age)]


@dataclass(frozen=True, slots=True)
class Block:
    """The cases of one site, and the coefficients that apply to each."""

    cases: Indices
    coefficients: Indices
    applies: Flags


class Design:
    """Which coefficients make up each case's correction. A coefficient is one parameter of one effect."""

    def __init__(self, cases: pl.DataFrame) -> None:
        self.places: dict[Effect, Indices] = {}
        self.blocks: list[Block] = []
        parameters: list[int] = []
        widths: list[float] = []
        names = list(PRIOR_WIDTHS)
        for site, rows in cases.with_row_index("case").partition_by(SITE, as_dict=True).items():
            places, applies = [], []
            for effect, own_widths, members in _effects((str(site[0]), site[1], site[2]), rows):
                if effect not in self.places:
                    self.places[effect] = len(widths) + np.arange(len(own_widths))
                    parameters += map(names.index, own_widths)
                    widths += own_widths.values()
                places.append(self.places[effect])
                applies += [members] * len(own_widths)
            self.blocks.append(Block(rows["case"].to_numpy().astype(int), np.concatenate(places), np.stack(applies, 1)))
        self.cases, self.widths, self.parameters = len(cases), np.array(widths), np.array(parameters)
        self.shared: Flags = np.bincount(np.concatenate([block.coefficients for block in self.blocks])) > 1
        self._onto_parameters = np.eye(len(names))[self.parameters]

    def thetas(self, coefficients: Floats) -> Floats:
        """Each case's correction."""
        thetas, spread = np.empty((self.cases, len(WIDTHS))), coefficients[:, None] * self._onto_parameters
        for block in self.blocks:
            thetas[block.cases] = block.applies @ spread[block.coefficients]
        return thetas

    def by_case(self, cases: Indices, values: Floats) -> Floats:
        """Runs' values, summed for each case."""
        return np.asarray(np.bincount(cases, values, self.cases), float)

    def jacobians(self, gradient: Floats) -> list[Floats]:
        """For each block, its cases' gradient in its coefficients, from that in the parameters."""
        return [gradient[np.ix_(each.cases, self.parameters[each.coefficients])] * each.applies for each in self.blocks]

    def summing(self, *effects: Effect) -> Floats:
        """The matrix that turns coefficients into the sum of some effects. One that no run has is 0."""
        chosen = np.zeros(len(self.widths))
        for effect in effects:
            chosen[self.places.get(effect, [])] = 1
        return np.asarray(self._onto_parameters.T * chosen)


def _effects(site: Site, rows: pl.DataFrame) -> Iterator[tuple[Effect, dict[str, float], Flags]]:
    for level, effect in site_effects(site, pooled=rows["pooled"][0]).items():
        widths = {name: width * LEVEL_SHARES[level] ** 0.5 for name, width in PRIOR_WIDTHS.items()}
        yield effect, widths, np.ones(len(rows), bool)
    ages, architectures = rows["age"].to_numpy(), rows.select(ARCHITECTURE).to_series()
    for age in range(1, ages.max() + 1):
        for effect, widths in zip(release_effects(site, age), (RELEASE_WIDTHS, SITE_RELEASE_WIDTHS), strict=True):
            yield effect, widths, ages >= age
    for name in architectures.drop_nulls().unique().sort():
        yield ("architecture", site[2], name), ARCHITECTURE_WIDTHS, architectures.eq_missing(name).to_numpy()
