"""The default learner on systems with numeric fields, and the accuracy of its rho there."""

import math
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream.simulation.runner import Simulation
from rhostream_agents.checks import READINGS, check_learner
from rhostream_agents.learner import PlanType
from rhostream_agents.model_based.learner import ModelBased
from rhostream_agents.model_based.planning.approximate import LinearPlan
from rhostream_agents.policies.distributions import Distribution
from support.numeric_systems import NUMERIC_SYSTEMS
from support.servers import MqttClient, wait_until
from support.servers import run_cli as command
from support.systems import SYSTEMS, System, make_greedy_policy, train_and_evaluate
from support.workloads import make_reading_settings, record_readings

ROOM = {"state": {"room": "reading"}, "actions": ["off", "on"]}


def get_evaluation_plan(agent) -> LinearPlan:
    assert agent.rho is not None  # reading it makes the plan
    return agent._agent.plans[PlanType.EVALUATION].body


def get_field_names(agent, indices):
    return [list(agent.spaces.fields)[n] for n in indices]


def run_simulation(system: System, step_count, **settings):
    simulation = Simulation(system.make_env(), system.make_agent(0, **settings), 0)
    simulation.run(step_count)
    return simulation


@pytest.mark.parametrize(
    ("name", "gain"),
    [
        ("lost-sales, lead 2", -4.637),
        ("lost-sales, lead 4", -5.195),
        ("admission", 1.849),
        ("shortest-queue", -7.016),
    ],
)
def test_the_gain_of_each_baseline_rule(name, gain):
    assert SYSTEMS[name].evaluate_baseline() == pytest.approx(gain, abs=1e-3)


@pytest.mark.parametrize("name", ["house", "house, spot", "home-battery"])
def test_a_simulators_formula_is_its_cost(name):
    system = SYSTEMS[name]
    rng = Random(0)
    env = system.make_env()
    spaces = system.make_agent(0).spaces
    state, _ = env.reset(seed=0)
    for _ in range(300):
        action = rng.randrange(spaces.actions.size)
        next_state, reward, *_ = env.step(action)
        formula_reward = spaces.compute_reward(
            spaces.encode_state(state), action, spaces.encode_state(next_state)
        )
        assert formula_reward == pytest.approx(reward)
        state = next_state


def test_a_trace_is_parsed_or_rejected_with_a_line_number(tmp_path):
    trace = tmp_path / "home.csv"
    trace.write_text("\ufeffload_kwh,solar_kwh,price_usd_kwh\n" + "2,0.5,0.3\n" * 24)
    env = rhostream.make_env("home-battery", trace=str(trace))
    env.reset()
    assert env.step("hold")[1] == pytest.approx(-0.45)
    trace.write_text(trace.read_text() + "2,,0.3\n")
    with pytest.raises(Exception, match="line 26"):
        rhostream.make_env("home-battery", trace=str(trace))


def test_a_reservoir_is_filled_beyond_the_observed_levels():
    """Its reward is fitted from the level less the next one, so neither may be clipped alone."""
    (evaluation,) = train_and_evaluate(NUMERIC_SYSTEMS["reservoir"], 401, (2000,))
    assert evaluation.gain > 4.5


def test_lost_sales_is_learned_without_its_noise_fields_beyond_the_table_limit():
    system = SYSTEMS["lost-sales, lead 4, noise"]
    agent = run_simulation(system, 2000).agent
    assert get_field_names(agent, get_evaluation_plan(agent).behavior.basis.fields) == [
        "stock",
        "due_1",
        "due_2",
        "due_3",
    ]
    assert system.evaluate_policy(make_greedy_policy(agent)) > 1.02 * system.best_gain
    with pytest.raises(rhostream.SettingsError, match="limit is 1,000,000 for r-learning"):
        system.make_agent(0, algorithm="r-learning")


