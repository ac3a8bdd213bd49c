"""Each `observe` is matched to the `act` that chose its action."""

import json
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream.sdk.acting import ActingAgent
from rhostream.sdk.outbox_writer import OutboxWriter
from rhostream.storage.encoding import unpack_entry
from rhostream_agents.transitions import ACTOR, BY_BASELINE, BY_LEARNER, Transitions

SOURCE_COUNT = 20
ROUND_COUNT = 100
STATE_FIELDS = {"x": "reading", "y": "reading"}


@pytest.fixture
def actor_flags(monkeypatch):
    """The actor flag of every selected action, in order."""
    actors = []
    select_action = ActingAgent._select_action

    def record_selection(*arguments):
        action, record = select_action(*arguments)
        actors.append(record.flags)
        return action, record

    monkeypatch.setattr(ActingAgent, "_select_action", record_selection)
    return actors


def run_fleet(agent, method, state_kind, has_source_names, after_round=lambda: None):
    """Act and observe for all sources. Each reward's fraction encodes the index of its action."""
    rng = Random(0)
    for round_index in range(ROUND_COUNT):
        states = [[rng.uniform(15, 25), rng.uniform(100, 900)] for _ in range(SOURCE_COUNT)]
        states = [[20.0, 500.0]] * SOURCE_COUNT if state_kind == "identical" else states
        sources = [
            {"source": f"s{index}"} if has_source_names else {} for index in range(SOURCE_COUNT)
        ]
        if method == "observe_vector":
            actions = agent.act_many(states, baselines=[0] * SOURCE_COUNT)
        else:
            actions = [agent.act(s, baseline=0, **k) for s, k in zip(states, sources, strict=True)]
        if state_kind == "rounded":
            states = [[round(x, 1), round(y)] for x, y in states]
        rewards = 1 + (round_index * SOURCE_COUNT + np.arange(SOURCE_COUNT)) * 1e-6
        if method == "observe_vector":
            done_flags = [False] * SOURCE_COUNT
            agent.observe_vector(states, actions, rewards, states, done_flags, done_flags)
        else:
            for index in rng.sample(range(SOURCE_COUNT), SOURCE_COUNT):
                step = states[index], actions[index], rewards[index], states[index]
                step = [[part] for part in step] if method == "observe_many" else step
                getattr(agent, method)(*step, **sources[index])
        after_round()


def assert_actors(rewards, flags, actor_flags):
    expected = np.array(actor_flags)[np.rint((np.array(rewards) - 1) * 1e6).astype(int)]
    assert len(expected) == SOURCE_COUNT * ROUND_COUNT
    assert min((expected == BY_LEARNER).sum(), (expected == BY_BASELINE).sum()) > 100
    assert np.count_nonzero(np.array(flags) & ACTOR != expected) == 0


def read_history(agent, tmp_path):
    agent.save(tmp_path / "agent")
    return Transitions.from_batches(
        [unpack_entry(entry).transitions for entry in agent._log.entries]
    )


def make_guarded_agent(**settings):
    return rhostream.make_agent("r-learning", state=STATE_FIELDS, actions=2, seed=0, **settings)


@pytest.mark.parametrize(
    ("method", "state_kind", "has_source_names"),
    [
        *((m, kind, False) for m in ("observe", "observe_many") for kind in ("exact", "rounded")),
        *(("observe", kind, True) for kind in ("exact", "rounded", "identical")),
        ("observe_many", "identical", True),
        ("observe_vector", "identical", False),
        ("observe_vector", "rounded", False),
    ],
)
def test_local_agent_credits_the_actor(actor_flags, tmp_path, method, state_kind, has_source_names):
    run_fleet(agent := make_guarded_agent(), method, state_kind, has_source_names)
    history = read_history(agent, tmp_path)
    assert_actors(history.reward, history.flags, actor_flags)


@pytest.mark.parametrize(
    ("method", "state_kind"),
    [("observe", "exact"), ("observe", "rounded"), ("observe_vector", "identical")],
)
def test_connection_credits_the_actor(start_service, monkeypatch, actor_flags, method, state_kind):
    sent_rows = []
    append = OutboxWriter._append_row

    def record_append(stream, make_transition, spaces):
        sent_rows.append(transition := make_transition())
        append(stream, lambda: transition, spaces)

    monkeypatch.setattr(OutboxWriter, "_append_row", record_append)
    fields = "".join(f"state.{name} = {json.dumps(kind)}\n" for name, kind in STATE_FIELDS.items())
    service = start_service(f'[agents.a]\nalgorithm = "r-learning"\nactions = 2\n{fields}')
    with rhostream.connect_sync("a", service.broker_url, seed=0) as agent:
        flush_schedule = iter([True, True, False] * ROUND_COUNT)
        run_fleet(agent, method, state_kind, False, lambda: next(flush_schedule) and agent.flush())
    assert_actors([row.reward for row in sent_rows], [row.flags for row in sent_rows], actor_flags)


def test_transition_without_an_act_consumes_no_pending_action(tmp_path):
    agent = make_guarded_agent()
    agent.act([20.31, 500.2], baseline=0, source="a")
    agent.observe([55.17, 500.2], 0, 1, [0, 0])
    agent.observe([20.31, 500.2], 0, 1, [0, 0], source="b")
    agent.observe([20.31, 500.2], 0, 1, [0, 0])
    assert (read_history(agent, tmp_path).flags & ACTOR).tolist() == [0, 0, BY_BASELINE]


@pytest.mark.parametrize("round_states", [np.float32, lambda states: states.round(3)])
def test_thousands_of_pending_actions_match_rounded_states(tmp_path, round_states):
    agent = make_guarded_agent(mode="shadow")
    rng = np.random.default_rng(0)
    states = rng.uniform(0, 50, (3000, 2))
    order = rng.permutation(3000)
    actions = agent.act_many(states, baselines=rng.integers(2, size=3000))
    agent.observe_many(round_states(states[order]), actions[order], np.ones(3000), states[order])
    history = read_history(agent, tmp_path)
    assert (history.flags & ACTOR == BY_BASELINE).all()
    assert (history.probability == 1).all()


@pytest.mark.parametrize("done", [False, True, np.True_, 0.0, np.array([True]), [False], {}])
def test_a_positional_done_is_not_a_source(done):
    agent = rhostream.make_agent(states=2, actions=2)
    with pytest.raises(rhostream.Refusal, match="terminated=done"):
        agent.observe(0, 0, 1, 1, done)
    with pytest.raises(rhostream.Refusal, match="terminated=done"):
        agent.observe_many([0], [0], [1], [1], done)
    with pytest.raises(rhostream.Refusal, match="not a source name"):
        agent.act(0, None, None, done)
    assert agent.transitions == 0


def test_a_positional_source_is_a_string_or_an_integer():
    agent = rhostream.make_agent(states=2, actions=2)
    for source in ("hall", 1, np.int64(7)):
        agent.observe(0, 0, 1, 1, source)
    assert agent.transitions == 3
    assert set(agent._state.sources) == {"hall", "1", "7"}
