"""Explanations of single states, and policy slices."""

import json
import math
from itertools import pairwise
from random import Random

import pytest

from rhostream.errors import Refusal
from rhostream.reporting.explanation import explain_state, parse_state
from rhostream.reporting.policy_slice import PolicySlice
from rhostream.reporting.status import WorkerStatus, build_status
from rhostream_agents.learner import PlanType
from rhostream_agents.registry import BUILT_IN_LEARNERS
from support.harness import AgentHarness
from support.servers import QUEUE_SETTINGS, get_error_line, run_cli

ROOM_SETTINGS = {"algorithm": None, "states": None, "actions": ["off", "on"]}
ROOM_SETTINGS |= {"state": {"room": "reading", "noise": "reading"}}


def refresh_plans(harness):
    for purpose in PlanType:
        harness.state.agent.planning.update_plan(purpose)
    return harness.state


def get_explanation(harness, **field_values):
    agent = refresh_plans(harness)
    texts = {name: str(value) for name, value in field_values.items()}
    state = parse_state(agent, texts) if field_values else agent.latest_state
    return explain_state(
        harness.state, build_status(harness.processor, WorkerStatus(), harness.now), state
    )


def get_slice(harness, *axes):
    policy_slice = PolicySlice(refresh_plans(harness), harness.state.latest_state, list(axes))
    return policy_slice.build_header(), list(policy_slice.iter_rows())


def train_bandit(rewards, visit_count=200, **settings):
    """Return a harness trained on self-transitions of state 0, with mean `rewards` by action."""
    harness = AgentHarness(**settings)
    rng = Random(0)
    steps = [*enumerate(rewards)] * visit_count
    harness.send_messages(*([0, action, rng.gauss(mean, 1), 0] for action, mean in steps))
    return harness


def train_heater(**settings):
    harness = AgentHarness(**ROOM_SETTINGS | settings)
    rng = Random(0)
    room = 20.0
    for _ in range(1500):
        state = {"room": room, "noise": rng.random()}
        is_on = rng.random() < (0.8 if room < 20 else 0.2)
        room += 0.6 * is_on - 0.3 + rng.gauss(0, 0.05)
        reward = -((room - 20) ** 2)
        harness.send_messages([state, "on" if is_on else "off", reward, state | {"room": room}])
    return harness


@pytest.mark.parametrize("algorithm", ["model-based", "r-learning", "q-learning", "sarsa"])
def test_each_action_has_its_value_uncertainty_and_visit_count(algorithm):
    explanation = get_explanation(train_bandit([1, 3], algorithm=algorithm), state=0)
    assert (explanation.action, explanation.reason, explanation.best) == (1, "best", 1)
    worse_action, better_action = explanation.actions
    assert 0.5 < better_action.value - worse_action.value < 3
    assert better_action.tries == pytest.approx(200, abs=1)  # SARSA waits for the next action
    assert 0.05 < better_action.uncertainty < 0.6
    assert worse_action.probability + better_action.probability == pytest.approx(1)


@pytest.mark.parametrize("algorithm", BUILT_IN_LEARNERS)
@pytest.mark.parametrize("field", [4, {"min": 0, "max": 4, "bins": 4}, "reading", "count"])
def test_every_learner_has_an_explanation_and_a_policy_slice(algorithm, field):
    harness = AgentHarness(algorithm=algorithm, states=None, state={"x": field, "y": ["a", "b"]})
    assert get_explanation(harness, x=1, y="a").reason in ("exploring", "best")
    harness.send_messages(
        *([[n % 4, "a"], n % 3 % 2, n % 5, [(n + 1) % 4, "a"]] for n in range(300))
    )
    assert get_explanation(harness).state == {"x": 3, "y": "a"}
    header, rows = get_slice(harness)
    assert [len(axis.values) for axis in header["axes"]] == [len(rows[0]), len(rows)]


