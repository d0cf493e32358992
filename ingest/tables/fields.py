"""What a column can mean, and the headers that name it."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

Units = Mapping[str, float]

_SYMBOLS = str.maketrans({"#": " n ", "%": " pct ", "/": " per ", "μ": "u"})
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=^[a-z])(?=[A-Z][a-z]{2})")
_WORD = re.compile(r"[^\W_]+")
_BRACKETED = re.compile(r"(.+?)\s*[(\[]([^()\[\]]+)[)\]]\s*$")
# Trackers put a section before a key. Others, such as `eval/`, change what the key means.
_SECTIONS = re.compile(
    r"^(?:(?:params|metrics|tags|config|summary|args|model|train|training|trainer|parallelism|perf|data)[./])+", re.I
)

OWN_NAME, ALIAS, IN_SECTION, NO_UNIT = range(4)  # from the surest kind of match to the least


@lru_cache(maxsize=4096)
def words(header: str) -> str:
    """A header without its case and punctuation: `Step Time (ms)` and `stepTimeMs` are both `step_time_ms`."""
    text = _CAMEL_HUMP.sub(" ", unicodedata.normalize("NFKC", header))
    return "_".join(_WORD.findall(text.casefold().translate(_SYMBOLS)))


def _units(sizes: Mapping[float, str]) -> Units:
    return {spelling: float(size) for size, spellings in sizes.items() for spelling in spellings.split()}


MICROSECONDS = _units(
    {
        1e-3: "ns nsec nanos nanoseconds",
        1: "us usec usecs micros microseconds",
        1e3: "ms msec msecs millis milliseconds",
        1e6: "s sec secs seconds",
        60e6: "minutes",  # `min` would be taken for a minimum
    }
)
SECONDS = {unit: size / 1e6 for unit, size in MICROSECONDS.items()}
# KB and MB are left out: tools disagree on whether they count in 1,000s or in 1,024s.
BYTES = _units({1: "b byte bytes", 2**10: "kib", 2**20: "mib", 2**30: "gib"})
COUNTS = _units({1e3: "k thousand thousands", 1e6: "m million millions", 1e9: "b bn billion billions"})
PERCENT = _units({1: "pct percent", 100: "fraction"})


@dataclass(frozen=True)
class Field:
    """A column that calib knows.

    `aliases` are other whole headers for it. A `stem` names the quantity but not its unit, and is followed by one of
    `units`, which gives the factor to the field's own unit.
    """

    name: str
    kind: Literal["text", "word", "whole", "real", "flag", "moment"]
    aliases: tuple[str, ...] = ()
    stems: tuple[str, ...] = ()
    units: Units = field(default_factory=dict)
    impostors: str | None = None  # a pattern: a column of such cells is something else under the same header
    choices: tuple[str, ...] = ()  # what to offer for a bare stem, if not its units
    is_result: bool = False  # a cell may say that the run failed


class Meaning(NamedTuple):
    """What a header names. The lowest `rank` wins among headers for one field."""

    field: Field
    rank: tuple[int, int]
    scale: float | None  # None while the unit is unknown


class Vocabulary:
    """The fields of one kind of table, by any of their headers."""

    def __init__(self, *fields: Field) -> None:
        self.fields = {each.name: each for each in fields}

    @cached_property
    def _meanings(self) -> dict[str, Meaning]:
        spelt = [pair for each in self.fields.values() for pair in _spellings(each)]
        return dict(sorted(spelt, key=lambda pair: pair[1].rank, reverse=True))

    def find(self, header: str) -> Meaning | None:
        """What a header means, if anything."""
        if meaning := self._find_whole(header):
            return meaning
        bare = _SECTIONS.sub("", header)
        if bare != header and (meaning := self._find_whole(bare)):
            return meaning._replace(rank=(max(IN_SECTION, meaning.rank[0]), meaning.rank[1]))
        return None

    def named_in(self, headers: Iterable[str]) -> set[str]:
        """The fields that some headers name."""
        return {meaning.field.name for header in headers if (meaning := self.find(header))}

    def _find_whole(self, header: str) -> Meaning | None:
        if meaning := self._meanings.get(words(header)):
            return meaning
        bracketed = _BRACKETED.match(header)
        meaning = self._meanings.get(words(bracketed[1])) if bracketed else None
        if not (bracketed and meaning):
            return None
        unit = words(bracketed[2])
        if meaning.field.units.get(unit) == meaning.scale is not None or words(bracketed[1]).endswith(f"_{unit}"):
            return meaning  # the unit is given twice, as in `time_us (µs)`
        return Meaning(meaning.field, (NO_UNIT, 0), None) if meaning.field.stems else None


def _spellings(each: Field) -> Iterator[tuple[str, Meaning]]:
    for name in (each.name, each.name.replace("_", "")):
        yield name, Meaning(each, (OWN_NAME, 0), 1.0)
    for order, alias in enumerate(map(words, each.aliases)):
        for name in (alias, alias.replace("_", "")):
            yield name, Meaning(each, (ALIAS, order), 1.0)
    for order, stem in enumerate(map(words, each.stems), len(each.aliases)):
        yield stem, Meaning(each, (NO_UNIT, order), None)
        for unit, scale in each.units.items():
            for name in (f"{stem}_{unit}", f"{stem}_in_{unit}"):
                yield name, Meaning(each, (ALIAS, order), scale)


TORCH_DEVICES = r"(?i)^\s*(cuda|gpu|auto)?:?\d?\s*$"  # which say where a tensor is, not what the part is

END_TIMES = ("end_time", "ended_at", "finished_at", "completed_at")  # which date a row that has no start
LABELS = (
    Field("cluster", "text"),
    Field("framework", "text"),
    Field("version", "text", ("software_version", "framework_version")),
    Field(
        "measured_at",
        "moment",
        (
            "measurement_date",
            "date",
            "start_time",
            "started_at",
            "created",
            "created_at",
            "timestamp",
            "datetime",
            *END_TIMES,
        ),
        impostors=r"^\s*(\d{1,4}([.,]\d+)?|\d\d?:\d\d\S*)\s*$",  # seconds into a run, or a time of day
    ),
)
