"""Recorded transitions of synthetic systems, and the settings of agents that learn from them.

A recording is a dict of columns, keyed by the parameter names of `observe_many`.
"""

import json
from functools import cache
from random import Random

import numpy as np
from scipy.signal import lfilter

import rhostream
from support.streams import record_threshold_policy

BATCH_SIZE = 8192
RECORDING_LENGTH = 60 * BATCH_SIZE
REQUIRED_COLUMNS = ("states", "actions", "rewards", "next_states")
READING_NAMES = ("level", "flow", "heat", "price")


def _name_columns(columns):
    return dict(zip(REQUIRED_COLUMNS, columns, strict=True))


@cache
def record_access_control():
    return _name_columns(record_threshold_policy(RECORDING_LENGTH, deviation_probability=0.05))


@cache
def record_random_mdp(state_count, action_count):
    """Record an MDP in which each state-action pair has a mean reward and three successors."""
    rng = np.random.default_rng(state_count)
    successors = rng.integers(state_count, size=(state_count, action_count, 3)).tolist()
    actions = rng.integers(action_count, size=RECORDING_LENGTH)
    outcomes = rng.integers(3, size=RECORDING_LENGTH)
    path = [0]
    for action, outcome in zip(actions.tolist(), outcomes.tolist(), strict=True):
        path.append(successors[path[-1]][action][outcome])
    states = np.array(path[:-1])
    mean_rewards = rng.normal(size=(state_count, action_count))
    rewards = mean_rewards[states, actions] + rng.normal(size=RECORDING_LENGTH)
    return _name_columns([states, actions, rewards, np.array(path[1:])])


def record_with_masks():
    columns = record_random_mdp(300, 5)
    masks = (np.random.default_rng(0).random((300, 5)) < 0.7)[columns["next_states"]]
    masks[np.arange(RECORDING_LENGTH), np.roll(columns["actions"], -1)] = True
    return columns | {"next_allowed": masks}


def record_with_durations():
    durations = np.random.default_rng(0).gamma(3, 0.5, RECORDING_LENGTH)
    return record_random_mdp(300, 5) | {"duration": durations}


def record_with_episodes():
    terminated = np.random.default_rng(0).random(RECORDING_LENGTH) < 1 / 80
    return record_random_mdp(300, 5) | {"terminated": terminated}


@cache
def record_readings():
    """Record four AR(1) readings with mean 0. The action is an input to the first two."""
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=RECORDING_LENGTH + 1)
    noise = rng.normal(0, 0.3, (RECORDING_LENGTH + 1, 4))
    action_effects = np.outer(np.roll(actions, 1) - 1, [0.4, -0.2, 0, 0])
    path = lfilter([1], [1, -0.9], noise + action_effects, axis=0)
    rewards = -(path[1:, 0] ** 2) - 0.3 * abs(path[1:, 1]) - 0.2 * path[:-1, 3] * actions[:-1]
    return _name_columns([path[:-1], actions[:-1], rewards, path[1:]])


@cache
def record_random_policy(env_name):
    """Record a built-in simulator under random actions, with each state as a row of its fields."""
    env = rhostream.make_env(env_name)
    spaces = rhostream.make_agent("random", env=env_name).spaces
    rng = Random(0)
    repeat_count = 6
    path = [spaces.encode_state(env.reset(seed=0)[0])]
    actions, rewards = [], []
    for _ in range(RECORDING_LENGTH // repeat_count):
        actions.append(rng.randrange(spaces.actions.size))
        next_state, reward, *_ = env.step(spaces.actions.get_label(actions[-1]))
        path.append(spaces.encode_state(next_state))
        rewards.append(reward)
    columns = map(np.array, (path[:-1], actions, rewards, path[1:]))
    return _name_columns(np.concatenate([column] * repeat_count) for column in columns)


def iter_batches(columns, transition_count):
    """Yield the positional and keyword arguments of `observe_many`, cycling through `columns`."""
    for start in range(0, transition_count, BATCH_SIZE):
        rows = slice(start % RECORDING_LENGTH, start % RECORDING_LENGTH + BATCH_SIZE)
        batch = {name: column[rows] for name, column in columns.items()}
        yield [batch.pop(name) for name in REQUIRED_COLUMNS], batch


def get_rows(columns, row_count):
    lists = (columns[name][:row_count].tolist() for name in REQUIRED_COLUMNS)
    return list(zip(*lists, strict=True))


def make_tabular_settings(algorithm, state_count=44, action_count=2, **settings):
    return {"algorithm": algorithm, "states": state_count, "actions": action_count, **settings}


def make_reading_settings(algorithm):
    """Return the settings for `record_readings`: raw fields if model-based, or else tiles."""
    field = "reading" if algorithm == "model-based" else {"min": -4, "max": 4, "tiles": 6}
    return {"algorithm": algorithm, "state": dict.fromkeys(READING_NAMES, field), "actions": 3}


def format_toml(**agents):
    """Return a settings file with one agent for each keyword argument."""

    def format_value(value):
        if isinstance(value, dict):
            pairs = (f"{key} = {format_value(item)}" for key, item in value.items())
            return "{ " + ", ".join(pairs) + " }"
        return json.dumps(value)

    return "".join(f"agents.{name} = {format_value(table)}\n" for name, table in agents.items())
