"""The SDK's batch message: transitions of one source, as columns of little-endian numbers."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

from rhostream import limits
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.protocol.arrays import has_allowed_action, validate_lengths
from rhostream.protocol.transitions import REQUIRED_KEYS, read_count, read_position, validate_keys
from rhostream.spaces.spaces import Spaces
from rhostream_agents.features.tiles import Tiles
from rhostream_agents.transitions import (
    BINNED,
    COLUMN_DEFAULTS,
    COMPUTED_REWARD,
    NO_ACTION,
    UNREWARDED,
    WIRE_FLAGS,
    Array,
    Transitions,
    are_states_chained,
    rebuild_next_states,
)

VERSION = 1
_STATE_KEYS = ("state", "next_state")


class AckRequests(NamedTuple):
    """What the sender requests in the acknowledgement. The field names are wire keys."""

    policy: int | None = None  # the sender's policy version, to request a newer one
    echo: int | None = None  # a number for the acknowledgement to repeat
    offset: int | None = None  # requests the part of a large policy that starts at this byte
    since: int | None = None  # like `policy`, but does not renew the lease


_HEADER_KEYS = ("batch", "run", "seq", "after", "spaces", "raw", "chained", "outside", "forfeited")


class Batch(NamedTuple):
    run: str
    seq: int  # the first transition's seq
    predecessor_end_seq: int  # transitions before this seq are in flight, and must be stored first
    transitions: Transitions
    spaces: Spaces  # the spaces that the transitions are encoded in
    clipped_reading_count: int  # the number of readings that the sender clipped to their range
    forfeited_step_count: int  # the learner steps that the sender lost, with their rewards
    requests: AckRequests


def _get_column_dtypes(spaces: Spaces, is_raw: bool) -> dict[str, np.dtype[Any]]:
    """Return the dtype of one row of each column. `is_raw` selects raw states over indices."""
    state_dtype = ("<f8", (len(spaces.fields),)) if is_raw or spaces.problem.is_tiled else "<u4"
    dtypes = {
        "state": state_dtype,
        "action": "<u2",
        "reward": "<f8",
        "next_state": state_dtype,
        "next_action": "<i2",
        "next_allowed": ("u1", (spaces.actions.size,)),
        "flags": "u1",
        "duration": "<f8",
        "probability": "<f8",
    }
    return {name: np.dtype(dtype) for name, dtype in dtypes.items()}


def to_wire_columns(spaces: Spaces, transitions: Transitions) -> dict[str, Array]:
    """Return the columns to send, omitting defaults, with state indices where lossless."""
    columns = transitions.get_columns()
    dtypes = _get_column_dtypes(spaces, is_raw=not spaces.is_discrete)
    if transitions.has_flag(COMPUTED_REWARD):  # the service has the newest formula
        columns["reward"] = np.where(
            transitions.flags & COMPUTED_REWARD, np.nan, transitions.reward
        )
    if spaces.is_discrete:
        columns |= {key: spaces.problem.features.encode(columns[key])[:, 0] for key in _STATE_KEYS}
    return {
        name: columns[name].astype(dtype.base, copy=False)
        for name, dtype in dtypes.items()
        if name in REQUIRED_KEYS or _has_non_default(name, columns[name])
    }


def _has_non_default(name: str, column: Array) -> bool:
    if name == "probability":
        return not np.isnan(column).all()
    return not (column == COLUMN_DEFAULTS.get(name, True)).all()


def split_into_packets(columns: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Split `columns` into equal parts that fit any common broker's packet limit.

    If each next state is the following row's state, a part has only its last next state.
    """
    row_count = len(columns["reward"])
    is_chained = are_states_chained(columns["state"], columns["next_state"])
    omitted_bytes = columns["next_state"][:1].nbytes * is_chained
    row_bytes = sum(column[:1].nbytes for column in columns.values()) - omitted_bytes
    max_rows = (
        limits.MAX_PORTABLE_PACKET_BYTES - limits.PACKET_OVERHEAD_BYTES - omitted_bytes
    ) // row_bytes
    part_rows = math.ceil(row_count / math.ceil(row_count / min(max_rows, limits.MAX_BATCH_ROWS)))
    for start in range(0, row_count, part_rows):
        part = {name: column[start : start + part_rows] for name, column in columns.items()}
        yield part | {"next_state": part["next_state"][-1:]} if is_chained else part