def test_the_house_beats_its_thermostat_and_treats_the_weather_as_exogenous():
    system = System("house", has_cost_formula=True, rollout_length=6000)
    agent = run_simulation(system, 700).agent
    assert get_field_names(agent, get_evaluation_plan(agent).exogenous_fields) == [
        "outside",
        "hour",
    ]
    assert system.evaluate_policy(make_greedy_policy(agent), 0) > 0.8 * system.evaluate_baseline(0)
    assert agent.rho_interval is None  # one autumn week says little of the year


def test_the_pendulum_is_swung_up():
    (evaluation,) = train_and_evaluate(System("swing-up", rollout_length=20_000), 0, [1500])
    assert evaluation.gain > -0.8


def test_the_tabular_model_is_selected_for_a_state_index():
    (evaluation,) = train_and_evaluate(SYSTEMS["endless-taxi"], 0, [20_000])
    assert evaluation.gain == pytest.approx(0.5701, abs=0.002)
    assert evaluation.mean_reward > -2.3  # the uniform policy earns -3.9
    assert evaluation.rho == pytest.approx(evaluation.gain, abs=0.03)


def test_the_online_reward_is_near_the_optimum():
    (evaluation,) = train_and_evaluate(SYSTEMS["admission"], 0, [3000])
    assert evaluation.mean_reward > 1.78  # the uniform policy earns 1.16, and the best 1.88


def test_exploring_costs_at_most_its_regret_and_prefers_near_ties():
    scores = [1.0, 0.99, 0.0, -20.0]
    probabilities = Distribution(scores, regret=0.05).get_probabilities(None)
    assert sum(probabilities.values()) == pytest.approx(1)
    assert probabilities[0] > probabilities[1] > 10 * probabilities[2] > 100 * probabilities[3] > 0
    assert sum(p * (1 - scores[a]) for a, p in probabilities.items()) <= 0.05


def test_the_exploration_ratio_is_the_share_that_is_not_greedy():
    simulation = run_simulation(System("access-control"), 0)
    agent = simulation.agent
    arrivals = []
    for _ in range(600):
        simulation.run(1)
        arrivals.append((simulation.state, simulation.allowed_actions))
    probed = arrivals[::10]  # the ratio is computed on these
    is_exploratory = [agent.act(*arrival) != agent.greedy(*arrival) for arrival in probed * 10]
    assert agent._state.policy_view.measure_exploration() == pytest.approx(
        np.mean(is_exploratory), abs=0.02
    )
    assert np.mean(is_exploratory) > 0.2


def test_lspi_plans_for_too_many_fields_for_a_grid():
    """Ten tanks drain, and the action tops up one. The emptiest is the best to choose."""
    rng = np.random.default_rng(0)
    row_count = 3000
    tank_count = 10
    levels = rng.uniform(0, 3, (row_count, tank_count))
    actions = rng.integers(tank_count, size=row_count)
    next_state = 0.9 * levels + np.eye(tank_count)[actions] + rng.normal(0, 0.05, levels.shape)
    agent = rhostream.make_agent(
        state={f"t{n}": "reading" for n in range(tank_count)}, actions=tank_count
    )
    agent.observe_many(levels, actions, -((levels - 2) ** 2).sum(axis=1), next_state)
    for emptiest in range(tank_count):
        assert agent.greedy(np.where(np.arange(tank_count) == emptiest, 0.3, 1.5)) == emptiest


def test_many_numeric_actions_need_not_each_be_tried():
    rng = np.random.default_rng(0)
    prices = [n / 10 for n in range(201)]
    agent = rhostream.make_agent(state={"wealth": "reading"}, actions=prices, seed=0)
    for _ in range(600):
        price = agent.act(wealth := rng.uniform(10, 30))
        agent.observe(wealth, price, price * (wealth - price) + rng.normal(0, 3), 20)
    assert [agent.greedy(x) for x in (12, 28)] == pytest.approx([6, 14], abs=0.5)


