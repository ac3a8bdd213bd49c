"""Column-wise validation of transitions that are passed as Python arrays or lists."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rhostream import limits
from rhostream.errors import Refusal, RefusalReason
from rhostream.protocol.transitions import OPTIONAL_KEYS, read_duration, read_flags, validate_keys
from rhostream.spaces.fields import DeclaredField, LabelField
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import TERMINATED, TRUNCATED, Array, Transitions, build_masks


def make_batch(
    spaces: Spaces,
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any,
    optional: Mapping[str, Any],
) -> Transitions:
    """Validate the columns, including the `optional` ones by key, and return them as a batch."""
    validate_keys(optional, OPTIONAL_KEYS)
    columns = {
        "state": _parse_states(spaces, states, "state"),
        "action": _parse_actions(spaces, actions, "action"),
        "next_state": _parse_states(spaces, next_states, "next_state"),
    }
    columns["reward"] = _parse_rewards(spaces, rewards, len(columns["action"]))
    extras = {key: value for key, value in optional.items() if value is not None}
    if "next_action" in extras:
        columns["next_action"] = _parse_actions(spaces, extras["next_action"], "next_action")
    if "duration" in extras:
        columns["duration"] = _parse_numbers(
            extras["duration"],
            "duration",
            limits.DURATION_RANGE,
            lambda value: read_duration({"duration": value}),
        )
    for key, bit in (("terminated", TERMINATED), ("truncated", TRUNCATED)):
        if key in extras:
            columns[key] = _parse_flags(extras[key], key, bit)
    if "next_allowed" in extras:
        columns["next_allowed"] = _parse_masks(
            spaces, extras["next_allowed"], columns.get("terminated")
        )
    validate_lengths(columns)
    if flag_columns := [columns.pop(key) for key in ("terminated", "truncated") if key in columns]:
        columns["flags"] = np.array(sum(flag_columns))
    batch = Transitions.from_columns(**columns)
    if spaces.rules.reward:
        spaces.compute_rewards(batch, np.isnan(batch.reward))
    return batch


def _parse_rewards(spaces: Spaces, values: Any, row_count: int) -> Array:
    """Return the reward column, with NaN where the reward formula is to compute it."""
    if not spaces.rules.reward:
        return _parse_numbers(values, "reward", spaces.reward_range, spaces.parse_reward)
    if values is None:
        return np.full(row_count, np.nan)
    return _parse_numbers(
        values,
        "reward",
        spaces.reward_range,
        lambda value: np.nan if value is None else spaces.parse_reward(value),
    )


def validate_lengths(columns: Mapping[str, Array]) -> None:
    row_count = len(columns["reward"])
    for name, column in columns.items():
        if len(column) != row_count:
            raise Refusal(
                RefusalReason.MALFORMED, f"{name}: has {len(column)} rows, reward has {row_count}"
            )


def has_allowed_action(masks: Array) -> Array:
    """Return, for each row of `masks`, whether it allows any action."""
    # NumPy reduces short C-ordered rows many times more slowly.
    return np.asarray(np.asfortranarray(masks).any(axis=1))


def _convert_rows(values: Any, key: str, convert: Callable[[Any], Any]) -> list[Any]:
    """Apply `convert` to each row: the slow path, which accepts any form and names a bad row."""
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise Refusal(
            RefusalReason.MALFORMED, f"{key}: must be a list or array with one row per transition"
        )
    rows: list[Any] = []
    try:
        rows.extend(map(convert, values))
    except Refusal as refusal:
        raise Refusal(refusal.reason, f"row {len(rows)}: {refusal}") from None
    return rows


def _is_column(values: Any, dtype_kinds: str) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in dtype_kinds and values.ndim == 1


def _parse_numbers(
    values: Any, key: str, bounds: tuple[float, float], parse_value: Callable[[Any], float]
) -> Array:
    if _is_column(values, "iuf"):
        column: Array = np.asarray(values, float)
        if ((column >= bounds[0]) & (column <= bounds[1])).all():
            return column
    return np.array(_convert_rows(values, key, parse_value), float)


def _parse_flags(values: Any, key: str, bit: int) -> Array:
    if _is_column(values, "b"):
        return np.asarray(values * bit)
    return np.array(_convert_rows(values, key, lambda value: read_flags({key: value})), int)


def _encode_column(field: DeclaredField, values: Any) -> Array | None:
    """Return the raw values of the array `values`, or None if it needs the slow path."""
    if not isinstance(field, LabelField):
        if not _is_column(values, "iuf"):
            return None
        column: Array = np.asarray(values, float) if values.dtype.kind == "f" else values
        return column if field.get_valid_mask(column).all() else None
    if not _is_column(values, "biufU") or not len(values):
        return None
    if values.dtype.kind in "iu" and field.can_use_indices:
        return values if field.get_valid_mask(values).all() else None
    unique_values, inverse = np.unique(values, return_inverse=True)
    try:
        return np.array([field.get_index(value) for value in unique_values.tolist()])[inverse]
    except ValueError:
        return None


def _parse_actions(spaces: Spaces, values: Any, key: str) -> Array:
    raw = _encode_column(spaces.actions, values)
    if raw is None:
        actions = _convert_rows(values, key, lambda value: spaces.encode_action(value, key))
        return np.array(actions, int)
    return raw.astype(np.int64, copy=False) - spaces.actions.low


def _parse_states(spaces: Spaces, values: Any, key: str) -> Array:
    """Return raw states. `values` has a state per row, or maps each field to a column."""
    columns: list[Any] = []
    if isinstance(values, Mapping):
        try:
            columns = spaces.split_state(values)
            if len(set(map(len, columns))) > 1:
                raise ValueError("its fields differ in length")
        except (ValueError, TypeError) as error:
            raise Refusal(RefusalReason.BAD_STATE, f"{key}: {error}") from None
        values = zip(*columns, strict=True)
    elif isinstance(values, np.ndarray) and values.ndim and values.size:
        columns = list(values.reshape(len(values), -1).T)
    if len(columns) == len(spaces.fields):
        raw_columns = [
            column
            for column in map(_encode_column, spaces.fields.values(), columns, strict=True)
            if column is not None
        ]
        if len(raw_columns) == len(columns):
            return np.column_stack(raw_columns)
    states = _convert_rows(values, key, lambda value: spaces.encode_state(value, key))
    return np.array(states, float).reshape(-1, len(spaces.fields))


def _parse_masks(spaces: Spaces, values: Any, terminated: Array | None) -> Array:
    action_count = spaces.actions.size
    if (
        isinstance(values, np.ndarray)
        and values.dtype in (np.bool_, np.int8)
        and values.shape[1:] == (action_count,)
        and values.view(np.uint8).max(initial=0) <= 1
        and has_allowed_action(values).all()
    ):
        return values
    terminal_flags = iter([] if terminated is None else terminated)

    def parse_row(value: Any) -> Any:
        return None if next(terminal_flags, False) else spaces.encode_allowed(value, "next_allowed")

    return build_masks(_convert_rows(values, "next_allowed", parse_row), action_count)
