"""The field types that a state or an action can be declared with.

Each type has the same methods. `encode_value` returns a user's value as the stored float, its raw
value, or raises ValueError. `decode_values` decodes a column of raw values, and `get_valid_mask`
returns a mask of the valid ones. `to_settings` returns the declaration as a setting.
"""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from rhostream import limits
from rhostream.errors import format_value
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.settings import (
    SettingError,
    Settings,
    constrain_integer,
    constrain_number,
    format_suggestion,
    parse_value,
)
from rhostream_agents.transitions import Array
from rhostream_envs.rounding import NumericLabels, is_rounding_of

_NUMBER_PATTERN = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*", re.ASCII)
_NUMBER_TYPES = (int, float, Decimal, Fraction)
_BOOLEANS = {"true": True, "false": False}


def unwrap_scalar(value: Any) -> Any:
    """Unwrap a NumPy scalar or one-element array; return any other `value` unchanged."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value


def parse_finite_float(value: Any) -> float:
    """Parse a finite number or numeric string. Raise ValueError otherwise, even for a boolean."""
    if type(value) is int and value.bit_length() < 64:
        return float(value)
    if type(value) is not float:
        value = unwrap_scalar(value)
        is_numeric_text = (
            isinstance(value, str) and len(value) < 100 and _NUMBER_PATTERN.fullmatch(value)
        )
        if not is_numeric_text and (
            isinstance(value, bool) or not isinstance(value, _NUMBER_TYPES)
        ):
            raise ValueError(f"{format_value(value)} is not a finite number")
        if isinstance(value, int | Fraction) and int(value).bit_length() > 1000:
            raise ValueError("the number is too large")
        value = float(value)
    if not math.isfinite(value):
        raise ValueError(f"{value} is not a finite number")
    return float(value)


class IntegerField:
    """An integer from `low` to `high`, inclusive."""

    def __init__(self, low: int, high: int) -> None:
        self.low = low
        self.high = high
        self.size = high - low + 1

    def encode_value(self, value: Any) -> float:
        if type(value) is not int:
            value = parse_finite_float(value)
            if value.is_integer() or is_rounding_of(value, round(value)):
                value = round(value)
        if type(value) is not int or not self.low <= value <= self.high:
            raise ValueError(
                f"{format_value(value)} is not a whole number from {self.low} to {self.high}"
            )
        return float(value)

    def get_valid_mask(self, raw: Array) -> Array:
        is_in_range: Array = (raw >= self.low) & (raw <= self.high)
        return is_in_range if raw.dtype.kind in "iu" else is_in_range & (raw == np.floor(raw))

    def decode_values(self, raw: Array) -> list[Any]:
        return list(raw.astype(np.int64).tolist())

    def get_index(self, value: Any) -> int:
        """Return the zero-based index of `value`."""
        return int(self.encode_value(value)) - self.low

    def get_label(self, index: int) -> Any:
        return self.low + index

    def to_settings(self) -> Any:
        return {"min": self.low, "max": self.high}

    def to_learner_field(self, name: str) -> Field:
        return Field(name, FieldKind.INTEGER, self.low, self.high, self.size)


class CountField(IntegerField):
    """An integer without a declared range."""

    def __init__(self) -> None:
        super().__init__(-limits.MAX_SAFE_INTEGER, limits.MAX_SAFE_INTEGER)

    def to_settings(self) -> Any:
        return "count"

    def to_learner_field(self, name: str) -> Field:
        return Field(name, FieldKind.COUNT, 0, 1, size=0, is_open_ended=True)


class LabelField:
    """A categorical field. A label's raw value is its index."""

    low = 0

    def __init__(self, labels: Sequence[Any]) -> None:
        self.labels = [unwrap_scalar(label) for label in labels]
        self.size = len(labels)
        self._index_by_key: dict[Any, int] = {}
        for index, label in enumerate(self.labels):
            key = self._normalize_label(label)
            if key is None:
                raise ValueError(
                    f"{format_value(label)} is not a string, a finite number or a boolean"
                )
            if self._index_by_key.setdefault(key, index) != index:
                duplicate = self.labels[self._index_by_key[key]]
                raise ValueError(
                    f"the labels {format_value(duplicate)} and {format_value(label)} mean the same"
                )
        self.can_use_indices = all(isinstance(key, str) for key in self._index_by_key)
        if self.can_use_indices:
            self._index_by_key |= {index: index for index in range(self.size)}

    @staticmethod
    def _normalize_label(value: Any) -> str | float | None:
        """Return the key that all spellings of a label share, or None if `value` is no label.

        Booleans become strings, because True and 1 would collide in a dict.
        """
        value = unwrap_scalar(value)
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int):
            return value
        try:
            number = parse_finite_float(value)
        except ValueError:
            if not isinstance(value, str):
                return None
            return value.lower() if value.lower() in _BOOLEANS else value
        # Parse digit strings as int, because a long id loses digits as a float.
        return int(value) if isinstance(value, str) and value.isdecimal() else number

    @cached_property
    def _numeric_labels(self) -> NumericLabels:
        return NumericLabels(map(self._normalize_label, self.labels))

    def get_index(self, value: Any) -> int:
        value_type = type(value)
        index = self._index_by_key.get(value) if value_type is str or value_type is int else None
        if index is None:
            index = self._index_by_key.get(key := self._normalize_label(value))
            if index is None:
                index = self._numeric_labels.find_index(key)
        if index is None:
            hint = (
                format_suggestion(value, map(str, self.labels[:200])) if value_type is str else ""
            )
            raise ValueError(
                f"{format_value(unwrap_scalar(value))} is not one of "
                f"{format_value(self.labels)}{hint}"
            )
        return index

    def encode_value(self, value: Any) -> float:
        return float(self.get_index(value))

    def get_valid_mask(self, raw: Array) -> Array:
        return IntegerField(0, self.size - 1).get_valid_mask(raw)

    def decode_values(self, raw: Array) -> list[Any]:
        return [self.labels[index] for index in raw.astype(np.int64).tolist()]

    def to_learner_field(self, name: str) -> Field:
        return Field(name, FieldKind.LABELS, 0, self.size - 1, self.size)

    def get_label(self, index: int) -> Any:
        return self.labels[index]

    def to_settings(self) -> Any:
        return self.labels


