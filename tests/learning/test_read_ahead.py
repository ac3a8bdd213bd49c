"""An in-process agent gives the same results whether or not its learner reads ahead."""

from random import Random

import numpy as np
import pytest

import rhostream
from rhostream.storage.encoding import unpack_entry
from rhostream_agents.read_ahead import ReadAhead
from rhostream_agents.transitions import BY_LEARNER, Transitions, expand_masks

STEP_COUNT = 4300
ACTIONS = ["a", "b", "c"]
SPACES = {"state": {"x": {"min": 3, "max": 12}, "y": ["u", "v"]}, "actions": ACTIONS}
LEARNERS = [
    ("r-learning", {}),
    ("differential-q", {"temperature": 0.5}),
    ("q-learning", {"epsilon": {"start": 1, "end": 0, "steps": 3000}}),
    ("sarsa", {"trace_decay": 0.8}),
    ("sarsa", {"discount": 0.9}),
    ("td", {}),
    ("actor-critic", {}),
    ("reinforce", {}),
    ("q-learning", {"state": {"x": {"min": 3, "max": 12, "tiles": 3}, "y": ["u", "v"]}}),
    ("r-learning", {"state": {"x": "reading", "y": ["u", "v"]}}),
]


def run_steps(agent, acts_before_observing):
    """Run a random mix of every kind of step, and return the actions and periodic `rho` values."""
    rng = Random(0)
    state = 3, "u"
    actions = []
    action = agent.act(state)
    for step in range(STEP_COUNT):
        next_values = rng.randint(3, 12), rng.choice("uv")
        reward = 1e9 if step == 2500 else rng.gauss(ACTIONS.index(action) * (state[0] % 2), 1)
        options = rng.choices(
            [
                {},
                {"terminated": False, "truncated": False},
                {"terminated": True},
                {"duration": 0.5},
            ],
            [80, 15, 3, 2],
        )[0]
        mask = ["a", "c"] if rng.random() < 0.1 else None
        options |= {"next_allowed": mask} if mask else {}
        options |= {"source": "other"} if step % 1500 == 700 else {}
        next_state = rng.choice(
            [next_values, list(next_values), dict(zip("xy", next_values, strict=True))]
        )
        next_action = agent.act(next_state, mask) if acts_before_observing else None
        agent.observe(state, action, reward, next_state, **options)
        state, action = next_values, next_action or agent.act(next_state, mask)
        actions.append(action)
        if step % 1100 == 0:
            actions.append(agent.rho)
    return actions


def read_history(agent, path):
    agent.save(path)
    rows = Transitions.from_batches(
        [unpack_entry(entry).transitions for entry in agent._log.entries]
    )
    return rows.get_columns() | {"next_allowed": expand_masks(rows.next_allowed, len(ACTIONS))}


@pytest.mark.parametrize("acts_before_observing", [False, True])
@pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)
def test_actions_values_and_history_are_the_same(
    monkeypatch, tmp_path, algorithm, settings, acts_before_observing
):
    agent, reference = (rhostream.make_agent(algorithm, seed=0, **SPACES | settings) for _ in "ab")
    outcomes = []
    learn_rows = ReadAhead.learn_rows

    def record_outcome(read_ahead, pending):
        outcomes.append(learn_rows(read_ahead, pending))
        return outcomes[-1]

    monkeypatch.setattr(ReadAhead, "learn_rows", record_outcome)
    actions = run_steps(agent, acts_before_observing)
    monkeypatch.setattr(ReadAhead, "learn_rows", lambda read_ahead, pending: False)
    assert actions == run_steps(reference, acts_before_observing)
    np.testing.assert_array_equal(agent.values, reference.values)
    assert (agent.transitions, agent.outliers) == (reference.transitions, 1)
    assert agent.reward_rate == reference.reward_rate
    np.testing.assert_equal(
        read_history(agent, tmp_path / "a"), read_history(reference, tmp_path / "b")
    )
    assert np.mean(outcomes) > 0.9


def create_trained_agent():
    agent = rhostream.make_agent("q-learning", states=2, actions=2)
    for step in range(100):
        agent.observe(1, 1, step % 2, 1)
    return agent


@pytest.mark.parametrize(
    ("transition", "options", "message"),
    [
        ((True, 1, 1, 1), {}, "state: true"),
        ((1, True, 1, 1), {}, "action: true"),
        ((1, 1, True, 1), {}, "reward: true"),
        ((1, 1, float("nan"), 1), {}, "reward: nan"),
        ((1, 1, 1, 2), {}, "next_state: 2"),
        ((1, 1, 1, [True]), {}, "next_state: true"),
        ((1, 1, 1, 1), {"done": True}, "'done' is not a known key"),
        ((1, 1, 1, 1), {"terminated": "no"}, "terminated: 'no'"),
        ((1, 1, 1, 1), {"next_allowed": [5]}, "next_allowed"),
    ],
)
def test_the_value_cache_does_not_bypass_validation(transition, options, message):
    agent = create_trained_agent()
    agent.observe(1, 1, 1, [1])
    with pytest.raises(rhostream.Refusal, match=message):
        agent.observe(*transition, **options)
    assert agent.transitions == 101


def test_a_baseline_is_required_after_its_first_use():
    agent = create_trained_agent()
    assert agent.act(1, baseline=0) == 0
    with pytest.raises(rhostream.Refusal, match="baseline"):
        agent.act(1)


def test_actions_with_a_baseline_keep_their_actor_flags_in_the_history(tmp_path):
    agent = rhostream.make_agent("sarsa", **SPACES, mode="live", seed=0)
    action = agent.act((3, "u"), baseline="a")
    for _ in range(200):
        next_action = agent.act((3, "u"), baseline="a")
        agent.observe((3, "u"), action, 1, (3, "u"))
        action = next_action
    assert (read_history(agent, tmp_path / "a")["flags"] & BY_LEARNER).all()
