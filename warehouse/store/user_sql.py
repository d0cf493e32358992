"""Running a user's own query."""

import re

import duckdb
import polars as pl

from calib.warehouse.errors import CalibError
from calib.warehouse.store.database import Connection

_READING_STATEMENTS = (
    duckdb.StatementType.SELECT,
    duckdb.StatementType.EXPLAIN,
    duckdb.StatementType.MULTI,
)  # MULTI: PIVOT
_FOREIGN_TYPES = re.compile(r"\b(INTERVAL|UNION|BIT|BIGNUM|VARIANT|TIME WITH TIME ZONE)\b")


def read_only_query(connection: Connection, query: str) -> pl.DataFrame:
    """The result of a query that only reads."""
    try:
        statements = connection.extract_statements(query)
        if not statements or any(statement.type not in _READING_STATEMENTS for statement in statements):
            raise CalibError("`calib sql` only reads: give it a SELECT, such as `select * from sources`.")
        return _as_frame(connection.sql(query))
    except (duckdb.Error, pl.exceptions.PolarsError) as error:
        raise CalibError(f"The query failed: {error}\n`show tables` lists the views.") from None


def _as_frame(relation: duckdb.DuckDBPyRelation) -> pl.DataFrame:
    """Polars lacks some of DuckDB's types, so those come as text."""
    foreign = [_FOREIGN_TYPES.search(str(dtype)) for dtype in relation.types]
    if any(foreign):
        names = (name.replace('"', '""') for name in relation.columns)
        columns = (f'#{at + 1}{"::varchar" if foreign[at] else ""} as "{name}"' for at, name in enumerate(names))
        relation = relation.project(", ".join(columns))
    frame: pl.DataFrame = relation.pl()
    return frame
