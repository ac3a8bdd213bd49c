"""The published policy chooses as the service and an in-process agent do."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest

from rhostream.protocol import policies
from rhostream_agents.learner import PlanType
from rhostream_agents.transitions import UNREWARDED
from support.harness import AgentHarness, make_transitions

FIELDS = {
    "table": 10,
    "bins": {"min": 0, "max": 10, "bins": 4},
    "tiles": {"min": 0, "max": 10, "tiles": 4},
}


def make_rows(field, loss_rates=(0, 0), row_count=1500):
    """Return transitions in which action 1 has a slightly higher reward for x > 2."""
    rng = np.random.default_rng(0)
    x = rng.integers(10, size=row_count + 1) if field == "table" else 10 * rng.random(row_count + 1)
    action = rng.integers(2, size=row_count)
    flags = UNREWARDED * (rng.random(row_count) < np.array(loss_rates)[action])
    reward = 1 + 0.05 * action * (x[:-1] - 2) + rng.normal(0, 0.01, row_count)
    return make_transitions(x[:-1], action, reward, x[1:], flags=flags)


def train_harness(algorithm, field, rows, mode, **settings):
    harness = AgentHarness(algorithm=algorithm, states=None, state={"x": FIELDS[field]}, **settings)
    harness.state.agent.apply_transitions(rows, is_frozen=False)
    harness.change_settings(mode=mode)
    for purpose in PlanType:
        harness.state.agent.planning.update_plan(purpose)
    return harness


def assert_agreement(harness, states):
    """Assert that a replica has the service's probabilities; return each state's modal action."""
    policy_view = harness.state.policy_view
    modal_actions = []
    feed = policies.PolicyFeed(
        harness.spaces, policy_view.get_policy(), harness.state.agent.problem.ranges
    )
    replica = policies.apply_message(
        None, msgpack.unpackb(msgpack.packb(feed.build_message(None, 0).to_dict()))
    )
    for state in map(harness.spaces.encode_state, states):
        allowed = harness.spaces.rules.restrict_actions(state, None)
        expected = policy_view.get_distribution(state).get_probabilities(allowed)
        assert replica.get_distribution(state).get_probabilities(allowed) == pytest.approx(
            expected, abs=1e-5
        )
        modal_actions.append(max(expected, key=expected.get))
    return modal_actions


@pytest.mark.parametrize("mode", ["live", "frozen"])
@pytest.mark.parametrize("loss_rates", [(0, 0.6), (0.1, 0.17)], ids=["uneven", "nearly even"])
@pytest.mark.parametrize(
    ("algorithm", "field", "settings"),
    [
        ("model-based", "table", {}),
        ("model-based", "bins", {}),
        ("r-learning", "bins", {"temperature": {"power": 0.5}}),
        ("sarsa", "tiles", {}),
    ],
)
def test_missing_rewards_are_corrected_identically(algorithm, field, settings, loss_rates, mode):
    harness = train_harness(algorithm, field, make_rows(field, loss_rates), mode, **settings)
    modal_actions = assert_agreement(
        harness, range(10) if field == "table" else np.arange(0, 10, 0.1)
    )
    if algorithm == "model-based" and loss_rates == (0, 0.6):
        assert set(modal_actions) == {0}


def test_a_large_table_has_no_stale_ranking():
    harness = AgentHarness(states=5000, epsilon=0)
    harness.state.agent.apply_transitions(
        make_transitions([0, 0], [0, 0], [1, 0], [0, 0], flags=[0, UNREWARDED]), False
    )
    assert_agreement(harness, [0, 7])
    harness.state.agent.apply_transitions(make_transitions([7], [1], [5], [0]), False)
    assert assert_agreement(harness, [7]) == [1]


def test_frozen_allow_applies_to_the_reading_and_not_to_the_bin_center():
    rows = make_rows("bins")
    harness = train_harness("q-learning", "bins", rows, "frozen", discount=0.0, allow={1: "x > 9"})
    assert assert_agreement(harness, [8.5, 9.5]) == [0, 1]


def test_a_frozen_linear_policy_omits_an_action_where_it_was_never_available():
    rows = make_rows("bins", row_count=3000)
    rows.action[rows.state[:, 0] > 6] = 0
    rows.reward[:] = 1 + rows.action + 0.05 * rows.state[:, 0]
    masks = np.column_stack([np.ones(len(rows), bool), rows.next_state[:, 0] <= 6])
    harness = train_harness("model-based", "bins", replace(rows, next_allowed=masks), "frozen")
    assert assert_agreement(harness, [3, 9]) == [1, 0]