def test_few_visits_and_near_ties_are_uncertain():
    assert (
        "seldom been tried" in get_explanation(train_bandit([1, 9], visit_count=1), state=0).unsure
    )
    assert (
        "as good" in get_explanation(train_bandit([1, 1], algorithm="model-based"), state=0).unsure
    )
    # Action 1 is never taken. After enough visits, it is assumed to be masked.
    assert "as good" in get_explanation(train_bandit([1], visit_count=20), state=0).unsure
    assert get_explanation(train_bandit([1], visit_count=200), state=0).unsure is None
    ((certain_cell, unvisited_cell, *_),) = get_slice(train_bandit([1, 9]))[1]
    ((rare_cell, *_),) = get_slice(train_bandit([1, 9], visit_count=1))[1]
    assert [(c.action, c.unsure) for c in (certain_cell, rare_cell, unvisited_cell)] == [
        (1, False),
        (1, True),
        (None, False),
    ]


def test_the_reason_distinguishes_exploration_allow_and_the_baseline():
    explanation = get_explanation(train_bandit([1], algorithm="model-based"), state=0)
    assert (explanation.action, explanation.reason, explanation.best) == (1, "exploring", 0)
    explanation = get_explanation(
        train_bandit([1, 2, 9], actions=3, allow={2: "state > 0"}), state=0
    )
    assert (explanation.action, explanation.reason, explanation.actions[2].allowed) == (
        1,
        "forbidden",
        False,
    )
    explanation = get_explanation(train_bandit([1, 9], mode="shadow", baseline="0"), state=0)
    assert (explanation.action, explanation.reason, explanation.best, explanation.rule) == (
        0,
        "the rule",
        1,
        0,
    )


def test_the_reason_reports_a_hold():
    topics = {"inputs": {"room": {"topic": "room"}}, "output": {"topic": "set"}, "every": "15m"}
    rules = {"cost": "room", "baseline": "'on' if room < 20 else 'off'", "hold": {"on": "1h"}}
    harness = AgentHarness(**ROOM_SETTINGS | topics | rules | {"state": {"room": "reading"}})
    for room in (19, 21):
        harness.publish_reading("room", room)
        assert harness.run_tick() == "on"
    for explanation in (get_explanation(harness), get_explanation(harness, room=25)):
        assert (explanation.action, explanation.reason) == ("on", "held")
    explanation = get_explanation(harness, room=25, held=0)
    assert (explanation.action, explanation.reason) == ("off", "the rule")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"fallback": "on"}, ("on", "the fallback")),
        ({"fallback": "on", "baseline": "'on' if room < 20 else 'off'"}, ("on", "the fallback")),
        ({}, (None, "nobody")),
    ],
)
def test_the_explanation_matches_the_command_during_an_input_fault(settings, expected):
    topics = {"inputs": {"room": {"topic": "room"}}, "output": {"topic": "set"}, "every": "15m"}
    harness = AgentHarness(
        **ROOM_SETTINGS | topics | settings | {"state": {"room": "reading"}},
        cost="room",
        mode="live",
    )
    harness.publish_reading("room", "unavailable")
    assert harness.run_tick() == expected[0]
    explanation = get_explanation(harness, room=25)
    assert (explanation.action, explanation.reason) == expected


def test_the_explanation_matches_the_reply_to_a_device():
    frozen_harness = AgentHarness(mode="frozen", baseline="1")
    mixed_harness = AgentHarness()
    mixed_harness.send_messages([0, 0, 1, 0], source="unguarded")
    for harness in (frozen_harness, mixed_harness):
        (reply,) = harness.send_messages({"state": 2, "baseline": 1}, kind="step")
        assert (reply["action"], get_explanation(harness, state=2).reason) == (1, "the rule")
    assert get_explanation(frozen_harness, state=2).actions[1].probability == 1


def test_pure_noise_gives_no_relevant_field_and_no_certain_cell():
    harness = AgentHarness(**ROOM_SETTINGS)
    rng = Random(0)
    states = [[rng.random(), rng.random()] for _ in range(801)]
    harness.send_messages(
        *([s, rng.randrange(2), rng.gauss(0, 1), next_state] for s, next_state in pairwise(states))
    )
    header, rows = get_slice(harness)
    assert header["matter"] == []
    assert all(cell.unsure for row in rows for cell in row)


