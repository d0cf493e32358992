"""`calib.toml`: settings, labels by path, and the user's own devices and operators."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from calib.ingest.operator_tables import OperatorTables, read_tables
from calib.ingest.text import decode_text
from calib.warehouse.devices import Catalogue, built_in_catalogue
from calib.warehouse.errors import InputError

SETTINGS_NAME = "calib.toml"

Positive = Annotated[float, msgspec.Meta(gt=0)]


class PathRule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Labels and reading options for the files whose path matches a pattern."""

    path: str
    cluster: str | None = None
    framework: str | None = None
    software_version: str | None = None
    measured_at: str | None = None
    device: str | None = None
    collective: str | None = None
    map: dict[str, str] = {}
    set: dict[str, str | bool | int | float] = {}
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `calib.toml` says. Options on the command line outrank it."""

    margin: Positive = 5.0
    max_mape: Positive | None = None
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    scheduler: str | None = None
    labels: tuple[PathRule, ...] = ()
    devices: dict[str, Any] = {}
    operators: tuple[dict[str, Any], ...] = ()
    kernels: tuple[dict[str, Any], ...] = ()

    def __post_init__(self) -> None:
        self.operator_tables()

    def operator_tables(self) -> OperatorTables:
        """The user's own operators and kernels."""
        return read_tables(self.operators, self.kernels)

    def catalogue(self) -> Catalogue:
        """The built-in devices and the user's."""
        return built_in_catalogue().extended(self.devices, SETTINGS_NAME)


def load_settings(warehouse_path: Path) -> Settings:
    """Read `$CALIB_CONFIG`, else `calib.toml` beside the warehouse, else in the working folder."""
    named = os.environ.get("CALIB_CONFIG")
    usual = (path for path in (warehouse_path.parent / SETTINGS_NAME, Path(SETTINGS_NAME)) if path.is_file())
    path = Path(named) if named else next(usual, None)
    if path is None:
        return Settings()
    try:
        document = tomllib.loads(decode_text(path.read_bytes()))
        return msgspec.convert(msgspec.to_builtins(document), Settings)  # an unquoted date becomes text
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, InputError) as error:
        raise InputError(f"{path}: {error}. See docs/commands.md for the keys.") from None
