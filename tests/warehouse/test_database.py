import sqlite3
import subprocess
import sys
from contextlib import closing

import duckdb
import pytest

from calib.warehouse.errors import WarehouseError
from calib.warehouse.shapes import DIMENSIONS, ShapeColumn
from calib.warehouse.store import migrations
from calib.warehouse.store.database import Database, transaction
from calib.warehouse.store.scratch import scratch_folder


@pytest.fixture
def database(tmp_path):
    database = Database(tmp_path / "it's here" / "calib.duckdb")
    database.create()
    with database.writing() as connection:
        connection.execute("insert into _store.forgotten values (1, 'digest', 'path')")
    return database


def fetch(path, sql):
    with duckdb.connect(path, read_only=True) as connection:
        return connection.execute(sql).fetchall()


def assert_refused_untouched(path, message):
    before = path.read_bytes()
    database = Database(path)
    database.create()
    for connect in (database.reading, database.writing):
        with pytest.raises(WarehouseError, match=message), connect():
            pass
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n"])
def test_a_file_that_is_no_database_is_refused_untouched(tmp_path, content):
    (tmp_path / "runs.csv").write_bytes(content)
    assert_refused_untouched(tmp_path / "runs.csv", "not a calib warehouse")


@pytest.mark.parametrize("library", [duckdb, sqlite3])
def test_someone_elses_database_is_refused_untouched(tmp_path, library):
    with closing(library.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("create table sources (x integer)")
    assert_refused_untouched(tmp_path / "theirs.db", "not a calib warehouse")


def test_a_newer_format_is_refused_untouched(database):
    with database.writing() as connection:
        connection.execute("update _store.format set version = 99")
    assert_refused_untouched(database.path, r"newer calib \(format 99")


def test_a_cut_warehouse_is_refused_untouched(database):
    database.path.write_bytes(database.path.read_bytes()[:20_000])
    assert_refused_untouched(database.path, "calib.duckdb")


def test_reading_never_creates_a_warehouse(tmp_path):
    with pytest.raises(WarehouseError, match="calib ingest"), Database(tmp_path / "none.duckdb").reading():
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_failed_transaction_leaves_nothing(database):
    def fail_halfway():
        with database.writing() as connection, transaction(connection):
            connection.execute("delete from _store.forgotten")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert fetch(database.path, "select count(*) from _store.forgotten") == [(1,)]


def test_an_old_format_is_migrated_when_read_and_backed_up(database, monkeypatch):
    old = migrations.current_version()
    steps = ["alter table _store.forgotten add column why varchar", "update _store.forgotten set why = 'unknown'"]
    monkeypatch.setattr(migrations, "FORMAT", old + 2)
    monkeypatch.setattr(migrations, "data_migrations", lambda _: steps)
    with database.reading() as connection:
        assert connection.execute("select digest, why from _store.forgotten").fetchall() == [("digest", "unknown")]
    assert fetch(database.path, "from _store.format") == [(old + 2,)]
    backup = database.path.with_name(f"calib.duckdb.format{old}.bak")
    assert fetch(backup, "from _store.format, _store.forgotten") == [(old, 1, "digest", "path")]


def test_a_new_shape_column_reaches_an_old_warehouse_after_its_other_columns(database, monkeypatch):
    before = [name for name, *_ in fetch(database.path, "describe measurements")]
    column = ShapeColumn("experts", "", ("gemm",), since=migrations.current_version() + 1)
    monkeypatch.setitem(DIMENSIONS, column.name, column)
    with database.reading() as connection:
        assert connection.sql("from measurements").columns == [*before, "experts"]


def test_a_migration_that_fails_halfway_changes_nothing(database, monkeypatch):
    old = migrations.current_version()
    monkeypatch.setattr(migrations, "FORMAT", old + 1)
    monkeypatch.setattr(migrations, "data_migrations", lambda _: ["delete from _store.forgotten", "from nowhere"])
    with pytest.raises(WarehouseError, match=f"left it at format {old}"), database.reading():
        pass
    assert fetch(database.path, "from _store.format, _store.forgotten") == [(old, 1, "digest", "path")]


def test_a_scratch_folder_in_use_is_spared_and_an_abandoned_one_removed(tmp_path):
    abandoned = tmp_path / "calib.duckdb.scratch-dead"
    abandoned.mkdir()
    (abandoned / "lock").touch()
    with scratch_folder(tmp_path / "calib.duckdb") as first, scratch_folder(tmp_path / "calib.duckdb") as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert list(tmp_path.iterdir()) == []


def test_a_connection_keeps_its_lock_while_others_come_and_go_inside_it(database):
    write = [sys.executable, "-c", "import duckdb, sys; duckdb.connect(sys.argv[1])", database.path]
    with database.reading():
        with Database(database.path).reading():
            pass
        assert "Conflicting lock" in subprocess.run(write, capture_output=True, text=True, check=False).stderr
    assert subprocess.run(write, check=False).returncode == 0