def pack_batch(spaces: Spaces, columns: Mapping[str, Array], **header: Any) -> bytes:
    header |= {"batch": VERSION, "spaces": spaces.fingerprint}
    header |= {} if spaces.is_discrete else {"raw": True}
    header |= {"chained": True} if len(columns["next_state"]) == 1 < len(columns["state"]) else {}
    return bytes(
        msgpack.packb(header | {name: column.tobytes() for name, column in columns.items()})
    )


def build_probe_batch(run: str, echo: int, **request: int) -> bytes:
    """Return an empty batch that requests an acknowledgement, with the keys in `request`."""
    header = {"batch": VERSION, "run": run, "seq": 0, "echo": echo, **request}
    return bytes(msgpack.packb(header | dict.fromkeys(REQUIRED_KEYS, b"")))


def read_batch(
    message: dict[str, Any], current_spaces: Spaces, find_spaces: Callable[[int], Spaces | None]
) -> Batch:
    """Validate a decoded batch. `find_spaces` looks up the agent's past spaces by fingerprint."""
    if type(message["batch"]) is not int or message["batch"] != VERSION:
        problem = (
            f"version {format_value(message['batch'])} is not known; this service reads {VERSION}"
        )
        raise Refusal(RefusalReason.MALFORMED, f"batch: {problem}")
    fingerprint = message.get("spaces", current_spaces.fingerprint)
    is_raw = _read_boolean(message, "raw")
    spaces = (
        current_spaces if fingerprint == current_spaces.fingerprint else find_spaces(fingerprint)
    )
    dtypes = _get_column_dtypes(spaces or current_spaces, is_raw)
    validate_keys(
        message, {*_HEADER_KEYS, *AckRequests._fields, *dtypes}, ("run", "seq", *REQUIRED_KEYS)
    )
    position = read_position(message)
    assert position is not None
    if spaces is None:
        raise Refusal(
            RefusalReason.SPACES_CHANGED, "spaces: the batch is for other states or actions"
        )
    columns = {
        name: _decode_column(name, message[name], dtypes[name])
        for name in dtypes
        if name in message
    }
    row_count = len(columns["reward"])
    if row_count > limits.MAX_BATCH_ROWS:
        problem = f"the batch has {row_count:,} transitions; the limit is {limits.MAX_BATCH_ROWS:,}"
        raise Refusal(RefusalReason.TOO_LARGE, problem)
    if _read_boolean(message, "chained") and row_count:
        if len(columns["next_state"]) != 1:
            raise Refusal(
                RefusalReason.MALFORMED, "next_state: in a chained batch, it has just one row"
            )
        columns["next_state"] = rebuild_next_states(columns["state"], columns["next_state"])
    validate_lengths(columns)
    _validate_values(spaces, current_spaces, columns)
    if is_raw:
        _validate_raw_states(spaces, columns)
    elif row_count:
        _validate_state_indices(spaces, columns)
    transitions = (
        Transitions.from_columns(**columns)
        if is_raw
        else decode_indexed_transitions(spaces, columns)
    )
    return Batch(
        run=position.run,
        seq=position.seq,
        predecessor_end_seq=read_count(message, "after"),
        transitions=transitions,
        spaces=spaces,
        clipped_reading_count=min(
            read_count(message, "outside"), 2 * row_count * len(spaces.fields)
        ),
        forfeited_step_count=min(read_count(message, "forfeited"), limits.MAX_BATCH_ROWS),
        requests=_read_ack_requests(message),
    )


def decode_indexed_transitions(spaces: Spaces, columns: Mapping[str, Array]) -> Transitions:
    """Build transitions from `columns` whose states are indices or, with tiles, tile widths."""
    features = spaces.problem.features
    decode_states = (
        features.decode_coordinates if isinstance(features, Tiles) else features.get_bin_centers
    )
    transitions = Transitions.from_columns(
        **{**columns, **{key: decode_states(columns[key]) for key in _STATE_KEYS}}
    )
    if not all(field.is_discrete or field.is_tiled for field in spaces.problem.fields):
        transitions.set_flag(slice(None), BINNED)
    return transitions


