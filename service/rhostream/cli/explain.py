"""`rhostream explain`."""

import json
import sys
from typing import Annotated, Any

from typer import Argument

from rhostream.cli import options
from rhostream.cli.api import fetch_json
from rhostream.cli.output import format_number
from rhostream.cli.tables import Format, FormatOption, align_columns, write_csv

COLUMNS = ("action", "value", "uncertainty", "tries", "probability", "allowed")


def explain_action(
    name: str,
    state: Annotated[
        list[str] | None, Argument(metavar="[FIELD=VALUE ...]", help="By default, the latest.")
    ] = None,
    output_format: FormatOption = Format.JSON,
    http: options.HttpAddress = options.DEFAULT_HTTP_ADDRESS,
) -> None:
    """Say what a running agent would do in a state, and why."""
    explanation = fetch_json(
        http, "agents", name, "explain", query=options.split_assignments(state)
    )
    if output_format == Format.JSON:
        print(json.dumps(explanation, indent=2, ensure_ascii=False))
    elif output_format == Format.CSV:
        write_csv(
            sys.stdout,
            [COLUMNS, *([entry[column] for column in COLUMNS] for entry in explanation["actions"])],
        )
    else:
        _print_table(explanation)


def _print_table(explanation: dict[str, Any]) -> None:
    caveat = f", but is unsure: {explanation['unsure']}" if explanation["unsure"] else ""
    action = "the rule's own" if explanation["action"] is None else explanation["action"]
    lines = {
        "state": " ".join(f"{name}={value}" for name, value in explanation["state"].items()),
        "action": f"{action} ({explanation['reason']}: {explanation['because']})",
        "learner": None
        if explanation["best"] is None
        else f"recommends {explanation['best']}{caveat}",
        "rule": explanation["rule"],
    }
    print(*(f"{label:8} {text}" for label, text in lines.items() if text is not None), "", sep="\n")
    rows = [
        [
            entry["action"],
            format_number(entry["value"]),
            format_number(entry["uncertainty"]),
            "-" if entry["tries"] is None else f"{entry['tries']:,}",
            f"{entry['probability']:.1%}",
            "yes" if entry["allowed"] else "no",
        ]
        for entry in explanation["actions"]
    ]
    print(*align_columns([list(COLUMNS), *rows], left_column_count=1), sep="\n")
