"""An agent's state and action spaces, which validate users' values and encode them as numbers."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from rhostream import limits
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.spaces.allowed_actions import read_allowed
from rhostream.spaces.fields import (
    DeclaredField,
    DiscreteField,
    parse_finite_float,
    read_actions,
    read_field,
)
from rhostream.spaces.parse_cache import MAX_CACHE_ENTRIES, ParseCache
from rhostream.spaces.rules import Rules, RuleSettings, VariableValues
from rhostream_agents.features.discretization import coarsen_fields, divided
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.problem import Problem
from rhostream_agents.settings import SettingError, constrain_integer, parse_settings
from rhostream_agents.transitions import (
    COMPUTED_REWARD,
    UNREWARDED,
    AllowedActions,
    Array,
    State,
    Transitions,
)

_SEQUENCE_TYPES = (list, tuple)
_INDEXABLE_TYPES = (*_SEQUENCE_TYPES, np.ndarray)
_SCALAR_TYPES = frozenset([float, int, str, bool, np.float64, np.float32, np.int64])
_INT8 = np.dtype(np.int8)
MAX_CACHED_MASKS = 4096
MAX_CACHED_MASK_CELLS = 2**18
DEFAULT_TILING_COUNT = 8


class SpacesSettings(RuleSettings, frozen=True, kw_only=True):
    state: Any
    actions: Any
    tilings: Annotated[int, constrain_integer(1, 64)] | None = None
    reward_range: Annotated[tuple[float, float], msgspec.Meta(description="[low, high]")] | None = (
        None
    )


class Spaces:
    """The spaces that the `SpacesSettings` keys in `table` declare."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        settings = parse_settings(SpacesSettings, table)
        self.fields = _parse_fields(settings.state)
        self.actions = read_actions(settings.actions)
        if message := _describe_excess(self.actions.size, "actions", limits.MAX_ACTIONS):
            raise SettingError(message)
        self.reward_range = _parse_reward_range(settings.reward_range)
        fields = divided([field.to_learner_field(name) for name, field in self.fields.items()])
        self.rules = Rules(settings, self.fields, self.actions)
        tiling_count = settings.tilings or DEFAULT_TILING_COUNT
        formulas = self.rules.to_task_formulas()
        action_values = _get_numeric_actions(self.actions)
        self.problem = Problem(fields, self.actions.size, tiling_count, formulas, action_values)
        if settings.tilings and not self.problem.is_tiled:
            raise SettingError("tilings: is not a setting of an agent without tiles")
        # The error message for a learner that needs a table of all states, if that is too large.
        self.table_size_error = _check_table_size(self.problem)
        if self.table_size_error and (self.problem.is_tiled or [*self.fields] == ["state"]):
            raise SettingError(self.table_size_error)  # bare state indices allow no generalization
        if self.table_size_error:
            fields = coarsen_fields(fields)
            self.problem = replace(self.problem, fields=fields)
        self.is_discrete = self.problem.is_discrete
        self._single_field = next(iter(self.fields.values())) if len(fields) == 1 else None
        self._field_encoders = [field.encode_value for field in self.fields.values()]
        self._bounded_fields = {
            i: f
            for i, f in enumerate(fields)
            if f.kind == FieldKind.READING and not f.is_open_ended
        }
        self.has_ranges = bool(self._bounded_fields)
        is_small = self.is_discrete and self.problem.features.row_count <= MAX_CACHE_ENTRIES
        self._state_cache = ParseCache(self._parse_state, [*self.fields]) if is_small else None
        self._action_cache = ParseCache(self.actions.get_index)
        self._mask_cache: dict[bytes, AllowedActions] = {}
        self._mask_cache_capacity = min(
            MAX_CACHED_MASKS, MAX_CACHED_MASK_CELLS // self.actions.size
        )
        # A batch holds only indices; the fingerprint shows whether its sender encodes them alike.
        self.fingerprint = zlib.crc32(json.dumps(self.get_encoding_settings()).encode())

    def get_encoding_settings(self) -> list[Any]:
        """Return the settings that determine the encoding of states and actions."""
        fields = [[name, field.to_settings()] for name, field in self.fields.items()]
        return [
            fields,
            self.actions.to_settings(),
            self.problem.tiling_count if self.problem.is_tiled else None,
        ]

    def to_settings(self) -> dict[str, Any]:
        """Return the settings that rebuild these spaces."""
        description = {
            "state": {name: field.to_settings() for name, field in self.fields.items()},
            "actions": self.actions.to_settings(),
            "reward_range": list(self.reward_range),
            **self.rules.to_settings(),
        }
        return description | (
            {"tilings": self.problem.tiling_count} if self.problem.is_tiled else {}
        )

    def describe_grid(self, problem: Problem) -> dict[str, Any]:
        """Return the range and discretization of each field of `problem`."""
        return {
            f.name: self.fields[f.name].to_settings()
            if f.is_discrete
            else {"min": f.low, "max": f.high, "tiles" if f.is_tiled else "bins": f.size}
            for f in problem.fields
        }

    def count_out_of_range(self, states: Array) -> Counter[str]:
        """Return the number of readings outside the declared range, by field."""
        counts = {
            f.name: int(np.count_nonzero((states[:, i] < f.low) | (states[:, i] > f.high)))
            for i, f in self._bounded_fields.items()
        }
        return +Counter(counts)

    def encode_state(self, value: Any, key: str = "state") -> State:
        """Return the raw state for `value`. `key` names the value in an error message."""
        if self._state_cache is not None:
            try:
                state: State = self._state_cache[type(value)][value]
                return state
            except Refusal:
                pass  # raised again below, with `key`
        return self._parse_state(value, key)

    def _parse_state(self, value: Any, key: str = "state") -> State:
        value_type = type(value)
        parts = None
        state: list[float] = []
        try:
            if self._single_field and (
                value_type is int or value_type is float or value_type is str
            ):
                parts = [value]
                return (self._single_field.encode_value(value),)
            parts = self.split_state(value)
            for encode_part, part in zip(self._field_encoders, parts):  # noqa: B905
                state.append(encode_part(part))
        except ValueError as error:
            names = [*self.fields]
            path = key if parts is None or names == ["state"] else f"{key}.{names[len(state)]}"
            raise Refusal(RefusalReason.BAD_STATE, f"{path}: {error}") from None
        return tuple(state)

    def split_state(self, value: Any) -> list[Any]:
        """Split the state `value` into one value per field, in field order."""
        if isinstance(value, np.ndarray):
            value = value.ravel().tolist()
        if isinstance(value, _SEQUENCE_TYPES):
            if _SCALAR_TYPES.issuperset(map(type, value)):
                parts = list(value)
            elif any(isinstance(part, Mapping) for part in value):
                return [_get_nested_value(value, name) for name in self.fields]
            else:
                parts = list(_flatten_values(value, depth=8))
        elif type(value) is dict or isinstance(value, Mapping):
            return [
                value[name] if name in value else _get_nested_value(value, name)
                for name in self.fields
            ]
        else:
            parts = [value]
        if len(parts) != len(self.fields):
            names = ", ".join(self.fields)
            raise ValueError(
                f"{format_value(value)} is not a map or list with one value each for {names}"
            )
        return parts

    def get_row_labels(self, row: int) -> dict[str, Any]:
        """Return each field's label for the state in a table's `row`."""
        indices = []
        for field in reversed(self.problem.fields):
            row, index = divmod(row, field.size)
            indices.append(index)
        return {
            field.name: self.get_field_label(field, indices.pop()) for field in self.problem.fields
        }

    def get_field_label(self, field: Field, index: int) -> Any:
        """Return the value of a discrete `field`, or the bin interval, at `index`."""
        if field.is_discrete:
            return cast(DiscreteField, self.fields[field.name]).get_label(index)
        return f"[{field.edges[index]:.10g}, {field.edges[index + 1]:.10g})"

    def encode_action(self, value: Any, key: str = "action") -> int:
        try:
            index: int = self._action_cache[type(value)][value]
            return index
        except ValueError as error:
            raise Refusal(RefusalReason.BAD_ACTION, f"{key}: {error}") from None

    def encode_allowed(self, value: Any, key: str = "allowed") -> AllowedActions:
        """Parse a list of actions, or a mask of booleans or of int8 as in Gymnasium."""
        if value is None:
            return None
        if type(value) is np.ndarray and value.dtype is _INT8 and value.ndim == 1:
            if (mask := value.tobytes()) in self._mask_cache:
                return self._mask_cache[mask]
            if len(self._mask_cache) < self._mask_cache_capacity:
                return self._mask_cache.setdefault(mask, self._parse_allowed(value, key))
        return self._parse_allowed(value, key)

    def _parse_allowed(self, value: Any, key: str) -> AllowedActions:
        try:
            return read_allowed(self.actions, value)
        except ValueError as error:
            raise Refusal(RefusalReason.BAD_ACTION, f"{key}: {error}") from None

    def encode_baseline(self, value: Any, allowed: AllowedActions) -> int | None:
        if value is None:
            return None
        action = self.encode_action(value, "baseline")
        if allowed is not None and action not in allowed:
            raise Refusal(
                RefusalReason.BAD_ACTION,
                f"baseline: {format_value(value)} is not among those allowed",
            )
        return action

    def parse_reward(self, value: Any) -> float:
        return validate_reward(value, *self.reward_range)

    def compute_reward(
        self, state: State, action: int, next_state: State, inputs: VariableValues | None = None
    ) -> float:
        """Return the reward formula's value for one transition."""
        step = np.array([state]), np.array([action]), np.array([next_state])
        return float(self._evaluate_reward(*step, inputs).item())

    def compute_rewards(
        self, transitions: Transitions, rows: Array, inputs: Mapping[str, Array] = frozendict()
    ) -> None:
        """Set the rewards in the mask `rows` by the formula. `inputs` has a column per input."""
        if (rows := rows & (transitions.flags & UNREWARDED == 0)).any():
            step = transitions.state[rows], transitions.action[rows], transitions.next_state[rows]
            values: dict[str, Any] = {name: column[rows] for name, column in inputs.items()}
            transitions.reward[rows] = self._evaluate_reward(*step, values)
            transitions.set_flag(rows, COMPUTED_REWARD)

    def _evaluate_reward(
        self,
        states: Array,
        actions: Array,
        next_states: Array,
        inputs: VariableValues | None = None,
    ) -> Array:
        if (formula := self.rules.reward) is None:
            raise Refusal(RefusalReason.MISSING_KEY, "reward: is missing")
        rewards = self.rules.compute_rewards(states, actions, next_states, inputs)
        low, high = self.reward_range
        if not (is_in_range := (rewards >= low) & (rewards <= high)).all():
            detail = f"{rewards[is_in_range.argmin()]:g}, outside {low:g} to {high:g}"
            message = f"{formula.key}: the formula gives the reward {detail}"
            raise Refusal(RefusalReason.BAD_REWARD, message)
        return rewards


