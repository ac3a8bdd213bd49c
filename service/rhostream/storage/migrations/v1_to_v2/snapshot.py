"""The conversion of a snapshot to format 2."""

import math
from typing import Any

import numpy as np

from rhostream.storage.migrations.v1_to_v2.decoding import PlainMap
from rhostream.storage.migrations.v1_to_v2.learners import LearnerConverter
from rhostream.storage.migrations.v1_to_v2.ledger import Device, Ledger, Source
from rhostream.storage.migrations.v1_to_v2.spaces import Spaces

MAX_COUNT = 2**63 - 1


def convert_snapshot(snapshot: PlainMap, ledger: Ledger, spaces: Spaces) -> PlainMap:
    """Return `snapshot` in format 2, with the sources and the guard taken from `ledger`."""
    sources = ledger.sources
    runs = {name: source.runs for name, source in sources.items() if source.runs}
    return {
        "settings": _convert_tuples_to_lists(snapshot["settings"]),
        "agent": _convert_agent(snapshot, ledger, spaces),
        "sources": {name: _convert_source(source, spaces) for name, source in sources.items()},
        "runs": {
            "runs": runs,
            "earlier": [(name, run) for name in runs for run in list(runs[name])[:-1]],
            "shared": [],
        },
        "streams": {
            "numbers": {name: ledger.streams[name] for name in sources},
            "free": [number for name, number in ledger.streams.items() if name not in sources],
        },
        "history": {
            "position": ledger.position,
            "rows": 0,
            "first_row": 0,
            "start": [ledger.position, 0],
            "marks": [],
            "eras": [],
            "binned_until": 0,
            "unlogged": ledger.transition_count,
        },
        "missing": min(ledger.missing_count, MAX_COUNT),
        "last_time": ledger.last_time,
        "control": {"tick": None, "skipped": 0, "gaps": [], "handed_back": False},
        "lost": [0, 0, 0.0],
        "timeline": {"points": np.zeros((0, 12)), "latest": [], "gap": 0.0, "count": 0},
        "latest_state": None,
    }


def _convert_tuples_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_tuples_to_lists(item) for key, item in value.items()}
    return list(map(_convert_tuples_to_lists, value)) if isinstance(value, tuple) else value


def _convert_source(source: Source, spaces: Spaces) -> list[Any]:
    device = source.device
    return [
        source.transition_count,
        source.last_seen,
        device and _convert_device(device, spaces),
        source.has_baseline,
        device.interval_seconds if device else 0.0,
    ]


def _convert_device(device: Device, spaces: Spaces) -> list[Any]:
    choice = None
    if device.action is not None:
        (state,) = spaces.get_raw_states([device.state]).tolist()
        choice = [state, device.action, device.probability, device.actor_flags | spaces.state_flags]
    has_lapsed = False
    return [device.time, device.interval_seconds, choice, has_lapsed, device.answers]


def _convert_agent(snapshot: PlainMap, ledger: Ledger, spaces: Spaces) -> PlainMap:
    agent = snapshot["agent"]
    watchdog = agent["watchdog"]  # None for a learner that cannot diverge
    converter = LearnerConverter(snapshot["settings"]["algorithm"], spaces, ledger.streams)
    # The lowest and the highest reward, duration and value of each field.
    observed_ranges = np.outer([np.inf, -np.inf], np.ones(2 + len(spaces.fields)))
    observed_ranges[0, 1] = 0
    return {
        "learner": converter.convert_state(agent["learner"]),
        "plans": {},
        "ranges": {},
        "sample": None,
        "watchdog": {
            "checkpoint": watchdog and converter.convert_state(watchdog["sound"]),
            "stopped": bool(watchdog and watchdog["stopped"]),
        },
        "settling": agent["settling"],
        "unrewarded": {
            "count": 0,
            "missed": np.zeros((0, spaces.action_count), np.float32),
            "tries": np.zeros((0, spaces.action_count), np.float32),
            "lowest": math.inf,
            "highest": -math.inf,
            "tilings": spaces.tiling_count,
        },
        "outliers": {"seen": 0, "ends": observed_ranges, "held": [], "count": 0},
        "broken": [],
        "tally": _convert_tally(agent["tally"], watchdog),
        "guard": ledger.guard.convert_guard(len(spaces.fields)),
    }


def _convert_tally(tally: PlainMap, watchdog: PlainMap | None) -> PlainMap:
    extremes = watchdog or {"largest": 0.0, "shortest": math.inf, "longest": 0.0}
    return tally | {
        "actions": np.array(tally["actions"], np.int64),
        "marks": [
            {"reward": reward, "time": time, "actions": np.array(action_counts, np.int64)}
            for reward, time, action_counts in tally["marks"]
        ],
        "largest_reward": extremes["largest"],
        "shortest": extremes["shortest"],
        "longest": extremes["longest"],
    }