def test_durations_and_masks_that_follow_a_reading():
    """A slow job pays more but less for its time, and the quick one is masked when it is hot."""
    rng = Random(0)
    agent = rhostream.make_agent(**ROOM, seed=0)
    heat = 0.0
    for _ in range(1500):
        action = agent.act(heat, None if heat < 0.5 else ["on"])
        next_state = rng.random()
        reward, duration = (2, 1) if action == "off" else (3, 3)
        allowed = None if next_state < 0.5 else ["on"]
        agent.observe(heat, action, reward, next_state, duration=duration, next_allowed=allowed)
        heat = next_state
    assert (agent.greedy(0.2), agent.greedy(0.9)) == ("off", "on")
    assert agent.rho_interval[0] < 2.5 / 2 < agent.rho_interval[1] < 1.35


def test_a_change_is_detected_and_followed():
    rng = Random(0)
    agent = rhostream.make_agent(**ROOM, seed=0)
    room = 0.0
    for step in range(4500):
        is_on = agent.act(room) == "on"
        next_state = 0.8 * room + (is_on - 0.5) * (1 if step < 3000 else -1) + rng.gauss(0, 0.1)
        agent.observe(room, int(is_on), -abs(room - 1), next_state)
        room = next_state
        if step == 2999:
            assert (agent.greedy(0), agent._get_estimate().changes) == ("on", 0)
    assert (agent.greedy(0), agent.greedy(2), agent._get_estimate().changes) == ("off", "on", 1)
    assert agent.rho > -0.32


@pytest.mark.parametrize(
    "declared", [{"min": 0, "max": 40}, {"min": 10, "max": 30, "bins": 8}], ids=["coarse", "bins"]
)
def test_a_thermostat_in_shadow_is_not_beaten_by_a_state_that_hides_the_cooling(declared):
    rng = Random(0)
    room = 20.3
    agent = rhostream.make_agent(state={"room": declared}, actions=2, mode="shadow")
    measure = float if "bins" in declared else math.floor
    for _ in range(6000):
        is_on = agent.act(measure(room), baseline=int(room < 20.3))
        next_state = room + 0.225 * is_on - 0.08 + rng.gauss(0, 0.02)
        agent.observe(
            measure(room), is_on, -0.15 * is_on - 0.2 * max(0, 20 - room), measure(next_state)
        )
        room = next_state
    assert agent.rho == pytest.approx(agent.reward_rate, rel=0.02)
    assert agent.rho_interval is None or agent.rho_interval[0] < agent.reward_rate
    if "bins" not in declared:
        assert "so this is what was earned" in agent.verdict
        assert agent.advantage is None
    else:
        assert agent.advantage < 0.01 * abs(agent.reward_rate)  # there is next to nothing to gain


def test_episodes_are_evaluated_by_their_return_by_default():
    lake = System("FrozenLake-v1", rollout_length=40_000, is_episodic=True)
    agent = run_simulation(lake, 30_000).agent
    gain = lake.evaluate_policy(make_greedy_policy(agent))
    assert gain > 0.68
    assert (agent.rho_unit, agent.rho) == ("episode", pytest.approx(gain, abs=0.12))
    by_rate = run_simulation(lake, 5000, objective="rate").agent
    assert (by_rate.rho_unit, by_rate.rho < 0.05) == ("step", True)


def test_the_pole_is_balanced_without_declared_ranges():
    (evaluation,) = train_and_evaluate(
        System("CartPole-v1", rollout_length=3000, is_episodic=True), 0, [2000]
    )
    assert evaluation.gain > 350  # the uniform policy gets 22


def test_the_learner_conforms_on_readings():
    check_learner(ModelBased, READINGS)


def test_a_saved_agent_has_the_same_rho_and_policy(tmp_path):
    agent = run_simulation(System("swing-up"), 300).agent
    rho = agent.rho
    agent.save(tmp_path / "a")
    loaded = rhostream.load_agent(tmp_path / "a")
    assert loaded.rho == rho
    assert loaded._get_distribution((1.0, 2.0)) == agent._get_distribution((1.0, 2.0))


