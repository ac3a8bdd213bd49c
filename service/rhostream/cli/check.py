"""`rhostream check`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rhostream.cli import options
from rhostream.cli.output import format_input, format_number
from rhostream.cli.signals import run_until_stopped
from rhostream.mqtt.broker import find_broker
lazy from rhostream.settings.files import read_settings
lazy from rhostream.simulation.dry_run import DryRunResult, check_bindings


def check_settings(
    config: Annotated[Path, Argument(help="The settings file.", envvar="RHOSTREAM_CONFIG")],
    broker: options.BrokerUrl = None,
    seconds: Annotated[
        float, Option(metavar="N", min=0, help="The timeout for each input's first message.")
    ] = 10,
    username: options.Username = None,
    password_file: options.PasswordFile = None,
    ca_file: options.CaFile = None,
    cert_file: options.CertFile = None,
    key_file: options.KeyFile = None,
) -> None:
    """Check the settings, and show what each input reads. It commands nothing."""
    agents = read_settings(config)
    print(f"{config} is valid, and has {', '.join(agents)}.", flush=True)
    if not (bound_agents := [settings for settings in agents.values() if settings.binding]):
        return
    access = options.build_access(username, password_file, ca_file, cert_file, key_file)
    mqtt_broker = find_broker(broker, **access)
    results: list[DryRunResult] = []

    async def collect_results(_: asyncio.Event) -> None:
        results.extend(await check_bindings(mqtt_broker, bound_agents, seconds))

    run_until_stopped(collect_results)
    for result in results:
        print(f"\n{result.name}")
        print(*(f"  {label:10} {text}" for label, text in _format_result(result)), sep="\n")
    if not all(result.is_ready for result in results):
        print("\nSome inputs cannot be used. For a sensor that reports seldom, raise --seconds.")
        raise Exit(1)


def _format_result(result: DryRunResult) -> list[tuple[str, str]]:
    lines = [("input", format_input(summary)) for summary in result.inputs]
    lines += [("hint", hint) for hint in result.hints]
    state = ", ".join(f"{name} = {value}" for name, value in (result.state or {}).items())
    lines.append(("state", state or "unknown, so nothing would be learned"))
    for label, cost in result.costs.items():
        lines.append(
            (result.formula_key, f"{format_number(cost)} for {label!r}, if nothing changed")
        )
    lines.append(("allowed", ", ".join(map(repr, result.allowed_actions))))
    return [*lines, ("rule", result.action_description), ("output", result.output_description)]
