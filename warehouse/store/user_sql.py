"""Running a user's own query. A read-only connection guards the warehouse, but DuckDB would still write other files."""

import re
from collections.abc import Sequence
from itertools import dropwhile, pairwise

import duckdb
import polars as pl

from calib.warehouse.errors import CalibError
from calib.warehouse.store.database import Connection

ONLY_READS = "`calib sql` only reads: give it a SELECT, such as `select * from sources`."
PYTHON_DAYS = (-719_161, 2_932_895)  # from 1970 to the years 1 and 9999

# PIVOT is MULTI, but so is any statement around one.
_READING_STATEMENTS = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN, duckdb.StatementType.MULTI)
_QUERY_START = re.compile(r"select|from|with|values|table|(un)?pivot\w*|desc(ribe)?|show|summarize")
_EXPLAIN_WORD = re.compile(r"explain|analy[sz]e|verbose|format|json|text|html|graphviz|yaml|mermaid|true|false|[(),]")
# The others, such as `enable_logging`, write files, or run SQL from a string that can't be checked.
_READING_FUNCTION = re.compile(
    r"(read|parquet|duckdb|pragma|pg|icu|test|histogram|repeat)(_\w+)?"
    r"|json_each|json_tree|glob|range|generate_series|unnest|summary|sniff_csv"
)
_FOREIGN_TYPES = re.compile(r"\b(INTERVAL|UNION|BIT|BIGNUM|VARIANT|TIME WITH TIME ZONE)\b")
_UNITS_IN_A_DAY = {"ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}


def read_only_query(connection: Connection, query: str) -> pl.DataFrame:
    """The result of a query that only reads."""
    try:
        statements = connection.extract_statements(query)
        if not statements or any(statement.type not in _READING_STATEMENTS for statement in statements):
            raise CalibError(ONLY_READS)
        for statement in statements:
            _refuse_writes(connection, _words(statement.query))
        return _as_frame(connection.sql(query))
    except (duckdb.Error, pl.exceptions.PolarsError) as error:
        raise CalibError(f"The query failed: {error}\n`show tables` lists the views.") from None


def _words(statement: str) -> list[str]:
    """A statement's tokens in lower case, without its comments."""
    text, tokens = statement.encode(), duckdb.tokenize(statement)
    ends = [start for start, _ in tokens[1:]] + [len(text)]
    return [
        text[start:end].decode(errors="replace").strip().lower()
        for (start, kind), end in zip(tokens, ends, strict=True)
        if kind != duckdb.token_type.comment
    ]


def _refuse_writes(connection: Connection, words: list[str]) -> None:
    first = next(dropwhile(_EXPLAIN_WORD.fullmatch, words), "")
    copies = "copy" in words and "to" in words[words.index("copy") :]  # which a WITH clause may hold too
    if copies or not _QUERY_START.fullmatch(first):
        raise CalibError(ONLY_READS)
    called = {name.strip('"`') for name, after in pairwise(words) if after.startswith("(")}
    listed = connection.execute("select function_name from duckdb_functions() where function_type like 'table%'")
    for name in sorted(called.intersection(name for (name,) in listed.fetchall())):
        if not _READING_FUNCTION.fullmatch(name):
            raise CalibError(f"`calib sql` only reads, and {name}() could write.")


def _as_frame(relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    """Polars lacks some of DuckDB's types, and Python some of its dates, so those columns come as text."""
    foreign = [bool(_FOREIGN_TYPES.search(str(dtype))) for dtype in relation.types]
    frame = _with_text(relation, foreign)
    beyond = [_has_odd_dates(column) for column in frame]
    return _with_text(relation, list(map(max, foreign, beyond))) if any(beyond) else frame


def _with_text(relation: duckdb.DuckDBPyRelation, as_text: Sequence[bool]) -> pl.DataFrame:
    if any(as_text):
        names = (name.replace('"', '""') for name in relation.columns)
        columns = (f'#{at + 1}{"::varchar" if as_text[at] else ""} as "{name}"' for at, name in enumerate(names))
        relation = relation.project(", ".join(columns))
    frame: pl.DataFrame = relation.pl()
    return frame


def _has_odd_dates(column: pl.Series) -> bool:
    dtype = column.dtype
    if isinstance(dtype, pl.Map):
        return _has_odd_dates(column.map.entries())
    if isinstance(dtype, pl.Struct):
        return any(map(_has_odd_dates, column.struct.unnest()))
    if isinstance(dtype, pl.List | pl.Array):
        return _has_odd_dates(column.explode())
    if not isinstance(dtype, pl.Date | pl.Datetime):
        return False
    days = column.to_physical() // (_UNITS_IN_A_DAY[dtype.time_unit] if isinstance(dtype, pl.Datetime) else 1)
    return not days.is_between(*PYTHON_DAYS).all()
