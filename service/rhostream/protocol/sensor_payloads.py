"""Extraction of values from sensors' native payloads, as devices and home automation send them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson

from rhostream import limits
from rhostream.spaces.fields import parse_finite_float

ABSENT: Any = object()
# How devices, Home Assistant and spreadsheets spell a missing value.
MISSING_VALUE_STRINGS = frozenset(
    ["", "unavailable", "unknown", "none", "null", "nan", "-nan", "n/a", "na", "#n/a", "-", "--"]
)
BOOLEAN_STRINGS: dict[Any, int] = {
    **dict.fromkeys(["on", "true", "yes", "open", "home", "online"], 1),
    **dict.fromkeys(["off", "false", "no", "closed", "not_home", "offline"], 0),
}
MAX_PATH_DEPTH = 8
# C's printf writes these for a failed sensor, although they are not valid JSON.
_NON_FINITE_PATTERN = re.compile(
    r"(?<=[:,\[])\s*[-+]?(?:nan|inf|infinity)(?=\s*[,\]}])", re.IGNORECASE
)


def parse_sensor_payload(payload: bytes) -> Any:
    """Return `payload` parsed as JSON, or as text if it is not JSON."""
    payload = payload.rstrip(b"\0")  # firmware may send a C string's terminator
    try:
        return orjson.loads(payload)
    except orjson.JSONDecodeError:
        text = payload[: limits.MAX_MESSAGE_BYTES].decode(errors="replace").strip()
    try:
        return json.loads(_NON_FINITE_PATTERN.sub("NaN", text))
    except ValueError, RecursionError:
        return text


def get_value_at_path(
    content: Any, path: str | None, where: Mapping[str, Any] | None = None
) -> Any:
    """Return the value at `path`; None within a null or an empty array; or else ABSENT.

    `where` selects an array's element, in place of any index. Each of its keys must have its
    value in the innermost object on the path that has that key.
    """
    if not where and type(content) is dict and type(value := content.get(path)) in (int, float):
        return value  # fast path
    matches: dict[str, bool] = {}
    while content is not ABSENT and content is not None:
        if where and isinstance(content, dict):
            matches |= _match_keys(content, where)
        if content == []:
            content = None
        elif where and isinstance(content, list) and _has_any_key(content, where):
            index, _, rest = (path or "").partition(".")
            path = rest if index.isdecimal() else path
            content = next((element for element in content if _is_selected(element, where)), ABSENT)
        elif path:
            content, path = _get_child(content, path)
        else:
            break
    has_all_keys = content is None or len(matches) == len(where or ())
    return content if has_all_keys and all(matches.values()) else ABSENT


def _get_child(content: Any, path: str) -> tuple[Any, str]:
    """Return the child that `path` starts with, and the rest of `path`. A key may have dots."""
    if isinstance(content, list):
        index, _, rest = path.partition(".")
        is_present = index.isdecimal() and int(index) < len(content)
        return content[int(index)] if is_present else ABSENT, rest
    if not isinstance(content, dict):
        return ABSENT, ""
    if path in content:
        return content[path], ""
    key = max((key for key in map(str, content) if path.startswith(f"{key}.")), key=len, default="")
    return content.get(key, ABSENT), path[len(key) + 1 :]


def _match_keys(content: Any, where: Mapping[str, Any]) -> dict[str, bool]:
    """Return, for each key of `where` that `content` has, whether its value matches."""
    values = (
        {key: get_value_at_path(content, key) for key in where} if isinstance(content, dict) else {}
    )
    return {
        key: _normalize_id(value) == _normalize_id(where[key])
        for key, value in values.items()
        if value is not ABSENT
    }


def _normalize_id(value: Any) -> str:
    """Normalize an id as text, since long ids lose digits as floats."""
    is_integer = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_integer else value).strip().casefold()


def _has_any_key(elements: list[Any], where: Mapping[str, Any]) -> bool:
    return any(_match_keys(element, where) for element in elements)


def _is_selected(element: Any, where: Mapping[str, Any]) -> bool:
    return set(_match_keys(element, where).values()) == {True}


def iter_paths(content: Any, max_depth: int = MAX_PATH_DEPTH) -> Iterator[str]:
    """Yield the dotted path of each scalar in `content`, descending at most `max_depth` levels."""
    entries = content.items() if isinstance(content, dict) else enumerate(content)
    for key, child in entries:
        if not isinstance(child, dict | list):
            yield str(key)
        elif max_depth:
            yield from (f"{key}.{rest}" for rest in iter_paths(child, max_depth - 1))


def normalize_value(value: Any) -> Any:
    """Return a canonical form of `value`, which all spellings of a string or number share."""
    if isinstance(value, dict | list):
        return value
    try:
        return parse_finite_float(value)
    except ValueError:
        return str(value).strip().casefold()


def find_boolean_label(labels: Sequence[Any], value: Any) -> int | None:
    """Return the index of the only label with the same boolean meaning as `value`, or None."""
    boolean, *label_booleans = (
        BOOLEAN_STRINGS.get(item, item) for item in map(normalize_value, [value, *labels])
    )
    is_unique_match = boolean in (0, 1) and label_booleans.count(boolean) == 1
    return label_booleans.index(boolean) if is_unique_match else None


def is_missing_value(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().casefold() in MISSING_VALUE_STRINGS
    return value is None or value != value
