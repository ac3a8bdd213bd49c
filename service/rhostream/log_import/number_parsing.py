"""Parsing of numbers with locale-specific separators, currency signs and units."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rhostream.errors import format_value
from rhostream.protocol.sensor_payloads import MISSING_VALUE_STRINGS
from rhostream.spaces.fields import parse_finite_float
from rhostream_agents.transitions import Array

MULTIPLIER_SUFFIXES = ("k", "M", "bn")
MAX_QUANTITY_CHARACTERS = 60
_NORMALIZATION = str.maketrans(
    {"\u2212": "-", " ": None, "\u00a0": None, "\u202f": None, "'": None, "\u2019": None}
)
_FLOAT_CHARACTERS = b"0123456789+-eEna"  # n and a occur in "nan"
_NAN_SPELLINGS = {
    case(word): "nan"
    for word in MISSING_VALUE_STRINGS
    for case in (str.lower, str.upper, str.title)
} | {"NaN": "nan"}
_UNITLESS_NUMBER = re.compile(r"[-+\d.,eE]*\d")
_NUMBER_WITH_SYMBOL = re.compile(
    r"([-+\u2212]?)((?:[A-Z]{0,2}[$£€¥₹]|[A-Z]{3})?\s*)([-+\u2212]?[.,]?\d[\d.,'\u2019\s]*?)"
    r"(\s*(?:[^\d\s.,()+\-:][^\s()]{0,11})?)"
)
_PATTERNS_BY_MARK = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][+-]?\d+)?"),
}


class NumberParser:
    """Parses a file's numbers with one decimal mark: `mark`, or else inferred from `samples`."""

    def __init__(self, mark: str | None, samples: Iterable[Any], has_semicolons: bool) -> None:
        # In locales that delimit cells with semicolons, 1.500 may mean 1500.
        self._ambiguous_marks = "[.,]" if has_semicolons else ","
        self._mark = mark or _infer_decimal_mark(samples)

    def parse_vectorized(self, cells: Sequence[Any]) -> Array | None:
        """Parse float literals, and missing values as NaN. Return None if any cell is neither."""
        with suppress(TypeError, ValueError):  # not a string, or not a number
            return self._parse_literals(cells)
        with suppress(TypeError, ValueError):
            return self._parse_literals([_NAN_SPELLINGS.get(cell, cell) for cell in cells])
        return None

    def _parse_literals(self, texts: Sequence[str]) -> Array:
        # If the decimal mark is unknown, ambiguous numbers are left to `parse_cell`.
        mark = self._mark or ("" if "." in self._ambiguous_marks else ".")
        if "".join(texts).encode().translate(None, _FLOAT_CHARACTERS + mark.encode()):
            raise ValueError
        literals = (text.replace(",", ".") for text in texts) if mark == "," else texts
        return np.fromiter(map(float, literals), float, len(texts))

    def parse_cell(self, cell: Any) -> float:
        """Return `cell` as a finite number. Raise ValueError if it is invalid or ambiguous."""
        if not isinstance(cell, str):
            return parse_finite_float(cell)
        text = cell.strip().translate(_NORMALIZATION)
        mark = self._mark or "."
        if (
            self._mark is None
            and re.search(self._ambiguous_marks, text)
            and _PATTERNS_BY_MARK[","].fullmatch(text)
        ):
            raise ValueError(
                f"{format_value(cell)} can be read two ways; give --decimal . or --decimal ,"
            )
        if not (_PATTERNS_BY_MARK[mark].fullmatch(text) and any(map(str.isdigit, text))):
            detail = f" with the decimal mark {mark!r}" if re.search(r"\d[.,]\d", text) else ""
            raise ValueError(f"{format_value(cell)} is not a number{detail}")
        return parse_finite_float(text.replace("," if mark == "." else ".", "").replace(",", "."))


class QuantityParser:
    """Parses one column's numbers, which must all have the same currency sign or unit, or none."""

    def __init__(self, number_parser: NumberParser) -> None:
        self._number_parser = number_parser
        self._symbol: str | None = None  # None until the first nonzero value

    def parse_vectorized(self, cells: Sequence[Any]) -> Array | None:
        values = None if self._symbol else self._number_parser.parse_vectorized(cells)
        if values is not None and self._symbol is None and np.nan_to_num(values).any():
            self._symbol = ""
        return values

    def parse_cell(self, cell: Any) -> float:
        text, symbol = _split_symbol(cell) if isinstance(cell, str) else (cell, "")
        number = self._number_parser.parse_cell(text)
        if symbol in MULTIPLIER_SUFFIXES:
            raise ValueError(f"{format_value(cell)} may be a multiple or have a unit; write it out")
        if number and self._symbol not in (None, symbol):  # zero is the same in any unit
            expected_format = f"have {self._symbol!r}" if self._symbol else "are plain numbers"
            raise ValueError(
                f"{format_value(cell)} is not like the cells above it, which {expected_format}"
            )
        self._symbol = symbol if number else self._symbol
        return number


def _infer_decimal_mark(samples: Iterable[Any]) -> str | None:
    """Return the majority vote of the `samples` that are valid with only one decimal mark."""
    votes = []
    for sample in samples:
        if isinstance(sample, str):
            text = _split_symbol(sample)[0].strip().translate(_NORMALIZATION)
            marks = [mark for mark, pattern in _PATTERNS_BY_MARK.items() if pattern.fullmatch(text)]
            votes += marks if len(marks) == 1 else []
    return max(_PATTERNS_BY_MARK, key=votes.count) if votes else None


def _split_symbol(cell: str) -> tuple[str, str]:
    """Return the number in `cell`, and its currency sign or unit."""
    text = cell.strip()
    if _UNITLESS_NUMBER.fullmatch(text) or len(text) > MAX_QUANTITY_CHARACTERS:
        return cell, ""
    if not (match := _NUMBER_WITH_SYMBOL.fullmatch(text)):
        return cell, ""
    sign, prefix, number, suffix = match.groups()
    return sign + number, (prefix + suffix).strip()
