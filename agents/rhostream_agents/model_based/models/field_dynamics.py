"""The dynamics of one state field: a spline for its mean, and the residuals of that spline."""

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.model_based.config import FieldDynamicsConfig
from rhostream_agents.model_based.models.base import FieldSummary
from rhostream_agents.model_based.models.decision_tree import encode_classes
from rhostream_agents.model_based.models.mars import fit_spline
from rhostream_agents.model_based.models.splines import CandidateFactors, Spline
from rhostream_agents.transitions import Array, Transitions

MAX_RESIDUAL_CLASS = 3  # in units of the resolution, to either side


class ClippedSpline(NamedTuple):
    """A spline whose predictions stay near the range of its targets."""

    spline: Spline
    low: float
    high: float

    @classmethod
    def from_target(
        cls,
        candidates: CandidateFactors,
        target: Array,
        is_used: Array | None = None,
        excluded: Set[int] = frozenset(),
    ) -> ClippedSpline:
        is_used = np.ones(len(target), bool) if is_used is None else is_used
        spline = fit_spline(candidates, target, is_used, excluded)
        return cls(spline, float(target[is_used].min()), float(target[is_used].max()))

    def predict_values(self, columns: list[Array], margin_fraction: float = 0.0) -> Array:
        margin = margin_fraction * (self.high - self.low)
        return self.spline.predict_values(columns).clip(self.low - margin, self.high + margin)


def find_inliers(errors: Array, min_threshold: float, config: FieldDynamicsConfig) -> Array:
    threshold = config.outlier_factor * np.quantile(abs(errors), config.outlier_quantile)
    return np.asarray(abs(errors) <= max(threshold, min_threshold))


