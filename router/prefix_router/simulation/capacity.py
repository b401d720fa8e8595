"""Searches for capacity: the highest request rate at which TARGET_ATTAINMENT of requests meet the SLO."""

from collections.abc import Callable
from math import exp, log
from typing import NamedTuple

from prefix_router.simulation.scoring import Score
from prefix_router.simulation.workload import Workload

TARGET_ATTAINMENT = 0.95
MISS_SHARE_OFFSET = 0.01  # Keeps the logarithm of the miss share finite.
FIRST_LOAD_FACTOR = 1.15  # Squared at each further step of the bracketing, up to MAX_LOAD_FACTOR.
MAX_LOAD_FACTOR = 2.0
MAX_BRACKETING_STEPS = 12
MAX_REFINEMENT_STEPS = 3
MIN_BRACKET_RATIO = 1.07  # A narrower bracket is within the noise of a run.
MIN_REFINEMENT_FRACTION = 0.25  # Of the bracket, between a refinement and either end.


class LoadSample(NamedTuple):
    load: float
    requests_per_s: float
    margin: float  # At least 0 if the load is sustained. Roughly linear in log(load).


class Capacity(NamedTuple):
    requests_per_s: float  # 0 if no load was sustained.
    load: float
    is_lower_bound: bool = False  # Every load that the search tried was sustained.


def create_load_sample(workload: Workload, score: Score) -> LoadSample:
    """Near capacity, the share of requests that miss the SLO grows about exponentially with the load."""
    margin = log((1 - TARGET_ATTAINMENT + MISS_SHARE_OFFSET) / (1 - score.slo_attainment + MISS_SHARE_OFFSET))
    return LoadSample(workload.load, score.request_count / workload.measured_duration_s, margin)


def round_load(load: float) -> float:
    return float(f"{load:.3g}")


def find_capacity(sample_load: Callable[[float], LoadSample], initial_load: float) -> Capacity:
    """Brackets the load at which the margin is 0, narrows the bracket, and interpolates within it.

    `sample_load` may round its argument up, as to a whole number of users.
    """
    samples = _bracket_capacity(sample_load, initial_load)
    if all(sample.margin < 0 for sample in samples):
        return Capacity(0, 0)
    if all(sample.margin >= 0 for sample in samples):
        return _find_highest_sustained(samples)._replace(is_lower_bound=True)
    low, high = sorted(samples[-2:])
    for _ in range(MAX_REFINEMENT_STEPS):
        if high.load <= low.load * MIN_BRACKET_RATIO:
            break
        fraction = min(
            max(_get_root_fraction(low, high), MIN_REFINEMENT_FRACTION), 1 - MIN_REFINEMENT_FRACTION
        )
        sample = sample_load(round_load(_interpolate(low.load, high.load, fraction)))
        if not low.load < sample.load < high.load:
            break
        samples.append(sample)
        low, high = (sample, high) if sample.margin >= 0 else (low, sample)
    fraction = _get_root_fraction(low, high)
    root = LoadSample(
        _interpolate(low.load, high.load, fraction),
        low.requests_per_s + fraction * (high.requests_per_s - low.requests_per_s),
        0,
    )
    return _find_highest_sustained([*samples, root])


def _bracket_capacity(sample_load: Callable[[float], LoadSample], load: float) -> list[LoadSample]:
    """Samples loads until the margin changes its sign, a run has no request, or the steps run out."""
    samples, load_factor = [sample_load(load)], FIRST_LOAD_FACTOR
    is_increasing = samples[0].margin >= 0
    for _ in range(MAX_BRACKETING_STEPS):
        load = max(load, samples[-1].load) * load_factor if is_increasing else load / load_factor
        samples.append(sample := sample_load(round_load(load)))
        is_single_user = sample.load == 1 > round_load(load)
        if (sample.margin >= 0) != is_increasing or not sample.requests_per_s or is_single_user:
            break
        load_factor = min(MAX_LOAD_FACTOR, load_factor**2)
    return samples


def _find_highest_sustained(samples: list[LoadSample]) -> Capacity:
    """In a closed loop, more users can send fewer requests, so the highest rate may be at a lower load."""
    return max(Capacity(sample.requests_per_s, sample.load) for sample in samples if sample.margin >= 0)


def _get_root_fraction(low: LoadSample, high: LoadSample) -> float:
    return low.margin / (low.margin - high.margin)


def _interpolate(low_load: float, high_load: float, fraction: float) -> float:
    return low_load * exp(fraction * log(high_load / low_load))
