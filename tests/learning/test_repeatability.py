"""Reading, saving and reloading an in-process agent change none of its later actions."""

from functools import cache
from itertools import count
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream.sdk import local_log
from rhostream_agents.registry import BUILT_IN_LEARNERS

PROPERTIES = [name for name, x in vars(rhostream.LocalAgent).items() if isinstance(x, property)]
TASKS = {
    "table": {"states": 6},
    "episodes": {"states": 6},
    "regression": {"state": {"x": "reading"}},
    "guarded": {"states": 6},
    "guarded regression": {"state": {"x": "reading"}},
    "missing rewards": {"states": 400},
}
CASES = [
    *((name, task) for name in BUILT_IN_LEARNERS for task in ("table", "regression", "guarded")),
    ("model-based", "guarded regression"),
    ("model-based", "episodes"),
    *((name, "missing rewards") for name in ("model-based", "q-learning")),
]


def run_task(algorithm, task, interrupt=lambda agent: agent):
    """Call `interrupt` at irregular steps: after `act`, after `observe`, and before any `act`."""
    agent = rhostream.make_agent(algorithm, actions=3, seed=0, **TASKS[task])
    rng = Random(1)
    state = 0
    actions = []
    is_continuous = "regression" in task
    baseline = 0 if "guarded" in task or task == "missing rewards" else None
    step_count, period = (600, 47) if is_continuous else (2600, 151)
    for step in range(step_count):
        source = f"s{step % 2}" if baseline is not None else ""
        action = agent.act(state, None, baseline, source) if step > 20 else step % 3
        actions.append(action)
        if step % period == 15:
            agent = interrupt(agent)
        next_state = (state + action + rng.randrange(3)) % 6
        next_state = 0.5 * state + action + rng.random() if is_continuous else next_state
        reward = rng.gauss(5 + 0.2 * (action == int(state) % 3), 1)
        reward = 1e6 if step in (1210, 1810) else reward
        if task != "missing rewards" or step % 40:
            end_flags = (
                {"terminated": step % 333 == 332}
                if task == "episodes"
                else {"truncated": step % 50 == 49}
            )
            agent.observe(state, action, reward, next_state, source, **end_flags)
        state = next_state
        if step % period == 40:
            agent = interrupt(agent)
    return actions, agent


@cache
def run_reference(algorithm, task):
    return run_task(algorithm, task)


@pytest.mark.parametrize(("algorithm", "task"), CASES)
def test_reading_and_saving_change_no_action(algorithm, task, tmp_path):
    def read_and_save(agent):
        for name in PROPERTIES:
            getattr(agent, name)
        agent.greedy(1)
        agent.greedy_actions()
        agent.save(tmp_path / "agent")
        return agent

    actions, agent = run_task(algorithm, task, read_and_save)
    expected_actions, expected_agent = run_reference(algorithm, task)
    assert actions == expected_actions
    if algorithm != "model-based" or task in ("table", "guarded"):
        np.testing.assert_array_equal(agent.values, expected_agent.values)
        assert agent.rho == expected_agent.rho


@pytest.mark.parametrize(("algorithm", "task"), CASES)
def test_a_reloaded_agent_takes_the_same_actions(algorithm, task, tmp_path):
    def reload_agent(agent):
        agent.save(tmp_path / "agent")
        return rhostream.load_agent(tmp_path / "agent")

    assert run_task(algorithm, task, reload_agent)[0] == run_reference(algorithm, task)[0]


def test_the_clock_changes_no_action(monkeypatch):
    expected_actions, _ = run_reference("model-based", "table")
    monkeypatch.setattr(local_log.time, "time", count(step=0.3).__next__)
    assert run_task("model-based", "table")[0] == expected_actions


def test_unseeded_agents_from_one_file_explore_independently(tmp_path):
    rhostream.make_agent("random", states=1, actions=10).save(tmp_path / "agent")
    first, second = (rhostream.load_agent(tmp_path / "agent") for _ in range(2))
    assert [first.act(0) for _ in range(50)] != [second.act(0) for _ in range(50)]