class FieldDynamics:
    """`residuals` has a row for each transition. For labels, which have no mean, it is the next."""

    def __init__(
        self,
        field: Field,
        index: int,
        transitions: Transitions,
        candidates: CandidateFactors,
        excluded: Set[int],
        config: FieldDynamicsConfig,
    ) -> None:
        before, after = transitions.state[:, index], transitions.next_state[:, index]
        self.field = field
        self._index = index
        self._config = config
        self._values = field.wrap_values(np.append(before, after))
        self._period = field.high if field.kind == FieldKind.PERIODIC else 0.0
        self.limits = _find_limits(field, before, after, config.min_limit_arrivals)
        self.mean: ClippedSpline | None = None
        self.is_inlier = np.ones(len(before), bool)
        self.residuals = after
        self.resolution = 1.0  # residuals are told apart in steps of this size
        self._is_persistent = False
        if field.kind == FieldKind.LABELS:
            return
        half = self._period / 2
        change = (after - before + half) % self._period - half if half else after - before
        self._is_persistent = bool(half or change.var() < after.var())
        target = change if self._is_persistent else after
        min_outlier = np.inf if field.is_integer else 1e-9 * target.std()
        spline = self._fit_robustly(candidates, target, min_outlier, excluded)
        # A thermostat holds a room within one step's move. Uncontrolled, it would still drift away.
        may_persist = not (self._is_persistent or field.is_integer)
        if may_persist and self._compute_slope(spline, candidates) > config.min_persistent_slope:
            self._is_persistent = True
            target = change
            self._fit_robustly(candidates, target, min_outlier, excluded)
        self._noise = self.residuals[self.is_inlier].std()
        self.target_std = target[self.is_inlier].std()
        min_resolution = 1.0 if field.is_integer else 1e-9 * abs(after).max() or 1.0
        self.resolution = max(self._noise, config.min_resolution * self.target_std, min_resolution)

    def _fit_robustly(
        self, candidates: CandidateFactors, target: Array, min_outlier: float, excluded: Set[int]
    ) -> Spline:
        """Fit the mean, and refit it without rare jumps larger than `min_outlier`."""
        config = self._config
        self.is_inlier = np.ones(len(target), bool)
        for _ in range(config.max_robust_fits):
            was_inlier = self.is_inlier
            self.mean = mean = ClippedSpline.from_target(candidates, target, was_inlier, excluded)
            self.residuals = target - mean.predict_values(
                candidates.columns, config.extrapolation_margin
            )
            self.is_inlier = find_inliers(self.residuals, min_outlier, config)
            if (was_inlier & ~self.is_inlier).sum() <= (~self.is_inlier).sum() / 2:
                break
        return mean.spline

    def _compute_slope(self, spline: Spline, candidates: CandidateFactors) -> float:
        """Return the mean derivative of `spline` along this field."""
        columns, n = candidates.columns, self._index
        if n not in spline.inputs:
            return 0.0
        step = columns[n].std() / 2
        below, above = ([*columns[:n], columns[n] + x, *columns[n + 1 :]] for x in (-step, step))
        return float(
            (spline.predict_values(above) - spline.predict_values(below)).mean() / (2 * step)
        )

    def predict_mean(self, states: Array, columns: list[Array]) -> Array:
        if self.mean is None:
            return np.zeros(len(states))
        target = self.mean.predict_values(columns, self._config.extrapolation_margin)
        return np.asarray(target + states[:, self._index] * self._is_persistent)

    def classify_residuals(self) -> Array:
        if self.mean is None:
            return encode_classes(self.residuals)
        steps = np.round(self.residuals[:, None] / self.resolution) + MAX_RESIDUAL_CLASS
        return np.asarray(steps.clip(0, 2 * MAX_RESIDUAL_CLASS))

    @property
    def inputs(self) -> set[int]:
        return self.mean.spline.inputs if self.mean else set()

    def is_more_accurate_than(self, other: FieldDynamics) -> bool:
        """Test the squared errors. Autocorrelated ones show a hidden cause, and need more proof."""
        config = self._config
        errors, other_errors = (
            x.residuals * (self.is_inlier | other.is_inlier) for x in (self, other)
        )
        blocks = np.arange(0, len(errors), config.block_rows)
        gains = np.add.reduceat(other_errors**2 - errors**2, blocks)
        if gains.sum() <= config.min_error_reduction * self.target_std**2 * len(errors):
            return False
        reduction = gains.sum() / (other_errors**2).sum()
        noise = np.linalg.norm(gains - gains.mean())
        correlation = (errors[1:] @ errors[:-1] / (other_errors**2).sum()) ** 2
        if reduction > config.small_reduction + correlation / 2:
            return bool(
                reduction > config.large_reduction or gains.sum() > config.reduction_z * noise
            )
        is_white = correlation < config.max_squared_autocorrelation
        return bool(is_white and gains.sum() > config.small_reduction_z * noise)

    def is_driven_by(self, action_input: int, columns: list[Array]) -> bool:
        """Return whether permuting the actions changes the prediction by much of a typical move.

        Under a fixed rule the state determines the action, so a fit without it can be as accurate.
        """
        if self.mean is None or action_input not in self.inputs:
            return False
        permuted = [
            np.roll(x, len(x) // 3) if n == action_input else x for n, x in enumerate(columns)
        ]
        effect = self.mean.predict_values(columns) - self.mean.predict_values(permuted)
        return bool(effect.std() > self._config.min_action_effect * self.target_std)

    def build_summary(self, is_controlled: bool) -> FieldSummary:
        step = max(abs(self.mean.low), abs(self.mean.high)) if self.mean else 0.0
        is_clock = bool(self._period and self._noise < self._config.max_clock_noise * step)
        return FieldSummary(
            column=self._index,
            values=self._values,
            limits=self.limits,
            period=self._period,
            is_categorical=self.mean is None,
            is_integer=self.field.is_integer,
            is_controlled=is_controlled,
            is_persistent=self._is_persistent,
            is_clock=is_clock,
            is_exact=is_clock or bool(self.field.is_integer and self.residuals.std() < 1e-6),
        )


def _find_limits(field: Field, before: Array, after: Array, min_count: int) -> tuple[float, float]:
    """Return the declared limits, or the extremes at which the values saturate."""
    if field.is_bounded:
        return field.low, field.high
    levels, counts = np.unique(np.append(before[0], after), return_counts=True)
    if field.kind == FieldKind.PERIODIC or len(levels) < 2:
        return -np.inf, np.inf

    def is_limit(end: int, inner: int) -> bool:
        if levels[end] == 0 and counts[end] >= min_count:
            return True
        arrival_count = ((after == levels[end]) & (before != levels[end])).sum()
        repeats = (
            counts[inner] > 1 or field.is_integer
        )  # then it takes more arrivals to show a limit
        return bool(arrival_count >= min_count * (1 + 2 * repeats) and counts[end] > counts[inner])

    return levels[0] if is_limit(0, 1) else -np.inf, levels[-1] if is_limit(-1, -2) else np.inf
