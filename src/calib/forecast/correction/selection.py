"""Which correction answers a request, and what to say about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calib.forecast.correction.pooling import LEVEL_SHARES, RELEASE_WIDTHS, SITE_RELEASE_WIDTHS, WIDTHS
from calib.forecast.correction.posterior import NORMAL_QUANTILE, RUNS_PER_VOTE
from calib.forecast.correction.stored import (
    FIRST_STEP_MODEL,
    POOR_MAPE,
    Correction,
    Labels,
    Pooled,
    Theta,
    as_array,
    describe_runs,
    shared_labels,
)
from calib.forecast.step.config_arrays import Floats
from calib.forecast.step.schedule import UNCORRECTED
from calib.warehouse.devices import Catalogue, Device

ASK_FOR_RUNS = "ingest a few runs of your own software and run `calib fit`"
RUNS_FAST = "well-tuned software is assumed, so this tends to be too fast"
EITHER_WAY = "such forecasts can be too fast or too slow"
PRIOR_COVARIANCE = np.diag(WIDTHS**2)
RELEASE_VARIANCES = as_array(RELEASE_WIDTHS) ** 2 + as_array(SITE_RELEASE_WIDTHS) ** 2
MIXED_SCATTER = 4.0  # times the usual noise: a median error of 20% in the very runs that were fitted
BEST_MAPE = 5.0  # in a pool, a site that the model explains better than this weighs no more for it


@dataclass(frozen=True, kw_only=True)
class AppliedCorrection:
    """What whole runs say about a request: those of its own device and labels, those of others, or none."""

    basis: str
    caveat: str | None = None
    theta: Floats = field(default_factory=UNCORRECTED.copy)
    covariance: Floats = field(default_factory=PRIOR_COVARIANCE.copy)
    quantile: float = NORMAL_QUANTILE
    scatter: float = 1.0  # over the usual noise
    labels: Labels = (None, None)  # of the operation models that it was fitted over
    warns: bool = False  # whether the caveat is about runs that the user has
    architectures: dict[str, Theta] = field(default_factory=dict)
    repeats: Sequence[Correction] = ()  # whose latest runs answer for their configurations
    age: int = 0  # of the release that is asked for; -1 is a new one

    @property
    def in_full(self) -> str:
        """The basis, and any caveat."""
        return f"{self.basis}: {self.caveat}" if self.caveat else self.basis


def choose(
    corrections: Sequence[Correction], catalogue: Catalogue, device: Device, labels: Labels, version: str | None
) -> AppliedCorrection:
    """The correction for a device and labels. A label that is None matches any."""
    own = [each for each in corrections if each.device == device.id]
    # A device with no datasheet, such as a CPU, neither lends nor borrows.
    rated = device.peak_tflops and [each for each in corrections if catalogue.resolve(each.device).peak_tflops]
    corrections = rated or own
    if not corrections:
        doubt = RUNS_FAST if device.peak_tflops else "the interval rests on priors"
        return AppliedCorrection(basis=f"no runs on {device.id}", caveat=f"{doubt}; {ASK_FOR_RUNS}")
    if corrections[0].step_model == 1:
        return _of_first_release(corrections, catalogue, device, labels)
    if sites := _matching(own, labels):
        return replace(_own(sites, version), repeats=sorted(sites, key=_weight, reverse=True))
    asked = "/".join(filter(None, labels))
    if sites := _matching(own, (None, labels[1])):
        found = _own(sites, version)
        caveat = f"none of them is labelled {asked} (they have {_describe_labels(sites)})"
        return replace(
            found, caveat=caveat, warns=True, covariance=found.covariance + LEVEL_SHARES["site"] * PRIOR_COVARIANCE
        )
    found = _from_others(corrections, own, device, labels[1], version)
    if own:
        caveat = (
            f"none of them is labelled {asked}, so they count for little or nothing (they have {_describe_labels(own)})"
        )
        return replace(found, caveat=caveat, warns=True)
    return found


def _matching(corrections: Sequence[Correction], request: Labels) -> list[Correction]:
    """The sites that agree with all that a request names."""
    single = (each for each in corrections if len(each.labels) == 1)
    return [
        each for each in single if all(asked in (None, own) for asked, own in zip(request, each.labels[0], strict=True))
    ]


def _describe_labels(sites: Sequence[Correction]) -> str:
    named = (
        " with ".join(f"{name} {value}" for name, value in zip(("cluster", "framework"), labels, strict=True) if value)
        for site in sites
        for labels in site.labels
    )
    return ", ".join(each or "no label" for each in named)


def _weight(site: Correction) -> float:
    """In a pool: more for more runs, and less for runs that the model explains poorly."""
    return site.runs / (site.runs + RUNS_PER_VOTE) / max(site.mape, BEST_MAPE) ** 2


def _pooled(site: Correction) -> Pooled:
    return site.pooled or Pooled(
        shared={}, device={}, software=site.theta, software_covariance=site.covariance, architectures={}, releases=[]
    )


def _mixture(
    sites: Sequence[Correction],
    thetas: Sequence[Floats],
    covariances: Sequence[Floats],
    version: str | None,
    basis: str,
) -> AppliedCorrection:
    """The mean of some sites' corrections in a release, with a covariance that holds their differences too."""
    weights = np.array([_weight(site) for site in sites])
    weights /= weights.sum()
    releases = [dict(_pooled(site).releases) for site in sites]
    means = np.array(
        [
            theta + as_array(known.get(version, {}) if version else {})
            for theta, known in zip(thetas, releases, strict=True)
        ]
    )
    theta, leader = weights @ means, int(weights.argmax())
    covariance = np.average(covariances, axis=0, weights=weights) + (means - theta).T * weights @ (means - theta)
    versions = list(releases[leader])
    age = 0 if version is None else versions.index(version) if version in versions else -1
    if age < 0:
        covariance = covariance + np.diag(RELEASE_VARIANCES)
    if age <= 0 and len(sites) == 1 and versions and versions[0] and (age or len(versions) > 1):
        basis += f", as of their latest version, {versions[0]}"
    architectures = _pooled(sites[leader]).architectures
    return AppliedCorrection(basis=basis, theta=theta, covariance=covariance, architectures=architectures, age=age)


