"""Learners that a refit of the bins replaced, kept for when the readings return to their ranges."""

import math
from typing import Any

from rhostream_agents.features.range_monitor import MIN_ZOOM, covers_readings
from rhostream_agents.problem import Problem, Ranges
from rhostream_agents.safety.missing_rewards import MissingRewardTracker
from rhostream_agents.schemas import Schema

MAX_ENTRIES = 8
MAX_TOTAL_CELLS = 2**20  # a single entry may exceed this limit


class ArchivedLearner(Schema):
    ranges: Ranges
    learner: Any  # the learner's `State`
    unrewarded: MissingRewardTracker


class Archive(Schema):
    entries: list[ArchivedLearner]  # least recently used first

    def add_entry(self, entry: ArchivedLearner, problem: Problem) -> None:
        capacity = min(max(MAX_TOTAL_CELLS // math.prod(problem.shape), 1), MAX_ENTRIES)
        self.entries = [*self.entries, entry][-capacity:]

    def pop_entry(
        self, readings: dict[str, list[float]], proposed_ranges: Ranges
    ) -> ArchivedLearner | None:
        """Pop the finest entry that covers `readings` and is about as fine as `proposed_ranges`."""
        matches = [
            entry
            for entry in self.entries
            if covers_readings(entry.ranges, readings)
            and all(
                _get_width(entry.ranges[name]) < MIN_ZOOM * _get_width(bounds)
                for name, bounds in proposed_ranges.items()
            )
        ]
        if not matches:
            return None
        best = min(matches, key=lambda entry: math.prod(map(_get_width, entry.ranges.values())))
        self.entries.remove(best)
        return best


def _get_width(bounds: tuple[float, float]) -> float:
    return bounds[1] - bounds[0]
