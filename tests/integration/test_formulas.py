"""The formulas `reward`, `cost`, `baseline` and `allow`."""

import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rhostream
from rhostream.spaces.formulas import Formula, LabelEncoder
from support.harness import AgentHarness
from support.servers import MqttClient, wait_until
from support.servers import run_cli as run_cli

HEATING_SPACES = {"actions": ["off", "on"], "state": {"room": "reading", "door": ["shut", "open"]}}
COST = "0.3 * (action == 'on') + 0.2 * max(0, 20 - room) + (next.door == 'open')"
COLD = {"room": 18, "door": "shut"}
WARM = {"room": 22, "door": "open"}
SETTINGS = f"""[agents.heat]
actions = ["off", "on"]
state.room = "reading"
state.door = ["shut", "open"]
cost = "{COST}"
"""

ATOMS = st.sampled_from(["x", "y", "0", "1", "2.5", "True"])
OPERATORS = st.sampled_from(["+", "-", "*", "<", "<=", ">", ">=", "==", "!=", "and", "or"])
TEMPLATES = [
    "({} if {} else {})",
    "min({}, {}, {})",
    "max({}, abs({}), -{})",
    "(not {} < {} <= {})",
]


def _extend_expressions(operands):
    pairs = st.builds("({} {} {})".format, operands, OPERATORS, operands)
    return pairs | st.builds(str.format, st.sampled_from(TEMPLATES), operands, operands, operands)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.recursive(ATOMS, _extend_expressions, max_leaves=12))
def test_column_evaluation_matches_python_eval(text):
    x, y = np.array([0.0, 1, -2, 2.5]), np.array([3.0, 0, -2, 1])
    actual = Formula("reward", text, {"x": None, "y": None}, LabelEncoder())({"x": x, "y": y}.get)
    expected = [eval(text, {"x": a, "y": b}) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    np.testing.assert_allclose(actual + np.zeros(4), np.array(expected, float))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cost": "__import__('os').system('true')"}, "is not allowed"),
        ({"cost": "room.__class__"}, "'room.__class__' is unknown"),
        ({"cost": "(lambda: 1)()"}, "is not allowed"),
        ({"cost": "[room for room in ()]"}, "is not allowed"),
        ({"cost": "max(*room, 1)"}, "is not allowed"),
        ({"cost": "room[0]"}, "is not allowed"),
        ({"cost": "'a' * 10 ** 10"}, "is a word"),
        ({"cost": "0.3 * action"}, "action == 'off'"),
        ({"cost": "action == 'onn'"}, "never agree"),
        ({"cost": "action == 1"}, "never agree"),
        ({"cost": "rooom"}, "did you mean 'room'"),
        ({"cost": "room +"}, "is not a formula"),
        ({"cost": ""}, "not allowed"),
        ({"cost": "-" * 1500 + "1"}, "nested too deeply"),
        ({"cost": "a" + ".a" * 900}, "nested too deeply"),
        ({"cost": "1+" * 2000 + "1"}, "the limit is 2,000"),
        ({"cost": "1" + "0" * 400}, "too large"),
        ({"cost": 3}, "a formula, in quotes"),
        ({"cost": "door"}, "must give a number"),
        ({"cost": "1", "reward": "1"}, "cannot be combined"),
        ({"baseline": "'on' if room < 20 else 'of'"}, "'of' is not one of"),
        ({"baseline": "room < 20"}, "must give one of"),
        ({"baseline": "'on' if next.room < 20 else 'off'"}, "'next.room' is unknown"),
        ({"allow": {"of": "room > 18"}}, "did you mean 'off'"),
        ({"allow": {"off": "action == 'off'"}}, "'action' is unknown"),
    ],
)
def test_an_invalid_formula_raises_settings_error(keys, message):
    with pytest.raises(rhostream.SettingsError, match=message):
        rhostream.make_agent(**HEATING_SPACES, **keys)


def test_the_formula_computes_only_omitted_rewards():
    agent = rhostream.make_agent(**HEATING_SPACES, cost=COST)
    agent.observe(COLD, "on", None, WARM)
    assert agent.reward_rate == pytest.approx(-1.7)
    agent.observe(COLD, "on", 5.7, WARM)
    agent.observe_many([COLD, WARM], ["off", "off"], None, [COLD, COLD])
    agent.observe_many([COLD, WARM], ["off", "off"], [None, 1], [COLD, COLD])
    assert agent.reward_rate == pytest.approx((4 - 0.4 + 0.6) / 6)
    with pytest.raises(rhostream.Refusal, match="reward"):
        rhostream.make_agent(**HEATING_SPACES).observe(COLD, "on", None, WARM)


@pytest.mark.parametrize("text", ["1 / (room - 18)", "9 ** 9 ** 9 * room", "(-room) ** 0.5"])
def test_a_non_finite_result_is_refused(text):
    agent = rhostream.make_agent(**HEATING_SPACES, reward=text)
    with pytest.raises(rhostream.Refusal, match="reward: the formula gives"):
        agent.observe(COLD, "on", None, WARM)
    assert agent.transitions == 0


def test_messages_and_steps_may_omit_the_reward():
    bench = AgentHarness(algorithm="model-based", states=None, cost=COST, **HEATING_SPACES)
    assert bench.send_messages({"state": COLD, "action": "on", "next_state": WARM}) == []
    bench.send_messages({"state": COLD}, kind="step")
    bench.send_messages({"state": COLD, "executed": "off"}, kind="step")
    bench.simulate_crash()
    assert (bench.agent.statistics.transition_count, bench.agent.statistics.total_reward) == (
        2,
        pytest.approx(-2.1),
    )


