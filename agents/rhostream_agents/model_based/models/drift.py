"""A two-sample test of whether recent steps come from the same system as the earlier ones.

Each pair's next states are compared by Pearson's chi-squared test, and its rewards and durations by
z-tests. That needs no plan, and detects a change that leaves the current policy's gain unchanged.
"""

import math

import numpy as np

from rhostream_agents.jit import jit_inline, jit_nogil
from rhostream_agents.model_based.config import DriftConfig
from rhostream_agents.model_based.models.counts import DD, NODE_BITS, RR, Counts, D, N, R
from rhostream_agents.transitions import Array

# The accumulator of the tests: their number, capped sum, null expectation, maximum, and the cap.
COUNT, SUM, EXPECTED, MAXIMUM, CAP = range(5)


def compute_drift_score(total: Counts, recent: Counts, config: DriftConfig) -> float:
    """Return how much `recent`, a subset of `total`, differs from the rest. Noise stays below 1."""
    tests = np.array([0.0, 0.0, 0.0, 0.0, config.max_statistic])
    _compare_pairs(total.keys, total.sums, recent.keys, recent.sums, config.min_samples, tests)
    count, capped_sum, expected, maximum, _ = tests.tolist()
    # Without a change, each statistic is about chi-squared with at most one degree of freedom.
    threshold = config.sum_z * math.sqrt(2 * expected) + config.sum_offset
    sum_score = (capped_sum - expected) / (threshold + expected / config.sum_mean_divisor)
    return float(max(sum_score, maximum / (2 * math.log(1 + count) + config.max_offset)))


@jit_nogil
def _compare_pairs(
    keys: Array, sums: Array, recent_keys: Array, recent_sums: Array, min_samples: int, tests: Array
) -> None:
    """A pair's edges are `start` to `end` in `keys`, and `first` to `last` in `recent_keys`."""
    start = first = 0
    while first < len(recent_keys):
        pair = recent_keys[first] >> NODE_BITS
        while keys[start] >> NODE_BITS < pair:
            start += 1
        end, last = _find_pair_end(pair, keys, start), _find_pair_end(pair, recent_keys, first)
        total, recent = sums[:, start:end], recent_sums[:, first:last]
        recent_visits = _sum_row(recent, N)
        if _sum_row(total, N) - recent_visits >= min_samples:
            _compare_next_states(keys[start:end], total, recent_keys[first:last], recent, tests)
            if recent_visits >= min_samples:
                _compare_means(total, recent, R, RR, tests)
                _compare_means(total, recent, D, DD, tests)
        start, first = end, last


@jit_inline
def _find_pair_end(pair: int, keys: Array, edge: int) -> int:
    while edge < len(keys) and keys[edge] >> NODE_BITS == pair:
        edge += 1
    return edge


@jit_inline
def _sum_row(sums: Array, row: int) -> float:
    total = 0.0
    for edge in range(sums.shape[1]):
        total += sums[row, edge]
    return total


@jit_inline
def _compare_next_states(
    keys: Array, total: Array, recent_keys: Array, recent: Array, tests: Array
) -> None:
    """Test each next state's frequency. Those that are too rare for a test are pooled."""
    visits = _sum_row(total, N)
    share = _sum_row(recent, N) / visits
    index = 0
    pooled = pooled_observed = 0.0
    for edge in range(len(keys)):
        observed = 0.0
        if index < len(recent_keys) and recent_keys[index] == keys[edge]:
            observed = recent[N, index]
            index += 1
        if total[N, edge] * (share * (1 - share)) < 1:
            pooled += total[N, edge]
            pooled_observed += observed
        else:
            _compare_counts(observed, total[N, edge], share, visits, tests)
    if pooled:
        _compare_counts(pooled_observed, pooled, share, visits, tests)


@jit_inline
def _compare_counts(observed: float, n: float, share: float, visits: float, tests: Array) -> None:
    """Sum Pearson's statistic, whose mean is known; maximize deviance, whose tail is lighter."""
    pearson = (observed - n * share) ** 2 / (n * share * (1 - share))
    deviance = 0.0
    if pearson > tests[CAP]:
        for count, mean in ((observed, n * share), (n - observed, n * (1 - share))):
            deviance += 2 * count * math.log(max(count, 1e-12) / mean)
    _record_test(tests, pearson, (visits - n) / (visits - 1), deviance)


@jit_inline
def _compare_means(total: Array, recent: Array, row: int, square_row: int, tests: Array) -> None:
    """Test a quantity that varies. The larger of two variances keeps one outlier from counting."""
    n, recent_n = _sum_row(total, N), _sum_row(recent, N)
    mean, recent_mean = _sum_row(total, row) / n, _sum_row(recent, row) / recent_n
    square, recent_square = _sum_row(total, square_row) / n, _sum_row(recent, square_row) / recent_n
    variance = max(square - mean**2, recent_square - recent_mean**2)
    if variance > 1e-9 * square:
        squared_z = (recent_mean - mean) ** 2 / (variance * (1 / recent_n - 1 / n))
        _record_test(tests, squared_z, 1.0, squared_z)


@jit_inline
def _record_test(tests: Array, statistic: float, expected: float, tail_statistic: float) -> None:
    tests[COUNT] += 1
    tests[SUM] += min(statistic, tests[CAP])
    tests[EXPECTED] += expected
    tests[MAXIMUM] = max(tests[MAXIMUM], tail_statistic)
