"""Which of a week's changes have one cause, and so are one finding with one id to accept."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from calib.calibrate.drift.jobs import IDLE
from calib.calibrate.drift.periods import JOB_TIMING
from calib.calibrate.drift.shape_changes import costliest
from calib.calibrate.drift.verdicts import CHANGES, Decision, Trial
from calib.warehouse.operations import FAMILIES


@dataclass(frozen=True, slots=True)
class Links:
    """A change is an effect of one that `explains` anything that it `shows`."""

    explains: frozenset[Hashable]
    shows: frozenset[Hashable]


def links(trial: Trial, decision: Decision) -> Links | None:
    """What ties a change to others at its place that go the same way."""
    if decision.verdict not in CHANGES:
        return None
    period, series = trial.period, trial.period.series
    traces = set() if series.timing in ("benchmark", "run") else {("trace", source) for source in period.paths}
    shared: set[tuple[Any, ...]] = set()
    if decision.verdict == "suspect":
        shared = {("host", host) for host in trial.screening.slow} | {("log", its) for its in trial.screening.slow_jobs}
    elif period.profile:
        bands = [test.band for test in decision.moved]
        shared = {("run", run) for run in period.profile.runs}  # pipeline stages are followed apart
        if work := costliest(trial, [band for band in bands if band.kind == "work"]):
            shared.add(("work", work.name))
        only_idle = not work and any(band.members[0] == IDLE for band in bands)
        return Links(_placed(trial, shared if only_idle else shared | traces), _placed(trial, shared))
    else:
        if scale := costliest(trial, [test.band for test in decision.moved if test.band.kind == "scale"]):
            shared.add(("scale", *scale.name.split()[:2]))
        if period.version != trial.track.version:
            shared.add(("upgrade", FAMILIES.get(series.op), trial.track.version))
    return Links(_placed(trial, shared), _placed(trial, shared | traces))


def _placed(trial: Trial, ties: set[tuple[Any, ...]]) -> frozenset[Hashable]:
    """A trace is in one place already, even where its device has no name."""
    series = trial.period.series
    place = (series.device, series.cluster, series.framework, trial.period.version)
    return frozenset(tie if tie[0] == "trace" else (*tie, *place) for tie in ties)


def cause_ids(changes: Iterable[tuple[dict[str, Any], Links]]) -> dict[str, str]:
    """For each change's id, that of the change that leads its finding: a job's, or else the costliest."""
    ordered = sorted(changes, key=lambda its: (its[0]["timing"] != JOB_TIMING, -abs(its[0]["delta_us"] or 0)))
    leaders: dict[tuple[str, Hashable], str] = {}
    causes = {}
    for row, its in ordered:
        ties = {(row["direction"], tie) for tie in its.shows}
        leader = next((change for tie, change in leaders.items() if tie in ties), None)
        causes[row["change_id"]] = leader or row["change_id"]
        for tie in its.explains:
            leaders.setdefault((row["direction"], tie), causes[row["change_id"]])
    return causes
