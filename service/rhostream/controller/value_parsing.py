"""Parsing of a sensor's value. Each error message is written to follow the input's name."""

from collections.abc import Mapping
from typing import Any

from rhostream.errors import format_value
from rhostream.protocol.sensor_payloads import (
    BOOLEAN_STRINGS,
    find_boolean_label,
    is_missing_value,
    iter_paths,
    normalize_value,
)
from rhostream.spaces.fields import DeclaredField, DiscreteField, LabelField, parse_finite_float
from rhostream_agents.settings import format_suggestion

MAX_LISTED_PATHS = 12
OK_STATUS_SUFFIX = ";ok"  # as in "34.56;ok"; any other status means a faulty sensor


def describe_path_mismatch(
    content: Any, path: str | None, where: Mapping[str, Any] | None = None
) -> str:
    """Return why the payload `content` has no single value at `path`."""
    if where:
        return f"no message on its topic has both {format_value(where)} and a value at its path"
    if not isinstance(content, dict | list):
        return f"its topic has the bare value {format_value(content)}, so leave out its path"
    paths = list(iter_paths(content))
    prefix = f"no path {path!r}{format_suggestion(path, paths)}, but" if path else "the paths"
    return f"its topic has {prefix} {format_value(paths[:MAX_LISTED_PATHS])}"


def parse_number(value: Any) -> float:
    if is_missing_value(value):
        raise ValueError(f"is {format_value(value)}")
    if isinstance(value, str) and value.casefold().endswith(OK_STATUS_SUFFIX):
        value = value[: -len(OK_STATUS_SUFFIX)]
    try:
        return parse_finite_float(value)
    except ValueError:
        raise ValueError(f"is {format_value(value)}, which is no number") from None


def validate_number(
    field: DeclaredField | None, value: float, valid_range: tuple[float, float] | None = None
) -> float:
    """Return the raw value, or raise ValueError if `valid_range` or `field` excludes `value`."""
    if valid_range and not valid_range[0] <= value <= valid_range[1]:
        raise ValueError(f"is {value:g}, outside {valid_range[0]:g} to {valid_range[1]:g}")
    try:
        return field.encode_value(value) if field else parse_finite_float(value)
    except ValueError as error:
        raise ValueError(f"does not fit: {error}") from None


def parse_label(field: LabelField, value: Any) -> float:
    """Match a label case-insensitively, but never by index, which a device cannot know."""
    if isinstance(value, str) and value in field.labels:
        return field.encode_value(value)
    labels = list(map(normalize_value, field.labels))
    label = normalize_value(value)
    index = labels.index(label) if label in labels else find_boolean_label(field.labels, value)
    if index is None:
        raise ValueError(
            f"is {format_value(value)}, which is not one of {format_value(field.labels)}"
        )
    return index


def parse_action(actions: DiscreteField, value: Any) -> float:
    if isinstance(actions, LabelField):
        return parse_label(actions, value)
    try:
        return actions.get_index(BOOLEAN_STRINGS.get(normalize_value(value), value))
    except ValueError as error:
        raise ValueError(f"is no action: {error}") from None
