"""`rhostream envs`."""

import inspect

lazy import gymnasium

from rhostream.cli.output import console, make_table
lazy from rhostream_envs.loading import BUILT_IN_ENVS, find_plugins


def list_envs() -> None:
    """List the simulators that can be named."""
    listing = make_table("name", "what it is", "--set", left_column_count=3)
    for name, env_class in BUILT_IN_ENVS.items():
        parameters = inspect.signature(env_class).parameters
        listing.add_row(name, (env_class.__doc__ or "").splitlines()[0], ", ".join(parameters))
    for name, target in find_plugins().items():
        listing.add_row(name, f"plug-in: {target}")
    console.print(listing)
    gymnasium_ids = [
        name
        for name, spec in gymnasium.registry.items()
        if any(family in str(spec.entry_point) for family in ("toy_text", "classic_control"))
        and not name.startswith(("Pendulum", "MountainCarContinuous"))
    ]
    console.print(f"Any Gymnasium id with discrete actions, such as {', '.join(gymnasium_ids)}.")
    console.print("Your own: module:Class, or path/to/file.py:Class.")
