"""The labels that a user gives to a source, and the date that its path may hold."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import PurePath
from typing import Any

_YEAR = r"(?<!\d)(?P<year>20[12]\d|203\d)"
_DAY_IN_PATH = re.compile(_YEAR + r"(?P<mark>[-_./]?)(?P<month>[01]\d)(?P=mark)(?P<day>[0-3]\d)(?!\d)")
_WEEK_IN_PATH = re.compile(_YEAR + r"[-_]?[Ww](?P<week>[0-5]\d)(?!\d)")
_JOB_NUMBER = re.compile(r"(slurm|job|jobid|pid)[-_.=]?\d+(?![-_.]\d\d[-_.]\d\d)(?!\d)", re.IGNORECASE)
_VERSION = r"(?<![\d.])\d{1,3}(?:\.\d{1,3})+"
_DAY = r"20\d\d(?:\d{4}|[-.]\d\d[-.]\d\d)"
# 2.10.0.dev20250815, 2.6.0a0+git20250815, 0.1.dev3+g1a2b3c.d20250815, 1.2.20250815
_DATE_IN_VERSION = re.compile(
    rf"{_VERSION}(?:(?:[a-z.+~][a-z\d.+~]{{0,40}}?)?[-_.]?(?:dev|post|git|nightly|snapshot|\.d|a|b|rc)[-_.]?|[.+~]){_DAY}",
    re.IGNORECASE,
)
# nccl-2.27.3-20250815 may be a build or a run.
_DATE_BY_VERSION = re.compile(rf"(?:{_VERSION}[-_]|(?<![a-z])(?:v|nightly[-_.]?|build[-_.]?))20\d{{6}}", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Labels:
    """Labels that override what a file says."""

    cluster: str | None = None
    framework: str | None = None
    version: str | None = None
    measured_at: datetime | None = None

    def given(self) -> dict[str, Any]:
        """Those that are set, by column."""
        return {column: value for column, value in asdict(self).items() if value is not None}


def date_in_path(path: PurePath) -> datetime | None:
    """The date nearest to the file's name, such as `2026-01-05`, `20260105`, `2026/01/05` or `2026-W02`.

    One in a version is a build's date. One beside a version counts only if there is no other.
    """
    text = _DATE_IN_VERSION.sub("#", _JOB_NUMBER.sub("#", path.as_posix()))  # Slurm's job 20240115 is no date
    return _last_date(_DATE_BY_VERSION.sub("#", text)) or _last_date(text)


def _last_date(text: str) -> datetime | None:
    dates: dict[int, datetime] = {}
    for day in _DAY_IN_PATH.finditer(text):
        with suppress(ValueError):
            dates[day.end()] = datetime(int(day["year"]), int(day["month"]), int(day["day"]))
    for week in _WEEK_IN_PATH.finditer(text):
        with suppress(ValueError):
            dates[week.end()] = datetime.fromisocalendar(int(week["year"]), int(week["week"]), 1)
    return dates[max(dates)] if dates else None
