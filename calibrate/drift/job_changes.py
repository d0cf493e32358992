"""What changed in a traced job: how much longer its step is, in which parts, and in which kernel or operator."""

import math
from collections.abc import Sequence

import numpy as np

from calib.calibrate.drift import wording
from calib.calibrate.drift.jobs import PART_KEYS, STEP
from calib.calibrate.drift.periods import Profile, Row
from calib.calibrate.drift.shape_changes import MINOR_SHARE, Change
from calib.calibrate.drift.verdicts import Test, Trial
from calib.timeline.kernel_names import short_names

NAME_WIDTH = 60


class _Rows:
    """A job's parts, operators and kernels, before and after. `sign` is that of the change to explain."""

    def __init__(self, trial: Trial, profile: Profile, sign: float) -> None:
        self.rows, self.sign, comparison = profile.rows, sign, trial.comparison
        self.compared = self.rows["key"].searchsorted(comparison.medians["shape"]["key"])
        self.before_us, self.after_us = np.zeros(len(self.rows)), self.rows["time_us"].copy()  # new work took nothing
        self.before_us[self.compared] = np.exp(comparison.before_log_us)
        self.after_us[self.compared] = comparison.medians["time_us"]
        self.deltas_us = self.after_us - self.before_us
        short = short_names(trial.period.operators.values(), NAME_WIDTH)
        self._names = {key: short[name] for key, name in trial.period.operators.items()}
        last = (trial.track.profile or profile).rows
        self._calls_before = dict(zip(last["key"].tolist(), last["calls"].tolist(), strict=True))

    def log_ratio(self, at: int) -> float:
        return math.log(self.after_us[at] / self.before_us[at])

    def name(self, at: int) -> str:
        name, owner = self._names[int(self.rows["key"][at])], int(self.rows["owner"][at])
        return f"{name} (in {self._names[owner]})" if owner else name.replace("_", " ") if at in PART_KEYS else name

    def told(self, at: int) -> str:
        amount = f"{wording.added(self.deltas_us[at])} a step"
        if not self.before_us[at]:
            return f"{self.name(at)} is new ({amount})"
        calls = self.rows["calls"][at]
        if not math.isclose(before := self._calls_before.get(int(self.rows["key"][at]), calls), calls, rel_tol=0.1):
            amount += f", {wording.figure(before)} → {wording.figure(calls)} calls"
        return f"{self.name(at)} is {wording.change(self.log_ratio(at))} ({amount})"

    def most(self, kind: Row) -> list[int]:
        """The rows of a kind that moved this way, the costliest first."""
        order = np.argsort(-self.sign * self.deltas_us, kind="stable")
        return list(order[((self.rows["kind"] == kind) & (self.sign * self.deltas_us > 0))[order]].tolist())

    def blamed(self, tested: set[int]) -> int | None:
        """Of the work that is new or surely changed, the costliest kernel, or its operator if no one kernel did it."""
        keys, sizes_us = self.rows["key"], abs(self.deltas_us)

        def counts(at: int) -> bool:
            """A new kernel whose operator is no slower has only taken another's place."""
            owner_us = self.sign * self.deltas_us[(keys == self.rows["owner"][at]) & (keys != STEP)]
            return (at in tested or not self.before_us[at]) and bool((2 * owner_us > sizes_us[at]).all())

        kernel, operator = (next(filter(counts, self.most(kind)), None) for kind in (Row.KERNEL, Row.OPERATOR))
        is_kernel = kernel is not None and (operator is None or 2 * sizes_us[kernel] > sizes_us[operator])
        return kernel if is_kernel else operator


def job_change(trial: Trial, profile: Profile, moved: Sequence[Test]) -> Change:
    """The change that these tests show, all in one direction."""
    rows = _Rows(trial, profile, math.copysign(1, moved[0].log_ratio))
    deltas_us, tested = rows.deltas_us, {int(rows.compared[test.band.members[0]]) for test in moved}
    parts = sorted(PART_KEYS[1:], key=lambda at: -rows.sign * deltas_us[at])
    named = [at for at in parts if abs(deltas_us[at]) >= MINOR_SHARE * abs(deltas_us[parts]).max()]
    by_part = f" By part: {', '.join(f'{rows.name(at)} {wording.added(deltas_us[at])}' for at in named)}."
    work, step = rows.blamed(tested), wording.times(rows.before_us[STEP], rows.after_us[STEP])
    if STEP in tested:
        work = work if work is not None and abs(deltas_us[work]) >= MINOR_SHARE * abs(deltas_us[STEP]) else None
        lead, opening = STEP, f"The step is {wording.change(rows.log_ratio(STEP))} ({step})"
        details = by_part if work is None else f"{by_part} Above all, {rows.told(work)}."
    else:
        lead = work if work in tested else max(sorted(tested), key=lambda at: abs(deltas_us[at]))
        opening, details = rows.told(lead), f" The step: {step} ({math.expm1(rows.log_ratio(STEP)):+.1%}).{by_part}"
    movers = (rows.most(Row.KERNEL) or rows.most(Row.OPERATOR))[: wording.NAMED]
    movers = [at for at in movers if abs(deltas_us[at]) >= MINOR_SHARE * abs(deltas_us[lead])]
    return Change(
        affected="; ".join(dict.fromkeys(rows.name(at) for at in (lead, parts[0], work) if at is not None)),
        log_ratio=rows.log_ratio(lead),
        delta_us=float(deltas_us[lead]),
        source_id=int(trial.comparison.medians["source_id"][STEP]),
        opening=opening,
        details=details,
        moved_most="; ".join(f"{rows.name(at)} ({wording.added(deltas_us[at])})" for at in movers) or None,
    )
