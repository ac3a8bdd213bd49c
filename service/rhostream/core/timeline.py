"""A time series of an agent's rewards and estimates, downsampled more coarsely with age."""

import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rhostream.core.events import RhoEstimate
from rhostream.core.sources import ACTIVE_GAP_FACTOR, update_gaps
from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

# Column indices of a point. Its first and last arrival time, and whether a gap preceded it:
START, END, AFTER_GAP = range(3)
# Sums. ADVANTAGE is the part of the reward that the learner added, or NaN if unknown:
STEPS, REWARD, DURATION, EPISODES, ADVANTAGE = range(3, 8)
# Estimates as of its end, or NaN if unknown:
RHO, RHO_LOW, RHO_HIGH, CUMULATIVE_ADVANTAGE = range(8, 12)
COLUMN_COUNT = 12
SUM_COLUMNS = slice(STEPS, RHO)
ESTIMATE_COLUMNS = slice(RHO, None)

MIN_POINT_SECONDS = 1.0
MIN_GAP_SECONDS = 3.0
MIN_AGE_TO_WIDTH_RATIO = 100
POINTS_PER_DOWNSAMPLING = 64


class PointSums(NamedTuple):
    """Increments to a point's SUM_COLUMNS, in column order."""

    steps: float
    reward: float
    duration: float
    episodes: float
    advantage: float


class Timeline(Schema):
    points: Annotated[Array, ArraySpec(np.float64, None, COLUMN_COUNT)]
    open_point: list[float] = msgspec.field(name="latest")  # lacks the estimates; initially empty
    typical_gap: float = msgspec.field(name="gap")  # the typical seconds between recent arrivals
    point_count: int = msgspec.field(name="count")  # the number of points ever started
    longest_gap: float = 0.0

    @classmethod
    def create_empty(cls) -> Timeline:
        return cls(
            points=np.zeros((0, COLUMN_COUNT)), open_point=[], typical_gap=0.0, point_count=0
        )

    def is_point_due(self, time: float) -> bool:
        """Return whether an arrival at `time` starts a new point."""
        return not self.open_point or time >= self.open_point[START] + MIN_POINT_SECONDS

    def begin_point(self, time: float, rho: RhoEstimate, cumulative_advantage: float) -> None:
        """Close the open point with `rho` and `cumulative_advantage`; open one at `time`."""
        idle_seconds = time - self.open_point[END] if self.open_point else 0.0
        is_after_gap = idle_seconds > self.get_gap_timeout(MIN_GAP_SECONDS)
        self.typical_gap, self.longest_gap = update_gaps(
            self.typical_gap, self.longest_gap, idle_seconds
        )
        self.points = self.get_all_points(rho, cumulative_advantage)
        self.point_count += 1
        if self.point_count % POINTS_PER_DOWNSAMPLING == 0:
            ages = np.maximum(time - self.points[:, START], MIN_POINT_SECONDS)
            widths = 2 ** np.floor(np.log2(ages / MIN_AGE_TO_WIDTH_RATIO))
            self.points = merge_points(self.points, widths)
        self.open_point = [time, time, float(is_after_gap), *[0.0] * len(PointSums._fields)]

    def add_sums(self, time: float, sums: PointSums) -> None:
        point = self.open_point
        point[END] = max(point[END], time)  # the clock may have been set back
        for column, increment in enumerate(sums, STEPS):
            point[column] += increment

    def get_gap_timeout(self, min_seconds: float) -> float:
        """Return the seconds without an arrival that count as a gap in the data."""
        return max(min_seconds, ACTIVE_GAP_FACTOR * self.typical_gap)

    def get_all_points(self, rho: RhoEstimate, cumulative_advantage: float) -> Array:
        """Return all points, including the open point with these estimates."""
        if not self.open_point:
            return self.points
        return np.vstack(
            [self.points, [*self.open_point, rho.value, rho.low, rho.high, cumulative_advantage]]
        )


def merge_points(points: Array, widths: Array | float) -> Array:
    """Merge the `points` that start in the same time bucket of `widths` seconds."""
    buckets = np.floor(points[:, START] / widths) * widths
    first_rows = np.flatnonzero(np.diff(buckets, prepend=-math.inf))
    last_rows = np.append(first_rows[1:], len(points)) - 1
    merged: Array = points[first_rows]
    merged[:, END] = points[last_rows, END]
    merged[:, ESTIMATE_COLUMNS] = points[last_rows, ESTIMATE_COLUMNS]
    merged[:, SUM_COLUMNS] = np.add.reduceat(points[:, SUM_COLUMNS], first_rows)
    return merged
