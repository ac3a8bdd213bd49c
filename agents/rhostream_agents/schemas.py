"""The base class of stored data, and its msgpack encoding. Nothing is pickled."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any, TypeAliasType, cast, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from rhostream_agents.transitions import Array

MAX_PART_BYTES = 2**20
# The msgpack extension codes of an array, by where its content is.
_INLINE_ARRAY = 1
_CHUNKED_ARRAY = 2  # in the parts that follow


class Schema(msgspec.Struct, forbid_unknown_fields=True, eq=False):
    """A struct whose fields are a stored format. Only later additions have defaults.

    A field may hold arrays, numbers, strings, bytes, lists, tuples, sets, dicts and other schemas.
    To rename an attribute, keep its stored name with `msgspec.field(name=...)`.
    """


def to_record_array(struct: Schema) -> Array:
    """Return an array of one record with the attributes of `struct`, for a kernel to update."""
    layout = [(field.name, field.type) for field in msgspec.structs.fields(struct)]
    return np.array([msgspec.structs.astuple(struct)], (np.record, layout))


def deep_copy[T](value: T) -> T:
    """Return a deep copy, with fast paths for arrays, schemas and named tuples."""
    if isinstance(value, np.ndarray):
        return cast(T, value.copy())
    if isinstance(value, Schema):
        attributes = msgspec.structs.asdict(value)
        return type(value)(**{name: deep_copy(item) for name, item in attributes.items()})
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return cast(T, value._make(map(deep_copy, value)))
    return deepcopy(value)


def can_hold_arrays(annotation: Any) -> bool:
    """Return whether the non-recursive type `annotation` declares an array at any depth."""
    if isinstance(annotation, TypeAliasType):
        return can_hold_arrays(annotation.__value__)
    if np.ndarray in (annotation, get_origin(annotation)):
        return True
    is_record = any(hasattr(annotation, name) for name in ("__struct_fields__", "_fields"))
    if isinstance(annotation, type) and (is_record or is_dataclass(annotation)):
        return any(map(can_hold_arrays, get_type_hints(annotation).values()))
    return any(map(can_hold_arrays, get_args(annotation)))


class ArrayHeader(Schema, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    content: bytes  # empty for a chunked array


def encode_parts(value: Any) -> Iterator[bytes]:
    """Yield `value` as msgpack, and then its large arrays in chunks, so none is copied whole."""
    chunked_arrays: list[Array] = []

    def encode_extension(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if not isinstance(item, np.ndarray) or item.dtype.hasobject:
            raise TypeError(f"{type(item).__name__} cannot be stored")
        if is_chunked := item.nbytes > MAX_PART_BYTES:
            chunked_arrays.append(item)
        header = ArrayHeader(item.dtype.str, item.shape, b"" if is_chunked else item.tobytes())
        code = _CHUNKED_ARRAY if is_chunked else _INLINE_ARRAY
        return msgspec.msgpack.Ext(code, msgspec.msgpack.encode(header))

    yield msgspec.msgpack.encode(value, enc_hook=encode_extension)
    for array in chunked_arrays:
        content = _view_as_bytes(np.ascontiguousarray(array))
        for start in range(0, len(content), MAX_PART_BYTES):
            yield content[start : start + MAX_PART_BYTES].tobytes()


def decode_parts(read_part: Callable[[], bytes | memoryview]) -> Any:
    """Return built-in types and arrays. `read_part` returns each part of `encode_parts`."""

    def decode_array(code: int, data: memoryview) -> Array:
        header = msgspec.msgpack.decode(data, type=ArrayHeader)
        if code == _INLINE_ARRAY:
            return np.frombuffer(header.content, header.dtype).reshape(header.shape).copy()
        array = np.empty(header.shape, header.dtype)
        content = _view_as_bytes(array)
        for start in range(0, len(content), MAX_PART_BYTES):
            content[start : start + MAX_PART_BYTES] = np.frombuffer(read_part(), np.uint8)
        return array

    return msgspec.msgpack.decode(read_part(), ext_hook=decode_array)


def validate_schema[T](data: Any, schema: type[T]) -> T:
    """Convert `data` to `schema`, or raise a msgspec.ValidationError that names the field."""
    return msgspec.convert(data, schema)


def _view_as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
