"""A scenario resolved: the model's size, the batch, and each island's device and row of a run table."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import msgspec
import polars as pl

from calib.forecast.architecture import PRESETS, Architecture, find_preset
from calib.forecast.scenario.columns import EXPERTS_UNKNOWN, LARGEST_COUNT, PLAN_COLUMNS, SETTLED_BY, peak_tflops
from calib.forecast.scenario.defaults import DEFAULT_GPUS_PER_NODE, resolve_plans
from calib.forecast.scenario.schema import Island, Model, Scenario, did_you_mean
from calib.warehouse.devices import Catalogue, Device
from calib.warehouse.dtypes import DTYPES, canonical_dtype
from calib.warehouse.errors import InputError

FLOPS_PER_TFLOP = 1e12
FLOPS_PER_PARAM = 6  # a token's multiply and add: once forward, twice backward
PASSES = 3  # the step's FLOPs over the forward pass's
BATCH_TOLERANCE = 1e-6
_SHAPE = tuple(field.name for field in fields(Architecture))
_NOT_OF_AN_ISLAND = ("global_batch", "n_params", "n_active_params")  # the job has these
_LEAST_SHAPE = ("n_layers", "d_model", "n_heads")


@dataclass(frozen=True, slots=True)
class ResolvedIsland:
    """An island with its device looked up."""

    name: str
    device: Device
    nodes: int
    gpus_per_node: int
    n_gpus: int
    usd_per_node_hour: float | None
    run: pl.DataFrame  # its row of a run table, without the batch

    @property
    def nvlink_domain(self) -> int:
        """The GPUs that one NVLink fabric joins."""
        return int(self.stated("nvlink_domain", max(self.device.nvlink_domain or 0, self.gpus_per_node)))

    def stated(self, column: str, default: Any = None) -> Any:
        """What the scenario says of a column."""
        return self.run[column].item() or default


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """All that the figures of a scenario are computed from."""

    scenario: Scenario
    catalogue: Catalogue
    sites: tuple[ResolvedIsland, ...]
    run: pl.DataFrame  # what the islands' rows share
    precision: str
    architecture: Architecture | None
    n_params: float | None
    n_active_params: float | None
    batch_tokens: float | None

    @property
    def n_gpus(self) -> int:
        """The GPUs of all islands."""
        return sum(site.n_gpus for site in self.sites)

    @property
    def has_unknown_experts(self) -> bool:
        """Whether a token uses only some of the parameters, and no architecture says which."""
        return self.n_params != self.n_active_params and not (self.architecture and self.architecture.n_experts)

    @property
    def sequences(self) -> int | None:
        """The batch in sequences, rounded up."""
        length = self.scenario.training.seq_len
        return math.ceil(self.batch_tokens / length - BATCH_TOLERANCE) if self.batch_tokens and length else None

    @property
    def attention_flops_per_token(self) -> float:
        """What attention's scores add to 6·N, with no causal halving; 0 unless the architecture is known."""
        shape, length = self.architecture, self.scenario.training.seq_len
        return (
            FLOPS_PER_PARAM * shape.score_products(length) if shape and length and not self.has_unknown_experts else 0.0
        )

    @property
    def flops_per_token(self) -> float | None:
        """The FLOPs that MFU counts."""
        predicting = self.architecture.mtp_active_params if self.architecture else 0
        return (
            self.n_active_params
            and FLOPS_PER_PARAM * (self.n_active_params + predicting) + self.attention_flops_per_token
        )

    def peak_flops(self, sites: Sequence[ResolvedIsland]) -> float | None:
        """The dense peak of some islands together, if all of their datasheets give one."""
        peaks = [site.n_gpus * (peak_tflops(site.device, self.precision) or 0) for site in sites]
        return FLOPS_PER_TFLOP * sum(peaks) if peaks and all(peaks) else None

    def why_no_step(self, *, needs_batch: bool = True) -> str | None:
        """What keeps the step from being modelled."""
        if self.has_unknown_experts:
            return f"{EXPERTS_UNKNOWN} in [model], or a preset or hf_config"
        needs = {
            "a preset, an hf_config or a shape in [model]": self.architecture,
            "seq_len": self.scenario.training.seq_len,
            "global_batch or batch_tokens": self.batch_tokens or not needs_batch,
            "an [[island]]": self.sites,
        }
        lacking = [need for need, given in needs.items() if not given]
        return f"it needs {'; '.join(lacking)}" if lacking else None

    def plan(self, run: pl.DataFrame, **changes: int | None) -> pl.DataFrame:
        """A row of a run table with some columns changed, resolved."""
        return resolve_plans(
            run.with_columns(**{name: pl.lit(value) for name, value in changes.items()}), self.catalogue
        )


