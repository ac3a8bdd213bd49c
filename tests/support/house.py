"""The demo's house on the benchmarks' traces, controlled by a service on a stepped clock."""

import tomllib

from rhostream.settings.agents import parse_agent_settings
from rhostream.simulation.demo import start_temporary_service
from rhostream.simulation.house import HOUSE_SETTINGS_TEMPLATE, SimulatedHouse
from rhostream.simulation.stepped_clock import SteppedClock
from support.systems import ENERGY_SYSTEMS


def make_house(broker, seed) -> SimulatedHouse:
    envs = (ENERGY_SYSTEMS["house"].make_env().unwrapped for _ in range(2))
    return SimulatedHouse(broker, *envs, seed)


def get_house_settings(seed):
    return tomllib.loads(HOUSE_SETTINGS_TEMPLATE.format(discomfort=0.2))["agents"]["house"] | {
        "seed": seed
    }


def compute_saving(house: SimulatedHouse):
    """Return the fraction of the thermostat's cost that the agent saved."""
    return 1 - house.cost / house.thermostat_cost


async def simulate_house_over_mqtt(broker, seed, step_count):
    """Simulate the house over MQTT, and return the house and its agent's status.

    The service's clock advances only after the house has taken its step.
    """
    clock = SteppedClock()
    house = make_house(broker, seed)
    agents = [parse_agent_settings("house", get_house_settings(seed))]
    async with start_temporary_service(agents, ("127.0.0.1", 0), clock, broker) as service:
        worker = service.supervisor.workers["house"]

        async def advance_clock():
            while house.step_count < step_count:
                await clock.advance_period(worker)

        await service.wait_for_any(house.client.run(), advance_clock())
        return house, worker.get_status()
