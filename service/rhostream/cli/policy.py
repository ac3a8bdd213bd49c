"""`rhostream policy`."""

from rhostream.cli import options
from rhostream.cli.api import fetch_json
from rhostream.cli.policy_table import print_policy
from rhostream.cli.tables import Format, FormatOption
from rhostream.errors import RhostreamError
from rhostream.spaces.spaces import Spaces


def show_policy(
    name: str,
    http: options.HttpAddress = options.DEFAULT_HTTP_ADDRESS,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Print a running agent's policy and values."""
    report = fetch_json(http, "agents", name)
    if report["policy"] is None:
        raise RhostreamError(f"agent {name!r} has too many tiles to list; ask it through the SDK")
    spaces = Spaces({"state": report["grid"], "actions": report["spaces"]["actions"]})
    notes = {int(row): note for row, note in report["notes"].items()}
    print_policy(
        spaces, report["policy"], report["values"], output_format, notes, set(report["unsure"])
    )
