"""Transitions with raw values: a single record, and a columnar batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec

type Array = np.ndarray[Any, Any]
# A number for each field: its value, or the index of its label.
type State = tuple[float, ...]
# Action indices in ascending order; None allows all.
type AllowedActions = tuple[int, ...] | None

NO_ACTION = -1
TERMINATED = 1
TRUNCATED = 2
EPISODE_END = TERMINATED | TRUNCATED
# Which arm acted, if the source supplied a baseline.
BY_BASELINE = 4
BY_LEARNER = 8
ACTOR = BY_BASELINE | BY_LEARNER
# The action was taken, but its reward is missing. Only the state, action and actor are valid.
UNREWARDED = 16
# The reward arrived after it was reported missing. With UNREWARDED too, it cannot be learned.
LATE = 32
# The source executed an action other than the selected one.
OVERRIDDEN = 64
# The transition does not continue the previous one in its stream.
FIRST = 128
WIRE_FLAGS = EPISODE_END | ACTOR | UNREWARDED | LATE | OVERRIDDEN | FIRST
# The source sent only bin indices, so the readings are bin centers.
BINNED = 256
# The source omitted the reward, which was computed from the configured formula.
COMPUTED_REWARD = 512

# Shared int objects for `AllowedActions`; separate ones would take five times the memory.
_ACTION_INDICES = tuple(range(2**10))
_MERGE_FACTOR = 16  # batches that are concatenated at a time


class Transition(msgspec.Struct, gc=False):
    """A validated transition that has not yet been added to a batch."""

    state: State
    action: int
    reward: float
    next_state: State
    next_action: int = NO_ACTION
    next_allowed: AllowedActions = None
    flags: int = 0
    duration: float = 1.0
    probability: float = math.nan
    stream: int = 0


@dataclass
class Transitions:
    """A batch with a row for each transition, in log order.

    Sources may be interleaved. Each has a small `stream` number, which may be reused for a later
    source, so a learner must reset its per-stream state at a row that has the flag FIRST.
    """

    state: Annotated[Array, ArraySpec(np.float64, "count", "fields")]
    action: Annotated[Array, ArraySpec(np.int16, "count")]
    reward: Annotated[Array, ArraySpec(np.float64, "count")]
    next_state: Annotated[Array, ArraySpec(np.float64, "count", "fields")]
    next_action: Annotated[Array, ArraySpec(np.int16, "count")]
    # It has no columns if every action is allowed.
    next_allowed: Annotated[Array, ArraySpec(np.bool_, "count", "actions", may_be_empty=True)]
    flags: Annotated[Array, ArraySpec(np.uint16, "count")]
    duration: Annotated[Array, ArraySpec(np.float64, "count")]
    # The action's selection probability, or NaN if the source chose the action.
    probability: Annotated[Array, ArraySpec(np.float64, "count")]
    stream: Annotated[Array, ArraySpec(np.int32, "count")]

    def __post_init__(self) -> None:
        self._flag_union: int | None = None

    @classmethod
    def from_rows(cls, rows: Sequence[Transition], action_count: int) -> Transitions:
        columns = zip(*map(msgspec.structs.astuple, rows), strict=True)
        arrays = []
        for (name, dtype), values in zip(COLUMN_DTYPES.items(), columns, strict=True):
            if name == "next_allowed":
                arrays.append(build_masks(values, action_count))
            elif name in ("state", "next_state"):
                arrays.append(
                    np.fromiter(chain.from_iterable(values), dtype).reshape(len(rows), -1)
                )
            else:
                arrays.append(np.fromiter(values, dtype, len(rows)))
        return cls(*arrays)

    @classmethod
    def from_columns(cls, **columns: Any) -> Transitions:
        """Return a batch with copies of `columns`. Omitted columns get their defaults."""
        row_count = len(columns["reward"])
        columns.setdefault("next_allowed", np.zeros((row_count, 0)))
        return cls(
            *(
                np.array(columns[name], dtype, order="C")
                if name in columns
                else np.full(row_count, COLUMN_DEFAULTS[name], dtype)
                for name, dtype in COLUMN_DTYPES.items()
            )
        )

    @classmethod
    def create_empty(cls, field_count: int) -> Transitions:
        states = np.zeros((0, field_count))
        return cls.from_columns(state=states, action=[], reward=[], next_state=states)

    @classmethod
    def from_batches(cls, batches: Sequence[Transitions]) -> Transitions:
        if len(batches) == 1:
            return batches[0]
        columns = dict(
            zip(COLUMN_DTYPES, zip(*map(_get_column_values, batches), strict=True), strict=True)
        )
        action_count = max(batch.next_allowed.shape[1] for batch in batches)
        columns["next_allowed"] = tuple(
            expand_masks(m, action_count) for m in columns["next_allowed"]
        )
        return cls(*map(np.concatenate, columns.values()))

    def get_columns(self) -> dict[str, Array]:
        return dict(zip(COLUMN_DTYPES, _get_column_values(self), strict=True))

    def has_flag(self, flag: int) -> bool:
        """Return whether any row has any bit of `flag`."""
        if self._flag_union is None:
            flags = self.flags
            self._flag_union = flags.item() if len(flags) == 1 else int(np.bitwise_or.reduce(flags))
        return self._flag_union & flag != 0

    def find_flagged_rows(self, flag: int) -> list[int]:
        return np.flatnonzero(self.flags & flag).tolist() if self.has_flag(flag) else []

    def set_flag(self, rows: int | slice | Array | list[int], flag: int) -> None:
        self.flags[rows] |= flag
        self._flag_union = None

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice | Array) -> Transitions:
        return Transitions(*select_rows(_get_column_values(self), rows))


COLUMN_DTYPES: dict[str, Any] = {
    "state": np.float64,
    "action": np.int16,
    "reward": np.float64,
    "next_state": np.float64,
    "next_action": np.int16,
    "next_allowed": np.bool_,
    "flags": np.uint16,
    "duration": np.float64,
    "probability": np.float64,
    "stream": np.int32,
}
COLUMN_DEFAULTS = {
    f.name: f.default
    for f in msgspec.structs.fields(Transition)
    if isinstance(f.default, int | float)
}
_get_column_values = attrgetter(*COLUMN_DTYPES)


def append_batch(batches: list[Transitions], batch: Transitions) -> None:
    """Append `batch`, and merge small batches: a one-row batch takes ten times the row's memory."""
    batches.append(batch)
    while len(batches) >= _MERGE_FACTOR:
        if len(batches[-_MERGE_FACTOR]) >= _MERGE_FACTOR * len(batches[-1]):
            break
        batches[-_MERGE_FACTOR:] = [Transitions.from_batches(batches[-_MERGE_FACTOR:])]


