"""The dtype and shape of each stored array, which are checked on loading.

Compiled code does not check bounds, so an array of the wrong shape must never reach it.
"""

from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_args, get_type_hints

import msgspec
import numpy as np


class ArraySpec:
    """Metadata for a field, as in `Annotated[Array, ArraySpec(np.int64, "rows", "actions")]`.

    Each dimension in `shape` is a length, None for any length, or a name. A name that the caller
    of `validate_arrays` does not define must have one length within the enclosing object.
    `dtype` may be abstract, such as `np.floating`.
    """

    def __init__(self, dtype: Any, *shape: int | str | None, may_be_empty: bool = False) -> None:
        self._dtype = dtype
        self._shape = shape
        self._may_be_empty = may_be_empty

    def validate_array(self, array: Any, lengths: dict[str, int], path: str) -> None:
        """Raise ValidationError unless `array` matches. New names are added to `lengths`."""
        matches = np.issubdtype(array.dtype, self._dtype) and array.ndim == len(self._shape)
        if matches and (array.size or not self._may_be_empty):
            for dimension, length in zip(self._shape, array.shape, strict=True):
                if isinstance(dimension, str):
                    dimension = lengths.setdefault(dimension, length)
                matches &= dimension in (None, length)
        if not matches:
            shape = tuple(lengths.get(d, d) if isinstance(d, str) else d for d in self._shape)
            raise msgspec.ValidationError(
                f"Expected an array of {self._dtype.__name__} with shape {shape}, "
                f"got {array.dtype} with shape {array.shape} - at `{path}`"
            )


@cache
def get_array_specs(record_type: type) -> dict[str, ArraySpec | None]:
    """Return each field of a struct, named tuple or dataclass with its spec, if it has one."""
    hints = get_type_hints(record_type, include_extras=True)
    names = getattr(record_type, "__struct_fields__", hints)
    return {name: _find_spec(hints[name]) for name in names}


def _find_spec(hint: Any) -> ArraySpec | None:
    if isinstance(hint, ArraySpec):
        return hint
    return next(filter(None, map(_find_spec, get_args(hint))), None)


def validate_arrays(value: Any, lengths: Mapping[str, int], path: str = "$") -> None:
    """Check each array within `value` against its spec. `lengths` defines named dimensions."""
    if isinstance(value, msgspec.Struct) or is_dataclass(value) or hasattr(value, "_fields"):
        local_lengths = dict(lengths)
        record_type: type = type(value)
        for name, spec in get_array_specs(record_type).items():
            field = getattr(value, name)
            if spec is None:
                validate_arrays(field, lengths, f"{path}.{name}")
            elif field is not None:
                arrays = field.values() if isinstance(field, dict) else field
                for array in [field] if isinstance(field, np.ndarray) else arrays:
                    spec.validate_array(array, local_lengths, f"{path}.{name}")
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            validate_arrays(item, lengths, f"{path}[{key}]")
