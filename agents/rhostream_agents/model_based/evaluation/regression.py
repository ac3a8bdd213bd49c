"""Checking a linear plan against real transitions: its gain, and drift in its TD errors."""

import numpy as np

from rhostream_agents.model_based.config import EvaluationConfig, ModelBasedConfig
from rhostream_agents.model_based.evaluation.gain import PolicyEvaluation, estimate_gain
from rhostream_agents.model_based.evaluation.td_analysis import BellmanEquation, TdAnalysis
from rhostream_agents.model_based.evaluation.validation import (
    TOO_LITTLE_DATA,
    estimate_headroom,
    validate_model,
)
from rhostream_agents.model_based.models.decision_tree import encode_classes, fit_tree
from rhostream_agents.model_based.models.regression import fit_regression_model
from rhostream_agents.model_based.planning.approximate import LinearPlan, ResidualStatistics
from rhostream_agents.model_based.replay_buffer import IndexedRows
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array, Transitions
from rhostream_agents.uncertainty import MIN_VISITS

TREND_CAVEAT = "{} is still drifting, so this holds only for the conditions so far"


class LinearEvaluator:
    def __init__(self, problem: Problem, plan: LinearPlan, config: ModelBasedConfig) -> None:
        self._problem = problem
        self._plan = plan
        self._config = config

    def _analyze_rows(self, rows: Transitions) -> TdAnalysis:
        plan = self._plan
        equation = BellmanEquation(plan, plan.rho, plan.discount, plan.terminal_value)
        return TdAnalysis(self._problem, rows, equation, self._config.evaluation)

    def evaluate_plan(self, sample: IndexedRows, is_episodic: bool) -> PolicyEvaluation:
        problem, plan, config = self._problem, self._plan, self._config.evaluation
        rows = sample.rows[sample.indices >= plan.change_step]
        td = self._analyze_rows(rows)
        failures = [TOO_LITTLE_DATA]
        if len(rows) >= config.min_rows:
            late = self._analyze_rows(rows[-config.max_validation_rows :])
            errors = self._compute_held_out_errors(late)
            failures = validate_model(late, errors, lambda: _group_by_action(late.rows))
        trending = (
            problem.fields[n].name
            for n in plan.exogenous_fields
            if _has_trend(rows.state[:, n], config)
        )
        trend_caveat = next(map(TREND_CAVEAT.format, trending), None)
        gain = estimate_gain(td, is_episodic, next(iter(failures), None), trend_caveat)
        cells = problem.features.encode(sample.rows.state)[:, 0]  # coverage is only displayed
        _, visits = np.unique(cells * problem.actions + sample.rows.action, return_counts=True)
        noise = float(td.td_error.std())
        return PolicyEvaluation(
            in_sample_rho=None if is_episodic else plan.rho,
            is_converged=False,
            is_split=False,
            coverage=float((visits >= MIN_VISITS).sum() / len(np.unique(cells)) / problem.actions),
            td_error=noise,
            headroom=estimate_headroom(td, is_episodic, failures),
            **gain._asdict(),
        ).with_gain(gain, noise, config)

    def _compute_held_out_errors(self, td: TdAnalysis) -> Array:
        """Fit a second model without one fold, and return its errors in that fold's TD targets."""
        problem, plan, rows = self._problem, self._plan, td.rows
        is_held_out = td.folds == td.config.fold_count - 1
        model = fit_regression_model(problem, rows[~is_held_out], False, self._config.regression)
        errors = np.full(len(rows), np.nan)
        for action in np.unique(rows.action[is_held_out]).tolist():
            indices = np.flatnonzero(is_held_out & (rows.action == action))
            outcomes = model.predict_outcomes(rows.state[indices], action)
            values = plan.compute_values(problem, outcomes.next_state).values
            values = np.where(model.predict_masks(outcomes.next_state), values, np.nan)
            values = (
                np.nan_to_num(np.fmax.reduce(values, axis=2)).mean(axis=0) - plan.terminal_value
            )
            values = np.bincount(outcomes.query_index, outcomes.continuation_probability * values)
            expected = outcomes.reward - plan.rho * outcomes.duration
            errors[indices] = td.target[indices] - (
                expected + plan.discount * (values + plan.terminal_value)
            )
        return errors

    def calibrate_drift(self, rows: Transitions) -> ResidualStatistics:
        """Return the largest variances over several windows, so that a new plan shows no drift."""
        windows = self._config.residual_drift.calibration_rows
        block_steps = self._config.evaluation.block_steps
        errors = self._analyze_rows(rows[-windows[-1] :]).td_error
        mean = float(errors[-windows[0] :].mean())
        variances = []
        for centered in (errors[-count:] - mean for count in windows):
            sums = np.add.reduceat(centered, np.arange(0, len(centered), block_steps))
            variances.append([(centered**2).mean(), (sums**2).mean() / block_steps**2])
        return ResidualStatistics(mean, *np.max(variances, axis=0).tolist())

    def has_drifted(self, rows: Transitions) -> bool:
        """Return whether the mean or the size of the TD errors of `rows` calls for a new fit."""
        reference, config = self._plan.residual_statistics, self._config.residual_drift
        errors = self._analyze_rows(rows).td_error - reference.mean
        fraction = max(
            self._config.evaluation.block_steps / len(rows), config.min_variance_fraction
        )
        return bool(
            errors.mean() ** 2 > config.z**2 * (reference.block_mean_variance * fraction)
            or np.quantile(errors**2, config.quantile) > config.z**2 * reference.variance
        )


def _group_by_action(rows: Transitions) -> Array:
    """Return groups of states, within which the actions taken do not depend on the state."""
    columns = list(rows.state.T)
    return fit_tree(dict(enumerate(columns)), encode_classes(rows.action)).find_leaves(columns)


def _has_trend(values: Array, config: EvaluationConfig) -> bool:
    """Return whether a field moves too slowly for `values` to show its whole distribution."""
    season_count, part_count = config.season_count, config.parts_per_season
    if len(values) < season_count * part_count:
        return False
    means = [part.mean() for part in np.array_split(values, season_count * part_count)]
    table = np.reshape(means, (season_count, part_count))
    between, within = table.mean(axis=1).var(ddof=1), table.var(axis=1, ddof=1).mean()
    limit = config.max_seasonal_variance
    if (
        between > config.seasonal_f_ratio * within / part_count
        and between > limit / 10 * values.var()
    ):
        return True
    return bool(between > (limit + 4 * season_count / len(values)) * values.var())
