"""The stored layout of the current format, as text without any class or attribute name.

After a deliberate change to an unreleased format, regenerate its manifest with

    python tests/support/stored_layout.py
"""

from collections.abc import Iterator
from typing import Any, get_type_hints

import numpy as np
from msgspec import inspect

from rhostream.core.state import Snapshot
from rhostream.sdk.local_state import LocalState
from rhostream.storage.agent_files import FileHeader
from rhostream.storage.encoding import FORMAT_VERSION, StoredEntry
from rhostream_agents.array_specs import get_array_specs
from rhostream_agents.learner import PlanningLearner
from rhostream_agents.registry import BUILT_IN_LEARNERS, load_learner_class
from rhostream_agents.schemas import ArrayHeader
from rhostream_agents.transitions import COLUMN_DTYPES
from support.servers import REPOSITORY_ROOT

MANIFEST_PATH = REPOSITORY_ROOT / f"tests/data/format-{FORMAT_VERSION}-layout.txt"
LEGEND = f"""\
# The stored layout of format {FORMAT_VERSION}.
# To regenerate it, run: PYTHONPATH=tests python -m support.stored_layout
# A `map` is stored by key, and a `tuple` by position. `?` marks a field that may be absent.
"""
RECORD_TYPES = inspect.StructType, inspect.NamedTupleType, inspect.DataclassType
SEQUENCE_TYPES = inspect.ListType, inspect.VarTupleType, inspect.SetType, inspect.FrozenSetType


def get_root_types() -> dict[str, Any]:
    """Return each type that is stored on its own, or in a field of type `Any`."""
    roots = {
        "snapshot": Snapshot,
        "log entry": StoredEntry,
        "file header": FileHeader,
        "array extension": ArrayHeader,
        "in-process state": LocalState,
    }
    for name in sorted(BUILT_IN_LEARNERS):
        learner = load_learner_class(name)
        roots[f"{name} state"] = learner.State
        if issubclass(learner, PlanningLearner):
            roots[f"{name} plan"] = learner.Plan
            roots[f"{name} acting state"] = get_type_hints(learner.get_acting_state)["return"]
    return roots


def format_manifest() -> str:
    sections = [format_layout(name, root) for name, root in get_root_types().items()]
    columns = (
        f"  {index}: {np.dtype(dtype)}" for index, dtype in enumerate(COLUMN_DTYPES.values())
    )
    sections.append("\n".join(["log entry columns:", *columns]))
    return "\n\n".join([LEGEND.rstrip(), *sections]) + "\n"


def format_layout(label: str, annotation: Any) -> str:
    return "\n".join(_format_lines(label, inspect.type_info(annotation)))


def _format_lines(label: str, info: inspect.Type) -> list[str]:
    first_line, *nested_lines = _describe_type(info)
    return [f"{label}: {first_line}", *(f"  {line}" for line in nested_lines)]


def _describe_type(info: inspect.Type) -> list[str]:
    """Return a summary of `info`, followed by a line for each nested field."""
    match info:
        case inspect.Metadata():
            return _describe_type(info.type)
        case inspect.UnionType():
            options = sorted(map(_describe_type, info.types), key=lambda o: (o == ["null"], o))
            if sum(len(option) > 1 for option in options) > 1:
                lines = [line for first, *rest in options for line in (f"- {first}", *rest)]
                return ["one of", *(line if line[0] == "-" else f"  {line}" for line in lines)]
            nested_lines = [line for option in options for line in option[1:]]
            return [" | ".join(option[0] for option in options), *nested_lines]
        case inspect.DictType():
            first_line, *nested_lines = _describe_type(info.value_type)
            key = " ".join(_describe_type(info.key_type))
            return [f"dict[{key}, {first_line}]", *nested_lines]
        case inspect.TupleType():
            return _describe_fields("tuple", list(enumerate(info.item_types)))
        case inspect.EnumType():
            return [f"enum{sorted(member.value for member in info.cls)}"]
        case inspect.LiteralType():
            return [f"enum{sorted(info.values)}"]
        case inspect.NoneType():
            return ["null"]
    if isinstance(info, SEQUENCE_TYPES):
        first_line, *nested_lines = _describe_type(info.item_type)
        return [f"list[{first_line}]", *nested_lines]
    if isinstance(info, RECORD_TYPES):
        return _describe_record(info)
    if isinstance(info, inspect.CustomType):
        assert _is_array(info), f"{info.cls} cannot be stored"
        return ["array"]
    return [type(info).__name__.removesuffix("Type").lower()]


def _describe_record(info: Any) -> list[str]:
    is_positional = isinstance(info, inspect.NamedTupleType) or getattr(info, "array_like", False)
    tag = getattr(info, "tag", None)
    fields = []
    for index, field in enumerate(info.fields, start=tag is not None):
        key = index if is_positional else field.encode_name
        fields.append((f"{key}{'' if field.required else '?'}", field.type))
    if is_positional:
        return _describe_fields("tuple" if tag is None else f"tuple with 0 = {tag!r}", fields)
    summary = "map" if tag is None else f"map with {info.tag_field} = {tag!r}"
    return _describe_fields(summary, sorted(fields, key=lambda field: field[0]))


def _describe_fields(summary: str, fields: list[tuple[Any, inspect.Type]]) -> list[str]:
    return [summary, *(line for key, info in fields for line in _format_lines(key, info))]


def _is_array(info: inspect.Type) -> bool:
    return isinstance(info, inspect.CustomType) and info.cls is np.ndarray


def _walk_containers(info: inspect.Type) -> Iterator[inspect.Type]:
    """Yield `info` and the types in its containers and unions, without entering records."""
    yield info
    children = [getattr(info, name, None) for name in ("type", "item_type", "value_type")]
    for child in (*children, *getattr(info, "types", ()), *getattr(info, "item_types", ())):
        if child is not None:
            yield from _walk_containers(child)


def find_records(annotations: list[Any]) -> dict[type, Any]:
    """Return the type info of each struct, named tuple and dataclass within `annotations`."""
    records = {}
    pending = list(inspect.multi_type_info(annotations))
    while pending:
        for info in _walk_containers(pending.pop()):
            if isinstance(info, RECORD_TYPES) and info.cls not in records:
                records[info.cls] = info
                pending += [field.type for field in info.fields]
    return records


def find_arrays_without_spec(annotations: list[Any]) -> list[str]:
    return sorted(
        f"{cls.__module__}:{cls.__name__}.{field.name}"
        for cls, info in find_records(annotations).items()
        for field in info.fields
        if any(map(_is_array, _walk_containers(field.type)))
        and get_array_specs(cls)[field.name] is None
    )


if __name__ == "__main__":
    MANIFEST_PATH.write_text(format_manifest())
