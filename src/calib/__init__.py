"""Cost models for LLM training that say how wrong they are.

>>> import calib
>>> warehouse = calib.open("calib.duckdb")
>>> warehouse.ingest("traces/")
>>> warehouse.fit()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from calib.version import __version__
from calib.warehouse.errors import CalibError, GateError, InputError, WarehouseError

if TYPE_CHECKING:
    from calib.api import Warehouse, open
    from calib.exported import Cost, Models, load_models

__all__ = [
    "CalibError",
    "Cost",
    "GateError",
    "InputError",
    "Models",
    "Warehouse",
    "WarehouseError",
    "__version__",
    "load_models",
    "open",
]

# These are imported on first use, so that `calib --help` doesn't wait for Polars.
_HOMES = {
    **dict.fromkeys(("Warehouse", "open"), "calib.api"),
    **dict.fromkeys(("Cost", "Models", "load_models"), "calib.exported"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'calib' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
