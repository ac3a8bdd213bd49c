"""The outlier filter: an isolated outlier is not learned, and a recurring one is."""

import numpy as np
import pytest

import rhostream
from rhostream_agents.registry import BUILT_IN_LEARNERS
from support.harness import AgentHarness
from support.servers import TABULAR_SETTINGS
from support.servers import run_cli as run_cli
from support.streams import record_threshold_policy


def train_agent(columns, algorithm="r-learning", batch_size=10**9, **settings):
    agent = rhostream.make_agent(algorithm, states=44, actions=2, **settings)
    for start in range(0, len(columns[0]), batch_size):
        agent.observe_many(*(column[start : start + batch_size] for column in columns))
    return agent


def replace_rewards(columns, rewards_by_index):
    rewards = columns[2].astype(float)
    rewards[list(rewards_by_index)] = list(rewards_by_index.values())
    return (*columns[:2], rewards, columns[3])


@pytest.mark.parametrize("algorithm", [name for name in BUILT_IN_LEARNERS if name != "random"])
@pytest.mark.parametrize("index", [0, 20, 3000])
def test_outlier_magnitude_does_not_affect_learning(algorithm, index):
    columns = record_threshold_policy(5000, deviation_probability=0.2)
    agents = [
        train_agent(replace_rewards(columns, {index: outlier}), algorithm)
        for outlier in (-9999, 65535, 1e9)
    ]
    assert [agent.outliers for agent in agents] == [1, 1, 1]
    for agent in agents[1:]:
        np.testing.assert_array_equal(agent.values, agents[0].values)
    clean_columns = [np.delete(column, index, axis=0) for column in columns]
    if (expected_rho := train_agent(clean_columns, algorithm).rho) is not None:
        assert agents[0].rho == pytest.approx(expected_rho, rel=0.02)


def test_recurring_large_reward_is_learned_every_time():
    row_count = 4000
    rewards = np.random.default_rng(0).random(row_count)
    rewards[[1000, 2000, 3000]] = 1500, 2000, 2500
    zeros = np.zeros(row_count, int)
    agent = train_agent((zeros, zeros, rewards, zeros), "model-based", detect_changes=False)
    assert (agent.outliers, agent.rho_iterate) == (0, pytest.approx(rewards.mean(), rel=1e-3))


def test_outliers_of_different_magnitudes_do_not_confirm_each_other():
    columns = replace_rewards(record_threshold_policy(2000), {500: -9999, 900: 65535, 1500: 1e9})
    assert train_agent(columns).outliers == 3
    assert train_agent(columns, screen_outliers=False).outliers == 0
    assert train_agent(columns, initial_value=0, step_size=0.01).outliers == 0  # textbook settings


def test_filtering_does_not_depend_on_batch_size():
    columns = replace_rewards(record_threshold_policy(600), {5: 1e9, 100: -9999, 300: -8000})
    np.testing.assert_array_equal(
        train_agent(columns).values, train_agent(columns, batch_size=7).values
    )


@pytest.mark.parametrize("outlier", [-9999, 65535, 1e9])
def test_outlier_reading_counts_once_for_its_two_transitions(outlier):
    temperatures = 20 + np.random.default_rng(0).random(301)
    temperatures[200] = outlier
    agent = rhostream.make_agent(state={"room": "reading"}, actions=1, cost="abs(room - 20)")
    agent.observe_many(temperatures[:-1], np.zeros(300, int), None, temperatures[1:])
    assert (agent.outliers, agent.transitions) == (1, 300)
    assert agent.rho == pytest.approx(20 - np.delete(temperatures, 200).mean(), abs=0.01)


def test_lasting_level_shift_is_accepted():
    agent = rhostream.make_agent(state={"level": "reading"}, actions=1)
    levels = np.random.default_rng(0).random(201) + np.repeat([0, 500], [100, 101])
    agent.observe_many(levels[:-1], np.zeros(200, int), np.ones(200), levels[1:])
    assert agent.outliers == 0


def test_quarantine_survives_restart():
    bench = AgentHarness(algorithm="model-based")
    bench.send_messages(*([0, 0, n % 2, 0] for n in range(100)), [0, 0, 5000, 0])
    bench.write_snapshot()
    bench.simulate_crash()
    assert bench.agent.outliers.outlier_count == 1
    bench.send_messages([0, 0, 5000, 0])
    assert bench.agent.outliers.outlier_count == 0
    assert bench.agent.learner.state().replay_buffer.total_count == 102


def test_outlier_appears_in_metrics_and_status(start_service):
    service = start_service(TABULAR_SETTINGS)
    with rhostream.connect_sync("plain", service.broker_url) as agent:
        agent.observe_many(*replace_rewards(record_threshold_policy(500), {99: 65535}))
    assert service.get_metric("outliers") == 1
    assert (
        "reward = 65535 in transition 100"
        in run_cli("status", "--http", service.http_address).stdout
    )


def test_initial_state_is_screened():
    temperatures = 20 + np.random.default_rng(0).random(301)
    temperatures[[0, 200]] = -9999, 5000
    agent = rhostream.make_agent(state={"room": "reading"}, actions=1)
    agent.observe_many(temperatures[:-1], np.zeros(300, int), np.ones(300), temperatures[1:])
    assert agent.outliers == 2


def test_first_terminal_reward_is_accepted():
    agent = rhostream.make_agent(states=2, actions=1)
    agent.observe_many([0] * 100, [0] * 100, [-0.01] * 100, [0] * 100)
    agent.observe(0, 0, 1, 1, terminated=True)
    assert (agent.outliers, agent.rho_unit) == (0, "episode")


@pytest.mark.parametrize(
    ("stuck_value", "is_accepted"), [(-9999, False), (65535, False), (5000, True)]
)
def test_repeated_error_code_is_never_confirmed(stuck_value, is_accepted):
    temperatures = np.random.default_rng(0).normal(20, 1, 1001)
    temperatures[[*range(300, 310), *range(600, 610)]] = stuck_value
    agent = rhostream.make_agent("q-learning", state={"room": "reading"}, actions=2)
    agent.observe_many(
        temperatures[:-1], np.zeros(1000, int), -abs(temperatures[1:] - 20), temperatures[1:]
    )
    assert agent.outliers == (0 if is_accepted else 20)
    assert (np.nanmin(agent.values) < -200) == is_accepted
