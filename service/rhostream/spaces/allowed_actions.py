"""Parsing of the allowed actions: a list of actions, or a mask with an entry per action.

Confusing the two forms would allow a forbidden action, so an ambiguous value is rejected.
"""

from typing import Any

import numpy as np

from rhostream.errors import format_value
from rhostream.spaces.fields import DiscreteField, unwrap_scalar
from rhostream_agents.transitions import AllowedActions, get_allowed_actions


def read_allowed(actions: DiscreteField, value: Any) -> AllowedActions:
    """Parse `value` as a list of `actions` or a mask. Raise ValueError if it is invalid."""
    is_collection = isinstance(value, list | tuple | np.ndarray | set | frozenset | range)
    if not is_collection or getattr(value, "ndim", 1) != 1:
        raise ValueError(f"{format_value(value)} is not a list of actions")
    items = (
        value.tolist() if isinstance(value, np.ndarray) else [unwrap_scalar(item) for item in value]
    )
    if _is_mask(actions, value, items):
        mask = items
    else:
        mask = [False] * actions.size
        for item in items:
            mask[actions.get_index(item)] = True
        if sum(mask) < len(items):
            problem = "names an action twice; list actions, or pass a mask as booleans"
            raise ValueError(f"{format_value(value)} {problem}")
    if not any(mask):
        raise ValueError("allows no action at all")
    return get_allowed_actions(mask)


def _is_mask(actions: DiscreteField, value: Any, items: list[Any]) -> bool:
    """Return whether `value`, unpacked as `items`, is a mask. Raise ValueError if ambiguous."""
    if len(items) != actions.size or isinstance(value, set | frozenset | range):
        return False
    if not all(isinstance(item, int | float | str) and item in (0, 1, "0", "1") for item in items):
        return False
    if isinstance(value, np.ndarray) and value.dtype in (np.bool_, np.int8):
        return True
    if all(isinstance(item, bool) for item in items):
        if _has_every_action(actions, items) and not all(items):
            raise ValueError(
                f"{format_value(value)} could be a mask, or name each action; "
                "list just the open ones, or leave it out where all are"
            )
        return True
    if _is_full_numeric_list(actions, value, items):
        return False
    raise ValueError(
        f"{format_value(value)} could be a mask, or a list of actions; "
        "pass a mask as booleans, such as "
        f"[{', '.join(format_value(item in (1, '1')) for item in items[:8])}"
        f"{', ...' * (len(items) > 8)}], and to allow all, leave it out"
    )


def _is_full_numeric_list(actions: DiscreteField, value: Any, items: list[Any]) -> bool:
    """Return whether `items` is the only action, or [0, 1] for the actions 0 and 1."""
    if actions.size == 1:
        return _has_every_action(actions, items)
    labels = [actions.get_label(0), actions.get_label(1)]
    has_integer_labels = set(labels) == {0, 1} and not any(
        isinstance(label, bool) for label in labels
    )
    return has_integer_labels and items == [0, 1] and not isinstance(value, np.ndarray)


def _has_every_action(actions: DiscreteField, items: list[Any]) -> bool:
    try:
        return len(set(map(actions.get_index, items))) == actions.size
    except ValueError:
        return False
