"""Each update rule on a small table, compared with analytically computed values."""

import math

import numpy as np
import pytest

import rhostream

approx = pytest.approx


def make_textbook_agent(algorithm, **settings):
    defaults = {"states": 3, "actions": 2, "initial_value": 0, "step_size": 0.5}
    return rhostream.make_agent(algorithm, **defaults | settings)


def test_q_learning_with_masks_durations_and_episode_ends():
    agent = make_textbook_agent("q-learning", discount=0.5)
    agent.observe(1, 1, 8, 2)  # Q(1,1) = 4
    agent.observe(0, 0, 2, 1, duration=2)  # (2 + 0.25 * 4) / 2
    agent.observe(0, 1, 2, 1, next_allowed=[0])  # (2 + 0.5 * 0) / 2
    agent.observe(2, 0, 2, 1, terminated=True)  # 2 / 2
    agent.observe(2, 1, 2, 1, truncated=True)  # (2 + 0.5 * 4) / 2
    assert agent.values.tolist() == [[1.5, 1], [0, 4], [1, 2]]
    assert agent.rho is None


@pytest.mark.parametrize("rate_settings", [{"eta": 0.5}, {"rho_step_size": 0.25}])
def test_differential_q_update(rate_settings):
    agent = make_textbook_agent("differential-q", **rate_settings)
    agent.observe(0, 1, 4, 1)  # error 4: Q = 2, rho = 1
    agent.observe(1, 0, 1, 0, duration=2)  # error 1 - 2 + 2 = 1: Q = 0.5, rho = 1.25
    assert (agent.values.tolist(), agent.rho) == ([[0, 2], [0.5, 0], [0, 0]], 1.25)


def test_sarsa_takes_the_next_action_from_the_same_source():
    agent = make_textbook_agent("sarsa", discount=1)
    agent.observe(1, 1, 8, 2, next_action=0)  # Q(1,1) = 4
    agent.observe(0, 0, 2, 1, source="a")
    agent.observe(0, 1, 2, 1, source="b")
    assert agent.values[0].tolist() == [0, 0]
    agent.observe(1, 0, 0, 2, source="b")  # Q(0,1) = (2 + Q(1,0)) / 2
    agent.observe(1, 1, 0, 2, source="a")  # Q(0,0) = (2 + Q(1,1)) / 2
    assert agent.values[0].tolist() == [3, 1]


def test_average_reward_bootstraps_from_the_next_episodes_first_state():
    agent = make_textbook_agent("r-learning", rho_step_size=0)
    agent.observe(1, 0, 8, 0)  # Q(1,0) = 4
    agent.observe(0, 0, 2, 2, terminated=True)
    agent.observe(1, 1, 0, 2)  # the episode starts in 1: Q(0,0) = (2 + 4) / 2
    assert agent.values[0, 0] == 3


@pytest.mark.parametrize(
    ("second_stream", "expected_value"),
    [
        ({"run": "r", "seq": 1}, 0.5 + 0.5 * 0.25 * 4),
        ({"run": "r", "seq": 2}, 0.5),
        ({"run": "new", "seq": 0}, 0.5),
        ({"source": "other"}, 0.5),
    ],
)
def test_an_eligibility_trace_spans_only_a_contiguous_stream(second_stream, expected_value):
    agent = make_textbook_agent("td", discount=0.5, trace_decay=0.5)
    agent.observe(0, 0, 1, 1, run="r", seq=0)
    agent.observe(1, 0, 4, 2, **second_stream)
    assert agent.values[:, 0].tolist() == [expected_value, 2, 0]


def test_actor_critic_update():
    agent = make_textbook_agent("actor-critic", discount=1, actor_step_size=1)
    agent.observe(0, 1, 4, 1)  # error 4: V = 2; h = 4 * (-1/2, 1/2)
    assert agent.values[0, 0] == 2
    assert agent._agent.learner.policy().table[0].tolist() == [-2, 2]


def test_reinforce_update():
    agent = make_textbook_agent("reinforce", discount=0.5)
    agent.observe(0, 1, 2, 1)
    assert agent.greedy(0) is None
    agent.observe(1, 0, 4, 2, terminated=True)  # G = 4 and 4; the second is weighted by 0.5
    assert agent.greedy(0) == 1
    assert agent._agent.learner.policy().table[:2].tolist() == [[-1, 1], [0.5, -0.5]]


@pytest.mark.parametrize(
    ("schedule", "value"),
    [
        ({"power": 1}, 5),  # the mean of 2, 4 and 9
        ({"start": 1, "end": 0, "steps": 2}, 3),  # steps of 1, 1/2 and 0
        ({"power": 1, "min": 0.5}, 6),
    ],
)
def test_step_size_schedules(schedule, value):
    agent = make_textbook_agent("q-learning", discount=0, step_size=schedule)
    agent.observe_many([0] * 3, [0] * 3, [2, 4, 9], [1] * 3)
    assert agent.values[0, 0] == approx(value)


@pytest.mark.parametrize(
    ("exploration", "probability"),
    [({"temperature": 2}, 1 / (1 + math.exp(-1))), ({"epsilon": 0.3}, 0.85)],
)
def test_exploration_probabilities(exploration, probability):
    agent = make_textbook_agent("q-learning", seed=0, **exploration)
    agent.observe(0, 1, 4, 1)
    assert np.mean([agent.act(0) for _ in range(5000)]) == approx(probability, abs=0.02)


def test_discounted_learners_try_each_allowed_action_first():
    agent = rhostream.make_agent("q-learning", states=1, actions=3, epsilon=0)
    agent.observe(0, 0, 100, 0)
    assert {agent.act(0, allowed=[0, 2]) for _ in range(20)} == {2}


@pytest.mark.parametrize("algorithm", ["r-learning", "differential-q"])
def test_a_diverging_learner_is_stopped_with_its_last_stable_policy(algorithm):
    settings = {"states": 1, "actions": 2, "initial_value": 0, "step_size": 0.1}
    agent = rhostream.make_agent(algorithm, rho_step_size=0.1, **settings)
    agent.observe_many([0] * 2000, [0, 1] * 1000, [0, 1] * 1000, [0] * 2000)
    last_stable_estimates = agent.values.tolist(), agent.rho
    with pytest.warns(RuntimeWarning, match="diverged"):
        agent.observe_many([0] * 900, [0, 1] * 450, [5] * 900, [0] * 900, duration=[1e4] * 900)
    assert agent.diverged
    assert (agent.values.tolist(), agent.rho, agent.greedy(0)) == (*last_stable_estimates, 1)
    assert agent.transitions == 2900