def _run(*tables: object) -> pl.DataFrame:
    """A scenario's tables as one row of a run table. The last table that settles a setting, by any key, wins."""

    def cell(name: str) -> object:
        keys = next((pair for pair in SETTLED_BY.items() if name in pair), (name,))
        stating = (table for table in reversed(tables) if any(getattr(table, key, None) is not None for key in keys))
        return None if name in _NOT_OF_AN_ISLAND else getattr(next(stating, None), name, None)

    return pl.DataFrame([pl.Series(name, [cell(name)], dtype, strict=False) for name, dtype in PLAN_COLUMNS.items()])


def _base(model: Model, config: Architecture | None) -> Architecture | None:
    """The preset or config, which the keys of [model] outrank."""
    base = find_preset(model.preset) if model.preset is not None else config
    if model.preset is not None and base is None:
        raise InputError(f"[model] there is no preset {model.preset!r}. {did_you_mean(model.preset, PRESETS)}")
    return base


def _architecture(run: pl.DataFrame, plan: pl.DataFrame) -> Architecture | None:
    if not any(run[name].count() for name in _SHAPE):
        return None
    if lacking := [name for name in _LEAST_SHAPE if not run[name].count()]:
        raise InputError(f"[model] gives a shape without {' and '.join(lacking)}. Add them, or name a preset.")
    return Architecture(**{name: plan[name].item() for name in _SHAPE})


def _parameters(model: Model, shape: Architecture | None) -> tuple[float | None, float | None]:
    total = model.n_params or (shape.n_params if shape else None)
    active = model.n_active_params or (total * (shape.n_active_params / shape.n_params) if shape and total else total)
    if total and active and active > total:
        raise InputError(f"[model] n_active_params ({active:.4g}) is more than n_params ({total:.4g}).")
    return total, active


def _peaks(given: object, place: str) -> dict[str, Any]:
    """A datasheet's peaks by the stored names of their dtypes. One number is that of bf16."""
    spelt = given if isinstance(given, dict) else {"bf16": given}
    rated = dict.fromkeys(dtype.peak for dtype in DTYPES.values())
    for name in spelt:
        if canonical_dtype(name) not in rated:
            raise InputError(f"{place}: datasheet: peak_tflops has no dtype {name!r}. {did_you_mean(name, rated)}")
    return {canonical_dtype(name): peak for name, peak in spelt.items()}


def _with_datasheet(island: Island, catalogue: Catalogue, place: str) -> tuple[Device, Catalogue]:
    """A known GPU with other figures is a device of its own, since its measurements no longer describe it."""
    known, figures = catalogue.find(island.gpu), dict(island.datasheet or {})
    if not figures:
        return catalogue.resolve(island.gpu), catalogue
    if "peak_tflops" in figures:
        peaks, sustained = _peaks(figures["peak_tflops"], place), known.sustained_tflops if known else {}
        figures["peak_tflops"] = (known.peak_tflops if known else {}) | peaks
        # A sustained rate was measured under the old peak. Attention's is of bf16.
        kept = {key: rate for key, rate in sustained.items() if (key if key in DTYPES else "bf16") not in peaks}
        figures.setdefault("sustained_tflops", kept)
    name = f"{known.name} (modified in {place})" if known else catalogue.resolve(island.gpu).id
    inherited = msgspec.to_builtins(known) if known else {}
    entry = {**inherited, "source": "the scenario", **figures, "name": name, "aliases": ()}
    catalogue = catalogue.extended({name: entry}, f"{place}: datasheet")
    return catalogue.devices[name], catalogue


def _size(island: Island, gpus_per_node: int, place: str) -> tuple[int, int]:
    if island.n_gpus is None and island.nodes is None:
        raise InputError(f"{place}: it needs nodes or n_gpus.")
    nodes = island.nodes or math.ceil((island.n_gpus or 0) / gpus_per_node)
    room = nodes * gpus_per_node
    if (island.n_gpus or room) > room:
        raise InputError(f"{place}: {nodes} nodes of {gpus_per_node} GPUs don't hold n_gpus = {island.n_gpus}.")
    return nodes, island.n_gpus or room