def validate_reward(value: Any, low: float, high: float) -> float:
    if type(value) is float and low <= value <= high:
        return value
    try:
        reward = parse_finite_float(value)
    except ValueError as error:
        raise Refusal(RefusalReason.BAD_REWARD, f"reward: {error}") from None
    if not low <= reward <= high:
        raise Refusal(
            RefusalReason.BAD_REWARD, f"reward: {reward:g} is outside {low:g} to {high:g}"
        )
    return reward


def _get_nested_value(value: Any, name: str) -> Any:
    """Follow a dotted name into nested maps and lists."""
    for key in name.split("."):
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif isinstance(value, _INDEXABLE_TYPES) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            raise ValueError(f"the field {name!r} is missing")
    return value


def _flatten_values(values: Any, depth: int) -> Iterator[Any]:
    for value in values:
        if isinstance(value, np.ndarray):
            yield from value.ravel().tolist()
        elif isinstance(value, list | tuple) and depth:
            yield from _flatten_values(value, depth - 1)
        else:
            yield value


def _parse_fields(state: Any) -> dict[str, DeclaredField]:
    if not isinstance(state, Mapping) or not 0 < len(state) <= limits.MAX_FIELDS:
        raise SettingError(f"state: must be a table of 1 to {limits.MAX_FIELDS} fields")
    if {"min", "max"} <= state.keys() and not isinstance(state["min"], Mapping | list):
        raise SettingError("state: name the field, as in state.level = { min = 0, max = 9 }")
    return {str(name): read_field(f"state.{name}", field) for name, field in state.items()}


