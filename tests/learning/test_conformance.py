"""Conformance of every built-in learner to the `Learner` contract."""

from random import Random

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rhostream
from rhostream.protocol import policies
from rhostream.protocol.transitions import read_transition
from rhostream_agents import checks, schemas
from rhostream_agents.learner import PlanType
from rhostream_agents.registry import BUILT_IN_LEARNERS, load_learner_class
from rhostream_agents.td.q_learning import QLearning
from rhostream_agents.transitions import Transitions
from support.harness import AgentHarness

TABLE = {"states": 5, "actions": 3}
TILES = {"states": None, "state": {"x": {"min": 0, "max": 5, "tiles": 3}}, "actions": 3}
LEARNERS = [{"algorithm": name, **TABLE} for name in BUILT_IN_LEARNERS] + [
    {"algorithm": "sarsa", "trace_decay": 0.7, "temperature": {"power": 0.5}, **TABLE},
    {"algorithm": "td", "trace_decay": 0.7, "discount": 0.9, **TABLE},
    *({"algorithm": name, **TILES} for name in BUILT_IN_LEARNERS if name != "model-based"),
    *({"algorithm": name, **TILES, "state": {"x": "reading"}} for name in ("model-based", "sarsa")),
]
parametrize_learners = pytest.mark.parametrize(
    "learner", LEARNERS, ids=[f"{s['algorithm']}-{n}" for n, s in enumerate(LEARNERS)]
)


def generate_messages(count, seed):
    """Return messages with episodes, masks, durations and next actions."""
    rng = Random(seed)
    state = 0
    messages = []
    for seq in range(count):
        action, next_state = rng.randrange(3), rng.randrange(5)
        message = {"state": state, "action": action, "next_state": next_state}
        message |= {"run": "r", "seq": seq, "reward": rng.gauss(action, 1)}
        for key, probability, value in (
            ("terminated", 0.05, True),
            ("truncated", 0.02, True),
            ("duration", 0.2, rng.uniform(0.5, 3)),
            ("next_allowed", 0.2, rng.sample(range(3), 2)),
            ("next_action", 0.1, rng.randrange(3)),
        ):
            if rng.random() < probability:
                message[key] = value
        state = 0 if "terminated" in message or "truncated" in message else next_state
        messages.append(message)
    return messages


# Long enough to pass the fixed counts at which learners check and plan.
STREAMS = {"a": generate_messages(1500, 1), "b": generate_messages(700, 2)}
SEGMENTS = [("a", 0, 900), ("b", 0, 300), ("a", 900, 1500), ("b", 300, 700)]


def create_agent(learner, **overrides):
    return rhostream.make_agent(**{k: v for k, v in learner.items() if v is not None} | overrides)


def train_agent(agent):
    for source, start, end in SEGMENTS:
        for message in STREAMS[source][start:end]:
            agent.observe(**message, source=source)
    return agent


@pytest.mark.parametrize("name", BUILT_IN_LEARNERS)
def test_check_learner_accepts_every_built_in_learner(name):
    checks.check_learner(load_learner_class(name))
    if name != "model-based":
        checks.check_learner(load_learner_class(name), checks.TILES)


class BatchDependentLearner(QLearning):
    def learn(self, transitions):
        super().learn(transitions[:100])


class PartiallyLoadedLearner(QLearning):
    def load(self, state):
        self.weights = state.weights


class AliasingLearner(QLearning):
    def values(self, rows=slice(None)):
        return super().values(rows)._replace(values=self.weights.cells[rows])


class InputMutatingLearner(QLearning):
    def learn(self, transitions):
        transitions.reward[:] = 0


class UnserializableLearner(QLearning):
    def state(self):
        return Random()


@pytest.mark.parametrize(
    ("learner_type", "expected_message"),
    [
        (BatchDependentLearner, "must not depend on the batch sizes"),
        (PartiallyLoadedLearner, "must be in `state`"),
        (AliasingLearner, "must share no array"),
        (InputMutatingLearner, "must not modify `transitions`"),
        (UnserializableLearner, "must return a serializable `State`"),
    ],
)
def test_check_learner_names_the_violated_rule(learner_type, expected_message):
    with pytest.raises(checks.ConformanceError, match=expected_message):
        checks.check_learner(learner_type)


def get_learned_state(agent):
    """Return the state as plain data, without the plans and the range sample."""
    stored = agent.get_state()
    stored.plans, stored.sample = {}, None
    return schemas.decode_parts(schemas.encode_parts(stored).__next__)