class ReadingField:
    """A continuous value. `bounds` and `size` only control its discretization and display."""

    def __init__(
        self,
        bounds: tuple[float, float] | None = None,
        size: int = 0,
        is_tiled: bool = False,
        is_periodic: bool = False,
    ) -> None:
        self.bounds = bounds
        self.size = size
        self.is_tiled = is_tiled
        self.is_periodic = is_periodic
        self._max_magnitude = limits.MAX_ABS_READING if bounds is None else math.inf

    def encode_value(self, value: Any) -> float:
        if type(value) is float and -self._max_magnitude < value < self._max_magnitude:
            return value
        reading = parse_finite_float(value)
        if abs(reading) > self._max_magnitude:
            raise ValueError(
                f"{reading:g} is outside {-self._max_magnitude:g} to {self._max_magnitude:g}"
            )
        return reading

    def get_valid_mask(self, raw: Array) -> Array:
        return np.asarray(np.isfinite(raw) & (abs(raw) <= self._max_magnitude))

    def decode_values(self, raw: Array) -> list[Any]:
        return list(raw.tolist())

    def to_settings(self) -> Any:
        if self.bounds is None:
            return "reading"
        low, high = self.bounds
        discretization = {"tiles" if self.is_tiled else "bins": self.size} if self.size else {}
        return (
            {"period": high} if self.is_periodic else {"min": low, "max": high}
        ) | discretization

    def to_learner_field(self, name: str) -> Field:
        kind = FieldKind.PERIODIC if self.is_periodic else FieldKind.READING
        low, high = self.bounds or (0, 1)
        return Field(name, kind, low, high, self.size, self.is_tiled, self.bounds is None)


type DiscreteField = IntegerField | LabelField
type DeclaredField = IntegerField | LabelField | ReadingField

_Bound = Annotated[float, constrain_number(-limits.MAX_ABS_READING, limits.MAX_ABS_READING)]
_DivisionCount = Annotated[int, constrain_integer(1, limits.MAX_STATES)]


class _RangeSettings(Settings, frozen=True):
    min: _Bound
    max: _Bound
    bins: _DivisionCount | None = None
    tiles: _DivisionCount | None = None


class _PeriodSettings(Settings, frozen=True):
    period: Annotated[float, constrain_number(1e-30, limits.MAX_ABS_READING)]
    bins: _DivisionCount | None = None
    tiles: _DivisionCount | None = None


def read_field(name: str, value: Any) -> DeclaredField:
    """Parse the declaration `value`. `name` is its settings key, for error messages."""
    if isinstance(value, Mapping):
        return _build_numeric_field(
            name, parse_value(name, value, _RangeSettings | _PeriodSettings | None)
        )
    if isinstance(value, list | tuple | range | np.ndarray):
        if not len(value):
            raise SettingError(f"{name}: the list of labels is empty")
        if len(value) > limits.MAX_STATES:
            raise SettingError(
                f"{name}: has {len(value):,} labels; the limit is {limits.MAX_STATES:,}"
            )
        try:
            return LabelField(list(value))
        except ValueError as error:
            raise SettingError(f"{name}: {error}") from None
    if isinstance(unwrap_scalar(value), int):
        return IntegerField(0, parse_value(name, value, Annotated[int, constrain_integer(1)]) - 1)
    if isinstance(value, str) and value in ("reading", "count"):
        return ReadingField() if value == "reading" else CountField()
    raise SettingError(
        f'{name}: must be "reading", "count", a number of values, a list of labels, {{ min, max }} '
        f"or {{ period }}, not "
        f"{format_value(value)}{format_suggestion(value, ['reading', 'count'])}"
    )


def read_actions(value: Any) -> DiscreteField:
    actions = read_field("actions", value)
    if isinstance(actions, ReadingField | CountField):
        raise SettingError("actions: continuous actions are not supported; list the choices")
    return actions


def _build_numeric_field(name: str, settings: _RangeSettings | _PeriodSettings) -> DeclaredField:
    size = settings.bins or settings.tiles or 0
    is_tiled = settings.tiles is not None
    if settings.bins and settings.tiles:
        raise SettingError(f"{name}: set either bins or tiles, not both")
    if isinstance(settings, _PeriodSettings):
        return ReadingField((0.0, settings.period), size, is_tiled, is_periodic=True)
    low, high = settings.min, settings.max
    if high < low or (size and high == low):
        raise SettingError(f"{name}.max: must be above min")
    if size:
        return ReadingField((low, high), size, is_tiled)
    if not (low.is_integer() and high.is_integer()) or max(-low, high) > limits.MAX_SAFE_INTEGER:
        raise SettingError(
            f'{name}: a range that is not of whole numbers needs bins or tiles; or write "reading"'
        )
    return IntegerField(int(low), int(high))