def _read_ack_requests(message: Mapping[str, Any]) -> AckRequests:
    keys = [key for key in AckRequests._fields if message.get(key) is not None]
    return AckRequests(**{key: read_count(message, key) for key in keys})


def _read_boolean(message: Mapping[str, Any], key: str) -> bool:
    if type(value := message.get(key, False)) is not bool:
        raise Refusal(RefusalReason.BAD_VALUE, f"{key}: {format_value(value)} is not true or false")
    return value


def _decode_column(name: str, data: Any, row_dtype: np.dtype[Any]) -> Array:
    if not isinstance(data, bytes) or len(data) % row_dtype.itemsize:
        problem = f"must be binary, {row_dtype.itemsize} bytes per transition"
        raise Refusal(RefusalReason.MALFORMED, f"{name}: {problem}")
    return np.frombuffer(data, row_dtype.base).reshape(-1, *row_dtype.shape)


def _validate_values(spaces: Spaces, current_spaces: Spaces, columns: dict[str, Array]) -> None:
    """Raise Refusal for a value out of range, in any column but the states."""
    last_action = spaces.actions.size - 1
    min_reward, max_reward = current_spaces.reward_range
    # Replace the values that may be absent with valid ones, in a copy of `columns`.
    rewards = columns["reward"]
    if current_spaces.rules.reward:
        rewards = np.where(np.isnan(rewards), min_reward, rewards)
    if "flags" in columns:
        rewards = np.where(columns["flags"] & UNREWARDED, min_reward, rewards)
    columns = columns | {"reward": rewards}
    if (probabilities := columns.get("probability")) is not None:
        columns["probability"] = np.where(np.isnan(probabilities), 0, probabilities)
    for name, reason, low, high in (
        ("action", RefusalReason.BAD_ACTION, 0, last_action),
        ("next_action", RefusalReason.BAD_ACTION, NO_ACTION, last_action),
        ("reward", RefusalReason.BAD_REWARD, min_reward, max_reward),
        ("duration", RefusalReason.BAD_VALUE, *limits.DURATION_RANGE),
        ("flags", RefusalReason.BAD_VALUE, 0, WIRE_FLAGS),
        ("probability", RefusalReason.BAD_VALUE, 0, 1),
    ):
        if name in columns:
            _validate_range(name, columns[name], reason, low, high)
    if "next_allowed" in columns:
        has_action = has_allowed_action(columns["next_allowed"])
        if not has_action.all():
            row = has_action.argmin()
            raise Refusal(RefusalReason.BAD_ACTION, f"next_allowed: row {row} allows no action")


def _validate_raw_states(spaces: Spaces, columns: dict[str, Array]) -> None:
    for key in _STATE_KEYS:
        for (name, field), values in zip(spaces.fields.items(), columns[key].T, strict=True):
            if not (is_valid := field.get_valid_mask(values)).all():
                row = is_valid.argmin()
                problem = (
                    f"{values[row]} in row {row} does not fit {format_value(field.to_settings())}"
                )
                raise Refusal(RefusalReason.BAD_STATE, f"{key}.{name}: {problem}")


def _validate_state_indices(spaces: Spaces, columns: dict[str, Array]) -> None:
    problem = spaces.problem
    if spaces.table_size_error or any(
        field.is_open_ended or (not field.is_discrete and not spaces.fields[field.name].size)
        for field in problem.fields
    ):
        cause = "is required, since there are too many states to index, or a field has no bins"
        raise Refusal(RefusalReason.MISSING_KEY, f"raw: {cause}")
    max_index: Any = problem.features.row_count - 1
    if problem.is_tiled:
        max_index = np.array([field.size - (not field.is_tiled) for field in problem.fields])
    for key in _STATE_KEYS:
        _validate_range(key, columns[key], RefusalReason.BAD_STATE, 0, max_index)


def _validate_range(name: str, column: Array, reason: RefusalReason, low: Any, high: Any) -> None:
    if not (is_in_range := (column >= low) & (column <= high)).all():
        row = np.argwhere(~is_in_range)[0][0]
        raise Refusal(reason, f"{name}: {column[row]} in row {row} is outside {low} to {high}")
