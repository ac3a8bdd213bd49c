"""Memoization of parsed states and actions, for paths where validating each value is too slow."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

MAX_CACHE_ENTRIES = 2**16
_SCALAR_TYPES = (int, float, str, np.integer, np.floating, np.str_)

type Parser = Callable[[Any], Any]


class _ScalarCache(dict[Any, Any]):
    def __init__(self, parse: Parser) -> None:
        self._parse = parse

    def __missing__(self, value: Any) -> Any:
        if len(self) >= MAX_CACHE_ENTRIES:
            self.clear()
        result = self[value] = self._parse(value)
        return result


class _ContainerCache:
    """A cache whose key is the tuple from `get_elements`, followed by the elements' types."""

    def __init__(self, parse: Parser, get_elements: Callable[[Any], tuple[Any, ...]]) -> None:
        self._parse = parse
        self._get_elements = get_elements
        self._results: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, value: Any) -> Any:
        try:
            elements = self._get_elements(value)
            key = *elements, *map(type, elements)
            result = self._results.get(key)
        except LookupError, TypeError:  # `value` is nested, or is not a container
            return self._parse(value)
        if result is None:
            result = self._parse(value)
            if len(self._results) >= MAX_CACHE_ENTRIES:
                self._results.clear()
            if all(isinstance(element, _SCALAR_TYPES) for element in elements):
                self._results[key] = result
        return result


class ParseCache(dict[type, Any]):
    """`cache[type(value)][value]` is `parse(value)`. The type distinguishes True from 1.

    `dict_keys` are the keys that `parse` reads from a dict.
    """

    def __init__(self, parse: Parser, dict_keys: Sequence[str] = ()) -> None:
        self._parse = parse
        self._dict_keys = dict_keys

    def __missing__(self, value_type: type) -> Any:
        if issubclass(value_type, _SCALAR_TYPES):
            return self.setdefault(value_type, _ScalarCache(self._parse))
        get_elements: Callable[[Any], Any] = _reject_value
        if value_type in (tuple, list):
            get_elements = tuple
        elif value_type is np.ndarray:
            get_elements = np.ndarray.tolist
        elif value_type is dict and self._dict_keys:
            # With a single key, itemgetter would not return a tuple.
            get_elements = itemgetter(*self._dict_keys, self._dict_keys[0])
        return self.setdefault(value_type, _ContainerCache(self._parse, get_elements))


def _reject_value(value: Any) -> tuple[Any, ...]:
    raise TypeError
