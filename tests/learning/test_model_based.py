"""The default learner on tables."""

import numpy as np
import pytest

import rhostream
from rhostream.simulation.runner import Simulation
from rhostream_agents import schemas
from rhostream_agents.learner import PlanType
from rhostream_agents.model_based.config import ModelBasedConfig, PolicyIterationConfig
from rhostream_agents.model_based.learner import ModelBased
from rhostream_envs.model import model_of
from rhostream_envs.solver import compute_gain
from support.servers import run_cli as command
from support.servers import wait_until
from support.streams import (
    compute_relative_gain,
    generate_random_columns,
    record_threshold_policy,
    train_in_simulation,
    train_on_columns,
)


def test_model_based_is_the_default_for_a_table():
    assert rhostream.make_agent(states=2, actions=2)._state.settings.algorithm == "model-based"


@pytest.mark.parametrize("env", ["access-control", "printer-mail", "river-swim", "maintenance"])
def test_the_untuned_policy_is_optimal_and_its_interval_covers_its_gain(env):
    simulation = train_in_simulation("model-based", env, 10_000)
    assert compute_relative_gain(simulation) >= 0.999
    low, high = simulation.agent.rho_interval
    assert low <= compute_gain(model_of(simulation.env), simulation.agent.greedy_actions()) <= high
    assert high - low < 0.12 * simulation.agent.rho


def test_an_episodic_task_is_solved():
    simulation = train_in_simulation("model-based", "FrozenLake-v1", 60_000)
    assert compute_relative_gain(simulation) >= 0.9


@pytest.mark.parametrize("algorithm", ["model-based", "r-learning", "differential-q", "sarsa"])
@pytest.mark.parametrize("unit", [1, 1000])
def test_with_durations_the_higher_rate_is_preferred(algorithm, unit):
    agent = rhostream.make_agent(algorithm, states=1, actions=["snack", "meal"], seed=0)
    for _ in range(20_000):
        action = agent.act(0)
        reward, duration = (2, 1) if action == "snack" else (5, 10)
        agent.observe(0, action, reward, 0, duration=duration * unit)
    assert agent.greedy(0) == "snack"
    if algorithm != "sarsa":  # whose rho includes what exploring costs
        assert agent.rho * unit == pytest.approx(2, rel=0.02)


def test_a_good_action_counts_only_while_it_is_allowed():
    agent = rhostream.make_agent(states=1, actions=["wait", "harvest"])
    for _ in range(500):
        agent.observe(0, "wait", 0, 0)
        agent.observe(0, "harvest", 10, 0, next_allowed=["wait"])
    assert agent.rho == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1, 100), (1, -100)])
def test_the_scale_and_shift_of_rewards_change_nothing(scale, shift):
    states, actions, rewards, next_states = record_threshold_policy(5000, deviation_probability=0.2)
    original = train_on_columns((states, actions, rewards, next_states), "model-based")
    transformed = train_on_columns(
        (states, actions, rewards * scale + shift, next_states), "model-based"
    )
    assert (transformed.rho - shift) / scale == pytest.approx(original.rho)
    tables = (
        transformed._agent.learner.policy().table / scale,
        original._agent.learner.policy().table,
    )
    np.testing.assert_allclose(*tables, atol=1e-6)


def test_selection_bias_does_not_raise_rho():
    """Every action pays the same on average, so the best-looking ones only have favorable noise."""
    agents = [
        train_on_columns(generate_random_columns(3000, seed), "model-based") for seed in range(10)
    ]
    assert np.mean([agent.rho_iterate for agent in agents]) > 3.15
    assert np.mean([agent.rho for agent in agents]) == pytest.approx(3, abs=0.08)


def test_the_prior_is_no_exit_from_the_bad_end_of_a_slow_chain():
    """Wear grows slowly, and every run starts new, so the log holds few steps at the worst end."""
    rng = np.random.default_rng(0)
    agent = rhostream.make_agent(states=10, actions=["keep", "renew"])
    for _ in range(100):
        wear = 0
        for _ in range(80):
            is_renewed = wear >= 6 and rng.random() < 0.03
            next_wear = 0 if is_renewed else min(wear + (rng.random() < 0.06), 9)
            agent.observe(wear, int(is_renewed), -10 if is_renewed else -wear / 30, next_wear)
            wear = next_wear
    assert agent.rho < 1.5 * agent.reward_rate < 0
    assert "renew" in map(agent.greedy, range(6, 10))


