"""The greedy policy's gain, as the real rewards plus the gaps of the actions taken.

The rewards need no model. So the larger the gaps' share of the estimate, the wider its interval,
and they count only once the model has been validated.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np
from scipy.special import stdtrit

from rhostream_agents.model_based.config import EvaluationConfig
from rhostream_agents.model_based.evaluation.td_analysis import TdAnalysis
from rhostream_agents.model_based.evaluation.validation import TOO_LITTLE_DATA
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import EPISODE_END, Array

NO_EPISODE = "no whole episode has been seen"
UPPER_QUANTILE = 0.975  # of a 95% interval


class GainEstimate(NamedTuple):
    rho: float | None
    interval: tuple[float, float] | None
    caveat: str | None


class PolicyEvaluation(Schema):
    """Of the greedy policy."""

    rho: float | None
    in_sample_rho: float | None
    interval: tuple[float, float] | None  # 95%; None where the data cannot tell
    is_converged: bool = msgspec.field(name="settled")
    is_split: bool = msgspec.field(
        name="split"
    )  # some well-visited states cannot reach those that rho describes
    caveat: str | None  # why it has no interval
    coverage: float
    td_error: float
    headroom: float | None

    def with_gain(
        self, gain: GainEstimate, noise: float, config: EvaluationConfig
    ) -> PolicyEvaluation:
        """Return a copy with `gain`. Near a rho of 0, the rewards' `noise` sets the scale."""
        scale = max(abs(gain.rho or 0.0), noise / config.noise_scale_divisor)
        width = np.inf if gain.interval is None else np.ptp(gain.interval)
        is_converged = bool(width <= 2 * config.converged_width * scale)
        return msgspec.structs.replace(self, is_converged=is_converged, **gain._asdict())


def estimate_gain(
    td: TdAnalysis, is_episodic: bool, failure: str | None, trend_caveat: str | None = None
) -> GainEstimate:
    """`failure` is from `validate_model`; `trend_caveat` says why conditions are atypical."""
    rows, config = td.rows, td.config
    gap = td.gap - td.untested_gap / 2
    gap_error = (1.0 if failure else config.validated_gap_error) * (td.gap - td.untested_gap)
    gap_error += config.untested_gap_error * td.untested_gap
    if is_episodic:
        reward, gap, gap_error = (_sum_by_episode(td, x) for x in (rows.reward, gap, gap_error))
        samples, time = reward + gap, np.ones(len(reward))
    else:
        # The values at both ends of a step telescope along a stream, and act as a control variate.
        adjusted = rows.reward + td.next_value - td.action_value - td.gap
        gap = gap * _calibrate_gaps(td, adjusted)
        reward, samples, time = rows.reward, adjusted + gap, rows.duration
    if not len(time):
        return GainEstimate(None, None, NO_EPISODE)
    later = slice(len(time) // 2, None)
    if failure and td.gap[len(rows) // 2 :].mean() > config.near_greedy_regret * td.uniform_gap:
        return GainEstimate(float(reward[later].sum() / time[later].sum()), None, failure)
    # Whatever the model says, no estimate goes beyond the worst and the best step or episode.
    bounds = (reward / time).min(), (reward / time).max()
    min_size = config.min_episodes if is_episodic else config.min_rows
    if trend_caveat or len(time) < min_size:
        rho = float(np.clip((reward + gap)[later].sum() / time[later].sum(), *bounds))
        return GainEstimate(rho, None, TOO_LITTLE_DATA if len(time) < min_size else trend_caveat)

    def get_noise(size: int) -> float:
        return compute_batch_means_margin(samples[-size:], time[-size:], config.batch_count)

    # Later rows have smaller gaps, and more rows have less noise. That noise is estimated on nearly
    # all rows, or a window would be selected for happening to lack a rare event.
    sizes = [size for x in config.window_fractions if (size := int(len(time) * x)) >= min_size]
    references = (sizes[:2][-1], 1.0), (max(len(time) // 2, min_size), config.half_noise_factor)
    unit_noise = min(factor * get_noise(size) * math.sqrt(size) for size, factor in references)

    def get_margin(size: int) -> float:
        bias = float(abs(gap_error[-size:].sum()) / time[-size:].sum())
        return max(unit_noise / math.sqrt(size), get_noise(size)) + bias

    size = min(sizes, key=get_margin)
    rho = float(np.clip(samples[-size:].sum() / time[-size:].sum(), *bounds))
    margin = get_margin(size) + 1e-9 * abs(rho)
    return GainEstimate(rho, (rho - margin, rho + margin), None)


def _calibrate_gaps(td: TdAnalysis, reward: Array) -> float:
    """Return the slope by which blocks with larger gaps really earned less, shrunk toward 1."""
    config, size = td.config, td.config.block_steps
    if not config.calibrates_gaps or len(reward) // size < config.batch_count:
        return 1.0
    time, gap, reward = (
        x[td.order][: len(x) // size * size].reshape(-1, size).sum(axis=1)
        for x in (td.rows.duration, td.gap, reward)
    )
    gap, reward = (x - time * x.sum() / time.sum() for x in (gap, reward))
    is_typical = gap <= np.quantile(gap, config.calibration_quantile)
    gap, reward = (x[is_typical] - x[is_typical].mean() for x in (gap, reward))
    if not (norm := gap @ gap):
        return 1.0
    slope = -(gap @ reward) / norm
    variance = ((gap * (reward + slope * gap)) ** 2).sum() / norm**2
    return float(np.clip(1 + (slope - 1) / (1 + variance / config.validated_gap_error**2), 0, 1))


def compute_batch_means_margin(reward: Array, time: Array, batch_count: int) -> float:
    """Return half the 95% interval of reward / time, with Johnson's (1978) skewness term."""
    count = min(batch_count, len(time))
    errors = reward - time * reward.sum() / time.sum()
    sums = np.add.reduceat(errors, np.arange(count) * len(time) // count)
    if not (std := sums.std(ddof=1)):
        return 0.0
    t = stdtrit(count - 1, UPPER_QUANTILE)
    t += abs(((sums / std) ** 3).mean()) * (2 * t**2 + 1) / (6 * math.sqrt(count))
    return float(t * std * math.sqrt(count) / time.sum())


def _sum_by_episode(td: TdAnalysis, values: Array) -> Array:
    """Return the sum over each complete episode, in the order of their ends."""
    starts = np.flatnonzero(~td.continues_episode[td.order])
    last_rows = td.order[np.append(starts[1:], len(td.order)) - 1]
    is_complete = (td.rows.flags[last_rows] & EPISODE_END != 0) & td.starts_episode[
        td.order[starts]
    ]
    sums = np.add.reduceat(values[td.order], starts)
    return np.asarray(sums[is_complete][np.argsort(last_rows[is_complete])])
