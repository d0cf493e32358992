"""A table's cells before any column has a meaning."""

from dataclasses import dataclass, field

import polars as pl

from calib.warehouse.errors import InputError

MAX_COLUMNS = 20_000  # a tracker's export has one for each metric and setting
QUOTED_CHARACTERS = 60
FEW_VALUES = 500
NO_BREAK_SPACE = "\xa0"

# In lower case. Spreadsheets write their errors into the cell.
MISSING = (
    "", "-", "--", "–", "—", "?", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat", "null", "none", "nil", "\\n",
    "#n/a", "#nv", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!",
)  # fmt: skip


def quoted(value: object) -> str:
    """A cell or header as a message shows it."""
    text = str(value)
    return repr(text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "...")


def _is_tidy(cell: str | None) -> bool:
    return cell is None or (cell.isascii() and cell == cell.strip() and cell.lower() not in MISSING)


def without_missing(cells: pl.Series, kept: tuple[str, ...] = ()) -> pl.Series:
    """Text cells trimmed and in one Unicode form, with null for every way of writing "unknown" but those in `kept`."""
    distinct = cells.unique() if cells.head(FEW_VALUES).n_unique() < FEW_VALUES else None
    if distinct is not None and len(distinct) < FEW_VALUES and all(map(_is_tidy, distinct.to_list())):
        return cells  # the usual case, and much the quickest
    text = pl.first().str.normalize("NFC").str.replace_all(NO_BREAK_SPACE, " ", literal=True).str.strip_chars()
    known = ~text.str.to_lowercase().is_in([word for word in MISSING if word not in kept])
    return cells.to_frame().select(pl.when(known).then(text)).to_series()


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """Columns under their headers. They are text, unless the file has types of its own."""

    headers: tuple[str, ...]
    columns: tuple[pl.Series, ...]
    lines: pl.Series  # where each row starts in the file
    separator: str | None = None  # None for Parquet, which has rows but no lines
    warnings: list[str] = field(default_factory=list)

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{'line' if self.separator else 'row'} {self.lines[row]}"


class CellError(InputError):
    """A cell can't be read. Whoever knows the column's header and the row's line adds them."""

    def __init__(self, cells: pl.Series, faulty: pl.Series, problem: str) -> None:
        self.row = int(faulty.arg_true()[0])
        super().__init__(f"{quoted(cells[self.row])} {problem}")