def are_states_chained(states: Array, next_states: Array) -> bool:
    """Return whether there are several rows, and each next state is bitwise the following state."""
    return len(states) > 1 and states[1:].tobytes() == next_states[:-1].tobytes()


def rebuild_next_states(states: Array, last_next_state: Array) -> Array:
    """Return the next states of chained `states`. `last_next_state` has one row."""
    return np.concatenate([states[1:], last_next_state])


def select_rows(columns: Sequence[Array], rows: slice | Array) -> list[Array]:
    """Return `rows` of each column. `rows` is a slice, a boolean mask or an array of indices."""
    if isinstance(rows, slice):
        return [column[rows] for column in columns]
    indices = np.flatnonzero(rows) if rows.dtype == bool else rows
    return [column.take(indices, axis=0) for column in columns]  # faster than indexing


def get_allowed_actions(mask: Sequence[Any]) -> AllowedActions:
    """Return the indices of the true entries of `mask`, or None if all are true."""
    return None if all(mask) else tuple(compress(_ACTION_INDICES, mask))


def build_masks(allowed_actions: Sequence[AllowedActions], action_count: int) -> Array:
    """Return a mask for each entry of `allowed_actions`, in the form of `next_allowed`."""
    if not any(allowed_actions):
        return np.empty((len(allowed_actions), 0), bool)
    masks = np.zeros((len(allowed_actions), action_count), bool)
    for mask, actions in zip(masks, allowed_actions, strict=True):
        mask.put(actions or range(action_count), True)
    return masks


def expand_masks(masks: Array, action_count: int) -> Array:
    """Return `masks` with a column for each action, even if every action is allowed."""
    return masks if masks.shape[1] == action_count else np.ones((len(masks), action_count), bool)
