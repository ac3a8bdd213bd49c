"""The parts of the regression: splines, trees, grids, and the replay buffer."""

import numpy as np
import pytest

from rhostream_agents.features.basis_functions import Axis, Grid
from rhostream_agents.model_based.config import SplineConfig
from rhostream_agents.model_based.models.decision_tree import fit_tree
from rhostream_agents.model_based.models.mars import fit_spline
from rhostream_agents.model_based.models.splines import (
    NUMERIC_SHAPES,
    CandidateFactors,
    Input,
    Shape,
)
from rhostream_agents.model_based.planning.interpolation import interpolate_states
from rhostream_agents.model_based.replay_buffer import ReplayBuffer
from rhostream_agents.transitions import Transitions


def fit_columns(columns, target):
    candidates = CandidateFactors(
        [Input(column, NUMERIC_SHAPES) for column in columns], SplineConfig()
    )
    return fit_spline(candidates, target, np.ones(len(target), bool), set())


def test_the_sums_by_bin_give_each_factors_true_products():
    rng = np.random.default_rng(0)
    columns = [rng.normal(size=500), rng.integers(5, size=500) + 0.0]
    other = rng.normal(size=500)
    candidates = CandidateFactors(
        [Input(columns[0], NUMERIC_SHAPES), Input(columns[1], (*NUMERIC_SHAPES, Shape.EQUALS))],
        SplineConfig(),
    )
    design = np.array(
        [factor.compute_values(columns[factor.input]) for factor in candidates.factors], float
    )
    np.testing.assert_allclose(candidates.multiply_factors(other), design @ other, atol=1e-8)
    np.testing.assert_allclose(candidates.multiply_squares(other), design**2 @ other, atol=1e-8)


def test_a_spline_finds_a_hinge_and_a_product_and_omits_other_inputs():
    rng = np.random.default_rng(0)
    columns, test_columns = (list(rng.integers(10, size=(4, 2000)) + 0.0) for _ in range(2))

    def compute_mean(x):
        return 3 * np.maximum(x[0] - 4, 0) + 2 * x[1] * (x[2] > 6)

    spline = fit_columns(columns, compute_mean(columns) + rng.normal(size=2000))
    assert spline.inputs == {0, 1, 2}
    assert (spline.predict_values(test_columns) - compute_mean(test_columns)).std() < 0.1


def test_autocorrelated_noise_is_not_fitted_as_an_effect():
    false_positive_count = 0
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(4, 2020))
        target, *columns = (np.convolve(row, np.ones(21), "valid") for row in noise)
        false_positive_count += bool(fit_columns(columns, target).inputs)
    assert (
        false_positive_count <= 4
    )  # a test that took the rows to be independent finds one nearly design time


def test_a_tree_splits_where_a_variance_changes_and_nowhere_else():
    rng = np.random.default_rng(0)
    x, other = rng.random((2, 3000))
    classes = (rng.normal(size=3000) * np.where(x > 0.7, 2, 0.5)).round().clip(-3, 3) + 3
    tree = fit_tree({0: other, 1: x}, classes[:, None], 10)
    assert (tree.inputs, tree.threshold[0]) == ({1}, pytest.approx(0.7, abs=0.02))


def test_a_grid_interpolates_equally_for_one_state_and_for_many():
    rng = np.random.default_rng(0)
    axes = [Axis(2, np.array([0, 1, 4.0]), 0), Axis(0, np.array([1, 7, 20.0]), 24)]
    grid = Grid([*axes, Axis(1, np.array([-1, 2.0]), 0)])
    table = rng.normal(size=(grid.node_count, 2))
    states = rng.uniform(-30, 30, (300, 3))
    states[:100] = states[:100] / 10
    states[100:150] = states[100:150].round()
    expected = [grid.compute_scores(table, tuple(state)) for state in states.tolist()]
    np.testing.assert_allclose(interpolate_states(grid, states) @ table, expected, atol=1e-8)
    inside = rng.uniform((1, -1, 0), (20, 2, 4), (50, 3))
    np.testing.assert_allclose(
        interpolate_states(grid, inside) @ grid.build_nodes(np.zeros(3)), inside
    )


def test_the_replay_buffer_is_bounded_spans_the_past_and_ignores_batches():
    count = 200_000
    samples = []
    indices = np.arange(count, dtype=float)
    rows = Transitions.from_columns(
        state=indices[:, None], action=0 * indices, reward=indices, next_state=indices[:, None]
    )
    for size in (count, 777):
        buffer = ReplayBuffer.create_empty(2048, keeps_older=True)
        for start in range(0, count, size):
            batch = rows[start : start + size]
            buffer.pin_rows(start + np.flatnonzero(batch.reward == 1234))
            buffer.add_rows(batch)
        samples.append(buffer.get_all())
    assert (
        samples[0].indices.tolist()
        == samples[1].indices.tolist()
        == samples[1].rows.reward.tolist()
    )
    assert len(samples[0].indices) < 2.2 * 2048
    assert set(samples[0].indices // 20_000) == set(range(10))
    assert 1234 in samples[0].indices
    assert samples[0].indices[-2048] == count - 2048
