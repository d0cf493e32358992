"""Knowing a run again in a later export, which may be reordered, re-saved, wider or brought up to date."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, filterfalse, islice, product
from typing import Any

from calib.warehouse.runs import RESULTS, RUN_COLUMNS

TOLERANCE = 1e-6  # relative: a spreadsheet keeps about nine digits
TELLING_DIGITS = 6  # two runs don't agree by chance on a result that has as many
BUCKET_WIDTH = 10 * TOLERANCE
MOST_COMPARED = 500  # with one row, so that a table of equal results or names takes linear time

_ANY = object()
_SETTINGS = [name for name in RUN_COLUMNS if name not in ("run_id", "status", "gpu", *RESULTS)]
_LAYOUT = ("n_gpus", "tp", "pp", "micro_batch", "global_batch", "seq_len", "d_model", "n_layers")
# Other columns of numbers are taken for metrics, which move. Other columns of text are taken for settings, which don't.
_NUMERIC_SETTING = re.compile(r"(^|_)(seed|lr|learning_rate|horizon)$")
_EDITABLE_TEXT = re.compile(r"(^|_)(status|name|notes?|comments?|description|tags?|duration|runtime|end|updated)($|_)")


@dataclass(frozen=True, slots=True, eq=False)
class Run:
    """One export's account of a run."""

    key: int
    source_id: int
    traits: Mapping[str, Any]  # the file's filled cells, by column
    place: Mapping[str, str | None]  # device, cluster and framework, wherever they came from
    version: str | None
    dated: datetime | None  # None if only the time of ingestion is known

    @property
    def results(self) -> list[str]:
        """The results that its file states."""
        return [name for name in RESULTS if name in self.traits]


class KnownRuns:
    """The runs of earlier sources, indexed by their ids and results."""

    def __init__(self) -> None:
        self._latest: dict[int, Run] = {}
        self._buckets: dict[Hashable, dict[int, None]] = defaultdict(dict)
        self._sizes: Counter[int] = Counter()

    def add(self, runs: Iterable[Run]) -> None:
        """Remember runs. A later account of a run replaces the earlier one."""
        for run in runs:
            self._latest[run.key] = run
            self._sizes[run.source_id] += 1
            run_id, start = run.traits.get("run_id"), run.traits.get("measured_at")
            by_id = product([run_id] if run_id else [], [start, _ANY])
            for bucket in chain(product(_result_anchors(run, reach=0), [run_id, _ANY]), by_id):
                self._buckets[bucket][run.key] = None

    def match(self, runs: Sequence[Run]) -> dict[Run, int]:
        """The keys of the known runs that one source repeats. No two of its rows are the same run."""
        pairs: dict[int, Run] = {}  # the new row for each known key
        for run in runs:
            alike = self._candidates(run, _result_anchors(run, reach=1), "run_id", pairs)
            if old := next((old for old in alike if _unchanged(old, run)), None):
                pairs[old.key] = run
        pairs = self._without_coincidences(pairs, len(runs))
        matched, uses = set(pairs.values()), Counter(_identity(run) for run in runs)
        for run in runs:
            if run not in matched and "run_id" in run.traits and uses[_identity(run)] == 1:
                namesakes = self._candidates(run, [run.traits["run_id"]], "measured_at", pairs)
                updated = [old for old in namesakes if _updated(old, run)]
                if len(updated) == 1:
                    pairs[updated[0].key] = run
        return {run: key for key, run in pairs.items()}

    def _candidates(self, run: Run, anchors: list[Hashable], detail: str, taken: Mapping[int, Run]) -> Iterator[Run]:
        """The free runs of this place under some anchors, whose `detail` is the same or is unknown on either side."""
        value = run.traits.get(detail)
        buckets = product(anchors, [_ANY] if value is None else [value, None])
        keys = filterfalse(taken.__contains__, chain.from_iterable(self._buckets.get(each, ()) for each in buckets))
        olds = (self._latest[key] for key in islice(keys, MOST_COMPARED))
        return (old for old in olds if _agree(old.place, run.place, run.place))

    def _without_coincidences(self, pairs: dict[int, Run], rows: int) -> dict[int, Run]:
        """Two weeks may both time a run at 1.42 s. Such a row is a repeat only if half of either table is."""
        overlap = Counter(self._latest[key].source_id for key in pairs)
        exports = {source for source, count in overlap.items() if 2 * count >= min(rows, self._sizes[source])}
        return {
            key: run
            for key, run in pairs.items()
            if self._latest[key].source_id in exports or 2 * len(pairs) > rows or _is_telling(run)
        }


def _result_anchors(run: Run, *, reach: int) -> list[Hashable]:
    """Where a run is filed. A search reaches into the next buckets, in case rounding moved a result."""
    middles = {name: round(math.log1p(abs(run.traits[name])) / BUCKET_WIDTH) for name in run.results}
    anchors: list[Hashable] = [
        (name, middle + step) for name, middle in middles.items() for step in range(-reach, reach + 1)
    ]
    return anchors or [tuple(run.traits.get(name) for name in _LAYOUT)]


def _identity(run: Run) -> Hashable:
    """Trackers let names repeat, but not at one moment or with one set of settings."""
    return tuple(run.traits.get(name) for name in ("run_id", "measured_at", *_SETTINGS))


def _is_telling(run: Run) -> bool:
    return "run_id" in run.traits or "measured_at" in run.traits or _is_precise(run)


def _is_precise(run: Run) -> bool:
    return any(float(f"{run.traits[name]:.{TELLING_DIGITS - 1}g}") != run.traits[name] for name in run.results)


def _equal(old: object, new: object) -> bool:
    if old == new:
        return True
    if isinstance(old, int | float) and isinstance(new, int | float):
        return (isinstance(old, float) or isinstance(new, float)) and math.isclose(old, new, rel_tol=TOLERANCE)
    return str(old).casefold() == str(new).casefold()


def _agree(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether two accounts are equal wherever both say something."""
    return all(old.get(name) is None or new.get(name) is None or _equal(old[name], new[name]) for name in names)


def _unchanged(old: Run, new: Run) -> bool:
    shared = old.traits.keys() & new.traits.keys()
    if old.results or new.results:
        comparable = not shared.isdisjoint(RESULTS)
    else:
        comparable = 2 * len(shared) > min(len(old.traits), len(new.traits))
    return comparable and _agree(old.traits, new.traits, shared)


def _updated(old: Run, new: Run) -> bool:
    """Whether a row with a known id is that run with newer values, and not another run of the same name."""
    if old.traits.get("run_id") != new.traits["run_id"] or not _agree(old.traits, new.traits, ["measured_at"]):
        return False
    settings_agree = _agree(old.traits, new.traits, (name for name in new.traits if _is_setting(name, new)))
    if set(old.results) & set(new.results) and _agree(old.traits, new.traits, RESULTS):
        return settings_agree or _is_precise(new)  # a setting was corrected
    if not settings_agree:
        return False
    same_start = "measured_at" in old.traits and "measured_at" in new.traits
    if same_start or old.traits.get("status") == "running":
        return True
    if new.traits.get("status") == "running" and old.dated and new.dated and new.dated < old.dated:
        return True  # an older export, which came late
    # A weekly benchmark reuses its names. Only a date or a version tells it from a correction.
    labels = [{"dated": run.dated, "version": run.version} for run in (old, new)]
    return _agree(labels[0], labels[1], labels[0])


def _is_setting(name: str, run: Run) -> bool:
    if name in _SETTINGS or _NUMERIC_SETTING.search(name):
        return True
    return isinstance(run.traits[name], str | bool) and not _EDITABLE_TEXT.search(name)
