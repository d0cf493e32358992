"""The format version, the schema of a new warehouse, and the upgrade of an old one."""

import logging
from importlib.resources import files
from pathlib import Path
from string import Template

import duckdb

from calib.warehouse.errors import WarehouseError
from calib.warehouse.shapes import DIMENSIONS
from calib.warehouse.store import devices
from calib.warehouse.store.scratch import scratch_folder

# A format that adds only tables, columns and views needs no more than a higher number here.
FORMAT = 2

log = logging.getLogger("calib")


def current_version() -> int:
    """The format that this release writes."""
    return max(FORMAT, *(column.since for column in DIMENSIONS.values()))


def create_schema(connection: duckdb.DuckDBPyConnection) -> None:
    """Create the latest format's tables and views in an empty database."""
    connection.execute(f"begin; {_schema()}; insert into _store.format values ({current_version()})")
    devices.store(connection)
    connection.commit()


def _schema() -> str:
    """SQL that adds whatever a warehouse lacks. New columns come last, so that released ones keep their places."""
    columns = {column: f'"{column.name}" {"boolean" if column.is_flag else "bigint"}' for column in DIMENSIONS.values()}
    later = [sql for column, sql in columns.items() if column.since > 1]
    additions = {
        f"add_shape_columns_to_{table}": "".join(
            f"alter table _store.{table} add column if not exists {sql};" for sql in later
        )
        for table in ("measurements", "held_out")
    }
    first = ", ".join(sql for column, sql in columns.items() if column.since == 1)
    return Template("\n".join(sql for _, sql in _scripts("schema"))).safe_substitute(
        additions, first_shape_columns=first
    )


def data_migrations(stored: int) -> list[str]:
    """The SQL that rewrites the rows of a warehouse of some format, once it has the latest schema."""
    return [sql for number, sql in _scripts("upgrades") if number > stored]


def _scripts(folder: str) -> list[tuple[int, str]]:
    """The SQL files of a folder, in order, each with the number that starts its name."""
    scripts = files("calib.warehouse.store").joinpath(folder).iterdir()
    numbered = sorted((int(script.name.partition("_")[0]), script.name, script) for script in scripts)
    return [(number, script.read_text(encoding="utf-8")) for number, _, script in numbered]


def not_a_warehouse(path: Path) -> WarehouseError:
    """The refusal of someone else's file."""
    return WarehouseError(f"{path}: not a calib warehouse, so it was left untouched. Name another file with --db.")


def stored_version(connection: duckdb.DuckDBPyConnection, path: Path) -> int:
    """The format of an open warehouse, if this release can read it."""
    try:
        [(version,)] = connection.execute("select version from _store.format").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException, ValueError):
        raise not_a_warehouse(path) from None
    if version > current_version():
        raise WarehouseError(
            f"{path}: written by a newer calib (format {version}; this one reads up to {current_version()}), "
            "so it was left untouched. Upgrade calib."
        )
    return int(version)


def copy_database(connection: duckdb.DuckDBPyConnection, target: Path) -> None:
    """Write the open warehouse to a new file. Copying its bytes instead would release this process's lock on it."""
    [(name,)] = connection.execute("select current_database()").fetchall()
    # These statements take no parameters.
    source, file = name.replace('"', '""'), str(target).replace("'", "''")
    connection.execute(f"""attach '{file}' as _copy; copy from database "{source}" to _copy; detach _copy""")


def upgrade(connection: duckdb.DuckDBPyConnection, path: Path) -> None:
    """Bring a warehouse to the latest format in one transaction, keeping a backup beside it."""
    version = stored_version(connection, path)
    if version == current_version():
        return
    backup = path.resolve().with_name(f"{path.name}.format{version}.bak")
    with scratch_folder(path) as scratch:
        copy_database(connection, scratch / backup.name)
        (scratch / backup.name).replace(backup)
    try:
        connection.begin()
        for sql in (_schema(), *data_migrations(version)):
            connection.execute(sql)
        devices.store(connection)
        connection.execute("update _store.format set version = ?", [current_version()])
        connection.commit()
    except duckdb.Error as error:
        raise WarehouseError(f"{path}: the upgrade failed, and left it at format {version}: {error}") from None
    log.warning("Upgraded %s to format %d. The old file is kept as %s.", path, current_version(), backup)
