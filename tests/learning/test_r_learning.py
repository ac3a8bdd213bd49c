"""Tests of R-learning against a worked example and known optima."""

import msgpack
import numpy as np
import pytest

import rhostream
from support.streams import (
    compute_relative_gain,
    record_threshold_policy,
    train_in_simulation,
    train_on_columns,
)

TEXTBOOK_SETTINGS = {
    "states": 2,
    "actions": 2,
    "initial_value": 0,
    "step_size": 0.5,
    "rho_step_size": 0.25,
}
# The worked example, with v = max Q(s', .):
#   v = 0: Q(0,1) = 0 + (4 - 0 + 0 - 0) / 2 = 2;      greedy: rho = 0 + (4 + 0 - 2 - 0) / 4 = 0.5
#   v = 2: Q(1,0) = 0 + (1 - 0.5 + 2 - 0) / 2 = 1.25; greedy: rho += (1 + 2 - 1.25 - 0.5) / 4
#   v = 2: Q(0,0) = 0 + (0 - 0.8125 + 2 - 0) / 2 = 0.59375; not greedy
#   v = 2: Q(0,1) = 2 + (2 - 0.8125 + 2 - 2) / 2 = 2.59375; rho += (2 + 2 - 2.59375 - 0.8125) / 4
TRANSITIONS = [[0, 1, 4, 1], [1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 2, 0]]
EXPECTED_VALUES = [[0.59375, 2.59375], [1.25, 0]]
EXPECTED_RHO = 0.9609375


def test_local_agent_matches_the_worked_example():
    agent = rhostream.make_agent("r-learning", **TEXTBOOK_SETTINGS)
    assert agent.rho is None
    for transition in TRANSITIONS:
        agent.observe(*transition)
    assert agent.values.tolist() == EXPECTED_VALUES
    assert agent.rho == agent.rho_iterate == EXPECTED_RHO


@pytest.mark.parametrize("is_embedded", [False, True])
def test_every_message_format_matches_the_worked_example(
    request, start_service, connect_device, is_embedded
):
    agent_table = "".join(f"{key} = {value}\n" for key, value in TEXTBOOK_SETTINGS.items())
    agent_names = ["lists", "maps", "msgpack", "sdk", "arrays"]
    agent_table += 'algorithm = "r-learning"\n'
    settings = "".join(f"[agents.{name}]\n{agent_table}" for name in agent_names)
    service = start_service(
        settings, None if is_embedded else request.getfixturevalue("mosquitto").url
    )
    sender = connect_device(service.broker_port)
    for transition in TRANSITIONS:
        message = dict(zip(["state", "action", "reward", "next_state"], transition, strict=True))
        sender.publish_message("rhostream/lists/transitions/a", transition)
        sender.publish_message("rhostream/maps/transitions/a", message)
        sender.publish_message("rhostream/msgpack/transitions/a", msgpack.packb(message))
    with rhostream.connect_sync("sdk", service.broker_url) as agent:
        for transition in TRANSITIONS:
            agent.observe(*np.array(transition))
    with rhostream.connect_sync("arrays", service.broker_url) as agent:
        agent.observe_many(*np.array(TRANSITIONS).T)
    for name in agent_names:
        report = service.wait_for_transitions(name, 4)
        assert report["values"] == EXPECTED_VALUES
        assert report["rho"] == report["rho_iterate"] == EXPECTED_RHO
        assert report["policy"] == [1, 0]


@pytest.mark.parametrize(("h", "optimum"), [(0.5, 3.734421), (0.25, 2.747642)])
def test_learns_access_control(h, optimum):
    simulation = train_in_simulation("r-learning", "access-control", 300_000, env_args={"h": h})
    assert simulation.agent.rho == pytest.approx(optimum, rel=0.02)
    assert compute_relative_gain(simulation) >= 0.99


def test_fixed_policy_is_evaluated_and_only_observed_actions_are_greedy():
    states, actions, rewards, next_states = record_threshold_policy(200_000)
    observed_pairs = set(zip(states.tolist(), actions.tolist(), strict=True))
    for shift in (0, -100):
        agent = train_on_columns((states, actions, rewards + shift, next_states))
        assert agent.rho - shift == pytest.approx(3.666296, rel=0.02)
        policy = enumerate(map(agent.greedy, range(44)))
        greedy_pairs = {(state, action) for state, action in policy if action is not None}
        assert greedy_pairs == observed_pairs


def test_unobserved_action_has_nan_value():
    agent = rhostream.make_agent("r-learning", states=2, actions=["stay", "go"])
    agent.observe(0, "go", -5, 1)
    assert np.isnan(agent.values).tolist() == [[True, False], [True, True]]
    assert (agent.greedy(0), agent.greedy(1), agent.rho) == ("go", None, -5)


def test_ties_are_broken_randomly_and_exploration_respects_allowed():
    greedy_agent = rhostream.make_agent(
        "r-learning", states=1, actions=3, initial_value=0, epsilon=0
    )
    assert {greedy_agent.act(0) for _ in range(200)} == {0, 1, 2}
    exploring_agent = rhostream.make_agent("r-learning", states=1, actions=3, epsilon=1)
    assert {exploring_agent.act(0, allowed=[0, 2]) for _ in range(200)} == {0, 2}
