"""Health issue detection and the reward timeline."""

import numpy as np
import pytest

from rhostream.reporting.curves import build_curves
from rhostream.reporting.health_issues import WorkerFaults
from rhostream.reporting.status import WorkerStatus, build_status
from rhostream_agents.transitions import BY_BASELINE, BY_LEARNER
from support.harness import AgentHarness, make_transitions

VALID_TRANSITION = [0, 0, 1, 0]
INVALID_TRANSITION = [9, 0, 1, 0]
HOUR = 3600
DAY = 24 * HOUR
TANK_SETTINGS = {
    "states": None,
    "state": {"level": "reading"},
    "every": "15m",
    "inputs": {"level": {"topic": "level", "valid": [0, 100]}},
    "cost": "1 / level",
    "baseline": "0",
}


def read_status(harness, **faults):
    return build_status(harness.processor, WorkerStatus(WorkerFaults(**faults)), harness.now)


def read_health(harness, **faults):
    health = read_status(harness, **faults).health
    return health.level, health.state


def send_rewards(harness, rewards, **columns):
    zeros = np.zeros(len(rewards))
    seq = harness.state.agent.statistics.transition_count
    harness.send_messages(
        harness.encode_batch(make_transitions(zeros, zeros, rewards, zeros, **columns), seq)
    )


def test_agent_is_failing_while_most_messages_are_refused():
    harness = AgentHarness()
    assert read_health(harness) == ("ok", "waiting for transitions")
    harness.send_messages(VALID_TRANSITION, *[INVALID_TRANSITION] * 200)
    (issue,) = read_status(harness).health.troubles
    assert issue.level == "failing"
    assert issue.text.startswith("200 of the last 201 messages were refused; the last, from 's'")
    harness.now += HOUR
    harness.send_messages(*[VALID_TRANSITION] * 1000)
    assert read_health(harness) == ("warning", "refusing")
    harness.send_messages(*[VALID_TRANSITION] * 3000)
    assert read_health(harness) == ("ok", "learning")


def test_single_refusal_is_a_warning_for_ten_minutes():
    harness = AgentHarness()
    harness.send_messages(*[VALID_TRANSITION] * 500)
    harness.send_messages(INVALID_TRANSITION)
    assert read_health(harness) == ("warning", "refusing")
    harness.now += 601
    harness.send_messages(VALID_TRANSITION)
    assert read_health(harness) == ("ok", "learning")


def test_missing_transitions_issue_survives_restart_until_they_arrive():
    def build_transition(seq):
        return {"state": 0, "action": 0, "reward": 1, "next_state": 0, "run": "r", "seq": seq}

    harness = AgentHarness()
    harness.send_messages(build_transition(0))
    harness.send_messages(build_transition(500))
    harness.simulate_crash()
    assert read_health(harness) == ("failing", "missing")
    assert "499 of the last 501" in read_status(harness).health.troubles[0].text
    harness.send_messages(*map(build_transition, range(1, 500)))
    assert read_health(harness) == ("ok", "learning")


def test_repeated_refusals_do_not_evict_other_reasons():
    harness = AgentHarness()
    harness.send_messages([0, 7, 1, 0], [0, 0, "much", 0])
    harness.send_messages(
        *[INVALID_TRANSITION] * 50, *([state, 0, 1, 0] for state in range(10, 60))
    )
    harness.send_messages(*[INVALID_TRANSITION] * 9)
    refusals = read_status(harness).refusals
    assert [refusal.reason for refusal in refusals] == ["bad_state"] * 3 + [
        "bad_reward",
        "bad_action",
    ]
    assert (refusals[0].count, read_status(harness).rejected) == (9, 111)


@pytest.mark.parametrize(("interval", "timeout"), [(1, 600), (HOUR, 2.5 * HOUR)])
def test_stream_is_stalled_after_a_timeout_that_scales_with_its_interval(interval, timeout):
    harness = AgentHarness()
    for _ in range(5):
        harness.now += interval
        harness.send_messages(VALID_TRANSITION)
    harness.now += timeout - 1
    assert read_health(harness) == ("ok", "learning")
    harness.now += 2
    assert read_health(harness) == ("warning", "stalled")
    issues = read_status(harness, broker="disconnected").health.troubles
    assert [issue.kind for issue in issues] == ["broker_lost"]


def test_invalid_input_and_undefined_cost_are_reported():
    harness = AgentHarness(**TANK_SETTINGS)
    for level, expected_kinds in [
        (5, []),
        (5, []),
        (-127, ["bad_input"]),
        (0, ["skipping"]),
        (5, ["skipping"]),
        (5, []),
    ]:
        harness.publish_reading("level", level)
        harness.run_tick()
        assert [issue.kind for issue in read_status(harness).health.troubles] == expected_kinds


@pytest.mark.parametrize(
    ("old_reward", "new_reward", "has_fallen"),
    [(4, 3, True), (4, 3.8, False), (-4, -5, True), (-4, -2, False)],
)
def test_reward_rate_drop_above_ten_percent_is_reported(old_reward, new_reward, has_fallen):
    harness = AgentHarness()
    for minute in range(135):
        harness.now = 60.0 * minute
        send_rewards(harness, np.full(1000, old_reward if minute < 120 else new_reward))
    assert read_health(harness)[1] == ("earning less" if has_fallen else "learning")


