"""The launcher of the embedded broker's child process, which cannot outlive the service."""

import asyncio
import json
import logging
import subprocess
import sys
from contextlib import suppress

from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import BrokerConfig, format_address, is_loopback

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 2


def get_connectable_host(host: str) -> str:
    """Return the address at which a local client reaches a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


class EmbeddedBroker:
    def __init__(self, host: str, port: int, username: str | None, password: str | None) -> None:
        if not password and not is_loopback(host):
            raise RhostreamError(
                f"the embedded broker will not listen on {host} without a password; set "
                "RHOSTREAM_USERNAME, and RHOSTREAM_PASSWORD or RHOSTREAM_PASSWORD_FILE"
            )
        self._host = host
        self._port = port
        self._username = username
        self._password = password
        self._process: subprocess.Popen[str] | None = None
        self._agent_filters: dict[str, list[str]] = {}

    def set_agent_filters(self, agent_filters: dict[str, list[str]]) -> None:
        """Set the topic filters of the agents' persistent sessions, by client identifier.

        The broker queues each matching message until the agent acknowledges it.
        """
        self._agent_filters = agent_filters
        self._send_json(agent_filters)

    def _send_json(self, content: object) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # the process has exited; a restart resends the settings
                print(json.dumps(content), file=self._process.stdin, flush=True)

    async def start_process(self) -> BrokerConfig:
        # -P keeps the working directory out of sys.path. A new process session keeps Ctrl-C from
        # stopping the broker before the service has disconnected.
        process = self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __package__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert process.stdout is not None
        settings = {"host": self._host, "port": self._port, "agent_filters": self._agent_filters}
        self._send_json(settings | {"username": self._username, "password": self._password})
        line = await asyncio.to_thread(process.stdout.readline)
        response = json.loads(line or '{"error": "its process ended"}')
        if "error" in response:
            self.stop_process()
            raise RhostreamError(
                f"the embedded broker cannot listen on {format_address(self._host, self._port)}: "
                f"{response['error']}. Choose another --listen, or specify a broker with --broker."
            )
        self._port = response["port"]
        return BrokerConfig(
            get_connectable_host(self._host), self._port, self._username, self._password
        )

    async def supervise_process(self) -> None:
        """Restart the process whenever it exits, until cancelled."""
        while True:
            await asyncio.sleep(0.2)
            if self._process is not None and self._process.poll() is not None:
                log.warning("the embedded broker exited; restarting it")
                self.stop_process()
                await self.start_process()

    def stop_process(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            with suppress(OSError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            process.kill()
            process.wait()
            process.stdout.close()
