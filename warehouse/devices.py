"""The device catalogue: what each part is called, and what its datasheet promises."""

import re
import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec

from calib.warehouse.dtypes import describe_dtype
from calib.warehouse.errors import InputError

Positive = Annotated[float, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(gt=0)]

UNNAMED_PREFIX = "unnamed-"  # followed by a mark of the job, so that unnamed devices are never pooled
_VENDOR_WORDS = re.compile(r"^(?:nvidia|tesla|amd|instinct)+")
# Drivers give these names to very different parts.
_UNINFORMATIVE_NAMES = frozenset(
    ("amd radeon graphics", "amd radeon(tm) graphics", "nvidia graphics device", "graphics device", "unknown")
)


class Device(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part and its datasheet. A figure that isn't known is None."""

    id: str
    name: str
    aliases: tuple[str, ...] = ()
    generation: str | None = None
    year: int | None = None  # of the generation's first shipments: it puts generations in order
    peak_tflops: dict[str, Positive] = {}  # dense, by dtype
    memory_gib: Positive | None = None
    memory_gb_per_s: Positive | None = None
    link: Literal["nvlink", "pcie", "infinity_fabric"] | None = None
    link_gb_per_s: Positive | None = None  # one way, inside a node
    sms: Count | None = None
    power_w: Positive | None = None
    l2_mib: Positive | None = None
    gpus_per_node: Count | None = None  # in the vendor's reference system, where that isn't 8
    nvlink_domain: Count | None = None  # the GPUs that one NVLink fabric joins, where that is more than a node
    network_gbit_per_gpu: Positive | None = None
    source: str | None = None
    # Measured on large shapes: GEMMs by dtype, and causal bf16 attention by head size, as `attention_128`.
    sustained_tflops: dict[str, Positive] = {}
    sustained_source: str | None = None

    def peak(self, dtype: str | None) -> float | None:
        """The dense TFLOP/s at which a dtype multiplies."""
        return self.peak_tflops.get(describe_dtype(dtype).peak)


def names_a_part(spelling: str | None) -> bool:
    """Whether a file's name for a device tells one part from another."""
    return spelling is not None and spelling.lower() not in _UNINFORMATIVE_NAMES


def _key(spelling: str) -> str:
    return re.sub(r"[\W_]", "", spelling.lower())


class Catalogue:
    """Devices by any of their spellings."""

    def __init__(self, devices: Mapping[str, Device]) -> None:
        self.devices = dict(devices)
        self._by_spelling = {
            _key(spelling): device for device in devices.values() for spelling in (device.name, *device.aliases)
        } | {_key(device.id): device for device in devices.values()}

    def find(self, spelling: str) -> Device | None:
        """The device with this id, name or alias, whatever its case, punctuation and vendor words."""
        key = _key(spelling)
        found = self.devices.get(spelling) or self._by_spelling.get(key)
        return found or self._by_spelling.get(_VENDOR_WORDS.sub("", key))

    def resolve(self, spelling: str) -> Device:
        """As `find`, but an unknown spelling is a device of its own, with no datasheet."""
        name = " ".join(spelling.split())
        return self.find(spelling) or Device(id=name, name=name)

    def extended(self, entries: Mapping[str, Any], origin: str) -> "Catalogue":
        """This catalogue with more devices, given as TOML tables by id. A known id has its figures overridden."""
        devices = dict(self.devices)
        for device_id, entry in entries.items():
            if not isinstance(entry, Mapping):
                raise InputError(f"{origin}: device {device_id!r} must be a table of figures.")
            known = devices.pop(device_id, Device(id=device_id, name=device_id))
            try:
                device = msgspec.convert({**msgspec.to_builtins(known), **entry, "id": device_id}, Device)
            except msgspec.ValidationError as error:
                fields = ", ".join(Device.__struct_fields__[1:])
                raise InputError(f"{origin}: device {device_id!r}: {error}. The keys are {fields}.") from None
            if "sustained_tflops" not in entry:  # a rate that was measured under another peak no longer holds
                rates = {
                    name: rate for name, rate in known.sustained_tflops.items() if known.peak(name) == device.peak(name)
                }
                device = msgspec.structs.replace(device, sustained_tflops=rates)
            devices[device_id] = device
        return Catalogue(devices)

    def continuing(self, stored_ids: Collection[str]) -> "Catalogue":
        """This catalogue for a warehouse that stored some of its devices by a plain name, before calib knew them.

        That name stays the device's id there, so that its series, change ids and the user's queries carry on.
        """
        devices = dict(self.devices)
        for name in sorted(set(stored_ids) - self.devices.keys()):
            if (known := self.find(name)) is None:
                continue
            if known.id in devices and known.id not in stored_ids:
                del devices[known.id]
                devices[name] = msgspec.structs.replace(known, id=name, aliases=(known.id, *known.aliases))
            else:  # a second spelling of one part, whose series were always apart
                devices[name] = msgspec.structs.replace(known, id=name, name=name, aliases=())
        return Catalogue(devices)


@cache
def built_in_catalogue() -> Catalogue:
    """The devices that calib ships with."""
    entries = tomllib.loads(files("calib.warehouse").joinpath("devices.toml").read_text(encoding="utf-8"))
    return Catalogue({}).extended(entries, "devices.toml")
