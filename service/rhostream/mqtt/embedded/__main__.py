"""The embedded broker's process, which runs until standard input closes.

The first input line is a JSON object with the arguments of `run_broker`. The process replies on
standard output with its port or an error. Each later line replaces `agent_filters`.
"""

import asyncio
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rhostream.mqtt.embedded.client_handler import BrokerState, ClientHandler
from rhostream.mqtt.embedded.packets import ReasonCode

IDLE_CHECK_INTERVAL_SECONDS = 0.25
SHUTDOWN_STEP_TIMEOUT_SECONDS = 0.5
LISTEN_BACKLOG = 1024


async def run_broker(
    host: str, port: int, username: str, password: str | None, agent_filters: dict[str, list[str]]
) -> None:
    loop = asyncio.get_running_loop()
    broker = BrokerState(credentials=(username.encode(), password.encode()) if password else None)
    broker.router.set_agent_sessions(agent_filters)
    try:
        server = await loop.create_server(
            lambda: ClientHandler(broker), host, port, backlog=LISTEN_BACKLOG
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        print(json.dumps({"error": cause}), flush=True)
        return
    print(json.dumps({"port": server.sockets[0].getsockname()[1]}), flush=True)
    stop_event = asyncio.Event()

    def read_stdin() -> None:
        for line in sys.stdin:
            loop.call_soon_threadsafe(broker.router.set_agent_sessions, json.loads(line))
        loop.call_soon_threadsafe(stop_event.set)

    threading.Thread(target=read_stdin, daemon=True).start()
    while not stop_event.is_set():
        for handler in broker.handlers:
            handler.close_if_timed_out(time.monotonic())
        with suppress(TimeoutError):
            await asyncio.wait_for(stop_event.wait(), IDLE_CHECK_INTERVAL_SECONDS)

    # Forward the agents' last acknowledgements before disconnecting, or publishers would resend.
    server.close()
    agent_sessions = broker.router.agent_sessions
    await wait_until(lambda: not any(session.connection for session in agent_sessions.values()))
    for handler in list(broker.handlers):
        handler.disconnect_client(ReasonCode.SERVER_SHUTTING_DOWN)
    await wait_until(lambda: not broker.handlers)


async def wait_until(condition: Callable[[], bool]) -> None:
    """Poll `condition` until it is true, for at most `SHUTDOWN_STEP_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + SHUTDOWN_STEP_TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


if __name__ == "__main__":
    asyncio.run(run_broker(**json.loads(sys.stdin.readline())))
