"""Fits the engine model's parameters to the measurements."""

from collections.abc import Sequence
from itertools import combinations
from statistics import linear_regression

import numpy as np
from msgspec import UNSET

from prefix_router.profiler.measurements import Measurements
from prefix_router.simulation.profile_file import EngineParameters

MIN_STEP_S = 1e-5
RESIDUAL_TOLERANCE = 1e-9


def fit_engine_parameters(measurements: Measurements) -> EngineParameters:
    """Fits two models, and discards the per-request overhead.

    TPOT at a context of c tokens = min_step_s + decode_context_s * c
    cold TTFT of n tokens = overhead + token_s * n + prefill_pair_s * n * n / 2
    """
    short, long = measurements.decodes[0], measurements.decodes[-1]
    decode_context_s = max(0, long.tpot_s - short.tpot_s) / max(1, long.context_tokens - short.context_tokens)
    min_step_s = max(MIN_STEP_S, short.tpot_s - decode_context_s * short.context_tokens)
    cold_timings = [prefix.cold for prefix in measurements.prefixes]
    # A short prompt takes min_step_s whatever its length, so it does not constrain token_s. Exclude such
    # prompts, but keep at least the three longest.
    compute_bound = [timing for timing in cold_timings if timing.latency_s > 2 * min_step_s]
    samples = max(compute_bound, cold_timings[-3:], key=len)
    _, token_s, prefill_pair_s = _fit_nonnegative_weights(
        [(1, sample.prompt_tokens, sample.prompt_tokens**2 / 2) for sample in samples],
        [sample.latency_s for sample in samples],
    )
    tier, load_token_s = measurements.cpu_tier, fit_load_token_s(measurements)
    return EngineParameters(
        min_step_s=_round_significant(min_step_s),
        token_s=_round_significant(token_s),
        prefill_pair_s=_round_significant(prefill_pair_s),
        decode_context_s=_round_significant(decode_context_s),
        prefix_caching=measurements.has_prefix_caching,
        cache_tokens=measurements.metrics.cache_tokens,
        block_tokens=measurements.metrics.block_tokens,
        cpu_cache_tokens=(tier and tier.cache_tokens) or UNSET,
        load_token_s=UNSET if load_token_s is None else load_token_s,
        kv_bytes_per_token=(tier and tier.kv_bytes_per_token) or UNSET,
    )


def fit_load_token_s(measurements: Measurements) -> float | None:
    """Fits: TTFT of a CPU hit of n tokens - TTFT of a GPU hit = overhead + load_token_s * n.

    Returns None unless CPU hits of two lengths were timed.
    """
    delay_s_by_tokens = {
        prefix.cpu_hit.cached_tokens or 0: prefix.cpu_hit.latency_s - prefix.warm.latency_s
        for prefix in measurements.prefixes
        if prefix.cpu_hit
    }
    if len(delay_s_by_tokens) < 2:
        return None
    fit = linear_regression(list(delay_s_by_tokens), list(delay_s_by_tokens.values()))
    return _round_significant(max(0, fit.slope))


def _fit_nonnegative_weights(features: Sequence[Sequence[float]], targets: Sequence[float]) -> list[float]:
    """Non-negative least squares on the relative error.

    NumPy has no constrained solver, but the optimum is the unconstrained solution on some subset of the
    columns, and three columns have seven subsets. A tie goes to the smaller subset, then to earlier columns.
    """
    matrix = np.array(features) / np.array(targets)[:, np.newaxis]
    row_count, column_count = matrix.shape
    best_weights, best_residual = np.zeros(column_count), np.inf
    for subset_size in range(1, column_count + 1):
        for columns in map(list, combinations(range(column_count), subset_size)):
            weights = np.zeros(column_count)
            weights[columns] = np.linalg.lstsq(matrix[:, columns], np.ones(row_count))[0]
            residual = float(np.linalg.norm(matrix @ weights - 1))
            if weights.min() >= 0 and residual < best_residual - RESIDUAL_TOLERANCE:
                best_weights, best_residual = weights, residual
    return list(map(float, best_weights))


def _round_significant(value: float) -> float:
    return float(f"{value:.3g}")