def _describe_own(sites: Sequence[Correction]) -> tuple[str, str | None]:
    """The basis and the caveat of a device's own runs."""
    labels, runs = [each for site in sites for each in site.labels], sum(site.runs for site in sites)
    mape = float(np.average([site.mape for site in sites], weights=[_weight(site) for site in sites]))
    place = "/".join(filter(None, (sites[0].device, *shared_labels(labels))))
    basis = f"corrected by {describe_runs(runs)} on {place} (held-out MAPE {mape:.1f}%)"
    poor = np.average([site.misfit for site in sites], weights=[_weight(site) for site in sites]) > 1
    apart_pct = 100 * np.ptp(np.log([site.slowdown for site in sites]))
    if len(labels) > 1 and (poor or apart_pct > POOR_MAPE):
        advice = f"name a cluster or framework (they have {_describe_labels(sites)})"
        return basis, f"the model explains them poorly together; {advice}"
    if poor:
        return (
            basis,
            "the model explains them poorly; if they mix software or clusters, label them apart",
        )
    return basis, None


def _discounted(site: Correction, theta: Theta, covariance: list[list[float]]) -> tuple[Floats, Floats]:
    """Unlabelled runs that the model explains poorly are likely a mixture, which may say nothing about the request."""
    trust = min(1.0, MIXED_SCATTER / site.scatter) ** 2 if site.labels[0] == (None, None) else 1.0
    mean = as_array(theta)
    doubt = (1 - trust) * (PRIOR_COVARIANCE + trust * np.outer(mean, mean))
    return trust * mean, trust * site.matrix(covariance) + doubt


def _own(sites: Sequence[Correction], version: str | None) -> AppliedCorrection:
    basis, caveat = _describe_own(sites)
    thetas, covariances = zip(*(_discounted(site, site.theta, site.covariance) for site in sites), strict=True)
    return replace(
        _mixture(sites, thetas, covariances, version, basis),
        caveat=caveat,
        warns=caveat is not None,
        quantile=float(np.average([site.quantile for site in sites], weights=[_weight(site) for site in sites])),
        scatter=float(np.average([site.scatter for site in sites], weights=[_weight(site) for site in sites])),
        labels=shared_labels([each for site in sites for each in site.labels]),
    )


def _from_others(
    corrections: Sequence[Correction],
    own: Sequence[Correction],
    device: Device,
    framework: str | None,
    version: str | None,
) -> AppliedCorrection:
    """From the framework's runs on other devices, if it has any; else from what all frameworks have in common."""
    named = [site for site in corrections if site.labels[0][1] is not None]
    lenders = _matching(corrections, (None, framework))
    on_device = as_array(next((_pooled(site).device for site in named if site.device == device.id), {}))
    basis = f"{describe_runs(sum(site.runs for site in own))} on {device.id}" if own else f"no runs on {device.id}"
    if others := lenders or named:
        devices = ", ".join(sorted({site.device for site in others}))
        basis += f"; correction borrowed from {describe_runs(sum(site.runs for site in others))} on {devices}"
    if lenders:
        lent = [_discounted(site, _pooled(site).software, _pooled(site).software_covariance) for site in lenders]
        found = _mixture(lenders, [theta + on_device for theta, _ in lent], [each for _, each in lent], version, basis)
    else:
        found = AppliedCorrection(basis=basis, theta=as_array(_pooled(named[0]).shared if named else {}) + on_device)
    return replace(found, caveat=f"{EITHER_WAY}; {ASK_FOR_RUNS}")


def _of_first_release(
    corrections: Sequence[Correction], catalogue: Catalogue, device: Device, labels: Labels
) -> AppliedCorrection:
    """The first release fitted each device apart, and lent the nearest generation's fit to a device with no runs."""

    def distance(each: Correction) -> tuple[bool, bool, float, int, str]:
        other = catalogue.resolve(each.device)
        years = abs(other.year - (device.year or 9999)) if other.year else math.inf
        return other.id != device.id, other.generation != device.generation, years, -each.runs, other.id

    nearest = min(corrections, key=distance)  # has all of its device's runs
    fits = [each for each in corrections if each.device == nearest.device]
    wanted = [each.labels[0] for each in _matching(fits, labels)]
    fit = next((each for each in fits if sorted(each.labels, key=repr) == sorted(wanted, key=repr)), nearest)
    refit = "`calib fit` would refit it over today's step model"
    if fit.device != device.id:
        basis = f"no runs on {device.id}; correction borrowed from {describe_runs(fit.runs)} on {fit.device}"
        theta = as_array((fit.datasheet_theta or fit.theta) | FIRST_STEP_MODEL)
        return AppliedCorrection(basis=basis, caveat=f"{EITHER_WAY}; {refit}", theta=theta)
    basis, caveat = _describe_own([fit])
    if not wanted:
        caveat = f"none of them is labelled {'/'.join(filter(None, labels))} (they have {_describe_labels([fit])})"
    return AppliedCorrection(
        basis=f"{basis}; {refit}",
        caveat=caveat,
        warns=caveat is not None,
        theta=as_array(fit.theta | FIRST_STEP_MODEL),
        covariance=fit.matrix(fit.covariance),
        quantile=fit.quantile,
        labels=shared_labels(fit.labels),
    )
