"""The warehouse's own copy of the device catalogue, which is what SQL sees."""

import msgspec
from duckdb import DuckDBPyConnection as Connection

from calib.warehouse.devices import Catalogue, built_in_catalogue


def kept_ids(connection: Connection) -> set[str]:
    """The device ids that an older release stored."""
    return {device for (device,) in connection.execute("from _store.kept_device_ids").fetchall()}


def is_stored(connection: Connection, catalogue: Catalogue) -> bool:
    """Whether the `devices` view shows this catalogue."""
    return connection.execute("from _store.catalogue").fetchall() == [(as_json(catalogue),)]


def store(connection: Connection, catalogue: Catalogue | None = None) -> None:
    """Make the `devices` view show a catalogue, or else the built-in one. The caller holds the transaction."""
    shown = catalogue or built_in_catalogue().continuing(kept_ids(connection))
    connection.execute("delete from _store.catalogue; insert into _store.catalogue values (?)", [as_json(shown)])


def as_json(catalogue: Catalogue) -> str:
    """A catalogue as it is stored."""
    return msgspec.json.encode(list(catalogue.devices.values())).decode()