def _names(islands: Sequence[Island], catalogue: Catalogue) -> Iterator[str]:
    names = [island.name or catalogue.resolve(island.gpu).id for island in islands]
    repeats = Counter(names)
    return (f"{name}-{number}" if repeats[name] > 1 else name for number, name in enumerate(names, 1))


def _sites(
    scenario: Scenario, shared: Sequence[object], catalogue: Catalogue
) -> tuple[list[ResolvedIsland], Catalogue]:
    sites: list[ResolvedIsland] = []
    for island, name in zip(scenario.island, _names(scenario.island, catalogue), strict=True):
        place = f"island {len(sites) + 1}"
        device, catalogue = _with_datasheet(island, catalogue, place)
        gpus_per_node = island.gpus_per_node or device.gpus_per_node or DEFAULT_GPUS_PER_NODE
        nodes, n_gpus = _size(island, gpus_per_node, place)
        per_gpu = island.usd_per_gpu_hour
        price = island.usd_per_node_hour if per_gpu is None else per_gpu * gpus_per_node
        run = _run(*shared, island, island.layout).with_columns(device=pl.lit(device.id), n_gpus=n_gpus)
        sites.append(ResolvedIsland(name, device, nodes, gpus_per_node, n_gpus, price, run))
    return sites, catalogue


def _batch_tokens(scenario: Scenario, sites: Sequence[ResolvedIsland], catalogue: Catalogue) -> float | None:
    training, sequences = scenario.training, scenario.training.global_batch
    if sequences is None and training.grad_accum and sites:
        implied = resolve_plans(pl.concat(site.run for site in sites), catalogue)["global_batch"]
        sequences = None if implied.has_nulls() else int(implied.sum())
    if (
        training.batch_tokens
        and training.seq_len
        and not 1 <= training.batch_tokens / training.seq_len <= LARGEST_COUNT
    ):
        raise InputError(f"[training] batch_tokens must be from 1 to {LARGEST_COUNT:,} times seq_len.")
    if not (sequences and training.seq_len):
        return training.batch_tokens
    tokens = sequences * training.seq_len
    if training.batch_tokens and not math.isclose(training.batch_tokens, tokens, rel_tol=BATCH_TOLERANCE):
        raise InputError(
            f"[training] batch_tokens is {training.batch_tokens:,.0f}, but global_batch {sequences} × seq_len "
            f"{training.seq_len} is {tokens:,}. Keep one of them."
        )
    return tokens


def _check_known(site: ResolvedIsland, catalogue: Catalogue, measured: Collection[str]) -> None:
    if site.device.id not in catalogue.devices and site.device.id not in measured:
        advice = did_you_mean(site.device.id, [*catalogue.devices, *sorted(set(measured) - catalogue.devices.keys())])
        raise InputError(f"there is no GPU {site.device.name!r}. {advice} For a new one, add [island.datasheet].")


def resolve_job(
    scenario: Scenario,
    catalogue: Catalogue,
    config: Architecture | None = None,
    measured: Collection[str] = (),
) -> Job:
    """The job that a scenario describes. `config` is what its `hf_config` holds; `measured` devices have models."""
    shared = (_base(scenario.model, config), scenario.model, scenario.training, scenario.layout)
    run = _run(*shared)
    plan = resolve_plans(run, catalogue)
    if fault := plan["fault"].item():
        raise InputError(f"{fault}.")
    architecture = _architecture(run, plan)
    n_params, n_active_params = _parameters(scenario.model, architecture)
    sites, catalogue = _sites(scenario, shared, catalogue)
    for site in sites:
        _check_known(site, catalogue, measured)
    if scenario.diloco and scenario.diloco.overlap_steps > scenario.diloco.stride_steps:
        raise InputError(
            "[diloco] overlap_steps is more than stride_steps: an exchange must end before the next begins."
        )
    return Job(
        scenario=scenario,
        catalogue=catalogue,
        sites=tuple(sites),
        run=run,
        precision=plan["precision"].item(),
        architecture=architecture,
        n_params=n_params,
        n_active_params=n_active_params,
        batch_tokens=_batch_tokens(scenario, sites, catalogue),
    )