@pytest.mark.parametrize(
    ("env", "size"), [("battery", 5), ("autoscaling", 8), ("routing", None), ("river-swim", None)]
)
def test_an_exogenous_field_is_found_only_where_there_is_one(env, size):
    learner = train_in_simulation("model-based", env, 3000).agent._agent.learner
    model = learner.get_model(PlanType.BEHAVIOR)
    factor = model.find_exogenous_factor(model.build_graph())
    assert (factor and factor.size) == size


def test_few_samples_give_no_interval():
    agent = train_on_columns(generate_random_columns(100), "model-based")
    assert (agent.rho_interval, agent.rho_settled) == (None, False)
    assert agent._get_estimate().coverage() == 0


def test_sweeps_agree_with_the_exact_solution(monkeypatch):
    columns = record_threshold_policy(20_000, deviation_probability=0.2)
    exact = train_on_columns(columns, "model-based")
    exact.values  # noqa: B018
    config = ModelBasedConfig(policy_iteration=PolicyIterationConfig(max_dense_pairs=0))
    monkeypatch.setattr(ModelBased, "config", config)
    iterative = train_on_columns(columns, "model-based")
    assert iterative.rho_interval == pytest.approx(exact.rho_interval, rel=1e-3)
    np.testing.assert_allclose(iterative.values, exact.values, atol=1e-2)


@pytest.mark.parametrize(
    ("algorithm", "step_count"),
    [("model-based", 10_000), ("r-learning", 150_000), ("differential-q", 150_000)],
)
def test_a_change_is_followed(algorithm, step_count):
    agent = train_in_simulation(algorithm, "access-control", 40_000).agent
    assert not agent._get_estimate().changes
    changed = Simulation(rhostream.make_env("access-control", p=0.15), agent, seed=1)
    changed.run(3000)
    assert not agent.rho_settled or agent.rho > 4.5
    changed.run(step_count - 3000)
    assert compute_relative_gain(changed) >= 0.98
    assert agent._get_estimate().changes == (1 if algorithm == "model-based" else None)


def test_heavy_tails_and_a_new_policy_are_not_a_change():
    states, actions, rewards, next_states = record_threshold_policy(100_000)
    agent = train_on_columns((states, actions, rewards, next_states), "model-based")
    agent.observe_many(*record_threshold_policy(100_000, seed=1, deviation_probability=0.5))
    heavy_tailed = train_on_columns(
        (states, actions, np.random.default_rng(0).pareto(1.2, 100_000), next_states), "model-based"
    )
    assert (agent._get_estimate().changes, heavy_tailed._get_estimate().changes) == (0, 0)


def test_many_rarely_visited_pairs_are_not_a_change():
    states, actions, rewards, noise = generate_random_columns(1_500_000, state_count=20_000)
    next_states = (states * 7919 + actions + noise % 3) % 20_000
    assert (
        train_on_columns((states, actions, rewards, next_states), "model-based", states=20_000)
        ._get_estimate()
        .changes
        == 0
    )


def test_memory_is_proportional_to_the_observed_edges():
    agent = train_on_columns(
        generate_random_columns(5000, state_count=1_000_000), "model-based", states=1_000_000
    )
    assert sum(map(len, schemas.encode_parts(agent._agent.get_state()))) < 5000 * 250


@pytest.mark.parametrize("algorithm", ["r-learning", "differential-q"])
def test_rare_deviations_do_not_raise_rho(algorithm):
    agent = train_on_columns(
        record_threshold_policy(100_000, deviation_probability=0.002, h=0.25), algorithm
    )
    assert 2.6 < agent.rho < 1.05 * 2.747642


def test_a_split_task_is_flagged_in_metrics_and_status(start_service):
    service = start_service("[agents.a]\nstates = 4\nactions = 1\n")
    with rhostream.connect_sync("a", service.broker_url) as agent:
        agent.observe_many([0, 1] * 200, [0] * 400, [1] * 400, [1, 0] * 200)
        agent.flush()
        wait_until(lambda: service.get_metric("rho_settled") == 1)
        assert service.get_metric("rho_low") <= 1 <= service.get_metric("rho_high")
        agent.observe_many([2, 3] * 200, [0] * 400, [5] * 400, [3, 2] * 200)
    wait_until(lambda: service.get_metric("task_split") == 1)
    assert (service.get_metric("rho_settled"), service.get_metric("rho_low")) == (0, None)
    assert (
        "not settled: the task has split"
        in command("status", "--http", service.http_address).stdout
    )