def test_the_slice_shows_relevant_fields_and_differences_from_the_baseline():
    harness = train_heater(mode="live")
    header, rows = get_slice(harness)
    horizontal_axis = header["axes"][0]
    assert (header["matter"], horizontal_axis.name) == (["room"], "room")
    assert 12 <= len(horizontal_axis.values) <= 30
    certain_actions = {
        room: cell.action
        for room, cell in zip(horizontal_axis.values, rows[0], strict=True)
        if not cell.unsure
    }
    assert {action for room, action in certain_actions.items() if room < 19.8} == {1}
    assert {action for room, action in certain_actions.items() if room > 20.2} == {0}
    assert "near this state" in get_explanation(harness, room=40, noise=0.5).unsure

    harness.change_settings(baseline="'on' if room < 19.5 else 'off'")
    cells = zip(horizontal_axis.values, get_slice(harness)[1][0], strict=True)
    differing_rooms = [room for room, cell in cells if cell.action != cell.rule]
    assert 19.5 <= min(differing_rooms) < max(differing_rooms) < 20.2


def test_a_callers_baseline_is_shown_in_visited_states():
    harness = AgentHarness(algorithm="model-based")
    for step in range(30):
        harness.send_messages({"state": step % 2, "baseline": step % 2, "reward": 1}, kind="step")
    assert [cell.rule for cell in get_slice(harness)[1][0]] == [0, 1, None, None]


def test_a_prediction_learner_has_values_but_no_actions():
    ((visited_cell, unvisited_cell, *_),) = get_slice(
        train_bandit([5, 5], algorithm="td", discount=0.5)
    )[1]
    assert (visited_cell.action, visited_cell.value) == (None, pytest.approx(10, abs=1))
    assert math.isnan(unvisited_cell.value)


@pytest.mark.parametrize(
    ("field_values", "pattern"),
    [
        ({"rom": 1}, "did you mean 'room'"),
        ({"room": 1}, "'noise' is missing"),
        ({"room": "warm", "noise": 0}, "state.room: 'warm'"),
    ],
)
def test_an_invalid_state_error_names_the_field(field_values, pattern):
    with pytest.raises(Refusal, match=pattern):
        get_explanation(AgentHarness(**ROOM_SETTINGS), **field_values)


def test_the_command_the_endpoint_and_the_policy_table(start_service, connect_device):
    service = start_service(QUEUE_SETTINGS)
    sender = connect_device(service.broker_port)
    frequent_state = [3, 3]
    rare_state = [4, 0]
    for action, reward in [("accept", 8), ("reject", 0)] * 30:
        sender.publish_message(
            "rhostream/queue/transitions/a",
            [frequent_state, action, reward, frequent_state],
            wait=False,
        )
    sender.publish_message(
        "rhostream/queue/transitions/a", [rare_state, "accept", 1, frequent_state]
    )
    assert service.wait_for_transitions("queue", 61)["unsure"] == [16]

    def run_command(*arguments):
        return run_cli(*arguments, "--http", service.http_address)

    explanation = json.loads(run_command("explain", "queue", "free=3", "priority=3").stdout)
    assert explanation == json.loads(
        service.request_path("/api/agents/queue/explain?free=3&priority=3")[1]
    )
    assert (explanation["action"], explanation["reason"]) == ("accept", "best")
    assert [(summary["action"], summary["tries"]) for summary in explanation["actions"]] == [
        ("reject", 30),
        ("accept", 30),
    ]
    assert (
        "recommends accept, but is unsure"
        in run_command("explain", "queue", "--format", "table").stdout
    )
    assert "state.free: 11 is not" in get_error_line(
        run_command("explain", "queue", "free=11", "priority=0")
    )
    assert service.request_path("/api/agents/queue/explain?free=3")[0] == 400
    rows = [line.split() for line in run_command("policy", "queue").stdout.splitlines()]
    assert [row[:3] for row in rows if "unsure" in row] == [["4", "0", "accept"]]

    for row_count, expected in ((0, []), (1, [1]), (3, [8, 0, 1]), (99, [8, 0] * 30 + [1])):
        records = json.loads(
            service.request_path(f"/api/agents/queue/history?last={row_count}")[1]
        )["records"]
        assert [record["reward"] for record in records] == expected
