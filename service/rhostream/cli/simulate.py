"""`rhostream simulate`."""

import asyncio
import math
from contextlib import AsyncExitStack
from typing import Annotated

from rhostream.cli import options
from rhostream.cli.options import make_option
from rhostream.cli.output import format_number, make_progress_bar
from rhostream.cli.signals import run_until_stopped
from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import find_broker
from rhostream.sdk.agents import connect
lazy from rhostream.cli.demo_house import simulate_house_on_topics
lazy from rhostream.simulation.runner import Simulation, make_simulation
lazy from rhostream_envs.introspection import describe_actions
lazy from rhostream_envs.loading import make_env


def run_simulation(
    env: options.EnvName,
    agent: Annotated[str | None, make_option("agent", "The agent to teach.", "NAME")] = None,
    on_topics: Annotated[
        bool,
        make_option(
            "on-topics", "For house: publish its sensors, and take a step at each command."
        ),
    ] = False,
    broker: options.BrokerUrl = None,
    steps: Annotated[
        int | None, make_option("steps", "For each copy; else until stopped.", "N", min=1)
    ] = None,
    seed: options.Seed = None,
    arguments: options.EnvArgs = None,
    copies: Annotated[
        int, make_option("copies", "How many to run, each a source.", "N", min=1, max=200)
    ] = 1,
    rate: Annotated[
        float | None, make_option("rate", "Steps a second for each copy, at most.", "N", min=0.001)
    ] = None,
    source: Annotated[str | None, make_option("source", "The source's name.", "NAME")] = None,
    timeout: Annotated[
        float, make_option("timeout", "How long to wait for the service.", "SECONDS", min=0)
    ] = 15,
    prefix: options.Prefix = None,
    username: options.Username = None,
    password_file: options.PasswordFile = None,
    ca_file: options.CaFile = None,
    cert_file: options.CertFile = None,
    key_file: options.KeyFile = None,
) -> None:
    """Run a simulator against the service."""
    envs = [make_env(env, **options.parse_assignments(arguments)) for _ in range(copies)]
    describe_actions(envs[0])  # rejects continuous actions before connecting
    mqtt_broker = find_broker(
        broker,
        username=username,
        password_file=password_file,
        ca_file=ca_file,
        cert_file=cert_file,
        key_file=key_file,
    )

    if on_topics:
        simulate_house_on_topics(
            env, options.parse_assignments(arguments), mqtt_broker, seed, steps or math.inf
        )
        return
    if agent is None:
        raise RhostreamError("name the agent to teach, with --agent NAME")

    async def stream_simulations(stop: asyncio.Event) -> None:
        simulations = []
        async with AsyncExitStack() as stack:
            for index, simulator in enumerate(envs):
                source_name = f"{source}-{index + 1}" if source and copies > 1 else source
                env_seed = None if seed is None else seed + index
                client = connect(
                    agent, mqtt_broker, source_name, prefix=prefix, timeout=timeout, seed=env_seed
                )
                simulation = make_simulation(
                    simulator, await stack.enter_async_context(client), env_seed
                )
                simulations.append(simulation)
            streams = asyncio.gather(
                *(
                    simulation.stream_steps(steps or math.inf, stop, rate)
                    for simulation in simulations
                )
            )
            stack.callback(stop.set)
            with make_progress_bar() as bar:
                task = bar.add_task("", total=steps and steps * copies)
                while not (await asyncio.wait([streams], timeout=0.2))[0]:
                    step_count = sum(simulation.step_count for simulation in simulations)
                    bar.update(task, completed=step_count, description=f"{step_count:,} steps")
            streams.result()
        _print_summary(simulations)

    run_until_stopped(stream_simulations)


def _print_summary(simulations: list[Simulation]) -> None:
    step_count = sum(simulation.step_count for simulation in simulations)
    total_time = sum(simulation.total_duration for simulation in simulations)
    total_reward = sum(simulation.total_reward for simulation in simulations)
    average_reward = format_number(total_reward / total_time if total_time else None)
    print(f"{step_count:,} transitions stored; average reward {average_reward}")
    if any(simulation.has_out_of_range_readings for simulation in simulations):
        print("Some readings were out of range, and went to the nearest bin.")
