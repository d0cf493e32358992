"""A sheet read in one vocabulary: which column is which field."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import polars as pl

from calib.ingest.reading import ReadOptions
from calib.ingest.tables import numbers
from calib.ingest.tables.cells import CellReader, Column
from calib.ingest.tables.fields import IN_SECTION, NO_UNIT, OWN_NAME, Field, Meaning, Vocabulary, words
from calib.ingest.tables.sheet import Sheet, quoted
from calib.warehouse.errors import InputError

LISTED_HEADERS = 12
_ROW_NUMBERS = re.compile(r"|unnamed_\d+|index_level_\d+")  # the headers that pandas gives its index


def renamed(header: str, renames: Mapping[str, str]) -> str:
    """A header after --map, which ignores case and punctuation."""
    alike = (ours for theirs, ours in renames.items() if words(theirs) == words(header) != "")
    return renames.get(header) or next(alike, header)


def listed(headers: Iterable[str]) -> str:
    """Some headers, for a message."""
    names = [quoted(header) for header in headers if header]
    more = f" and {len(names) - LISTED_HEADERS:,} more" if len(names) > LISTED_HEADERS else ""
    return ", ".join(names[:LISTED_HEADERS]) + more


class Table:
    """A sheet's columns by their meaning."""

    def __init__(self, sheet: Sheet, vocabulary: Vocabulary, options: ReadOptions) -> None:
        self.sheet, self.vocabulary, self.options = sheet, vocabulary, options
        self.warnings = sheet.warnings
        self.columns = [
            Column(header, renamed(header, options.renames), cells)
            for header, cells in zip(sheet.headers, sheet.columns, strict=True)
        ]
        self.unitless: dict[str, Column] = {}  # fields whose only column doesn't state a unit
        self._chosen: dict[str, tuple[Column, Meaning]] = {}
        self._cells = CellReader(sheet, options, {column: self._meaning(column) for column in self.columns})
        self._choose(self.columns)
        self._add_constants()

    def __len__(self) -> int:
        return len(self.sheet.lines)

    def __contains__(self, name: str) -> bool:
        return name in self._chosen

    def known(self) -> pl.DataFrame:
        """The fields that the table has, typed, under calib's names and in its units."""
        if not self._chosen:
            headers = listed(column.header for column in self.columns)
            raise InputError(f"none of its columns is known: {headers}. Name them with --map THEIRS=OURS.")
        return pl.DataFrame([self.values(name) for name in self._chosen])

    def values(self, name: str) -> pl.Series:
        """One field that the table has."""
        return self._cells.values(*self._chosen[name]).alias(name)

    def headers_of_fields(self) -> dict[str, str]:
        """The header that each field was read from."""
        return {name: column.header for name, (column, _) in self._chosen.items()}

    def others(self, *, with_aliases: bool = False, reserved: Iterable[str] = ()) -> pl.DataFrame:
        """The columns that are no field, typed by their content; `with_aliases`, also fields under other headers."""
        used = {column: name for name, (column, _) in self._chosen.items()}
        found: dict[str, pl.Series] = {}
        taken = {*self.vocabulary.fields, *reserved}
        for position, column in enumerate(self.columns, 1):
            name = column.header if column in used else column.name
            if column in used and (not with_aliases or words(name) == used[column]):
                continue
            if _ROW_NUMBERS.fullmatch(words(name)) and _is_empty_or_index(column.cells):
                continue
            name = name or f"column_{position}"
            # Polars takes `*` and `^...$` for patterns.
            while name in found or name in taken or name == "*" or (name.startswith("^") and name.endswith("$")):
                name += f"_{position}"
            found[name] = self._cells.inferred(column).alias(name)
        return pl.DataFrame(list(found.values()))

    def in_order(self, known: pl.DataFrame) -> pl.DataFrame:
        """Fields and other columns together, in the file's order. Fields that the file lacks come last."""
        frame = known.hstack(self.others(reserved=known.columns).get_columns())
        fields = {column: name for name, (column, _) in self._chosen.items()}
        order = dict.fromkeys([*(fields.get(column, column.name) for column in self.columns), *frame.columns])
        return pl.DataFrame([frame[name] for name in order if name in frame.schema])

    def require(self, names: Iterable[str], needed_by: str) -> None:
        """Refuse a table that lacks some fields, saying how to supply them."""
        missing = [name for name in names if name not in self]
        for name in missing:
            if name in self.unitless:
                raise InputError(self.unit_advice(name))
        if missing:
            used = [column for column, _ in self._chosen.values()]
            spare = listed(column.name for column in self.columns if column not in used)
            raise InputError(
                f"{needed_by} needs the column{'s' * (len(missing) > 1)} {', '.join(missing)}. Name yours with "
                f"--map THEIRS={missing[0]}, or give every row one value with --set {missing[0]}=VALUE."
                + (f" Columns not recognised: {spare}." if spare else "")
            )

    def unit_advice(self, name: str) -> str:
        """How to state the unit of a column that lacks one."""
        field, header = self.vocabulary.fields[name], self.unitless[name].header
        choices = field.choices or [f"{words(field.stems[0])}_{unit}" for unit in numbers.one_of_each(field.units)]
        return (
            f"the column {quoted(header)} doesn't state a unit that calib knows, and none is guessed. "
            f"Pass --map {quoted(f'{header}=NAME')}, with whichever NAME is right of {', '.join(choices)}."
        )

    def _choose(self, columns: list[Column]) -> None:
        rivals: dict[str, list[tuple[Column, Meaning]]] = defaultdict(list)
        for column in columns:
            if (meaning := self._meaning(column)) and not _is_impostor(column, meaning.field):
                if meaning.scale is None and not numbers.has_units(column.cells):
                    self.unitless.setdefault(meaning.field.name, column)
                else:
                    rivals[meaning.field.name].append((column, meaning))
        for name, candidates in rivals.items():
            if best := self._best(candidates):
                self._chosen[name] = column, meaning = best
                if meaning != self.vocabulary.find(column.name):
                    self.warnings.append(f"{quoted(column.header)} is converted from the unit that it names to {name}.")

    def _meaning(self, column: Column) -> Meaning | None:
        """What a column is. `--map "wall (ms)=time_us"` names the field, and the header still gives the unit."""
        meaning = self.vocabulary.find(column.name)
        if meaning is None or column.name == column.header:
            return meaning
        if meaning.rank[0] not in (OWN_NAME, NO_UNIT):  # the user has chosen a unit
            return meaning
        stated = (size for unit, size in meaning.field.units.items() if words(column.header).endswith(f"_{unit}"))
        return meaning._replace(scale=next(stated, meaning.scale))

    def _best(self, candidates: list[tuple[Column, Meaning]]) -> tuple[Column, Meaning] | None:
        """The surest of the columns for one field. Equally sure ones that differ are the user's to choose from."""

        def sureness(candidate: tuple[Column, Meaning]) -> tuple[bool, int, int]:
            column, meaning = candidate
            return column.name == column.header, *meaning.rank

        best, *rest = sorted(candidates, key=sureness)
        field = best[1].field
        compared = 2 if field.kind in ("whole", "real") else 3  # among names and dates, the order of aliases decides
        for rival in rest:
            if sureness(rival)[:compared] == sureness(best)[:compared] and not self._agree(best, rival):
                doubt = (
                    f"both {quoted(best[0].header)} and {quoted(rival[0].header)} may be {field.name}, and they differ."
                )
                if best[0].header == rival[0].header:
                    raise InputError(f"{doubt} Rename or remove one of them.")
                advice = f"{doubt} Choose with --map {quoted(f'{best[0].header}={field.name}')}."
                if best[1].rank[0] not in (IN_SECTION, NO_UNIT):
                    raise InputError(advice)
                self.warnings.append(advice)
                return None
        return best

    def _agree(self, first: tuple[Column, Meaning], second: tuple[Column, Meaning]) -> bool:
        if first[0].cells.equals(second[0].cells) and first[1].scale == second[1].scale:
            return True
        if first[1].field.kind != "real":
            return False
        ours, theirs = self._cells.values(*first), self._cells.values(*second)
        return bool(ours.is_close(theirs, rel_tol=1e-3).all())  # one time in two units, each rounded

    def _add_constants(self) -> None:
        added = []
        for name, value in self.options.constants.items():
            meaning = self.vocabulary.find(name)
            if meaning.field.name in self if meaning else any(words(c.name) == words(name) for c in self.columns):
                self.warnings.append(f"--set {name} is not applied: the table has that column.")
            else:
                added.append(Column(name, name, pl.repeat(value, len(self), dtype=pl.String, eager=True), True))
        self.columns += added
        self._choose(added)


def _is_impostor(column: Column, field: Field) -> bool:
    if field.impostors is None or column.is_constant or column.name != column.header or not column.cells.count():
        return False
    return bool(column.cells.unique().cast(pl.String).str.contains(field.impostors).all())


def _is_empty_or_index(cells: pl.Series) -> bool:
    return bool(cells.cast(pl.String).str.contains(r"^\s*\d*\s*$").all())
