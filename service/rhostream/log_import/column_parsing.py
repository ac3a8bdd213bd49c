"""Conversion of a column's cells to floats. A missing value is NaN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rhostream.errors import Refusal
from rhostream.log_import.formula_escaping import unescape_formula
from rhostream.log_import.number_parsing import NumberParser, QuantityParser
from rhostream.protocol.sensor_payloads import BOOLEAN_STRINGS, find_boolean_label, is_missing_value
from rhostream.spaces.fields import DeclaredField, LabelField
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import Array

MAX_CACHED_STRINGS = 100_000

type CellParser = Callable[[Any], float]


class InvalidCellError(ValueError):
    def __init__(self, row: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.row = row


class ColumnParser:
    """Applies `parse_cell` to a column, and caches the result for each string."""

    def __init__(self, parse_cell: CellParser) -> None:
        self._parse_cell = parse_cell
        self._cache: dict[str, float] = {}

    def parse_cells(self, cells: Sequence[Any]) -> Array:
        if len(self._cache) > MAX_CACHED_STRINGS:
            self._cache.clear()
        try:
            return np.fromiter(map(self._cache.__getitem__, cells), float, len(cells))
        except KeyError, TypeError:
            return np.array([self._parse_cached(*entry) for entry in enumerate(cells)], float)

    def _parse_cached(self, row: int, cell: Any) -> float:
        try:
            if type(cell) is not str:
                return self._parse_cell(cell)
            if cell not in self._cache:
                self._cache[cell] = self._parse_cell(cell)
            return self._cache[cell]
        except (ValueError, Refusal) as error:
            raise InvalidCellError(row, error) from None


class NumericColumnParser(ColumnParser):
    """Parses numbers. Float literals that the vectorized `is_valid` accepts skip `validate_value`.

    A cost is negated into a reward before either check.
    """

    def __init__(
        self,
        number_parser: NumberParser,
        validate_value: CellParser,
        is_valid: Callable[[Array], Array],
        is_cost: bool = False,
    ) -> None:
        self._quantity_parser = QuantityParser(number_parser)
        self._validate_value = validate_value
        self._is_valid = is_valid
        self._is_cost = is_cost
        super().__init__(self._parse_number)

    def _parse_number(self, cell: Any) -> float:
        if is_missing_value(cell):
            return math.nan
        return self._validate_value(self._apply_sign(self._quantity_parser.parse_cell(cell)))

    def parse_cells(self, cells: Sequence[Any]) -> Array:
        if (numbers := self._quantity_parser.parse_vectorized(cells)) is None:
            return super().parse_cells(cells)
        values: Array = self._apply_sign(numbers)
        for row in np.flatnonzero(~self._is_valid(values)).tolist():
            values[row] = self._parse_cached(row, cells[row])
        return values

    def _apply_sign(self, value: Any) -> Any:
        return (-value if self._is_cost else value) + 0.0  # adding 0.0 turns -0.0 into 0.0


def make_reward_parser(spaces: Spaces, number_parser: NumberParser, is_cost: bool) -> ColumnParser:
    low, high = spaces.reward_range
    return NumericColumnParser(
        number_parser, spaces.parse_reward, lambda x: (x >= low) & (x <= high), is_cost
    )


def make_unit_parser(unit_indices: dict[str, int]) -> ColumnParser:
    """Return a parser from unit names to indices, which adds new names to `unit_indices`."""

    def get_unit_index(cell: Any) -> float:
        name = "" if cell is None else str(cell).strip()
        if not name:
            raise ValueError("it has no value")
        return unit_indices.setdefault(name, len(unit_indices))

    return ColumnParser(get_unit_index)


def parse_boolean(cell: Any) -> float:
    """Return 1 if `cell` is true, and 0 if it is false or missing."""
    text = str(cell).strip().casefold()
    if is_missing_value(cell) or text in ("0", "0.0", "f"):
        return 0
    if text not in (*BOOLEAN_STRINGS, "1", "1.0", "t"):
        raise ValueError(f"{cell!r:.60} is neither true nor false")
    return BOOLEAN_STRINGS.get(text, 1)


def make_field_parser(field: DeclaredField, number_parser: NumberParser) -> ColumnParser:
    if isinstance(field, LabelField):
        return _make_label_parser(field)
    return NumericColumnParser(number_parser, field.encode_value, field.get_valid_mask)


def _make_label_parser(field: LabelField) -> ColumnParser:
    casefolded_labels = {str(label).casefold(): label for label in field.labels}
    if len(casefolded_labels) < field.size:  # some labels differ only in case
        casefolded_labels = {}
    exact_labels = set(map(str, field.labels))

    def parse_label(cell: Any) -> float:
        if isinstance(cell, str):
            text = cell.strip() if cell.strip() in exact_labels else unescape_formula(cell.strip())
            if text in exact_labels or text.casefold() in casefolded_labels:
                return field.encode_value(casefolded_labels.get(text.casefold(), text))
            cell = text
        if is_missing_value(cell):
            return math.nan
        if (index := find_boolean_label(field.labels, cell)) is None:
            return field.encode_value(cell)
        if field.can_use_indices and str(cell).strip() in ("0", "1") and int(cell) != index:
            raise ValueError(
                f"{cell} may be a position or mean {field.labels[index]!r}; write the label"
            )
        return index

    return ColumnParser(parse_label)
