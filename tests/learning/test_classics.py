"""Short versions of the textbook results in docs/results.md."""

import numpy as np
import pytest

from support.streams import (
    CART_POLE_FIELDS,
    collect_returns,
    record_threshold_policy,
    run_episode,
    solve_threshold_policy,
    train_in_simulation,
    train_on_columns,
)


def test_q_learning_takes_the_cliff_edge_and_sarsa_earns_more():
    q_learning = train_in_simulation("q-learning", "CliffWalking-v1", 0, discount=0.99)
    sarsa = train_in_simulation("sarsa", "CliffWalking-v1", 0, discount=0.99)
    q_learning_return = collect_returns(q_learning, max_steps=200_000)[-500:].mean()
    sarsa_return = collect_returns(sarsa, max_steps=200_000)[-500:].mean()
    q_learning_path = run_episode(q_learning.env, q_learning.agent.greedy)
    sarsa_path = run_episode(sarsa.env, sarsa.agent.greedy)
    assert q_learning_path == [36, *range(24, 36), 47]
    assert sarsa_path[-1] == 47
    assert len(sarsa_path) > len(q_learning_path)
    assert sarsa_return > q_learning_return + 10


def test_q_learning_finds_the_shortest_taxi_routes():
    simulation = train_in_simulation("q-learning", "Taxi-v4", 150_000)
    env = simulation.env
    start_states = np.flatnonzero(env.unwrapped.initial_state_distrib).tolist()
    paths = [run_episode(env, simulation.agent.greedy, state) for state in start_states]
    assert np.mean([len(path) - 1 for path in paths]) == pytest.approx(13.07, rel=0.02)


@pytest.mark.parametrize("trace_decay", [0, 0.7])
@pytest.mark.parametrize("criterion", [{"discount": 0.9}, {}])
def test_td_converges_to_the_values_of_a_fixed_policy(criterion, trace_decay):
    columns = record_threshold_policy(100_000)
    states = columns[0]
    agent = train_on_columns(columns, "td", trace_decay=trace_decay, **criterion)
    expected_values, expected_rho = solve_threshold_policy(criterion.get("discount"))
    errors = (agent.values[:, 0] - expected_values)[states]
    if not criterion:  # differential values are defined only up to a constant
        errors -= errors.mean()
    assert np.sqrt(np.mean(errors**2)) < 0.15 * expected_values[states].std()
    assert agent.rho == (None if criterion else pytest.approx(expected_rho, rel=0.02))


@pytest.mark.parametrize("algorithm", ["actor-critic", "reinforce", "sarsa", "q-learning"])
def test_tile_coding_learns_cart_pole(algorithm):
    simulation = train_in_simulation(
        algorithm, "CartPole-v1", 0, state=CART_POLE_FIELDS, discount=0.99
    )
    returns = collect_returns(simulation, max_steps=25_000)
    assert returns[-20:].mean() > 120  # the random policy's mean return is about 22
