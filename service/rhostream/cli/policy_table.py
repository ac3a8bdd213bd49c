"""Printing of a policy and its action values, with the declared labels."""

import json
import math
import sys
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from rhostream.cli.output import format_number
from rhostream.cli.tables import Format, align_columns, write_csv
from rhostream.spaces.spaces import Spaces


class _PolicyRow(NamedTuple):
    state: dict[str, Any]
    action: Any
    values: list[float | None]
    note: str
    is_unsure: bool


def print_policy(
    spaces: Spaces,
    policy: Sequence[int | None],
    values: Sequence[Sequence[Any]],
    output_format: Format,
    notes: Mapping[int, str] = {},
    unsure_states: Set[int] = frozenset(),
) -> None:
    """Print a row per state. `notes` give the reason where the highest-valued action is skipped."""
    actions = [spaces.actions.get_label(index) for index in range(spaces.actions.size)]
    rows = [
        _PolicyRow(
            state=spaces.get_row_labels(state),
            action=None if action is None else actions[action],
            values=[None if x is None or math.isnan(x) else x for x in values[state]],
            note=notes.get(state, ""),
            is_unsure=state in unsure_states,
        )
        for state, action in enumerate(policy)
    ]
    headings = [*spaces.fields, "action", *(f"value of {action}" for action in actions)]
    if output_format == Format.JSON:
        print(
            "[\n" + ",\n".join(json.dumps(_build_json_entry(row, actions)) for row in rows) + "\n]"
        )
    elif output_format == Format.CSV:
        cells = [
            [*row.state.values(), row.action, *row.values, *[row.note] * bool(notes)]
            for row in rows
        ]
        write_csv(sys.stdout, [[*headings, *["note"] * bool(notes)], *cells])
    else:
        table = [[*headings, "note" * bool(notes or unsure_states)], *map(_build_table_cells, rows)]
        print(
            "\n".join(
                line.rstrip()
                for line in align_columns(table, left_column_count=len(spaces.fields) + 1)
            )
        )


def _build_json_entry(row: _PolicyRow, actions: list[Any]) -> dict[str, Any]:
    values = dict(zip(actions, row.values, strict=True))
    extras = {"unsure": row.is_unsure, "note": row.note}
    entry = {"state": row.state, "action": row.action, "values": values}
    return entry | {key: value for key, value in extras.items() if value}


def _build_table_cells(row: _PolicyRow) -> list[Any]:
    action = "-" if row.action is None else row.action
    note = "; ".join(filter(None, ["unsure" * row.is_unsure, row.note]))
    return [*row.state.values(), action, *map(format_number, row.values), note]
