"""Detects drift, one week at a time. A verdict rests only on its own week and earlier ones."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, zip_longest
from typing import Any

import numpy as np

from calib.calibrate.drift.findings import finding, period_row, slow_from_the_start
from calib.calibrate.drift.hosts import readings_without, screen
from calib.calibrate.drift.noise import WeeklyNoise
from calib.calibrate.drift.periods import Period, Records, Series, shape_medians
from calib.calibrate.drift.ratios import WHOLE, compare
from calib.calibrate.drift.state import KEPT_MOVES, SeriesState, Track, typical_us
from calib.calibrate.drift.verdicts import Decision, Test, Trial, decide, discoveries
from calib.warehouse.devices import Catalogue


@dataclass(frozen=True, slots=True)
class JudgedPeriod:
    """A period's row of results and the shapes that count. A compared one has what was known of each series before."""

    period: Period
    row: dict[str, Any]
    medians: Records
    earlier: Mapping[Series, SeriesState] | None = None


@dataclass(kw_only=True)
class DriftDetector:
    """Judges weeks in order. `margin` is a fraction, and `accepted` holds the ids of accepted suspects."""

    margin: float
    catalogue: Catalogue
    seed: int = 0
    accepted: frozenset[str] = frozenset()
    states: dict[Series, SeriesState] = field(default_factory=dict)

    def week(self, periods: Iterable[Period]) -> list[JudgedPeriod]:
        """Judge a week's periods, given series by series with their versions in order."""
        last_week, noise, outcomes = dict(self.states), WeeklyNoise(self.states.values()), []
        p_values: list[float] = []
        # A version's baseline depends on the verdict of the one before it, so every series takes one step at a time.
        by_series = [list(its) for _, its in groupby(periods, lambda period: period.series)]
        for step in zip_longest(*by_series):
            last_step, trials = dict(self.states), []
            for period in filter(None, step):
                if trial := self._compare(period, noise):
                    trials.append(trial)
                else:
                    outcomes.append(self._record_uncompared(period, noise))
            trials, judged = _with_tests(trials, last_week, last_step), len(p_values)
            p_values += [test.p_value for trial in trials for test in trial.tests]
            significant: Iterator[bool] = iter(discoveries(p_values)[judged:])
            for trial in trials:
                series = trial.period.series
                decision = decide(trial, list(islice(significant, len(trial.tests))), self.margin)
                earlier = last_week if series in last_week else last_step
                outcomes.append(
                    JudgedPeriod(trial.period, finding(trial, decision, self.margin), trial.medians, earlier)
                )
                self.states[series] = _updated_state(self.states[series], trial, decision)
        return outcomes

    def _compare(self, period: Period, noise: WeeklyNoise) -> Trial | None:
        """A period against its baseline, unless it has none, or none from a place known to be the same."""
        state = self.states.get(period.series)
        track = state.track_before(period.version) if state else None
        if state is None or track is None or (period.of_unknown_place and track.arrived_with(period)):
            return None
        baseline = track.baseline(period.version)
        screening = screen(period, baseline, state, self.margin, noise.sd(state, WHOLE))
        kept_out = frozenset() if period.change_id in self.accepted else screening.slow
        medians = shape_medians(readings_without(period, kept_out))
        comparison = compare(period, medians, baseline, self.catalogue.resolve(period.series.device), self.seed)
        return Trial(
            period=period,
            track=track,
            baseline=baseline,
            screening=screening,
            kept_out=kept_out,
            medians=medians,
            comparison=comparison,
        )

    def _record_uncompared(self, period: Period, noise: WeeklyNoise) -> JudgedPeriod:
        """Take a period in without judging it."""
        state = self.states.get(period.series) or SeriesState(series=period.series)
        track, medians = state.track_before(period.version) or Track(), shape_medians(period.readings)
        hosts = frozenset[str]().union(*period.hosts.values())
        row = period_row(period, len(medians))
        if not state.tracks:
            # Hosts that were always slow are no change yet, but they are watched from now on.
            screening = screen(period, track.baseline(period.version), state, self.margin, noise.sd(state, WHOLE))
            state = replace(state, suspects=screening.slow)
            row |= {"baseline_cost": 1.0} | slow_from_the_start(period, screening)
        self.states[period.series] = _including(state, track, period, medians, hosts, track.regime_level.log_cost)
        return JudgedPeriod(period, row, medians)


def _with_tests(
    trials: list[Trial], last_week: Mapping[Series, SeriesState], own: Mapping[Series, SeriesState]
) -> list[Trial]:
    """Each trial's bands against their weekly noise, which all the trials together help to tell."""
    moves = [(trial.period.series, trial.move(band)) for trial in trials for band in trial.comparison.bands[:1]]
    noise = WeeklyNoise(last_week.values(), moves)

    def tests(trial: Trial) -> tuple[Test, ...]:
        return tuple(Test(band, noise.sd(own[trial.period.series], band.name)) for band in trial.comparison.bands)

    return [replace(trial, tests=tests(trial)) for trial in trials]


def _updated_state(state: SeriesState, trial: Trial, decision: Decision) -> SeriesState:
    """A series' state once a period has been judged."""
    track, comparison = trial.track, trial.comparison
    log_ratio = (comparison.log_ratio or 0.0) if trial.tests else 0.0
    moves = dict(state.moves)
    for band in comparison.bands:
        move = trial.move(band, was_change=decision.moved is not None)
        moves[band.name] = (*moves.get(band.name, ()), move)[-KEPT_MOVES:]
    suspects, accepted_hosts = _watched_hosts(state, trial, decision)
    rise = log_ratio if decision.verdict == "drift" and log_ratio > 0 else 0.0
    state = replace(state, moves=moves, suspects=suspects, accepted_hosts=accepted_hosts, last_rise=rise)
    if not len(trial.medians):
        return state
    if decision.moved:
        track = track.restarted(len(state.versions), comparison.shifts_at(np.log(typical_us(track.known))))
    log_cost = trial.baseline.level.log_cost + log_ratio
    return _including(state, track, trial.period, trial.medians, trial.hosts, log_cost)


def _including(
    state: SeriesState, track: Track, period: Period, medians: Records, hosts: frozenset[str], log_cost: float
) -> SeriesState:
    own = track if track.version == period.version else track.forked()
    return replace(
        state,
        tracks=state.tracks_with(own.including(period, medians, hosts, len(state.versions), log_cost)),
        versions=(*state.versions, period.version),
        operators={**state.operators, **period.operators},
    )


def _watched_hosts(state: SeriesState, trial: Trial, decision: Decision) -> tuple[frozenset[str], frozenset[str]]:
    """The hosts in doubt, and those that are known to be slow and accepted."""
    screening = trial.screening
    suspects = state.suspects - screening.healthy
    if screening.slow:  # of hosts that were named together, the ones that are slow again are enough
        suspects = screening.slow if screening.slow & suspects else suspects | screening.slow
    # With one job a week there are no peers. But a slowdown that left with its hosts was theirs.
    fall = -decision.moved.band.log_ratio if decision.verdict == "drift" and decision.moved else 0.0
    if state.last_rise and fall > state.last_rise / 2 and trial.hosts:
        suspects |= trial.track.hosts - trial.hosts
    accepted = (state.accepted_hosts - screening.healthy) | (screening.slow - trial.kept_out)
    return suspects - accepted, accepted
