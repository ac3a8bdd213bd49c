"""The conversion of each built-in learner's state to format 2."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rhostream.storage.migrations.v1_to_v2.decoding import Array, PlainMap, Step, read_steps
from rhostream.storage.migrations.v1_to_v2.spaces import Spaces

OFF_POLICY_ALGORITHMS = ("r-learning", "differential-q", "q-learning")
ON_POLICY_ALGORITHMS = ("sarsa", "td", "actor-critic")


class LearnerConverter:
    def __init__(self, algorithm: str, spaces: Spaces, streams: dict[str, int]) -> None:
        """`streams` has each source's stream number."""
        self._algorithm = algorithm
        self._spaces = spaces
        self._streams = streams

    def convert_state(self, stored: PlainMap) -> PlainMap:
        if self._algorithm == "model-based":
            return self._convert_model_based(stored)
        if self._algorithm == "reinforce":
            return self._convert_reinforce(stored)
        if self._algorithm not in OFF_POLICY_ALGORITHMS + ON_POLICY_ALGORITHMS:
            return stored  # `random` has no state, and a plug-in's `State` keeps its stored names
        state = self._convert_temporal_difference(stored)
        if self._algorithm in ON_POLICY_ALGORITHMS:
            state["arrivals"] = self._convert_arrivals(stored["arrivals"])
            state["traces"] = self._convert_traces(stored["traces"])
        if self._algorithm == "actor-critic":
            state["actor"] = _build_weights(**stored["actor"]["h"])
            state["actor_traces"] = self._convert_traces(stored["actor_traces"])
        return state

    def _convert_reinforce(self, stored: PlainMap) -> PlainMap:
        return {
            "actor": _build_weights(**stored["actor"]["h"]),
            "returns": {"count": stored["updates"], **_select_keys(stored, "mean", "variance")},
            "episodes": {
                stream: self._convert_steps(read_steps(steps), stream)
                for stream, steps in self._key_by_stream(stored["episodes"]).items()
            },
        }

    def _convert_temporal_difference(self, stored: PlainMap) -> PlainMap:
        rho = stored["gain"] or {"iterate": 0.0, "average": 0.0, "duration": 1.0}
        pending_steps = self._key_by_stream(stored["linker"]["held"])
        pending_columns = self._spaces.build_columns(
            read_steps([*pending_steps.values()]), [*pending_steps]
        )
        state: PlainMap = {
            "progress": {
                "updates": stored["updates"] if "updates" in stored else rho["updates"],
                "rho": rho["iterate"],
                "average_rho": rho["average"],
                "usual_duration": rho["duration"],
                "usual_error": stored["td_error"],
            },
            "held": {
                "waiting": {stream: row for row, stream in enumerate(pending_steps)},
                "steps": list(pending_columns.values()),
            },
        }
        penalty = None
        if correction := stored.get("thin"):
            penalty = correction["doubt"]
            early_steps = read_steps(correction["memory"]) + read_steps(correction["fresh"])
            state["young"] = self._convert_steps(early_steps, stream=0)
        if self._algorithm == "r-learning":  # it stored Q minus the penalty, and -inf if untried
            state["weights"] = _build_weights(stored["score"] + penalty, stored["visits"], penalty)
        else:
            state["weights"] = _build_weights(**stored["weights"], penalty=penalty)
        return state

    def _convert_model_based(self, stored: PlainMap) -> PlainMap:
        history = stored["history"]
        counts, *window_counts = [{"keys": keys, "sums": sums} for keys, sums in history["counts"]]
        windows = zip(window_counts, history["waited"], history["restless"], strict=True)
        experience = {
            "restart": math.prod(self._spaces.sizes),
            "actions": self._spaces.action_count,
            "counts": counts,
            "windows": [
                {"counts": window, "steps": step_count, "usual_surprise": drift_score}
                for window, step_count, drift_score in windows
            ],
            "waiting": [history["block"]] if history["block"] else [],
            **_select_keys(history, "due", "steps", "changes", "age", "lowest", "highest"),
        }
        has_ended = np.zeros(len(self._streams), bool)
        has_ended[list(self._key_by_stream(stored["ended"]))] = True
        return {
            "counting": {
                "experience": experience,
                "centre": stored["centre"],
                "masks": self._convert_masks(stored["masks"]),
                "ended": has_ended,
            },
            **self._build_empty_replay_buffer(),
            "episodes": 0,
            "by_baseline": 0,
            "baseline_at": None,
            "objective": "rate",  # the only objective of format 1
        }

    def _convert_masks(self, numbers: dict[tuple[int, ...] | None, int]) -> PlainMap:
        max_numbered = min(2**15, 2**21 // self._spaces.action_count)
        packed_masks = np.packbits(self._spaces.build_masks(list(numbers)), axis=1)
        return {
            "actions": self._spaces.action_count,
            "most_numbered": max_numbered,
            "ring_size": min(max(max_numbered // (4 * math.prod(self._spaces.sizes)), 8), 2**12),
            "numbers": dict(zip(map(bytes, packed_masks), numbers.values(), strict=True)),
            "rings": {},
            "turns": {},
            "replaced": 0,
        }

    def _build_empty_replay_buffer(self) -> PlainMap:
        """Return `sample` and `novelty`, with the sizes that format 2 gave a new learner."""
        spaces = self._spaces
        is_large = math.prod(spaces.sizes) * spaces.action_count > 256
        can_generalize = "bins" in spaces.kinds or (is_large and spaces.kinds != ["labels"])
        capacity = min(32_768, 2**18 // len(spaces.fields)) if can_generalize else 8192
        sample = {
            "recent": capacity,
            "keeps_older": can_generalize,
            "seen": 0,
            "for_good": np.zeros(0, np.int64),
            "older": [],
            "newer": [],
            "in_newer": 0,
        }
        action_groups = min(spaces.action_count, 16)
        stratum_count = sum(min(size, 32) for size in spaces.sizes) * action_groups
        shape = len(spaces.fields), 32, action_groups
        quotas = np.full(shape, max(capacity // 2 // stratum_count, 1), np.int32)
        return {"sample": sample, "novelty": {"wanted": quotas} if can_generalize else None}

    def _convert_arrivals(self, stored: PlainMap) -> PlainMap:
        """Convert the state and the allowed actions that each source last arrived at."""
        arrivals = self._key_by_stream(stored)
        streams = list(arrivals)
        is_known = np.zeros(len(self._streams), bool)
        is_known[streams] = True
        rows = np.zeros((len(self._streams), self._spaces.tiling_count), np.int64)
        rows[streams] = self._spaces.get_weight_rows([state for state, _ in arrivals.values()])
        masks = np.ones((len(self._streams), self._spaces.action_count), bool)
        masks[streams] = self._spaces.build_masks([allowed for _, allowed in arrivals.values()])
        return {"known": is_known, "state": rows, "allowed": masks}

    def _convert_traces(self, stored: PlainMap) -> dict[int, PlainMap]:
        return {
            stream: {"cells": np.fromiter(trace, np.int64), "z": np.fromiter(trace.values(), float)}
            for stream, trace in self._key_by_stream(stored["by_source"]).items()
        }

    def _convert_steps(self, steps: Sequence[Step], stream: int) -> list[Array]:
        return list(self._spaces.build_columns(steps, [stream] * len(steps)).values())

    def _key_by_stream(self, by_source: PlainMap) -> dict[int, Any]:
        streams = self._streams
        return {streams[name]: value for name, value in by_source.items() if name in streams}


def _build_weights(table: Array, visits: Array, penalty: Array | None = None) -> list[Array]:
    """Return the weights of format 2. Loading marks the cells without visits as untried."""
    return [table, visits, np.zeros((0, 0)) if penalty is None else penalty]


def _select_keys(stored: PlainMap, *keys: str) -> PlainMap:
    return {key: stored[key] for key in keys}