@parametrize_learners
@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_any_batching_duplication_or_crash_gives_the_same_state(learner, seed):
    rng = Random(seed)
    harness = AgentHarness(**learner)
    for source, start, end in SEGMENTS:
        while start < end:
            chunk = STREAMS[source][start : min(end, start + rng.choice([1, 2, 30, 400]))]
            messages = chunk
            if rng.random() < 0.6:
                steps = [read_transition(harness.spaces, message)[0] for message in chunk]
                messages = [harness.encode_batch(Transitions.from_rows(steps, 3), seq=start)]
            assert harness.send_messages(*messages * rng.choice([1, 1, 2]), source=source) == []
            start += len(chunk)
            rng.choice(
                [
                    harness.simulate_crash,
                    harness.write_snapshot,
                    harness.state.policy_view.get_policy,
                    int,
                ]
            )()
    reference = train_agent(create_agent(learner))
    np.testing.assert_array_equal(harness.values, reference.values)
    np.testing.assert_equal(get_learned_state(harness.agent), get_learned_state(reference._agent))


@parametrize_learners
def test_seeded_actions_are_reproducible_and_allowed(learner):
    first, second = (train_agent(create_agent(learner, seed=3)) for _ in range(2))
    choices = [[agent.act(n % 5, allowed=[0, 1]) for n in range(300)] for agent in (first, second)]
    assert choices[0] == choices[1]
    assert set(choices[0]) <= {0, 1}


@parametrize_learners
def test_the_published_policy_matches_the_learner(learner):
    agent = create_agent(learner)
    core_agent, policy_view = agent._agent, agent._state.policy_view
    feed = policies.PolicyFeed(agent.spaces, policy_view.get_policy(), core_agent.problem.ranges)
    replica = policies.apply_message(
        None, msgpack.unpackb(msgpack.packb(feed.build_message(None, 0).to_dict()))
    )
    assert train_agent(agent).transitions == 2200
    core_agent.planning.update_plan(PlanType.BEHAVIOR)
    feed.update_policy(policy_view.get_policy(), core_agent.problem.ranges)
    replica = policies.apply_message(
        replica,
        msgpack.unpackb(msgpack.packb(feed.build_message(None, 0, replica.version).to_dict())),
    )
    for state in map(agent.spaces.encode_state, range(5)):
        probabilities = replica.get_distribution(state).get_probabilities(None)
        rng = Random(0)
        samples = [
            policy_view.get_distribution(state).sample_action(None, rng) for _ in range(2000)
        ]
        assert dict(samples) == pytest.approx(
            {action: probabilities[action] for action, _ in samples}
        )
        frequencies = np.bincount([action for action, _ in samples], minlength=3) / 2000
        assert frequencies == pytest.approx(list(probabilities.values()), abs=0.04)


def test_every_learner_works_over_mqtt_and_recovers_from_sigkill(start_service, mosquitto):
    config_text = "".join(
        f'[agents.{name}]\nalgorithm = "{name}"\nstates = 5\nactions = 3\n'
        for name in BUILT_IN_LEARNERS
    )
    config_text += "[agents.tiled]\nstate.x = { min = 0, max = 5, tiles = 3 }\nactions = 3\n"
    service = start_service(config_text, mosquitto.url)
    for name in [*BUILT_IN_LEARNERS, "tiled"]:
        with (
            rhostream.connect_sync(name, mosquitto.url, "a") as a,
            rhostream.connect_sync(name, mosquitto.url, "b") as b,
        ):
            for source, start, end in SEGMENTS:
                agent = {"a": a, "b": b}[source]
                for message in STREAMS[source][start:end]:
                    assert agent.act(message["state"], allowed=[2]) == 2
                    agent.observe(**{k: v for k, v in message.items() if k not in ("run", "seq")})
                agent.flush()
    service.kill()
    service.start()
    for name in BUILT_IN_LEARNERS:
        report = service.wait_for_transitions(name, 2200)
        expected = train_agent(create_agent({"algorithm": name, **TABLE}))
        np.testing.assert_array_equal(np.array(report["values"], float), expected.values)
        # The default learner's rho also depends on the actor, which only `act` records.
        assert report["rho_iterate"] == expected.rho_iterate
        assert report["rho"] == expected.rho or name == "model-based"
    tiled = train_agent(create_agent(TILES))
    assert service.get_report("tiled")["policy"] == [tiled.greedy(x) for x in (5 / 6, 2.5, 25 / 6)]
