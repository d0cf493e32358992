"""Each device's colour and marker, which stay the same from one week's page to the next."""

from collections.abc import Mapping
from itertools import count

from calib.dashboards.contents import Contents
from calib.dashboards.theme import MUTED

Looks = Mapping[str, Mapping[str, str]]

NOBODY = {"colour": MUTED, "marker": "circle"}  # the look of a row with no device

# Okabe and Ito's palette without its yellow, which white swallows, then Paul Tol's colours.
_USUAL = {
    "h100_sxm": "#0072b2", "b200_sxm": "#d55e00", "a100_sxm_80gb": "#009e73", "mi300x": "#cc79a7",
    "gb200": "#e69f00", "h200_sxm": "#56b4e9", "gb300": "#332288", "b300_sxm": "#882255",
    "v100_sxm_32gb": "#999933", "a100_sxm_40gb": "#661100",
}  # fmt: skip
_COLOURS = (*_USUAL.values(), "#aa4499", "#44aa99", "#cc6677")
# Their number shares no factor with the colours', so a colour that comes round again has another marker.
_MARKERS = ("circle", "square", "triangle", "inverted_triangle", "plus", "hex", "diamond")


def device_looks(contents: Contents) -> Looks:
    """The devices in order of generation. The usual ones have a look of their own; others get one as they arrive."""
    ids = contents["devices"]["device"].to_list()
    arrivals = dict.fromkeys([*_USUAL, *contents["sources"].sort("source_id", "device")["device"].drop_nulls(), *ids])
    place = dict(zip(arrivals, count()))
    return {
        device: {"colour": _COLOURS[place[device] % len(_COLOURS)], "marker": _MARKERS[place[device] % len(_MARKERS)]}
        for device in ids
    }