@pytest.mark.parametrize("algorithm", ["model-based", "r-learning", "random"])
def test_allow_constrains_act_and_greedy(algorithm):
    agent = rhostream.make_agent(algorithm, **HEATING_SPACES, allow={"off": "room > 18.5"}, seed=0)
    for room in np.tile([18.0, 22.0], 100):  # "off" has the higher reward in every state
        for action in ("off", "on"):
            agent.observe(COLD | {"room": room}, action, float(action == "off"), WARM)
    assert {agent.act(COLD) for _ in range(300)} == {"on"}
    assert agent.greedy(COLD) == (None if algorithm == "random" else "on")
    assert "off" in {agent.act(WARM) for _ in range(50)}
    assert agent.act(COLD, allowed=["off"]) == "off"  # the caller's `allowed` takes precedence
    assert agent.act(COLD, baseline="off") == "on"


def test_a_baseline_formula_is_the_default_baseline_of_every_call():
    rule = "'on' if room < 20.3 else 'off'"
    agent = rhostream.make_agent(**HEATING_SPACES, baseline=rule, mode="shadow")
    assert [agent.act(COLD), agent.act(WARM), agent.act(WARM, baseline="on")] == ["on", "off", "on"]
    guarded_agent = rhostream.make_agent(**HEATING_SPACES, baseline=rule)
    assert {guarded_agent.act(COLD) for _ in range(50)} == {"on"}
    inventory_agent = rhostream.make_agent(
        state={"stock": "count"}, actions=11, baseline="max(0, 16 - stock)", mode="shadow"
    )
    assert inventory_agent.act(9) == 7
    with pytest.raises(rhostream.Refusal, match="gives 14 in this state"):
        inventory_agent.act(2)


def test_the_planner_applies_the_formula_to_unvisited_states():
    """The data has only warm states, in which heating has a cost and no benefit."""
    rng = np.random.default_rng(0)
    room = 23.0
    rows = []
    for _ in range(400):
        is_heating = rng.random() < 0.5 + (23 - room)
        rows.append((room, int(is_heating), room + 0.2 * is_heating - 0.1 + rng.normal(0, 0.01)))
        room = rows[-1][2]
    rooms, actions, next_rooms = map(np.array, zip(*rows, strict=True))
    threshold = rooms.min() - 0.3
    agent = rhostream.make_agent(
        state={"room": "reading"}, actions=2, cost=f"action + 50 * max(0, {threshold} - room)"
    )
    agent.observe_many(rooms, actions, None, next_rooms)
    assert (agent.greedy(threshold - 0.1), agent.greedy(23.5)) == (1, 0)


def test_the_service_applies_formulas_and_relearns_after_a_change(start_service):
    rules = "baseline = \"'on' if room < 20 else 'off'\"\nmode = \"shadow\"\n"
    service = start_service(SETTINGS + rules)
    with rhostream.connect_sync("heat", service.broker_url) as agent:
        assert [agent.act(COLD), agent.act(WARM)] == ["on", "off"]
        for _ in range(50):
            agent.observe(COLD, "on", None, COLD)
            agent.observe(COLD, "on", -1, COLD)
    assert service.wait_for_transitions("heat", 100)["cumulative_reward"] == pytest.approx(-85)
    device = MqttClient(service.broker_port, "rhostream/heat/action/d")
    device.publish_message("rhostream/heat/step/d", {"state": COLD})
    assert device.receive_json()["action"] == "on"
    device.close()

    service.config_path.write_text(SETTINGS.replace("0.3 *", "2.6 *") + rules)
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "has relearned" in service.log)
    wait_until(lambda: service.get_report("heat")["rho"] == pytest.approx(-2, abs=0.05))
    assert service.get_report("heat")["cumulative_reward"] == pytest.approx(-85)


def test_replay_needs_no_reward_column_with_a_formula(tmp_path):
    (tmp_path / "heat.toml").write_text(SETTINGS)
    (tmp_path / "log.csv").write_text("room,door,did,unit\n" + "18,shut,on,a\n" * 5)
    arguments = "--config", "heat.toml", "--agent", "heat", "--action", "did", "--by", "unit"
    report = run_cli("replay", "log.csv", *arguments, cwd=tmp_path).stdout
    assert "sample mean -0.7 " in " ".join(report.split())


def test_rho_is_none_after_only_forbidden_actions():
    agent = rhostream.make_agent(states=3, actions=2, allow={0: "state > 5"})
    for _ in range(50):
        agent.observe(0, 0, 1, 0)
    assert (agent.act(0), agent.rho) == (1, None)


def test_allow_is_evaluated_on_the_reading_and_not_on_its_bin():
    state = {"x": {"min": 0, "max": 4, "bins": 4}}
    x = 0
    allow = {"down": "x >= 1", "up": "x <= 2"}
    agent = rhostream.make_agent(state=state, actions=["up", "down"], allow=allow, seed=0)
    for _ in range(600):
        next_x = x + (1 if (action := agent.act(x)) == "up" else -1)
        agent.observe(x, action, 10 * (x == 3), next_x)
        x = next_x
    assert agent.rho == pytest.approx(5, abs=0.1)


def test_a_periodic_field_wraps():
    agent = rhostream.make_agent(state={"hour": {"period": 24}}, actions=1, cost="hour")
    agent.observe_many([1] * 40 + [2401], [0] * 41, None, [25] * 41)
    assert (agent.reward_rate, agent.outliers) == (-1, 0)


def test_nested_chained_comparisons_evaluate_each_operand_once():
    text = "x"
    lookups = []
    for _ in range(12):
        text = f"0 < ({text}) < 2"
    formula = Formula("cost", text, {"x": None}, LabelEncoder())
    assert (formula(lambda name: lookups.append(name) or 1.5), lookups) == (1, ["x"])
