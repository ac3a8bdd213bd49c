"""The guard on a system with a hidden store, which its comparison cannot account for."""

import numpy as np
import pytest

import rhostream
from rhostream_agents.safety.lag_detector import LagDetector
from rhostream_agents.transitions import BY_BASELINE, Transitions
from support.guard_systems import PairedSimulation, make_floor_heating_factory


def record_baseline(name, step_count, resolution=None):
    """Return the fields, and the transitions of the simulator's baseline."""
    env = rhostream.make_env(name)
    states = [env.reset(seed=0)[0]]
    actions = []
    for _ in range(step_count):
        if resolution:
            states[-1]["room"] = round(states[-1]["room"] / resolution) * resolution
        actions.append(env.unwrapped.rule(states[-1]))
        states.append(env.step(actions[-1])[0])
    values = np.array([list(state.values()) for state in states])
    rows = Transitions.from_columns(
        state=values[:-1],
        action=actions,
        reward=np.zeros(step_count),
        next_state=values[1:],
        flags=np.full(step_count, BY_BASELINE),
    )
    return rhostream.make_agent(env=name).spaces.problem.fields, rows


@pytest.mark.parametrize("settings", [{}, {"allow": {"off": "room > 19"}}])
def test_loss_limit_holds_and_no_saving_is_claimed(settings):
    twins = PairedSimulation(
        make_floor_heating_factory("time-of-use", **settings), seed=1
    ).run_until(12_000)
    assert twins.compute_max_shortfall() < 0.02
    assert -0.01 < twins.agent.cumulative_advantage / abs(sum(twins.baseline_rewards)) <= 0
    assert twins.agent.advantage is None
    assert "room responds to earlier actions" in twins.agent.advantage_verdict


@pytest.mark.parametrize(
    ("name", "resolution", "expected"),
    [
        ("floor-heating", None, 0),
        ("house", None, None),
        ("house", 0.1, None),
        ("home-battery", None, None),
    ],
)
def test_only_a_hidden_store_is_detected(name, resolution, expected):
    fields, rows = record_baseline(name, 8000, resolution)
    (detector := LagDetector()).add_rows(rows, fields)
    assert detector.lagged_field == expected


def test_detection_does_not_depend_on_batches_or_other_streams():
    (fields, rows), (_, other_rows) = (record_baseline("floor-heating", 3000) for _ in range(2))
    other_rows.stream[:] = 1
    other_rows.action[:] = 0
    interleaved_rows = Transitions.from_batches([rows, other_rows])[
        np.arange(6000).reshape(2, -1).T.ravel()
    ]
    single_batch = LagDetector()
    many_batches = LagDetector()
    single_batch.add_rows(rows, fields)
    for start in range(0, len(interleaved_rows), 77):
        many_batches.add_rows(interleaved_rows[start : start + 77], fields)
    assert (many_batches.lagged_field, many_batches.step_count) == (0, single_batch.step_count)
    assert np.array_equal(many_batches.window, single_batch.window)


def test_floor_heating_response_is_delayed():
    """One step of heating has no immediate effect on the room, and peaks over an hour later."""
    temperatures = []
    for first_action in (0, 2):
        (env := rhostream.make_env("floor-heating").unwrapped).reset(seed=0)
        temperatures.append(
            [env.step(action) and env._temperatures[0] for action in [first_action] + [0] * 40]
        )
    response = np.subtract(temperatures[1], temperatures[0])
    assert response[0] == 0
    assert 10 < response.argmax() < 18