def _parse_reward_range(reward_range: tuple[float, float] | None) -> tuple[float, float]:
    low, high = reward_range or (-math.inf, math.inf)
    if not low <= high:
        raise SettingError(f"reward_range: must be [low, high], not [{low:g}, {high:g}]")
    return max(low, -limits.MAX_ABS_REWARD), min(high, limits.MAX_ABS_REWARD)


def _get_numeric_actions(actions: DiscreteField) -> tuple[float, ...] | None:
    try:
        return tuple(parse_finite_float(actions.get_label(index)) for index in range(actions.size))
    except ValueError:
        return None


def _check_table_size(problem: Problem) -> str | None:
    """Return why a table is too large, or None. Raise, before allocating, if no learner fits."""
    division_count = sum(field.size for field in problem.fields if not field.is_discrete)
    if message := _describe_excess(division_count, "bins and tiles", limits.MAX_DIVISIONS):
        raise SettingError(message)
    state_count = (
        problem.features.row_count
        if problem.is_tiled
        else math.prod(f.size for f in problem.fields)
    )
    return _describe_excess(state_count, "states", limits.MAX_STATES) or _describe_excess(
        state_count * problem.actions, "pairs of state and action", limits.MAX_TABLE_CELLS
    )


def _describe_excess(count: int, noun: str, limit: int) -> str | None:
    return f"there are {count:,} {noun}; the limit is {limit:,}" if count > limit else None
