import json
from random import Random

import msgpack
import numpy as np
import pytest

import rhostream
from rhostream_envs.model import model_of
from rhostream_envs.solver import compute_gain, solve
from support.harness import AgentHarness
from support.streams import train_on_columns

BANDIT_SETTINGS = {"algorithm": "q-learning", "discount": 0}


def send_step(harness, **message):
    (reply,) = harness.send_messages(message, kind="step")
    return reply


def test_executed_action_is_learned_and_pending_step_survives_a_crash():
    harness = AgentHarness(**BANDIT_SETTINGS)
    assert send_step(harness, state=0, allowed=[1], id="a") == {
        "action": 1,
        "probability": 1,
        "id": "a",
    }
    harness.simulate_crash()
    send_step(harness, state=1, reward=5, allowed=[1])
    final_reply = send_step(harness, state=2, reward=7, executed=0, terminated=True)
    assert final_reply == {"action": None, "probability": None}
    send_step(harness, state=3, reward=100)
    expected = train_on_columns([[0, 1], [1, 0], [5, 7], [1, 2]], **BANDIT_SETTINGS, states=4)
    assert str(harness.values) == str(expected.values)


def test_duplicate_id_gets_the_same_answer_and_is_learned_once():
    harness = AgentHarness(algorithm="random", actions=1000)
    answers = [send_step(harness, state=0, reward=1, id=request_id) for request_id in range(3)]
    harness.simulate_crash()
    assert [
        send_step(harness, state=0, reward=1, id=request_id) for request_id in (2, 1)
    ] == answers[:0:-1]
    assert (harness.agent.statistics.transition_count, harness.processor.duplicate_count) == (2, 2)


@pytest.mark.parametrize(
    ("settings", "times", "expected_count"),
    [
        ({}, [0, 1, 5000, 5001], 2),
        ({}, [0, 172_800, 345_600, 518_400], 2),  # the step interval is two days
        ({"step_timeout": 5}, [0, 4, 10, 12], 2),
    ],
)
def test_steps_are_not_joined_after_a_timeout(settings, times, expected_count):
    harness = AgentHarness(**settings)
    for harness.now in times:
        send_step(harness, state=0, reward=1)
    assert (harness.agent.statistics.transition_count, harness.processor.unjoined_count) == (
        expected_count,
        1,
    )


def test_refused_step_echoes_its_id_without_changing_state():
    harness = AgentHarness()
    assert send_step(harness, state=0, baseline=1) == {"action": 1, "probability": 1}
    harness.simulate_crash()
    initial_state = harness.serialize_state()
    for invalid_fields, expected_text in (
        ({}, "baseline: is missing"),
        ({"baseline": 0, "action": 1}, "'action' is not"),
    ):
        reply = send_step(harness, state=1, reward=1, id=7, **invalid_fields)
        assert reply["id"] == 7
        assert expected_text in reply["message"]
    assert harness.serialize_state() == initial_state
    assert (
        harness.send_messages(msgpack.packb({"state": 1, "baseline": 0}), kind="step")[0]["action"]
        == 0
    )


def test_a_client_with_only_paho_and_json_learns_access_control(
    start_service, mosquitto, connect_device
):
    service = start_service('[agents.queue]\nenv = "access-control"', mosquitto.url)
    client = connect_device(mosquitto.port, "rhostream/queue/action/d")
    env = rhostream.make_env("access-control")
    message = {"state": env.reset(seed=0)[0]}
    for request_id in range(6001):
        allowed = ["reject", "accept"] if message["state"]["free"] else ["reject"]
        client.publish_message(
            "rhostream/queue/step/d",
            message | {"id": request_id, "allowed": allowed},
            0,
            wait=False,
        )
        answer = client.receive_message()
        assert len(answer.payload) < 256
        state, reward, *_ = env.step(json.loads(answer.payload)["action"])
        message = {"state": state, "reward": reward}
    policy = np.array(
        [-1 if a is None else a for a in service.wait_for_transitions("queue", 6000)["policy"]]
    )
    assert compute_gain(model_of(env), policy) >= 0.98 * solve(model_of(env)).optimum


@pytest.mark.parametrize("algorithm", ["r-learning", "model-based"])
def test_slow_action_among_fast_actions_is_learned_without_a_timeout(algorithm):
    """Action 1 takes 15 minutes, and earns ten times the reward per second."""
    harness = AgentHarness(algorithm=algorithm, states=1, seed=0)
    outcome = {}
    for _ in range(600):
        seconds = [10, 900][action := send_step(harness, state=0, **outcome)["action"]]
        harness.now += seconds
        outcome = {"reward": seconds * [1, 10][action], "duration": seconds}
    harness.simulate_crash()
    assert (
        harness.agent.statistics.transition_count,
        harness.agent.missing_rewards.missing_counts.sum(),
    ) == (599, 0)
    assert harness.state.policy_view.get_greedy_action((0,), None) == 1


def test_action_that_crashes_its_device_is_avoided_and_excluded_from_rho():
    harness = AgentHarness(algorithm="model-based", states=1, seed=0)
    rng = Random(0)
    outcome = {}
    for _ in range(3000):
        action = send_step(harness, state=0, **outcome)["action"]
        outcome = {} if action and rng.random() < 0.6 else {"reward": [1, 1.5][action]}
    assert harness.agent.missing_rewards.total_missing
    policy_view = harness.state.policy_view
    estimate = policy_view.get_estimate()
    assert (policy_view.get_greedy_action((0,), None), estimate.settled, estimate.interval) == (
        0,
        False,
        None,
    )
    assert estimate.rho == pytest.approx(1, abs=0.02)
    assert "avoids actions that lose rewards" in estimate.caveat
