"""Detects drift, one week at a time. A verdict rests only on its own week and earlier ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import groupby, zip_longest
from typing import Any

import numpy as np

from calib.calibrate.drift.bands import WHOLE, Band
from calib.calibrate.drift.causes import Links, cause_ids, links
from calib.calibrate.drift.findings import finding, period_row, slow_from_the_start
from calib.calibrate.drift.hosts import GROSS_LOG_RATIO, Screening, readings_without, screen
from calib.calibrate.drift.jobs import compare_job, job_periods
from calib.calibrate.drift.noise import SDS, Move, WeeklyNoise, quantile, shared_weights, with_moves
from calib.calibrate.drift.periods import Period, Records, Series, shape_medians, whole_periods
from calib.calibrate.drift.ratios import by_scale, compare
from calib.calibrate.drift.state import Doubt, SeriesState, Track, typical_us
from calib.calibrate.drift.verdicts import Decision, Test, Trial, Verdict, decide, discovery_limit
from calib.warehouse.devices import Catalogue
from calib.warehouse.runs import RUN_OP

# A sweep of two versions is often all that there is, so an upgrade gets no allowance for noise that hasn't been seen.
# One scale of it does: that is a single job, on whatever nodes it got.
UPGRADE_QUANTILE, LEAST_UPGRADE_SD = 0.3, 0.01  # assumed, not fitted
JOB_KEPT = timedelta(weeks=26)  # since it was last traced


@dataclass(frozen=True, slots=True)
class JudgedPeriod:
    """A period's row of results and the shapes that count. A compared one has what was known of each series before."""

    period: Period
    row: dict[str, Any]
    medians: Records
    earlier: Mapping[Series, SeriesState] | None = None
    links: Links | None = None


