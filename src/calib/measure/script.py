"""The command line of the exported recorder, which has neither Typer nor Polars."""

import argparse
import json
import logging
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from calib.measure.campaign import record
from calib.measure.options import OPTION_HELP, MeasureOptions, Recording, launch_setting
from calib.measure.tables import as_csv
from calib.warehouse.errors import CalibError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Record this machine's costs, as files for `calib ingest`.")
    kinds = {"out": Path, "minutes": float, "configurations": int, "max_step_s": float, "max_mib": float, "dtype": str}
    for name, kind in kinds.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(MeasureOptions, name, None)
        parser.add_argument(flag, type=kind, default=default, required=name == "out", help=OPTION_HELP[name])
    parser.add_argument("--cpu", action="store_true", help=OPTION_HELP["cpu"])
    parser.add_argument("--format", choices=("table", "json", "csv"), default="table")
    return parser


def _as_text(recordings: list[Recording], form: str) -> str:
    rows = [asdict(recording) for recording in recordings]
    if form == "json":
        return json.dumps(rows) + "\n"
    if form == "csv":
        return as_csv(rows) if rows else ""
    counts = Counter((each.device, each.dtype, each.kind, each.status) for each in recordings)
    return "".join(f"{'  '.join(group)}: {count}\n" for group, count in counts.items())


def main() -> int:
    """Measure, and return the exit status that `calib measure` would."""
    parser = _parser()
    arguments = vars(parser.parse_args())
    form = arguments.pop("format")
    try:
        options = MeasureOptions(**arguments)
    except CalibError as error:
        parser.error(str(error))
    log = logging.getLogger("calib")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        recordings = record(options)
    except CalibError as error:
        log.error("error: %s", error)
        return 1
    if launch_setting("RANK", 0) != 0:
        return 0
    sys.stdout.write(_as_text(recordings, form))
    if any(each.path for each in recordings):
        log.info("Next, where calib is installed: calib ingest %s", options.out)
        return 0
    if not (recordings or options.configurations):
        parser.error("--configurations 0 leaves only collectives, which need torchrun.")
    return int(any(each.status in ("failed", "out_of_memory") for each in recordings))


if __name__ == "__main__":
    sys.exit(main())