def test_learner_below_baseline_is_a_warning():
    harness = AgentHarness()
    by_learner = np.arange(3000) // 70 % 3 == 2
    send_rewards(harness, 1.0 - by_learner, flags=np.where(by_learner, BY_LEARNER, BY_BASELINE))
    assert read_health(harness) == ("warning", "learner worse")


def test_timeline_marks_gaps_and_is_rebuilt_from_the_log():
    harness = AgentHarness(algorithm="model-based")
    for second in [*range(20), *range(60, 70)]:
        harness.now = float(second)
        send_rewards(harness, [second] * 10)
        assert harness.agent.learner.estimate().rho is not None  # plans are not in the log
    original_curves = build_curves(harness.state, 0, harness.now)
    assert (
        original_curves["earned"].tolist()
        == original_curves["end"].tolist()
        == [*range(20), *range(60, 70)]
    )
    assert original_curves["end"][original_curves["after_silence"] == 1].tolist() == [60]
    assert len(set(original_curves["rho"])) == 30
    harness.simulate_crash()
    assert harness.agent.learner.estimate().rho == original_curves["rho"][-1]
    np.testing.assert_equal(build_curves(harness.state, 0, harness.now), original_curves)


def test_timeline_of_a_year_is_bounded_and_detailed_in_every_range():
    harness = AgentHarness()
    times = np.arange(0, 365 * DAY, 2 * HOUR).tolist()
    times = [
        *(time for time in times if not 100 * DAY < time < 110 * DAY),
        *range(365 * DAY, 365 * DAY + HOUR, 5),
    ]
    for harness.now in map(float, times):
        harness.send_messages([0, 0, harness.now // DAY, 0])
    assert len(harness.state.timeline.points) < 1100
    year_curves, hour_curves = (
        build_curves(harness.state, start_time, harness.now)
        for start_time in (0, harness.now - HOUR)
    )
    assert 100 < len(year_curves["end"]) < 130
    assert 100 < len(hour_curves["end"]) < 130
    assert (year_curves["start"][year_curves["after_silence"] == 1] // DAY).tolist() == [110]
    assert np.abs(year_curves["earned"] - year_curves["end"] / DAY).max() < 2


def test_episode_spanning_several_points_is_counted_in_full():
    harness = AgentHarness(algorithm="model-based")
    for step in range(45):
        harness.now = float(step)
        harness.send_messages(
            {"state": 0, "action": 0, "reward": 1, "next_state": 0, "terminated": step % 10 == 9}
        )
    assert harness.agent.learner.estimate().per_episode
    np.testing.assert_equal(
        build_curves(harness.state, 25, harness.now)["earned"], [10] * 20 + [np.nan] * 5
    )


def test_shadow_mode_estimates_advantage_from_unflagged_transitions():
    harness = AgentHarness(algorithm="model-based", mode="shadow")
    rng = np.random.default_rng(0)
    harness.send_messages(
        *([0, action, action, 0] for action in rng.integers(2, size=600).tolist())
    )
    assert harness.agent.learner.estimate().rho == pytest.approx(1)
    assert read_status(harness).advantage == pytest.approx(0.5, abs=0.05)
    assert read_status(harness).earnings["baseline"] == pytest.approx(0.5, abs=0.05)


def test_baseline_curve_is_reward_minus_learner_advantage():
    harness = AgentHarness()
    rng = np.random.default_rng(0)
    for second in range(60):
        harness.now = float(second)
        by_learner = np.full(100, second % 3 == 2)
        flags = np.where(by_learner, BY_LEARNER, BY_BASELINE)
        send_rewards(harness, rng.normal(1 + by_learner, 0.1), flags=flags)
    reward_curves = build_curves(harness.state, 30, harness.now)
    assert reward_curves["earned"].max() == pytest.approx(2, abs=0.05)
    assert reward_curves["baseline"] == pytest.approx(np.ones(30), abs=0.03)
    assert reward_curves["saved"][-1] == pytest.approx(2000, rel=0.01)


def test_first_outage_does_not_mask_the_second():
    harness = AgentHarness()
    for harness.now in [1000, 1060, 1120, 1120 + 20 * HOUR, 1180 + 20 * HOUR]:
        harness.send_messages(VALID_TRANSITION)
    harness.now += 30 * HOUR
    assert (read_health(harness), read_status(harness).active_sources) == (
        ("warning", "stalled"),
        0,
    )
    harness.send_messages(VALID_TRANSITION)
    assert build_curves(harness.state, 0, harness.now)["after_silence"][-2:].tolist() == [1, 1]


def test_device_steps_are_not_joined_across_a_second_outage():
    harness = AgentHarness()
    for harness.now in [1000, 1060, 1120, 1120 + 20 * HOUR, 1180 + 20 * HOUR, 50 * HOUR, 60 * HOUR]:
        harness.send_messages({"state": 0, "reward": 1}, kind="step")
    assert harness.agent.statistics.transition_count == 3
    harness.now += 10 * HOUR  # two consecutive long gaps establish a new interval
    harness.send_messages({"state": 0, "reward": 1}, kind="step")
    assert harness.agent.statistics.transition_count == 4
