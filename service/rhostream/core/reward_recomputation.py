"""Recomputation of the history's rewards after a change of the formula."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rhostream.core.events import Event, ImportEvent, TickEvent, TransitionsEvent
from rhostream.core.history import SchemaEpoch
from rhostream.protocol.imports import SOURCE_PREFIX, decode_inputs
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import COMPUTED_REWARD, Array, Transitions


def recompute_rewards(
    spaces: Spaces,
    epoch: SchemaEpoch,
    events: Iterable[tuple[Event, slice]],
    rows: Transitions,
    is_valid: Array,
) -> None:
    """Recompute the rewards of `rows` in place, and clear `is_valid` where an input is missing.

    `events` pairs each event with its slice of `rows`.
    """
    is_computed = is_valid & (rows.flags & COMPUTED_REWARD > 0)
    if not spaces.rules.has_reward_inputs:
        spaces.compute_rewards(rows, is_computed)
    for event, event_rows in events:
        if _has_stale_rewards(event, epoch, spaces):
            is_valid[event_rows] &= is_computed[event_rows]
        if spaces.rules.has_reward_inputs and is_computed[event_rows].any():
            inputs = _get_inputs(event)
            if inputs.keys() >= spaces.rules.reward_input_names:
                spaces.compute_rewards(rows[event_rows], is_computed[event_rows], inputs)
            else:
                is_valid[event_rows] &= ~is_computed[event_rows]


def _get_inputs(event: Event) -> dict[str, Any]:
    if isinstance(event, TickEvent):
        return {name: np.array([value]) for name, value in event.cost_inputs.items()}
    return decode_inputs(event.inputs) if isinstance(event, ImportEvent) else {}


def _has_stale_rewards(event: Event, epoch: SchemaEpoch, spaces: Spaces) -> bool:
    """Return whether `event` is a format 2 sensor replay, stored under another formula.

    Format 2 stored the formula's results for such a replay, but not its inputs.
    """
    is_replayed = isinstance(event, TransitionsEvent) and event.source.startswith(SOURCE_PREFIX)
    formula = spaces.rules.reward
    return bool(
        is_replayed
        and epoch.step_seconds
        and formula
        and epoch.spaces.get(formula.key) != formula.text
    )
