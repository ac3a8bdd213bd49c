"""The learner's gain over the baseline, estimated from randomly assigned blocks of steps.

A step's reward is modelled as

    level + covariates + stream offset + state change + immediate effect + lagged effects + noise

The level is the baseline's expected reward, and may drift or jump. A stream's offset is its
difference from the other streams under the baseline. State changes telescope, so they only credit
stored value, such as heat or charge, to the arm that produced it. This is a dynamic linear model
(West and Harrison 1997). The drift rate and the duration of lagged effects are unknown, so a bank
of Kalman filters runs, one for each hypothesis, weighted by predictive likelihood.
"""

import itertools
import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from scipy.special import ndtr, ndtri
lazy from scipy.optimize import brentq  # a fifth of the start-up time, and only a guard needs it

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.safety.block_statistics import BASELINE, LAG_TIME_CONSTANTS, LEARNER
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

# Indices into a filter's state vector.
TOTAL_GAIN = 0
LEVEL = 1
TREND = 2
IMMEDIATE_EFFECT = 3
LAGGED_EFFECTS = 4  # one for each lag stage
# The regression coefficients: for the stream offset, each field's change and the covariates' terms.
COEFFICIENTS = LAGGED_EFFECTS + len(LAG_TIME_CONSTANTS)
EFFECTS = slice(IMMEDIATE_EFFECT, COEFFICIENTS)


class DriftModel(NamedTuple):
    random_walk_ratio: float  # the level's process variance per step, over the noise variance
    trend_timescale: float  # the steps in which a smooth trend may change it by the reward scale


DRIFT_MODELS = (
    DriftModel(0.0, math.inf),
    DriftModel(0.0, 20_000),
    DriftModel(0.0, 2000),
    DriftModel(1e-4, 10_000),
    DriftModel(5e-3, 10_000),
)


class LagModel(NamedTuple):
    prior_probability: float
    prior_stds: tuple[float, ...]  # one for each lag stage's effect, relative to the reward scale


LAG_MODELS = (
    LagModel(0.7, (0.3,)),
    LagModel(0.27, (0.3, 0.3)),
    LagModel(0.03, (0.3, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.07, 0.05)),
)
LAG_CORRELATION = 0.7  # the prior correlation between the effects of all lag stages but the first

# The effect's process variance while the step count doubles, relative to the squared reward scale.
EFFECT_DRIFT_RATES = (0.0003, 0.1)
# Per step, a drift rate is divided by min(step_count + DRIFT_STEP_OFFSET, MAX_DRIFT_STEPS).
DRIFT_STEP_OFFSET = 200
MAX_DRIFT_STEPS = 20_000
EFFECT_OBSERVATION_STEPS = 30  # the time constant of `unobserved_variance`, in learner steps
BLOCK_SWITCH_PROBABILITY = 0.01  # the probability that the effect starts or stops drifting

# Prior standard deviations, relative to the reward scale.
IMMEDIATE_EFFECT_PRIOR_STD = 1.0
FIELD_CHANGE_PRIOR_STD = 4.0  # for the value of a field's root mean square change
COVARIATE_PRIOR_STD = 0.4
MAX_SCALE_RATIO = 3.0  # two scales that differ by a larger factor count as different

MIN_RELATIVE_NOISE_STD = 0.05  # without a floor, the lag models would have to fit exactly
MIN_LEARNER_NOISE_RATIO = 0.7  # the learner's unexplained share of variance, over the baseline's
NOISE_WINDOW_BLOCKS = 20

JUMP_Z_SCORE = 4.0
BLOCK_JUMP_PROBABILITY = 1e-3
EFFECT_JUMP_RATIO = 0.3  # how far the effect may move when the level jumps, relative to the jump

MAX_LOG_WEIGHT_GAP = 50.0  # log weights are clamped, so that every hypothesis can recover
MIN_PLAUSIBLE_WEIGHT = 2e-4

