"""A broker, a service and simulators, run together for the demo."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.embedded.launcher import EmbeddedBroker
from rhostream.sdk.agents import connect
from rhostream.server.clock import Clock
from rhostream.server.service import Service
from rhostream.server.worker import Worker
from rhostream.settings.agents import AgentSettings
from rhostream.simulation.runner import Simulation, make_simulation
from rhostream_envs.loading import Env

DEFAULT_HTTP_ADDRESS = "127.0.0.1", 9180


@dataclass
class Demo:
    service: Service
    workers: dict[str, Worker]
    simulations: dict[str, Simulation]

    async def run_simulations(self, step_counts: dict[str, float], stop: asyncio.Event) -> None:
        streams = asyncio.gather(
            *(
                simulation.stream_steps(step_counts[name], stop)
                for name, simulation in self.simulations.items()
            )
        )
        await self.service.wait_for_any(streams)


@asynccontextmanager
async def start_temporary_service(
    agents: list[AgentSettings],
    http_address: tuple[str, int] | None,
    clock: Clock | None = None,
    broker: BrokerConfig | None = None,
) -> AsyncIterator[Service]:
    """Run a service with a temporary store and, unless `broker` is set, an embedded broker."""
    with tempfile.TemporaryDirectory(prefix="rhostream-demo-") as data_directory:
        service = Service({settings.name: settings for settings in agents}, clock=clock)
        service_broker = broker or EmbeddedBroker("127.0.0.1", 0, None, None)
        async with service.run(
            service_broker, http_address or _choose_http_address(), data_directory
        ):
            await service.wait_for_any(service.supervisor.started.wait())
            yield service


@asynccontextmanager
async def start_demo(
    agents: list[tuple[AgentSettings, Env]], http_address: tuple[str, int] | None, seed: int | None
) -> AsyncIterator[Demo]:
    async with AsyncExitStack() as stack:
        all_settings = [settings for settings, _ in agents]
        service = await stack.enter_async_context(
            start_temporary_service(all_settings, http_address)
        )
        simulations = {}
        for settings, env in agents:
            agent = connect(settings.name, service.broker, "simulator", seed=seed)
            simulations[settings.name] = make_simulation(
                env, await stack.enter_async_context(agent), seed
            )
        workers = dict(service.supervisor.workers)
        yield Demo(service, workers, simulations)
    for worker in workers.values():
        await worker.pipeline.plans.evaluation.wait_until_current()


def _choose_http_address() -> tuple[str, int]:
    """Return the default address, with port 0 if the default port is in use."""
    try:
        socket.create_server(DEFAULT_HTTP_ADDRESS).close()
    except OSError:
        return DEFAULT_HTTP_ADDRESS[0], 0
    return DEFAULT_HTTP_ADDRESS
