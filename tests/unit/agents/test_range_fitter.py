"""Bins of fields without a declared range are refitted whenever the readings shift."""

from itertools import pairwise

import numpy as np
import pytest

import rhostream
from rhostream_agents import checks, schemas
from rhostream_agents.agent import Agent
from rhostream_agents.archive import MAX_ENTRIES
from support.harness import make_transitions


def make_agent(algorithm="q-learning", kind="reading", **fields):
    settings = {"discount": 0.5} if algorithm in ("q-learning", "sarsa") else {}
    return rhostream.make_agent(algorithm, state={"x": kind, **fields}, actions=2, **settings)


def make_season(low, high, row_count, seed=0):
    """Return columns in which action 1 is optimal in the upper half of the range."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(low, high, row_count + 1)
    action = rng.integers(2, size=row_count)
    return x[:-1], action, 1.0 * (action == (x[:-1] > (low + high) / 2)), x[1:]


def observe_readings(agent, x):
    action = np.random.default_rng(0).integers(2, size=len(x) - 1)
    agent.observe_many(x[:-1], action, 1.0 * action, x[1:])


def has_optimal_policy(agent, low, high):
    readings = low + (high - low) * np.array([0.1, 0.25, 0.35, 0.65, 0.75, 0.9])
    return [agent.greedy(x) for x in readings] == [0, 0, 0, 1, 1, 1]


def get_range(agent):
    return agent._agent.problem.ranges["x"]


@pytest.mark.parametrize("algorithm", ["q-learning", "r-learning", "sarsa", "actor-critic"])
@pytest.mark.parametrize(
    ("low", "high", "step_count"), [(10, 20, 20_000), (-900, -800, 20_000), (4.3, 4.8, 70_000)]
)
def test_policy_recovers_after_readings_shift(algorithm, low, high, step_count):
    agent = make_agent(algorithm)
    agent.observe_many(*make_season(0, 10, 100_000))
    agent.observe_many(*make_season(low, high, step_count))
    assert has_optimal_policy(agent, low, high)
    assert agent.transitions == 100_000 + step_count


def test_count_field_gets_integer_bins():
    agent = make_agent(kind="count")
    for low in (0, 1000):
        x, action, reward, next_x = make_season(low, low + 24, 40_000)
        agent.observe_many(x.astype(int), action, reward, next_x.astype(int))
    assert get_range(agent) == (1000, 1024)


def test_agent_stored_without_monitor_recovers():
    stored_agent = make_agent()
    stored_agent.observe_many(*make_season(0, 10, 40_000))
    data = schemas.decode_parts(
        iter(list(schemas.encode_parts(stored_agent._agent.get_state()))).__next__
    )
    data.pop("range_monitor", None)
    agent = make_agent()
    agent._agent.load_state(schemas.validate_schema(data, checks.StoredAgent))
    agent.observe_many(*make_season(50, 60, 20_000))
    assert has_optimal_policy(agent, 50, 60)


RNG = np.random.default_rng(0)
STEP_INDICES = np.arange(300_000)
STATIONARY_READINGS = {
    "normal": RNG.normal(size=len(STEP_INDICES)),
    "heavy tail": RNG.lognormal(0, 3, len(STEP_INDICES)),
    "mostly zero": 100.0 * (RNG.random(len(STEP_INDICES)) < 0.02),
    "outliers": RNG.random(len(STEP_INDICES))
    + 500 * (STEP_INDICES % 50_000 > 47_000) * (STEP_INDICES > 40_000),
    "seasons": np.sin(STEP_INDICES * 2 * np.pi / 30_000) + RNG.normal(0, 0.02, len(STEP_INDICES)),
    "stuck": np.where(STEP_INDICES < 40_000, RNG.random(len(STEP_INDICES)), 0.5),
}


@pytest.mark.parametrize("name", STATIONARY_READINGS)
def test_stationary_readings_cause_no_refit(name):
    agent = make_agent()
    x = STATIONARY_READINGS[name]
    observe_readings(agent, x[:35_001])
    learner = agent._agent.learner
    observe_readings(agent, x[35_000:])
    assert agent._agent.learner is learner


def test_returning_season_restores_archived_learner():
    agent = make_agent()
    agent.observe_many(*make_season(0, 10, 100_000))
    summer_range = get_range(agent)
    agent.observe_many(*make_season(50, 60, 100_000))
    for low in (0, 50, 0):
        agent.observe_many(*make_season(low, low + 10, 3000))
        assert has_optimal_policy(agent, low, low + 10)
        assert agent._agent.learner.progress.update_count > 90_000
    assert get_range(agent) == summer_range


def test_slow_cycle_converges_to_one_range():
    agent = make_agent()
    ranges = []
    x = np.sin(np.arange(1_200_001) * 2 * np.pi / 200_000)
    for start in range(0, len(x) - 1, 20_000):
        observe_readings(agent, x[start : start + 20_001])
        ranges.append(get_range(agent))
    assert len(set(ranges[15:])) == 1
    assert ranges[-1][0] < -0.9 < 0.9 < ranges[-1][1]


def test_archive_is_bounded():
    agent = make_agent()
    for season in range(MAX_ENTRIES + 4):
        agent.observe_many(*make_season(100 * season, 100 * season + 10, 35_000))
    assert len(agent._agent.get_state().archive.entries) == MAX_ENTRIES


@pytest.mark.parametrize("algorithm", ["r-learning", "sarsa", "reinforce"])
def test_refits_do_not_depend_on_batches_or_restarts(algorithm):
    seasons = make_season(0, 10, 35_000), make_season(500, 510, 19_000), make_season(0, 10, 4000)
    rows = make_transitions(*map(np.concatenate, zip(*seasons, strict=True)))
    rows.set_flag(slice(None, None, 997), checks.TRUNCATED)
    single_batch, restarted = (Agent(make_agent(algorithm)._agent.config) for _ in range(2))
    single_batch.apply_transitions(rows, is_frozen=False)
    boundaries = np.sort(np.random.default_rng(0).integers(len(rows), size=60)).tolist()
    for start, stop in pairwise([0, *boundaries, len(rows)]):
        restarted.apply_transitions(rows[start:stop], is_frozen=False)
        restarted = checks._restart_agent(restarted)
    assert single_batch.get_state().archive.entries[0].ranges["x"][0] > 499
    assert checks._serialize_value(restarted.get_state()) == checks._serialize_value(
        single_batch.get_state()
    )
