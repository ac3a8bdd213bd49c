"""Tests of a model against real transitions: held-out prediction, confounding and support."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import chdtr

from rhostream_agents.model_based.evaluation.td_analysis import TdAnalysis
from rhostream_agents.transitions import EPISODE_END, Array

_CAUSES = (
    "its model does not predict held-out stretches",
    "the actions follow something that the state lacks",
    "its policy takes actions where they were never tried",
)
# From each failure's caveat of rho, to its cause alone.
FAILURE_CAUSES = {f"{cause}, so this is what was earned": cause for cause in _CAUSES}
MISPREDICTS, CONFOUNDED, UNSUPPORTED = FAILURE_CAUSES
TOO_LITTLE_DATA = "too little data to tell"


def validate_model(td: TdAnalysis, errors: Array, group_states: Callable[[], Array]) -> list[str]:
    """Return the caveats of the tests that failed.

    `errors` are those of the TD targets on held-out rows, and NaN elsewhere. `group_states` returns
    a label for each row, which similar states share.
    """
    failures = [] if _are_uncorrelated(td, errors[td.order]) else [MISPREDICTS]
    if td.is_external.mean() <= 0.5:
        return failures
    _, group = np.unique(group_states(), return_inverse=True)
    # A state that moves, and always as predicted, leaves nothing for a hidden cause to explain.
    is_moving = (td.rows.state != td.rows.next_state).mean() > 0.5
    is_exact = np.nanmax(abs(errors), initial=0) <= 1e-6 * np.ptp(td.target)
    if not (is_moving and is_exact) and _is_confounded(td, group):
        return [*failures, CONFOUNDED]
    offset = group * (int(max(td.rows.action.max(), td.greedy_action.max())) + 1)
    support = np.isin(offset + td.greedy_action, offset + td.rows.action).mean()
    return (
        [*failures, UNSUPPORTED] if 1 - support > td.config.max_unsupported_fraction else failures
    )


def estimate_headroom(td: TdAnalysis, is_episodic: bool, failures: list[str]) -> float | None:
    """Return what the model says the greedy policy would add, unless the data is confounded."""
    time = len(td.rows.find_flagged_rows(EPISODE_END)) if is_episodic else td.rows.duration.sum()
    is_trusted = not {CONFOUNDED, TOO_LITTLE_DATA} & set(failures)
    return float(td.gap.sum() / time) if is_trusted and time else None


def _are_uncorrelated(td: TdAnalysis, errors: Array) -> bool:
    """Run a variance-ratio test. If the state is Markov, one error says nothing of the next."""
    config, size = td.config, td.config.block_steps
    blocks = errors[: len(errors) // size * size].reshape(-1, size)
    blocks = np.nan_to_num(blocks[~np.isnan(blocks).all(axis=1)])
    summed, single = (blocks.sum(axis=1) ** 2).sum(), (blocks**2).sum()
    tolerance = size * max(float(td.gap.mean()), 0.0) * config.validated_gap_error
    if max(summed, single) <= len(blocks) * (tolerance / config.negligible_error_divisor) ** 2:
        return True
    ratio = summed / single
    is_plausible = (
        config.significance < chdtr(len(blocks), len(blocks) * ratio) < 1 - config.significance
    )
    return bool(is_plausible or 1 / config.max_variance_ratio < ratio < config.max_variance_ratio)


def _is_confounded(td: TdAnalysis, group: Array) -> bool:
    """Test for actions that vary in runs or cycles within groups, which a hidden input causes."""
    config = td.config
    gap, action = (
        (x - (np.bincount(group, x) / np.bincount(group))[group])[td.order]
        for x in (td.gap, td.rows.action)
    )
    if action.var() <= config.min_action_variance * td.rows.action.var():
        return False
    if gap.var() <= config.min_gap_variance * td.gap.var():
        return False
    # The gaps of random actions are autocorrelated too, where a slow reading determines them.
    action_correlation, gap_correlation = (
        max(abs(x[lag:] @ x[:-lag]) for lag in range(1, config.max_lag_steps + 1)) / (x @ x)
        for x in (action, gap)
    )
    noise = config.autocorrelation_z / math.sqrt(len(gap))
    return bool(
        action_correlation > noise and gap_correlation > config.max_gap_autocorrelation + noise
    )
