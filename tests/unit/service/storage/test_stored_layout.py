"""The stored layout is pinned, and a snapshot that departs from it is rejected."""

import ast
from contextlib import closing
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import pytest

from rhostream.storage import migrations, recovery
from rhostream.storage.checksums import add_checksum
from rhostream.storage.encoding import decode_snapshot
from rhostream.storage.locations import open_store
from rhostream.storage.recovery import UnusableAgentError, recover_agent
from rhostream.storage.store import Checkpoint
from rhostream_agents import schemas
from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array
from support import stored_layout
from support.harness import AgentHarness


def test_the_stored_layout_matches_its_manifest():
    expected_lines = stored_layout.MANIFEST_PATH.read_text().splitlines()
    assert stored_layout.format_manifest().splitlines() == expected_lines, (
        "Keep a renamed attribute's stored name with msgspec.field(name=...). For a deliberate "
        "change, add a migration step and run: python tests/support/stored_layout.py"
    )


def test_every_stored_array_has_a_spec():
    root_types = list(stored_layout.get_root_types().values())
    assert stored_layout.find_arrays_without_spec(root_types) == []


class Original(Schema):
    seen: int
    mean: float


class Renamed(Schema):
    mean_reward: float = msgspec.field(name="mean")
    step_count: int = msgspec.field(name="seen")


class Unpinned(Schema):
    step_count: int
    mean: float


def test_the_layout_shows_stored_names_and_no_others():
    original, renamed, unpinned = (
        stored_layout.format_layout("root", schema) for schema in (Original, Renamed, Unpinned)
    )
    assert original == renamed == "root: map\n  mean: float\n  seen: int"
    assert unpinned == "root: map\n  mean: float\n  step_count: int"


def test_attribute_names_may_differ_from_stored_names():
    data = schemas.decode_parts(schemas.encode_parts(Original(seen=3, mean=0.5)).__next__)
    renamed = schemas.deep_copy(schemas.validate_schema(data, Renamed))
    record = schemas.to_record_array(renamed)[0]
    assert (record.step_count, record.mean_reward) == (3, 0.5)
    assert schemas.decode_parts(schemas.encode_parts(renamed).__next__) == data


class Columns(NamedTuple):
    with_spec: Annotated[Array, ArraySpec(np.int64, None)]
    without_spec: list[Array] | None


def test_nested_arrays_are_found():
    assert schemas.can_hold_arrays(dict[str, list[Columns]])
    assert not schemas.can_hold_arrays(dict[str, Renamed | None])
    assert stored_layout.find_arrays_without_spec([dict[str, Columns]]) == [
        f"{__name__}:Columns.without_spec"
    ]


def test_migrations_import_nothing_else_from_rhostream():
    modules = set()
    for path in Path(migrations.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                modules.add(node.module)
            elif isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
    project_modules = {module for module in modules if module.startswith("rhostream")}
    assert project_modules
    assert {m for m in project_modules if not m.startswith(migrations.__name__)} == set()


def get_recovery_error(directory, path, value=None):
    """Return the error for a snapshot with `value` at the stored `path`, or without that field."""
    version_part, *parts = AgentHarness().snapshot_parts
    parent = snapshot = decode_snapshot(iter(parts))
    for key in path[:-1]:
        parent = parent[key]
    if value is None:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    parts = [version_part, *map(add_checksum, schemas.encode_parts(snapshot))]
    with closing(open_store(str(directory))) as store:
        store.commit_writes([Checkpoint("a", parts, trim_position=0)])
        with pytest.raises(UnusableAgentError, match="Nothing was changed") as error:
            recover_agent(store, "a")
        assert [row.data for row in store.read_snapshot_rows("a")] == parts
    return str(error.value)


@pytest.mark.parametrize(
    "path", [["missing"], ["agent", "guard", "credit"], ["agent", "learner", "held"]], ids=".".join
)
def test_a_missing_field_is_named(tmp_path, path):
    assert f"missing required field `{path[-1]}`" in get_recovery_error(tmp_path, path)


@pytest.mark.parametrize(
    ("column", "array", "expected"),
    [
        ("state", np.zeros((0, 2)), "shape (0, 1), got float64 with shape (0, 2)"),
        ("action", np.zeros(0, np.int64), "int16 with shape (0,), got int64 with shape (0,)"),
    ],
    ids=["shape", "dtype"],
)
def test_an_invalid_array_of_the_agent_is_named(tmp_path, column, array, expected):
    message = get_recovery_error(tmp_path, ["agent", "sample", column], array)
    assert expected in message
    assert f".{column}`" in message


@pytest.mark.parametrize(
    "array", [np.zeros((0, 11)), np.zeros((0, 12), np.float32)], ids=["shape", "dtype"]
)
def test_an_invalid_array_outside_the_agent_is_named(tmp_path, array):
    message = get_recovery_error(tmp_path, ["timeline", "points"], array)
    assert f"got {array.dtype} with shape {array.shape} - at `$.timeline.points`" in message


def test_validation_does_not_walk_the_sources(monkeypatch):
    paths = []
    monkeypatch.setattr(
        recovery, "validate_arrays", lambda value, lengths, path: paths.append(path)
    )
    AgentHarness().simulate_crash()
    assert paths == ["$.timeline", "$.step_index"]
