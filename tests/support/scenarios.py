"""Agent settings and messages for the tests of stored formats.

This module does not import rhostream, so that every release can be sent the same bytes.
"""

import json
from random import Random
from typing import NamedTuple

import msgpack
import numpy as np

TABULAR_SPACES = {"states": 5, "actions": 3}
TILED_SPACES = {"state": {"x": {"min": -1, "max": 5, "tiles": 3}}, "actions": 3}
BINNED_SPACES = {"state": {"x": {"min": 0, "max": 5, "bins": 4}}, "actions": ["a", "b", "c"]}
CONSTANT_STEP = {"initial_value": 1, "step_size": 0.1}
TABLE_LEARNERS = ["model-based", "r-learning", "differential-q"]
TILE_LEARNERS = ["q-learning", "sarsa", "td", "actor-critic", "reinforce", "random"]
AGENTS = {
    **{name: {"algorithm": name, **TABULAR_SPACES} for name in TABLE_LEARNERS + TILE_LEARNERS},
    **{f"{name}-tiles": {"algorithm": name, **TILED_SPACES} for name in TILE_LEARNERS},
    **{f"{name}-bins": {"algorithm": name, **BINNED_SPACES} for name in TABLE_LEARNERS},
    "r-learning-textbook": {"algorithm": "r-learning", **TABULAR_SPACES, **CONSTANT_STEP},
    "sarsa-traces": {"algorithm": "sarsa", "trace_decay": 0.7, **TABULAR_SPACES},
    "td-discounted": {
        "algorithm": "td",
        "trace_decay": 0.7,
        "discount": 0.9,
        **TABULAR_SPACES,
        **CONSTANT_STEP,
    },
    "actor-critic-textbook": {
        "algorithm": "actor-critic",
        "trace_decay": 0.5,
        **TABULAR_SPACES,
        **CONSTANT_STEP,
    },
    "reinforce-textbook": {"algorithm": "reinforce", **TABULAR_SPACES, **CONSTANT_STEP},
    "diverged": {"algorithm": "r-learning", "rho_step_size": 1, **TABULAR_SPACES, **CONSTANT_STEP},
    "guarded": {"algorithm": "r-learning", "mode": "guarded", "max_loss": 0.5, **TABULAR_SPACES},
}
BASELINE_FLAG = 4
LEARNER_FLAG = 8


class Commit(NamedTuple):
    source: str
    kind: str
    payloads: list[bytes]


def build_transitions(name, source, first_seq, row_count):
    """Return single transitions with episodes, masks, durations and next actions.

    The last action is rare.
    """
    rng = Random(f"{source} {first_seq}")
    state = first_seq % 5
    payloads = []
    end_seq = first_seq + row_count
    for seq in range(first_seq, end_seq):
        action = rng.choices(range(3), [60, 39, 1])[0]
        next_state = rng.randrange(5) if seq < end_seq - 1 else end_seq % 5
        message = {"state": state, "action": action, "next_state": next_state}
        message |= {"run": "r", "seq": seq}
        message["reward"] = round(rng.gauss(action, 1), 3)
        for key, probability, value in (
            ("terminated", 0.05, True),
            ("truncated", 0.02, True),
            ("duration", 0.2, 1e6 if name == "diverged" and first_seq else rng.choice([0.5, 3])),
            ("next_allowed", 0.2, rng.sample(range(3), 2)),
            ("next_action", 0.1, rng.randrange(3)),
        ):
            if rng.random() < probability:
                message[key] = value
        state = next_state
        payloads.append(json.dumps(message).encode())
    return Commit(source, "transitions", payloads)


def build_batch(name, first_seq, row_count, actor_flag):
    rng = np.random.default_rng(first_seq)
    path = rng.integers(4, size=row_count + 1)
    path = (path * 0.75).astype("<f8") if name.endswith("tiles") else path.astype("<u4")
    columns = {
        "state": path[:-1],
        "action": rng.integers(2, size=row_count).astype("<u2"),
        "reward": rng.integers(1, 9, row_count).astype("<f8"),
        "next_state": path[1:],
        "flags": np.full(row_count, actor_flag * ("mode" in AGENTS[name]), "u1"),
    }
    message = {key: column.tobytes() for key, column in columns.items()}
    message |= {"batch": 1, "run": "b", "seq": first_seq}
    return Commit("sdk", "transitions", [msgpack.packb(message)])


def build_steps(source, *step_ids):
    """Return device steps. `executed` makes the transitions independent of the replies."""
    message = {"reward": 2, "baseline": 1, "executed": 1}
    payloads = [
        json.dumps(message | {"id": step_id, "state": step_id % 5}).encode() for step_id in step_ids
    ]
    return Commit(source, "step", payloads)


def iter_commits_before_snapshot(name):
    yield build_transitions(name, "a", 0, 1100)
    yield build_transitions(name, "b", 0, 30)
    yield build_batch(name, 0, 4000 if name == "guarded" else 750, BASELINE_FLAG)
    yield build_steps("first", 1, 2)


def iter_commits_after_snapshot(name):
    yield build_transitions(name, "a", 1100, 60)
    yield build_transitions(name, "b", 40, 30)  # after a gap
    yield build_batch(name, 4000, 950 if name == "guarded" else 150, LEARNER_FLAG)
    yield build_steps("second", 1, 2)


def iter_commits_after_upgrade(name):
    """Yield commits whose results reveal whether any stored state was lost."""
    yield build_steps("first", 2, 3)
    yield build_steps("second", 2, 3)
    yield build_transitions(name, "a", 1150, 400)  # the first ten are duplicates
    yield build_transitions(name, "b", 70, 500)
    yield build_transitions(name, "b", 35, 3)  # from within the gap
    yield build_batch(name, 5000, 9000, BASELINE_FLAG)
    yield build_batch(name, 14_000, 9000, LEARNER_FLAG)
