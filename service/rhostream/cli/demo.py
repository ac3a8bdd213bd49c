"""`rhostream demo`."""

import asyncio
import math
import time
from typing import Annotated

from typer import Argument

from rhostream.cli import options
from rhostream.cli.options import make_option
from rhostream.cli.output import error_console, format_number, make_progress_bar
from rhostream.cli.signals import run_until_stopped
from rhostream.protocol.topics import derive_agent_name
lazy from rhostream.cli.demo_house import run_house_demo
lazy from rhostream.cli.demo_report import print_report
lazy from rhostream.simulation.demo import Demo, start_demo
lazy from rhostream_envs.loading import make_env

DEFAULT_STEP_COUNT = 1_000_000
DEFAULT_TIMEOUT_SECONDS = 25  # applies without --steps and --forever


def run_demo(
    env: Annotated[str, Argument(metavar="[ENV]", help=options.ENV_HELP)] = "access-control",
    steps: Annotated[int | None, make_option("steps", "How many to take.", "N", min=1)] = None,
    forever: Annotated[bool, make_option("forever", "Keep streaming until stopped.")] = False,
    http: Annotated[
        str | None, make_option("http", "Else port 9180, or a free one.", "HOST:PORT")
    ] = None,
    seed: options.Seed = None,
    arguments: options.EnvArgs = None,
    ranges: options.Ranges = None,
) -> None:
    """Run a broker, the service and a simulator together, and watch it learn."""
    http_address = options.parse_host_and_port(http, "--http") if http else None
    if env == "house":
        run_house_demo(
            options.parse_assignments(arguments), math.inf if forever else steps, http_address, seed
        )
        return
    agent_name = "queue" if env == "access-control" else derive_agent_name(env).lower()
    model_based_name = f"{agent_name[:58]}-model"
    agents = [
        (
            options.build_env_settings(agent, env, arguments, ranges, algorithm=algorithm),
            make_env(env, **options.parse_assignments(arguments)),
        )
        for agent, algorithm in ((agent_name, "r-learning"), (model_based_name, "model-based"))
    ]
    step_count = math.inf if forever else steps or DEFAULT_STEP_COUNT
    # Without --steps, model-based runs a tenth of the steps, to show its sample efficiency.
    step_counts = {
        agent_name: step_count,
        model_based_name: step_count if steps else step_count / 10,
    }

    async def main(stop: asyncio.Event) -> None:
        async with start_demo(agents, http_address, seed) as session:
            print(f"Learning {env} over MQTT, through the broker at {session.service.broker}")
            print(f"Watch it: {session.service.url}/")
            print(f"Metrics:  {session.service.url}/metrics", flush=True)
            if not (steps or forever):
                asyncio.get_running_loop().call_later(DEFAULT_TIMEOUT_SECONDS, stop.set)
            progress_task = asyncio.create_task(_show_progress(session, step_counts))
            await session.run_simulations(step_counts, stop)
            progress_task.cancel()
        print_report(session)

    run_until_stopped(main)


async def _show_progress(session: Demo, step_counts: dict[str, float]) -> None:
    last_print_time = time.monotonic()
    with make_progress_bar() as bar:
        tasks = {
            name: bar.add_task("", total=None if step_count == math.inf else step_count)
            for name, step_count in step_counts.items()
        }
        while True:
            await asyncio.sleep(0.2)
            for name, worker in session.workers.items():
                status = worker.get_status()
                text = (
                    f"{status.algorithm:11} {status.transitions:9,} steps  "
                    f"rho {format_number(status.rho)}  earning {format_number(status.reward_rate)}"
                )
                bar.update(tasks[name], completed=status.transitions, description=text)
            if not error_console.is_terminal and time.monotonic() > last_print_time + 3:
                last_print_time = time.monotonic()
                print("\n".join(task.description for task in bar.tasks), flush=True)
