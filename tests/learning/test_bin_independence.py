"""The bins of continuous readings are for display, and decide nothing for the default learner."""

import tracemalloc
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.learner import PlanType
from rhostream_agents.model_based.config import ModelBasedConfig, ReplayBufferConfig
from rhostream_agents.model_based.learner import ModelBased, ModelSettings
from rhostream_agents.model_based.state import ModelState
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Transitions


def create_walk(row_count, field_count=1):
    """Return transitions of fields that revert to 5. The action moves the first of them."""
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=row_count)
    path = np.full((row_count + 1, field_count), 5.0) + rng.normal(0, 0.3, (row_count + 1, 1))
    for step, action in enumerate(actions):
        path[step + 1] += 0.8 * (path[step] - 5)
        path[step + 1, 0] += action - 0.5
    rewards = -abs(path[:-1, 0] - 6)
    return Transitions.from_columns(
        state=path[:-1], action=actions, reward=rewards, next_state=path[1:]
    )


def run_tank(bin_count, step_count=60):
    """Return the action, rho and the greedy actions after every step."""
    level_field = {"min": 0, "max": 10, "bins": bin_count}
    agent = rhostream.make_agent(state={"level": level_field}, actions=3, seed=0)
    rng = Random(0)
    level = 5.0
    history = []
    for _ in range(step_count):
        action = agent.act(level)
        next_level = 5 + 0.9 * (level - 5) + 0.6 * (action - 1) + rng.gauss(0, 0.2)
        agent.observe(level, action, -((level - 6) ** 2) - 0.1 * action, next_level)
        level = next_level
        history.append((action, agent.rho, [agent.greedy(x) for x in (2.0, 5.1, 5.9, 8.0)]))
    return history


@pytest.mark.parametrize("bin_count", [1, 1000])
def test_actions_rho_and_greedy_are_equal_from_the_first_step(bin_count):
    assert run_tank(bin_count) == run_tank(7)


def test_no_table_over_the_bins_is_allocated():
    fields = tuple(Field(f"x{n}", FieldKind.READING, 0, 10, 1000) for n in range(2))
    problem = Problem(fields, actions=2)
    walk = create_walk(40, field_count=2)

    def use_learner():
        learner = ModelBased(problem, ModelSettings())
        for start, stop in ((0, 1), (1, 5), (5, 40)):
            learner.policy(), learner.get_greedy_policy(), learner.get_acting_state()
            learner.get_distribution((5.0, 5.0)), learner.get_state_values((5.0, 5.0))
            learner.support(walk.state[:1])
            learner.learn(walk[start:stop])
            for purpose in PlanType:
                if job := learner.create_job(purpose):
                    learner.adopt_plan(purpose, job())

    problem_table_bytes = 8 * 1000**2 * 2
    use_learner()  # compiles the kernels
    tracemalloc.start()
    try:
        use_learner()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < problem_table_bytes / 4


def test_readings_with_few_levels_are_counted():
    agent = rhostream.make_agent(state={"x": {"min": 0, "max": 4, "bins": 4}}, actions=2)
    rng = np.random.default_rng(0)
    path = rng.integers(4, size=201) + 0.5
    agent.observe_many(path[:-1], rng.integers(2, size=200), path[:-1], path[1:])
    assert agent.greedy(0.5) is not None
    assert not agent._agent.learner.has_linear_policy(PlanType.EVALUATION)


def fill_buffer(walk, bin_count, batch_size):
    """Return the rows that a buffer of 512 recent rows retains."""
    problem = Problem((Field("x", FieldKind.READING, -100, 100, bin_count),), actions=2)
    config = ModelBasedConfig(replay_buffer=ReplayBufferConfig(regression_rows=512))
    learner = ModelBased(problem, ModelSettings(), config)
    for start in range(0, len(walk), batch_size):
        learner.learn(walk[start : start + batch_size])
    state: ModelState = learner.state()
    return state.replay_buffer.get_all()


def test_retained_rows_depend_on_neither_bins_nor_batches():
    walk = create_walk(8000)
    expected = fill_buffer(walk, bin_count=1, batch_size=8000).indices.tolist()
    assert len(expected) < 2.5 * 512
    for bin_count, batch_size in ((32, 512), (1000, 77)):
        assert fill_buffer(walk, bin_count, batch_size).indices.tolist() == expected


def test_a_rare_early_excursion_is_retained():
    walk = create_walk(8000)
    walk.state[100:103] = 20
    assert (fill_buffer(walk, bin_count=1, batch_size=1000).rows.state == 20).sum() == 3