@dataclass(kw_only=True)
class DriftDetector:
    """Judges weeks in order. `margin` is a fraction, and `accepted` holds the ids of accepted suspects.

    `kept` has the changes, by id, that were reported before an upgrade of calib.
    """

    margin: float
    catalogue: Catalogue
    seed: int = 0
    accepted: frozenset[str] = frozenset()
    kept: Mapping[str, Verdict] = field(default_factory=dict)
    states: dict[Series, SeriesState] = field(default_factory=dict)

    def week(self, parts: Iterable[Period]) -> list[JudgedPeriod]:
        """Judge one week, given its traces and the parts of its other periods in any order."""
        periods = self._periods(list(parts))
        last_week, outcomes = dict(self.states), []
        noise = WeeklyNoise({series: state.evidence for series, state in last_week.items()})
        scores: list[float] = []
        # A version's baseline depends on the verdict of the one before it, so every series takes one step at a time.
        by_series = [list(its) for _, its in groupby(periods, lambda period: period.series)]
        for step in zip_longest(*by_series):
            last_step, trials = dict(self.states), []
            for period in filter(None, step):
                if trial := self._compare(period, noise):
                    trials.append(trial)
                else:
                    outcomes.append(self._record_uncompared(period, noise))
            moves = [move for trial in trials for move in _moves(trial)]
            scored = [(trial, trial.scores()) for trial in self._with_tests(trials, moves, noise)]
            scores += [its.min() for _, its in scored if len(its)]
            limit, learnt = discovery_limit(scores), defaultdict(list)
            for move, weight in zip(moves, shared_weights(moves), strict=True):
                learnt[move.key[0]].append((move, weight))
            for trial, its in scored:
                period, state = trial.period, self.states[trial.period.series]
                decision = decide(trial, (its <= limit).tolist(), self.margin, self.kept.get(period.change_id))
                row, earlier = (
                    finding(trial, decision, self.margin),
                    last_week if state.series in last_week else last_step,
                )
                outcomes.append(JudgedPeriod(period, row, trial.medians, earlier, links(trial, decision)))
                state = replace(state, evidence=with_moves(state.evidence, learnt[state.series]))
                self.states[state.series] = _updated_state(state, trial, decision, self.margin)
        causes = cause_ids((outcome.row, outcome.links) for outcome in outcomes if outcome.links)
        return [replace(its, row=its.row | {"cause_id": causes.get(its.row["change_id"])}) for its in outcomes]

    def _periods(self, parts: list[Period]) -> list[Period]:
        known = {}
        for series, state in list(self.states.items()) if parts else ():
            latest = state.tracks[-1]
            if latest.profile and parts[0].week - latest.week > JOB_KEPT:
                del self.states[series]
            elif latest.profile:
                known[series] = latest.profile
        jobs = job_periods((part for part in parts if part.profile), known)
        return whole_periods([*jobs, *(part for part in parts if not part.profile)])

    def _screen(self, period: Period, state: SeriesState, track: Track, noise: WeeklyNoise) -> Screening:
        chances = noise.chances(state.series.pool, (state.series, WHOLE), state.evidence.get(WHOLE))
        weekly_sd = 0.0 if self.kept.get(period.change_id) == "suspect" else quantile(chances, 0.5)
        return screen(period, track.baseline(period.version), state, self.margin, weekly_sd)

    def _compare(self, period: Period, noise: WeeklyNoise) -> Trial | None:
        """A period against its baseline, unless it has none, or none from a place known to be the same."""
        state = self.states.get(period.series)
        track = state.track_before(period.version) if state else None
        if state is None or track is None or (period.of_unknown_place and track.arrived_with(period)):
            return None
        baseline, screening = track.baseline(period.version), self._screen(period, state, track, noise)
        kept_out = Screening() if period.change_id in self.accepted else screening
        medians = shape_medians(readings_without(period, kept_out))
        if period.profile and track.profile:
            comparison = compare_job(period.profile, track.profile, medians, baseline, self.margin)
        else:
            comparison = compare(period, medians, baseline, self.catalogue.resolve(period.series.device), self.seed)
        is_habit = len(state.tracks) > 1 and track.own_level.periods == 1 and state.tracks[-2].week < track.week
        return Trial(
            period=period,
            track=track,
            baseline=baseline,
            screening=screening,
            kept_out=kept_out,
            medians=medians,
            comparison=comparison,
            is_upgrade=period.version != track.version and not is_habit,
        )

    def _record_uncompared(self, period: Period, noise: WeeklyNoise) -> JudgedPeriod:
        """Take a period in without judging it."""
        state = self.states.get(period.series) or SeriesState(series=period.series)
        track, medians = state.track_before(period.version) or Track(), shape_medians(period.readings)
        hosts = frozenset[str]().union(*period.hosts.values())
        row = period_row(period, len(medians))
        if not state.tracks:
            # Hosts that were always slow are no change yet, but they are watched from now on.
            screening = self._screen(period, state, track, noise)
            state = replace(state, suspects=screening.slow)
            row |= {"baseline_cost": 1.0} | slow_from_the_start(period, screening)
        self.states[period.series] = _including(state, track, period, medians, hosts, track.regime_level.log_cost)
        return JudgedPeriod(period, row, medians)

    def _with_tests(self, trials: list[Trial], moves: list[Move], earlier: WeeklyNoise) -> list[Trial]:
        """Chance goes both ways and a shared change one way, so this week's moves the other way tell the noise too.

        A gross change is judged by `earlier` weeks alone: one scale's recovery must not excuse another's collapse.
        """
        evidence = {series: state.evidence for series, state in self.states.items()}
        by_key = {move.key: move for move in moves}
        ordinary = [move for move in moves if not move.is_upgrade]
        noises = {up: WeeklyNoise(evidence, [its for its in ordinary if (its.size > 0) != up]) for up in (False, True)}

        def test(trial: Trial, band: Band) -> Test:
            series = trial.period.series
            member = (series, band.name if band.pool else WHOLE)
            noise = earlier if abs(band.log_ratio) > GROSS_LOG_RATIO else noises[band.move > 0]
            chances = noise.chances(band.pool or series.pool, member, evidence[series].get(band.name))
            if trial.is_upgrade and band.kind != "scale":
                return Test(band, np.array([max(LEAST_UPGRADE_SD, quantile(chances, UPGRADE_QUANTILE))]), np.ones(1))
            alone, doubt = Test(band, SDS, chances), _continued_doubt(trial, band, self.margin)
            if doubt is None:
                return alone
            # How little the doubted periods differ from each other tells the noise, whatever their level.
            if move := by_key.get((series, band.name)):
                chances = chances * np.exp(move.log_likelihood())
            return min(alone, Test(band, SDS, chances / chances.sum(), doubt), key=lambda its: its.p_value)

        return [replace(trial, tests=tuple(test(trial, band) for band in trial.comparison.bands)) for trial in trials]


