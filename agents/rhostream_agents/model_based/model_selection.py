"""Choosing between the tabular and the regression model, and the planner for the latter."""

import math

import numpy as np

from rhostream_agents.model_based.config import ApproximatePlanningConfig, ModelSelectionConfig
from rhostream_agents.model_based.models.base import FactoredModel
from rhostream_agents.model_based.models.regression import RegressionModel
from rhostream_agents.model_based.planning.grid import GridPlanner
from rhostream_agents.model_based.planning.lspi import LspiPlanner
from rhostream_agents.problem import MAX_SMALL_TABLE_CELLS
from rhostream_agents.transitions import Array


def select_planner(
    model: FactoredModel, config: ApproximatePlanningConfig, step_count: int, horizon: float | None
) -> GridPlanner | LspiPlanner:
    planner = GridPlanner(config, step_count, horizon)
    return planner if planner.can_solve(model) else LspiPlanner(config, step_count, horizon)


def is_table_better(model: RegressionModel, config: ModelSelectionConfig) -> bool:
    """Return whether counts predict better than `model`, judging by the repeated pairs."""
    problem, data = model.problem, model.transitions
    encode = problem.features.encode
    state = encode(data.state)[:, 0]
    if not problem.is_discrete:
        levels = np.unique(data.state[-config.level_window_rows :], axis=0)
        is_sparse = len(np.unique(state)) > len(data) / config.min_visits_per_bin
        if is_sparse or len(levels) > len(np.unique(encode(levels))):
            return False  # the bins lose information, or may yet
        if math.prod(problem.shape) <= MAX_SMALL_TABLE_CELLS and not problem.formulas.reward:
            return True
    # A single field may be only an index of states, so there a regression must prove itself.
    may_be_index = len(problem.fields) == 1 and not problem.formulas.reward
    _, pair, visits = np.unique(
        state * problem.actions + data.action, return_inverse=True, return_counts=True
    )
    if (is_repeated := visits[pair] > 1).sum() < config.min_repeated_rows:
        return may_be_index
    edges = np.unique(pair * problem.features.row_count + encode(data.next_state)[:, 0])
    is_deterministic = (len(edges) - len(visits)) / (
        visits > 1
    ).sum() < config.max_stochastic_fraction
    if is_deterministic and math.prod(problem.shape) <= config.max_deterministic_pairs:
        return True
    if may_be_index and len(model.terms) > config.max_index_terms:
        return True
    max_misfit = config.max_misfit / (config.index_misfit_divisor if may_be_index else 1)
    return any(
        _estimate_lack_of_fit(residuals[is_repeated], pair[is_repeated]) > max_misfit * variance
        for residuals, variance in model.iter_residuals()
    )


def _estimate_lack_of_fit(residuals: Array, pair: Array) -> float:
    """Return the squared residual that a pair's other visits predict, less two standard errors."""
    visits = np.bincount(pair)[pair]
    products = residuals * (np.bincount(pair, residuals)[pair] - residuals) / (visits - 1)
    by_pair = np.bincount(pair, products - products.mean())
    return float(products.mean() - 2 * np.linalg.norm(by_pair) / len(residuals))
