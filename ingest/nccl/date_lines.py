"""The line that `date` or nvidia-smi prints above a run."""

import re
from contextlib import suppress
from datetime import datetime

from calib.ingest.tables.dates import parse_moment
from calib.warehouse.errors import InputError

_WORD = r"[^\W\d_]{2,9}\.?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?: ?(?:[A-Z]{1,5}|[+-]\d\d(?::?\d\d)?)){0,2}"
_FORMS = (
    rf"{_WORD},? (?P<c>(?:{_WORD} \d\d?|\d\d?\.? {_WORD}) {_CLOCK} 20\d\d)",  # the C locale's, and Britain's
    rf"{_WORD},? (?P<mail>(?:{_WORD} \d\d?|\d\d?\.? {_WORD}),? 20\d\d,? {_CLOCK})",  # -R, and most other locales'
    rf"(?P<iso>20\d\d-\d\d-\d\d(?:[T _]{_CLOCK})?)",  # -I, --rfc-3339 and +%F
    rf"(?P<cjk>20\d\d[年년] ?\d\d?[月월] ?\d\d?[日일]) \S+ {_CLOCK}",
)
# Other words before a date may make it a kernel's or a driver's, or that of the last login.
_LEAD_IN = (
    r"(?:\d+: )?[-#=*>\[ ]*"
    r"(?i:(?:job |run |test |benchmark )?(?:start(?:ed|ing)?(?: time| date)?|date|time)(?: at| on)? ?:? )?"
)
DATE_LINE = re.compile(rf"^{_LEAD_IN}(?:{'|'.join(_FORMS)})[-#=*\] ]*$")

_ZONE_NAME = re.compile(r" (?![AP]M)[A-Z]{2,5}\b")  # which is ambiguous: CST is three zones
_CJK_UNITS = re.compile(r"[年년月월] ?")


def date_of(line: re.Match[str]) -> datetime | None:
    """The date of a line that `DATE_LINE` matched; None if its month is in another language."""
    text = _CJK_UNITS.sub("-", line[line.lastgroup or 0]).rstrip("日일")
    with suppress(InputError):
        return parse_moment(_ZONE_NAME.sub("", text))
    return None
