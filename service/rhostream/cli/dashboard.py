"""`rhostream dashboard`."""

from importlib.resources import files


def print_dashboard() -> None:
    """Print the Grafana dashboard, to import into a Grafana of your own."""
    print((files("rhostream") / "dashboard.json").read_text(encoding="utf-8"), end="")
