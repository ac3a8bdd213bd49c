"""Chart series from an agent's timeline, downsampled to a displayable number of points."""

import math
from typing import Any

import numpy as np

from rhostream.core import timeline
from rhostream.core.state import AgentState
from rhostream.core.timeline import ADVANTAGE, END, REWARD, START
from rhostream_agents.transitions import Array

TARGET_POINT_COUNT = 150
COLUMNS_BY_KEY = {
    "start": START,
    "end": END,
    "after_silence": timeline.AFTER_GAP,
    "rho": timeline.RHO,
    "low": timeline.RHO_LOW,
    "high": timeline.RHO_HIGH,
    "saved": timeline.CUMULATIVE_ADVANTAGE,
}


def build_curves(state: AgentState, since: float, now: float) -> dict[str, Any]:
    """Return a map from JSON key to array for the times `since` to `now`. Unknowns are NaN."""
    points = state.timeline.get_all_points(state.estimate_rho(), state.get_cumulative_advantage())
    is_per_episode = state.policy_view.get_estimate().per_episode
    duration_column = timeline.EPISODES if is_per_episode else timeline.DURATION
    # Include all of an episode that began before `since`.
    earlier_rows = np.flatnonzero((points[:, END] < since) & (points[:, duration_column] > 0))
    points = points[earlier_rows.max(initial=-1) + 1 :]
    if len(points):
        span_seconds = max(now - max(since, points[0, START]), timeline.MIN_POINT_SECONDS)
        # Round the width to a power of two, so that the buckets stay stable as time passes.
        bucket_seconds = 2.0 ** round(math.log2(span_seconds / TARGET_POINT_COUNT))
        points = timeline.merge_points(points, bucket_seconds)
    rewards = points[:, REWARD]
    durations = points[:, duration_column]
    return {key: points[:, column].copy() for key, column in COLUMNS_BY_KEY.items()} | {
        "earned": _compute_rates(rewards, durations),
        "baseline": _compute_rates(rewards - points[:, ADVANTAGE], durations),
    }


def _compute_rates(rewards: Array, durations: Array) -> Array:
    """Return `rewards` / `durations`, pooling each zero-duration point with the next point."""
    group_ids: Array = np.cumsum(durations > 0) - (durations > 0)
    reward_sums = np.bincount(group_ids, rewards)[group_ids]
    duration_sums = np.bincount(group_ids, durations)[group_ids]
    return np.asarray(reward_sums / np.where(duration_sums, duration_sums, np.nan))
