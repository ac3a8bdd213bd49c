"""Typed settings, validated by msgspec, with error messages that name the user's keys."""

import difflib
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, get_args, get_origin

import msgspec
import numpy as np

_MAX_FLOAT = sys.float_info.max  # as a bound, it rejects NaN and infinity


class SettingError(ValueError):
    """A setting is unknown, unused or has an invalid value. The message starts with its key."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A table of settings, with a field for each key. `__post_init__` may raise SettingError."""


def constrain_number(low: float = -_MAX_FLOAT, high: float = _MAX_FLOAT) -> msgspec.Meta:
    """Return inclusive bounds for use in `Annotated[float, ...]`."""
    return msgspec.Meta(ge=low, le=high, description=f"a number{_format_bounds(low, high)}")


def constrain_integer(low: int, high: int | None = None) -> msgspec.Meta:
    """Return inclusive bounds for use in `Annotated[int, ...]`."""
    bounds = _format_bounds(low, _MAX_FLOAT if high is None else high)
    return msgspec.Meta(ge=low, le=high, description=f"a whole number{bounds}")


def _format_bounds(low: float, high: float) -> str:
    if high == _MAX_FLOAT:
        return "" if low == -_MAX_FLOAT else f", at least {low:g}"
    return f" from {low:g} to {high:g}"


Share = Annotated[float, constrain_number(0, 1)]
Flag = Annotated[bool, msgspec.Meta(description="true or false")]


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return an error message suffix that suggests the closest of `valid_names`, or ""."""
    matches = difflib.get_close_matches(str(name)[:100], list(valid_names), n=1)
    return f" (did you mean {matches[0]!r}?)" if matches else ""


@cache
def get_fields_by_key(settings_type: type[Settings]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(settings_type)}


def reject_unknown_keys(keys: Iterable[str], valid_keys: Iterable[str], owner: str) -> None:
    """Raise SettingError for a key that is not in `valid_keys`. The message names `owner`."""
    valid_keys = sorted(valid_keys)
    for key in keys:
        if key not in valid_keys:
            hint = f"{format_suggestion(key, valid_keys)}; it takes {', '.join(valid_keys)}"
            raise SettingError(f"{key}: is not a setting of {owner}{hint}")


def parse_settings[S: Settings](settings_type: type[S], table: Mapping[str, Any]) -> S:
    """Parse the keys of `table` that `settings_type` declares. None counts as omitted."""
    values = {}
    for key, field in get_fields_by_key(settings_type).items():
        if table.get(key) is not None:
            values[field.name] = parse_value(key, table[key], field.type)
        elif field.required:
            raise SettingError(f"{key}: is missing")
    return settings_type(**values)


def parse_value(key: str, value: Any, annotation: Any) -> Any:
    """Convert `value` to `annotation`. In a union, the table type with most matching keys wins."""
    is_union = get_origin(annotation) is not Annotated and type(None) in get_args(annotation)
    members = get_args(annotation) if is_union else [annotation]
    table_types = [m for m in members if isinstance(m, type) and issubclass(m, Settings)]
    if table_types and isinstance(value, Mapping):
        table_type = max(table_types, key=lambda t: len(value.keys() & get_fields_by_key(t).keys()))
        try:
            reject_unknown_keys(
                value, get_fields_by_key(table_type), f"this {key.rpartition('.')[2]}"
            )
            return parse_settings(table_type, value)
        except SettingError as error:
            raise SettingError(f"{key}.{error}") from None
    native_value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(native_value, float) and native_value.is_integer() and abs(native_value) < 2**53:
        native_value = int(native_value)  # TOML parses 1e6 as a float
    expected_forms = []
    for member in (m for m in members if m not in (*table_types, type(None))):
        try:
            return msgspec.convert(native_value, member)
        except msgspec.ValidationError as error:
            descriptions = (getattr(meta, "description", None) for meta in get_args(member))
            expected_forms.append(next(filter(None, descriptions), f"valid ({error})"))
    expected_forms += [
        f"{{ {', '.join(get_fields_by_key(table_type))} }}" for table_type in table_types
    ]
    raise SettingError(f"{key}: must be {', or '.join(expected_forms)}, not {value!r:.200}")