_HYPOTHESES = list(itertools.product(DRIFT_MODELS, LAG_MODELS, EFFECT_DRIFT_RATES))
_FILTER_COUNT = len(_HYPOTHESES)
_RANDOM_WALK_RATIOS = np.array([drift.random_walk_ratio for drift, _, _ in _HYPOTHESES])
_TREND_TIMESCALES = np.array([drift.trend_timescale for drift, _, _ in _HYPOTHESES])
_PRIOR_PROBABILITIES = np.array([lags.prior_probability for _, lags, _ in _HYPOTHESES])
_EFFECT_DRIFT_RATES = np.array([rate for _, _, rate in _HYPOTHESES])
# For each hypothesis, the index of the hypothesis that differs only in the effect's drift rate.
_PAIRED_INDICES = np.arange(_FILTER_COUNT) ^ 1


def _build_prior_covariance(drift: DriftModel, lags: LagModel) -> Array:
    """Return the covariance of the state before `COEFFICIENTS`, for a reward scale of 1."""
    stds = np.zeros(COEFFICIENTS)
    stds[LEVEL] = 2
    stds[TREND] = 1 / drift.trend_timescale
    stds[IMMEDIATE_EFFECT] = IMMEDIATE_EFFECT_PRIOR_STD
    stds[LAGGED_EFFECTS:][: len(lags.prior_stds)] = lags.prior_stds
    correlations = np.eye(COEFFICIENTS)
    later_stages = correlations[LAGGED_EFFECTS + 1 :, LAGGED_EFFECTS + 1 :]
    later_stages += LAG_CORRELATION * (1 - later_stages)
    return np.asarray(np.outer(stds, stds) * correlations)


_PRIOR_COVARIANCES = np.array([_build_prior_covariance(d, lags) for d, lags, _ in _HYPOTHESES])


def _compute_log_likelihood(error: Array, variance: Array, degrees_of_freedom: int) -> Array:
    """Return the larger of Student's t and a jump of any size, so no outlier block dominates."""
    log_tail = np.log1p(error**2 / variance / degrees_of_freedom)
    student_t = -np.log(variance) / 2 - (degrees_of_freedom + 1) / 2 * log_tail
    jump = math.log(BLOCK_JUMP_PROBABILITY) - np.log(variance + error**2) / 2
    return np.asarray(np.maximum(student_t, jump))


class GaussianMixture(NamedTuple):
    weights: Array
    means: Array
    stds: Array

    def compute_cdf(self, value: float) -> float:
        return float(self.weights @ ndtr((value - self.means) / self.stds))

    @property
    def min_plausible_mean(self) -> float:
        """The lowest mean among the components with more than `MIN_PLAUSIBLE_WEIGHT`."""
        return float(self.means[self.weights > MIN_PLAUSIBLE_WEIGHT].min())

    def compute_quantile(self, probability: float) -> float:
        component_quantiles = self.means + ndtri(probability) * self.stds
        low, high = float(component_quantiles.min()), float(component_quantiles.max())
        if not self.compute_cdf(low) < probability < self.compute_cdf(high):
            return low
        tolerance = 1e-6 * (high - low)
        return float(brentq(lambda x: self.compute_cdf(x) - probability, low, high, xtol=tolerance))