def test_the_sdk_and_a_device_act_on_raw_readings_whatever_the_bins(start_service):
    service = start_service(
        "[agents.a]\nstate.x = { min = 0, max = 1, bins = 1 }\nactions = 2\nepsilon = 0"
    )
    rng = np.random.default_rng(0)
    x = rng.random(1001)
    action = rng.integers(2, size=1000)
    with rhostream.connect_sync("a", service.broker_url) as agent:
        agent.observe_many(x[:-1], action, action * (x[:-1] - 0.6), x[1:])
        wait_until(
            lambda: (
                [agent.act(reading) for reading in (0.1, 0.55, 0.65, 0.9) * 5] == [0, 0, 1, 1] * 5
            )
        )
    device = MqttClient(service.broker_port, "rhostream/a/action/d")
    for reading, best in ((0.55, 0), (0.65, 1)):
        device.publish_message("rhostream/a/step/d", {"state": reading})
        assert device.receive_json()["action"] == best
    device.close()
    low, high = wait_until(lambda: service.get_report("a")["rho_interval"])
    assert low < 0.4**2 / 2 < high


def test_a_recommendation_below_another_value_has_a_reason(start_service):
    service = start_service('[agents.a]\nstates = 2\nactions = 2\nallow.0 = "state == 0"')
    rewards = np.random.default_rng(0).normal(0, 10, 200)
    with rhostream.connect_sync("a", service.broker_url) as agent:
        agent.observe_many([0] * 200, [0] * 200, rewards - rewards.mean(), [0] * 200)
        agent.observe_many([0, 1, 1], [1, 0, 1], [0.5, 9, 0], [0, 0, 0])
    _, *lines = command("policy", "a", "--http", service.http_address).stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["0", "1"]
    assert "too few tries" in lines[0]
    assert "not allowed" in lines[1]


def test_many_labels_are_distinguished():
    rng = np.random.default_rng(0)
    labels = [f"m{n}" for n in range(20)]
    agent = rhostream.make_agent(state={"mode": labels, "noise": "reading"}, actions=2)
    actions = rng.integers(2, size=1000)
    noise = rng.random(1001)
    modes = np.append(0, 16 * actions)
    states = {"mode": modes[:-1], "noise": noise[:-1]}, {"mode": modes[1:], "noise": noise[1:]}
    agent.observe_many(states[0], actions, (modes[:-1] > 0) - 0.2 * actions, states[1])
    assert (agent.greedy(["m0", 0.5]), agent.rho) == (1, pytest.approx(0.8, abs=0.01))


def test_episodes_count_where_each_source_has_one_and_states_are_not_chained():
    rng = Random(0)
    agent = rhostream.make_agent(state={"x": "reading"}, actions=1)
    for user in range(100):
        for x in range(3):
            reading = x + rng.gauss(0, 0.01)
            next_state = x + 1 + rng.gauss(0, 0.01)
            agent.observe(reading, 0, 2, next_state, source=user, terminated=x == 2)
    assert agent.rho == pytest.approx(6)


def test_a_simulator_does_not_outrun_the_plans_of_a_service(start_service):
    service = start_service('[agents.a]\nenv = "lost-sales"\nenv_args = { lead = 3 }')
    arguments = "--agent", "a", "--broker", service.broker_url, "--steps", 3000, "--seed", 0
    command("simulate", "lost-sales", "--set", "lead=3", *arguments)
    assert (
        service.wait_for_transitions("a", 3000)["reward_rate"] > -7
    )  # the uniform policy earns -13.7, the best -4.6


def test_random_actions_are_not_reported_as_confounded():
    """Four slow readings make the gaps of random actions persist, though the actions do not."""
    agent = rhostream.make_agent(**make_reading_settings("model-based"))
    agent.observe_many(**{name: column[:6000] for name, column in record_readings().items()})
    assert "the state lacks" not in agent.verdict


def test_rho_stays_within_the_reward_range_though_forbidden_actions_were_taken():
    rules = {"cost": "0.2 * max(0, 20 - room, room - 24)", "allow": {"on": "room < 25"}}
    agent = rhostream.make_agent(actions=["off", "on"], state={"room": "reading"}, **rules)
    path = np.repeat([19.5, 27.0], 20)
    agent.observe_many(path[:-1], np.random.default_rng(1).integers(2, size=39), None, path[1:])
    assert -0.601 < agent.rho <= -0.1
