"""`rhostream demo house`, and the same house without a service for `rhostream simulate`."""

import asyncio
import tomllib
from typing import Any

from rhostream.cli.output import console, format_number, make_table
from rhostream.cli.signals import run_until_stopped
from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import BrokerConfig
from rhostream.reporting.status import Status
from rhostream.server.worker import Worker
from rhostream.settings.agents import parse_agent_settings
from rhostream.simulation.demo import start_temporary_service
from rhostream.simulation.house import COMMAND_TOPIC, HOUSE_SETTINGS_TEMPLATE, SimulatedHouse
from rhostream.simulation.stepped_clock import SteppedClock
from rhostream_envs.energy import House
from rhostream_envs.loading import make_env

STEPS_PER_DAY = 96
DEFAULT_DAY_COUNT = 180
PROGRESS_INTERVAL_DAYS = 15
REPUBLISH_INTERVAL_SECONDS = 0.5


def run_house_demo(
    arguments: dict[str, Any],
    step_count: float | None,
    http_address: tuple[str, int] | None,
    seed: int | None,
) -> None:
    house = _make_house(arguments)
    twin = _make_house(arguments)
    settings_text = HOUSE_SETTINGS_TEMPLATE.format(discomfort=house.discomfort_cost)
    raw_settings = tomllib.loads(settings_text)["agents"]["house"] | {"seed": seed}
    if "price" in getattr(house.observation_space, "spaces", ()):
        raw_settings["state"]["price"] = "reading"

    async def main(stop: asyncio.Event) -> None:
        clock = SteppedClock()
        async with start_temporary_service(
            [parse_agent_settings("house", raw_settings)], http_address, clock
        ) as service:
            print(
                f"A house has these topics at {service.broker}. "
                f"This is all that runs it:\n\n{settings_text}"
            )
            print(f"Watch it: {service.url}/\nMetrics:  {service.url}/metrics\n", flush=True)
            simulated_house = SimulatedHouse(service.broker, house, twin, seed)
            worker = service.supervisor.workers["house"]
            simulation = _simulate_days(
                simulated_house, worker, clock, step_count or DEFAULT_DAY_COUNT * STEPS_PER_DAY
            )
            await service.wait_for_any(simulated_house.client.run(), stop.wait(), simulation)
            _print_report(simulated_house, worker.get_status())

    run_until_stopped(main)


def simulate_house_on_topics(
    env: str, arguments: dict[str, Any], broker: BrokerConfig, seed: int | None, step_count: float
) -> None:
    """Run the house on `broker`. It retains nothing, since that broker may hold real readings."""
    if env != "house":
        raise RhostreamError(f"--on-topics: only house has topics of its own, and {env!r} has not")

    async def main(stop: asyncio.Event) -> None:
        house = SimulatedHouse(
            broker, _make_house(arguments), _make_house(arguments), seed, retain=False
        )
        print(f"The house waits for commands on {COMMAND_TOPIC}, at {broker}", flush=True)
        repeat_task = asyncio.create_task(_repeat_readings(house, step_count, stop))
        await house.client.run_until(stop, None)
        repeat_task.cancel()

    run_until_stopped(main)


async def _repeat_readings(house: SimulatedHouse, step_count: float, stop: asyncio.Event) -> None:
    """Repeat the readings while no command arrives, for an agent that starts later."""
    while (previous_count := house.step_count) < step_count:
        await asyncio.sleep(REPUBLISH_INTERVAL_SECONDS)
        if house.step_count == previous_count:
            house.publish_readings()
    stop.set()


def _make_house(arguments: dict[str, Any]) -> House:
    house = make_env("house", **arguments).unwrapped
    assert isinstance(house, House)
    return house


async def _simulate_days(
    house: SimulatedHouse, worker: Worker, clock: SteppedClock, step_count: float
) -> None:
    next_progress_day = PROGRESS_INTERVAL_DAYS
    while house.step_count < step_count:
        await clock.advance_period(worker)
        if house.step_count >= next_progress_day * STEPS_PER_DAY:
            status = worker.get_status()
            print(
                f"day {next_progress_day:3}  the learner's share {status.learner_share or 0:4.0%}  "
                f"saved {status.cumulative_advantage or 0:z7.2f}  {status.advantage_verdict}",
                flush=True,
            )
            next_progress_day += PROGRESS_INTERVAL_DAYS


def _print_report(house: SimulatedHouse, status: Status) -> None:
    savings = house.thermostat_cost - house.cost
    summary = make_table(f"after {house.step_count / STEPS_PER_DAY:.0f} days", "")
    summary.add_row("the house's cost, learning included", f"{house.cost:.2f}")
    summary.add_row("that of a twin under its thermostat", f"{house.thermostat_cost:.2f}")
    summary.add_row("really saved", f"{savings:.2f} ({savings / (house.thermostat_cost or 1):.1%})")
    summary.add_row("saved by the agent's own account", format_number(status.cumulative_advantage))
    summary.add_row("its verdict on the learner", status.advantage_verdict or "-")
    console.print(summary)