class EffectEstimator(Schema):
    """The bank of Kalman filters. Arrays have a row for each hypothesis."""

    state: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT, "size")]
    covariance: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT, "size", "size")]
    # By arm: the variance of one step's reward.
    noise_variance: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT, 2)] = msgspec.field(
        name="noise"
    )
    # By arm: the error per step in the last block if that block was an outlier, or else 0.
    outlier_error: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT, 2)] = msgspec.field(
        name="surprise"
    )
    # By arm: the noise variance before that block.
    pre_outlier_variance: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT, 2)] = msgspec.field(
        name="calm_noise"
    )
    # The process variance that the effect has gained since the learner last acted.
    unobserved_variance: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT)] = msgspec.field(
        name="unseen"
    )
    log_weights: Annotated[Array, ArraySpec(np.float64, _FILTER_COUNT)]
    # The variance of the baseline's rewards, including the explained part.
    within_block_variance: float = msgspec.field(name="within")
    block_counts: list[int] = msgspec.field(name="blocks")  # by arm
    step_count: int = msgspec.field(name="age")
    reward_scale: float = msgspec.field(name="size")  # the scale that the priors were set for
    # By coefficient, for a reward scale of 1. It is 0 until the regressor has varied.
    prior_stds: Annotated[Array, ArraySpec(np.float64, None)] = msgspec.field(name="units")

    @classmethod
    def create_empty(cls, field_count: int) -> EffectEstimator:
        state_size = COEFFICIENTS + 1 + field_count
        return cls(
            state=np.zeros((_FILTER_COUNT, state_size)),
            covariance=np.zeros((_FILTER_COUNT, state_size, state_size)),
            noise_variance=np.zeros((_FILTER_COUNT, 2)),
            outlier_error=np.zeros((_FILTER_COUNT, 2)),
            pre_outlier_variance=np.zeros((_FILTER_COUNT, 2)),
            unobserved_variance=np.zeros(_FILTER_COUNT),
            log_weights=np.log(_PRIOR_PROBABILITIES),
            within_block_variance=0.0,
            block_counts=[0, 0],
            step_count=0,
            reward_scale=0.0,
            prior_stds=np.zeros(1 + field_count),
        )

    def advance_time(self, step_count: int, reward_scale: float, regressor_scales: Array) -> None:
        """Apply the Kalman prediction step. `reward_scale` is that of the recent rewards."""
        state, covariance = self.state, self.covariance
        state[:, LEVEL] += step_count * state[:, TREND]
        covariance[:, LEVEL] += step_count * covariance[:, TREND]
        covariance[:, :, LEVEL] += step_count * covariance[:, :, TREND]

        self.step_count += step_count
        self._rescale_priors(reward_scale, regressor_scales)
        variances = np.einsum("hii->hi", covariance)
        variances[:, LEVEL] += step_count * _RANDOM_WALK_RATIOS * self.noise_variance[:, BASELINE]
        variances[:, TREND] += step_count * reward_scale**2 / _TREND_TIMESCALES**3
        drift_steps = min(self.step_count + DRIFT_STEP_OFFSET, MAX_DRIFT_STEPS)
        drift_variance = step_count * _EFFECT_DRIFT_RATES * reward_scale**2 / drift_steps
        variances[:, IMMEDIATE_EFFECT] += drift_variance
        self.unobserved_variance += drift_variance
        self._switch_hypotheses()

    def _rescale_priors(self, reward_scale: float, regressor_scales: Array) -> None:
        """Rescale the priors, since early rewards or field changes may be far below later ones."""
        covariance = self.covariance
        variances = np.einsum("hii->hi", covariance)
        if reward_scale > MAX_SCALE_RATIO * self.reward_scale:
            extra_variance = reward_scale**2 - self.reward_scale**2
            covariance[:, :COEFFICIENTS, :COEFFICIENTS] += extra_variance * _PRIOR_COVARIANCES
            variances[:, COEFFICIENTS:] += extra_variance * self.prior_stds**2
        low, high = self.reward_scale / MAX_SCALE_RATIO, self.reward_scale * MAX_SCALE_RATIO
        if not low <= reward_scale <= high:
            self.reward_scale = reward_scale
        max_prior_std = FIELD_CHANGE_PRIOR_STD * MAX_SCALE_RATIO**2
        for regressor, scale in enumerate(regressor_scales.tolist()):
            if scale and not 0 < self.prior_stds[regressor] * scale < max_prior_std:
                index = COEFFICIENTS + regressor
                self.prior_stds[regressor] = FIELD_CHANGE_PRIOR_STD / scale
                self.state[:, index] = covariance[:, index] = covariance[:, :, index] = 0
                variances[:, index] = (self.reward_scale * self.prior_stds[regressor]) ** 2

    def _switch_hypotheses(self) -> None:
        """Restart each filter from its paired filter, where a switch now is more probable."""
        switch_log_weights = self.log_weights[_PAIRED_INDICES] + math.log(BLOCK_SWITCH_PROBABILITY)
        indices = np.flatnonzero(self.log_weights < switch_log_weights)
        self.log_weights[indices] = switch_log_weights[indices]
        noise_arrays = self.noise_variance, self.outlier_error, self.pre_outlier_variance
        for array in (self.state, self.covariance, self.unobserved_variance, *noise_arrays):
            array[indices] = array[_PAIRED_INDICES[indices]]

    def replace_covariates(self, field_count: int, term_count: int) -> None:
        """Reset the covariates' coefficients, and widen the level, whose meaning they change."""
        start = COEFFICIENTS + 1 + field_count
        padding = (0, term_count)
        self.state = np.pad(self.state[:, :start], ((0, 0), padding))
        self.covariance = np.pad(self.covariance[:, :start, :start], ((0, 0), padding, padding))
        term_stds = np.full(term_count, COVARIATE_PRIOR_STD)
        self.prior_stds = np.append(self.prior_stds[: 1 + field_count], term_stds)
        variances = np.einsum("hii->hi", self.covariance)
        variances[:, start:] = (COVARIATE_PRIOR_STD * self.reward_scale) ** 2
        variances[:, LEVEL] += self.reward_scale**2
        self.covariance[:, TOTAL_GAIN, LEVEL:] = self.covariance[:, LEVEL:, TOTAL_GAIN] = 0
        self.block_counts = [min(count, 1) for count in self.block_counts]

    def observe_block(
        self, arm: int, step_count: float, reward: float, regressors: Array, sample_variance: float
    ) -> float:
        """Apply the Kalman update for one arm's steps in a block.

        `reward` and `regressors` are sums over the steps, and `sample_variance` is the variance of
        the steps' rewards. Return the shortfall from the predicted reward, weighted over the
        filters in which it exceeds `JUMP_Z_SCORE` standard errors.
        """
        state, covariance, noise = self.state, self.covariance, self.noise_variance[:, arm]
        design = np.concatenate([[0, step_count, 0, step_count * arm], regressors])
        if not self.block_counts[arm]:
            noise[:] = np.maximum(sample_variance, self.noise_variance[:, BASELINE] * arm)
        self.block_counts[arm] += 1
        if arm == BASELINE:
            window = min(self.block_counts[arm], NOISE_WINDOW_BLOCKS)
            self.within_block_variance += (sample_variance - self.within_block_variance) / window
        min_noise = self._compute_min_noise(arm, sample_variance)
        np.maximum(noise, min_noise, out=noise)

        error = reward - state @ design
        cross_covariance = covariance @ design
        model_variance = np.maximum(cross_covariance @ design, 0)
        variance = model_variance + step_count * noise
        shock = float(self.weights @ np.where(error < -JUMP_Z_SCORE * np.sqrt(variance), -error, 0))
        window = min(self.block_counts[arm] + 2, NOISE_WINDOW_BLOCKS)
        self.log_weights += _compute_log_likelihood(error, variance, window)
        relative_log_weights = self.log_weights - self.log_weights.max()
        self.log_weights = np.maximum(relative_log_weights, -MAX_LOG_WEIGHT_GAP)
        if self._handle_jump(arm, step_count, error, model_variance):
            np.maximum(noise, min_noise, out=noise)
            cross_covariance = covariance @ design
            model_variance = np.maximum(cross_covariance @ design, 0)
            variance = model_variance + step_count * noise
        noise *= 1 + step_count * noise / variance * (error**2 / variance - 1) / window
        kalman_gain = cross_covariance / (model_variance + step_count * noise)[:, None]
        state += kalman_gain * error[:, None]
        covariance -= kalman_gain[:, :, None] * cross_covariance[:, None, :]
        covariance[:] = (covariance + covariance.transpose(0, 2, 1)) / 2  # rounding breaks symmetry
        if arm == LEARNER:
            self._accumulate_gain(step_count, reward, design)
            remaining_error = step_count * noise / (model_variance + step_count * noise)
            decay = math.exp(-step_count / EFFECT_OBSERVATION_STEPS)
            self.unobserved_variance *= remaining_error**2 * decay
        return shock

    def _compute_min_noise(self, arm: int, sample_variance: float) -> float:
        """Return a floor on the noise. With the learner's few blocks, use `sample_variance`."""
        unexplained = (
            min(self.baseline_noise_std**2 / self.within_block_variance, 1.0)
            if self.within_block_variance
            else 1.0
        )
        floor = MIN_LEARNER_NOISE_RATIO * unexplained * sample_variance if arm == LEARNER else 0.0
        return max((MIN_RELATIVE_NOISE_STD * self.reward_scale) ** 2, floor, 1e-200)

    def _handle_jump(
        self, arm: int, step_count: float, error: Array, model_variance: Array
    ) -> bool:
        """Widen the covariance and return True if a second outlier block confirms a jump."""
        noise = np.where(self.outlier_error, self.pre_outlier_variance, self.noise_variance)
        is_outlier = error**2 > JUMP_Z_SCORE**2 * (model_variance + step_count * noise[:, arm])
        jump = error / step_count * is_outlier
        is_similar = self.outlier_error * jump[:, None] > self.outlier_error**2 / MAX_SCALE_RATIO
        is_confirmed = is_similar.any(axis=1)
        self.outlier_error[:, arm] = jump
        self.pre_outlier_variance[:] = noise
        if not is_confirmed.any():
            return False
        self.outlier_error[is_confirmed] = 0
        self.noise_variance[is_confirmed] = noise[is_confirmed]
        # A sudden fall may be attributed to the learner, but a rise is attributed to the level.
        is_drifting = EFFECT_DRIFT_RATES[-1] == _EFFECT_DRIFT_RATES
        is_effect_jump = (arm == LEARNER) & ~is_similar[:, BASELINE] & (jump < 0) & is_drifting
        effect_jump = jump * np.where(is_effect_jump, 1, EFFECT_JUMP_RATIO)
        self.covariance[:, IMMEDIATE_EFFECT, IMMEDIATE_EFFECT] += is_confirmed * effect_jump**2
        self.covariance[:, LEVEL, LEVEL] += (is_confirmed & ~is_effect_jump) * jump**2
        return True

    def _accumulate_gain(self, step_count: float, reward: float, design: Array) -> None:
        """Add the steps' effects, including future lagged ones, and the residual to TOTAL_GAIN."""
        state, covariance = self.state, self.covariance
        loadings = -design
        loadings[EFFECTS] += step_count
        state[:, TOTAL_GAIN] += reward + state @ loadings
        covariance[:, TOTAL_GAIN] += covariance @ loadings
        covariance[:, :, TOTAL_GAIN] += covariance @ loadings
        # The residual may be noise that the baseline would have had too.
        covariance[:, TOTAL_GAIN, TOTAL_GAIN] += step_count * self.noise_variance[:, BASELINE]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.state).all() and np.isfinite(self.log_weights).all())

    @property
    def weights(self) -> Array:
        weights = np.exp(self.log_weights)
        return np.asarray(weights / weights.sum())

    def _compute_posterior(
        self, entries: slice, excluded_variance: Array | float = 0.0
    ) -> GaussianMixture:
        """Return the posterior of the sum of the state's `entries`."""
        variances = self.covariance[:, entries, entries].sum(axis=(1, 2)) - excluded_variance
        stds = np.sqrt(np.maximum(variances, 1e-200))
        return GaussianMixture(self.weights, self.state[:, entries].sum(axis=1), stds)

    @property
    def total_gain(self) -> GaussianMixture:
        return self._compute_posterior(slice(TOTAL_GAIN, TOTAL_GAIN + 1))

    @property
    def effect(self) -> GaussianMixture:
        """The immediate and lagged effect of one more step by the learner."""
        return self._compute_posterior(EFFECTS)

    @property
    def last_observed_effect(self) -> GaussianMixture:
        """`effect`, without the variance from drift since the learner last acted."""
        return self._compute_posterior(EFFECTS, self.unobserved_variance)

    @property
    def long_lag_effect(self) -> GaussianMixture:
        """`effect`, conditional on the longest lag model."""
        has_long_lags = LAG_MODELS[-1].prior_probability == _PRIOR_PROBABILITIES
        weights = np.exp(self.log_weights) * has_long_lags
        return self.effect._replace(weights=weights / weights.sum())

    @property
    def delayed_effect(self) -> float:
        """The expected part of `effect` that arrives after the first lag stage."""
        return float(self.weights @ self.state[:, LAGGED_EFFECTS + 1 : COEFFICIENTS].sum(axis=1))

    def compute_stored_value(self, field_changes: Array) -> float:
        """Return the future reward that `field_changes` have stored in the state."""
        coefficients = self.state[:, COEFFICIENTS + 1 :][:, : len(field_changes)]
        return float(-self.weights @ coefficients @ field_changes)

    @property
    def baseline_noise_std(self) -> float:
        """The residual standard deviation of one step's reward under the baseline."""
        return math.sqrt(self.weights @ self.noise_variance[:, BASELINE])