def _moves(trial: Trial) -> list[Move]:
    """What a period says of its bands' weekly noise: nothing, if its baseline is of the same week."""
    period = trial.period
    return [
        Move(
            (period.series, band.name),
            period.series.pool if band.kind == "whole" else band.pool,
            band.share,
            band.move,
            2 * band.variance / band.exposure,
            period.version != trial.track.version,
        )
        for band in trial.comparison.bands
        if period.week > trial.track.week
    ]


def _continued_doubt(trial: Trial, band: Band, margin: float) -> Doubt | None:
    doubt = trial.track.doubts.get(band.name) if trial.period.version == trial.track.version else None
    return doubt and doubt.including(band.log_ratio, band.exposure, margin)


def _updated_state(state: SeriesState, trial: Trial, decision: Decision, margin: float) -> SeriesState:
    """A series' state once a period has been judged."""
    track, comparison = trial.track, trial.comparison
    log_ratio = comparison.bands[0].log_ratio if comparison.bands else 0.0
    suspects, accepted_hosts = _watched_hosts(state, trial, decision)
    state = replace(
        state,
        suspects=suspects,
        accepted_hosts=accepted_hosts,
        accepts_slow_jobs=trial.screening.has_slow_jobs and not trial.kept_out.slow_jobs,
        last_rise=log_ratio if decision.verdict == "drift" and log_ratio > 0 else 0.0,
    )
    if not len(trial.medians):
        return state
    if decision.found:
        shifts = comparison.shifts_at(np.log(typical_us(track.known)))
        track = track.restarted(len(state.versions), shifts, _untouched(trial, decision))
    else:
        is_new = trial.period.version != track.version  # its own baseline will be this period alone
        doubts = {
            band.name: _continued_doubt(trial, band, margin)
            or Doubt.of(trial.period.label, band.log_ratio, band.exposure, is_new)
            for band in comparison.bands
        }
        track = replace(
            track, doubts={name: its for name, its in doubts.items() if abs(math.expm1(its.log_ratio)) > margin}
        )
    return _including(state, track, trial.period, trial.medians, trial.hosts, trial.baseline.level.log_cost + log_ratio)


def _untouched(trial: Trial, decision: Decision) -> np.typing.NDArray[np.bool_]:
    """The known shapes that a change says nothing about: configurations and scales that weren't measured with it."""
    known, series = trial.track.known["shape"], trial.period.series
    untouched = np.zeros(len(known), bool)
    if series.op == RUN_OP:
        untouched = ~np.isin(known["key"], trial.medians["shape"]["key"])
    elif series.is_collective and len(decision.found) < len(trial.tests):
        measured = by_scale(trial.medians["shape"], np.arange(len(trial.medians)))
        for scale, members in by_scale(known, np.arange(len(known))).items():
            untouched[members] = scale not in measured
    return untouched


def _including(
    state: SeriesState, track: Track, period: Period, medians: Records, hosts: frozenset[str], log_cost: float
) -> SeriesState:
    own = track if track.version == period.version else track.forked()
    return replace(
        state,
        tracks=state.tracks_with(own.including(period, medians, hosts, len(state.versions), log_cost)),
        versions=(*state.versions, period.version),
        operators={} if period.profile else {**state.operators, **period.operators},
    )


def _watched_hosts(state: SeriesState, trial: Trial, decision: Decision) -> tuple[frozenset[str], frozenset[str]]:
    """The hosts in doubt, and those that are known to be slow and accepted."""
    screening = trial.screening
    suspects = state.suspects - screening.healthy
    if screening.slow:  # of hosts that were named together, the ones that are slow again are enough
        suspects = screening.slow if screening.slow & suspects else suspects | screening.slow
    # With one job a week there are no peers. But a slowdown that left with its hosts was theirs.
    fall = -trial.tests[0].log_ratio if decision.verdict == "drift" else 0.0
    if state.last_rise and fall > state.last_rise / 2 and trial.hosts:
        suspects |= trial.track.hosts - trial.hosts
    accepted = (state.accepted_hosts - screening.healthy) | (screening.slow - trial.kept_out.slow)
    return suspects - accepted, accepted
