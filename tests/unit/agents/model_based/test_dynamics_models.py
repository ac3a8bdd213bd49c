"""Each dynamics model predicts a known system, and can be rolled forward after its fit."""

import dataclasses

import numpy as np
import pytest

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.learner import PlanType
from rhostream_agents.model_based.learner import ModelBased, ModelSettings
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import TERMINATED, Transitions

CHAIN = Problem((Field("position", FieldKind.INTEGER, 10, 13, 4),), actions=3)
TANK = Problem((Field("level", FieldKind.READING, 0, 10, 2),), actions=2)


def train_learner(problem, transitions):
    learner = ModelBased(problem, ModelSettings())
    assert learner.get_model(PlanType.BEHAVIOR) is None
    learner.learn(transitions)
    learner.adopt_plan(PlanType.BEHAVIOR, learner.create_job(PlanType.BEHAVIOR)())
    return learner


def create_chain_steps(advance_count=3):
    """Action 0 stays. Action 1 advances in `advance_count` of 4 tries, and terminates after 13."""
    position = np.repeat([10.0, 11, 12, 13], 8)
    action = np.tile([0, 0, 0, 0, 1, 1, 1, 1], 4)
    next_position = position + action * (np.arange(32) % 4 < advance_count)
    return Transitions.from_columns(
        state=position[:, None],
        action=action,
        reward=position + action,
        next_state=next_position.clip(max=13)[:, None],
        duration=1 + action,
        flags=TERMINATED * (next_position > 13),
    )


@pytest.fixture(scope="module")
def tank_model():
    """level' = 0.8 level + action + N(0, 0.1), with a termination above 7."""
    rng = np.random.default_rng(0)
    level = rng.uniform(0, 10, 2000)
    action = rng.integers(2, size=2000)
    next_level = 0.8 * level + action + rng.normal(0, 0.1, 2000)
    transitions = Transitions.from_columns(
        state=level[:, None],
        action=action,
        reward=2 * level - action,
        next_state=next_level[:, None],
        duration=1 + action,
        flags=TERMINATED * (next_level > 7),
    )
    return train_learner(TANK, transitions).get_model(PlanType.BEHAVIOR)


def roll_forward(model, state, actions):
    """Return the states and probabilities after `actions`, on the paths that do not terminate."""
    states = np.array([state])
    probabilities = np.ones(1)
    for action in actions:
        outcomes = model.predict_outcomes(states, action)
        probabilities = probabilities[outcomes.query_index] * outcomes.continuation_probability
        states = outcomes.next_state
    return states[:, 0], probabilities


def test_the_tabular_model_predicts_the_observed_frequencies():
    model = train_learner(CHAIN, create_chain_steps()).get_model(PlanType.BEHAVIOR)
    outcomes = model.predict_outcomes(np.array([[11.0], [12], [10], [13]]), np.array([1, 2, 0, 1]))
    np.testing.assert_allclose(outcomes.reward, [12, np.nan, 10, 14])
    np.testing.assert_allclose(outcomes.duration, [2, np.nan, 1, 2])
    assert outcomes.query_index.tolist() == [0, 0, 2, 3, 3]
    assert outcomes.next_state[:4, 0].tolist() == [11, 12, 10, 13]
    assert outcomes.probability.tolist() == [0.25, 0.75, 1, 0.25, 0.75]
    assert outcomes.termination_probability.tolist() == [0, 0, 0, 0, 1]


def test_the_tabular_model_rolls_forward_to_the_binomial_distribution():
    model = train_learner(CHAIN, create_chain_steps()).get_model(PlanType.BEHAVIOR)
    positions, probabilities = roll_forward(model, [10.0], [1, 1, 0, 1, 1])
    distribution = np.bincount(positions.astype(int) - 10, probabilities)
    np.testing.assert_allclose(distribution, np.array([1, 12, 54, 108]) / 256)


def test_later_learning_does_not_change_a_model():
    learner = train_learner(CHAIN, create_chain_steps())
    model = learner.get_model(PlanType.BEHAVIOR)
    for _ in range(20):  # past the end of a block
        learner.learn(create_chain_steps(advance_count=0))
    assert model.predict_outcomes(np.array([[10.0]]), 1).probability.tolist() == [0.25, 0.75]


def test_the_regression_model_predicts_rewards_durations_and_termination(tank_model):
    outcomes = tank_model.predict_outcomes(np.array([[2.0], [4], [9.5]]), np.array([0, 1, 1]))
    np.testing.assert_allclose(outcomes.reward, [4, 7, 18], atol=1e-6)
    np.testing.assert_allclose(outcomes.duration, [1, 2, 2], atol=1e-6)
    np.testing.assert_allclose(np.bincount(outcomes.query_index, outcomes.probability), 1)
    survival = np.bincount(outcomes.query_index, outcomes.continuation_probability)
    np.testing.assert_allclose(survival, [1, 1, 0])
    with pytest.raises(dataclasses.FrozenInstanceError):
        tank_model.resolution = 1.0


def test_the_regression_model_rolls_forward_to_the_true_mean_and_variance(tank_model):
    levels, probabilities = roll_forward(tank_model, [5.0], [0, 1, 0, 1])
    mean = probabilities @ levels
    assert mean == pytest.approx(5 * 0.8**4 + 0.8**2 + 1, abs=0.02)
    expected_std = 0.1 * np.sqrt(sum(0.64**step for step in range(4)))
    assert np.sqrt(probabilities @ (levels - mean) ** 2) == pytest.approx(expected_std, rel=0.1)
