"""`rhostream learner`."""

import asyncio
import secrets
from enum import StrEnum
from typing import Annotated

from typer import Argument

from rhostream.cli import options
from rhostream.cli.signals import run_until_stopped
from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import BrokerConfig, find_broker
from rhostream.mqtt.client import ReconnectingClient
from rhostream.protocol.payloads import Message
from rhostream.protocol.sensor_payloads import get_value_at_path, parse_sensor_payload
from rhostream.protocol.topics import (
    REPORT,
    SWITCH,
    SWITCH_LEVEL,
    Topics,
    resolve_prefix,
    validate_agent_name,
)

CONFIRMATION_TIMEOUT_SECONDS = 10
REPORT_KEYS = ["learner", "successor"]
SUCCESSOR_LABELS = {"baseline": "rule", "fallback": "fallback"}


class SwitchPosition(StrEnum):
    ON = "on"
    OFF = "off"


def switch_learner(
    name: str,
    position: Annotated[SwitchPosition, Argument(case_sensitive=False, metavar="on|off")],
    broker: options.BrokerUrl = None,
    prefix: options.Prefix = None,
    username: options.Username = None,
    password_file: options.PasswordFile = None,
    ca_file: options.CaFile = None,
    cert_file: options.CertFile = None,
    key_file: options.KeyFile = None,
) -> None:
    """Hand control back to your rule with off, or let the learner act again with on."""
    access = options.build_access(username, password_file, ca_file, cert_file, key_file)
    mqtt_broker = find_broker(broker, **access)
    topics = Topics(resolve_prefix(prefix), validate_agent_name(name))
    run_until_stopped(lambda _: _set_switch(mqtt_broker, topics, position.upper()))


async def _set_switch(broker: BrokerConfig, topics: Topics, command: str) -> None:
    """Publish `command`, "ON" or "OFF", and wait until the agent's report confirms it."""
    agent_status: dict[str, object] = {}
    confirmed = asyncio.Event()

    def update_status(messages: list[Message]) -> None:
        for message in messages:
            keys = REPORT_KEYS if message.topic == topics.get_topic(REPORT) else ["online"]
            agent_status.update(
                {key: get_value_at_path(parse_sensor_payload(message.payload), key) for key in keys}
            )
        if agent_status.get("online") is True and agent_status.get("learner", "ON") == command:
            confirmed.set()

    def publish_command() -> None:
        if client.error_message is None:
            client.publish_message(topics.get_topic(SWITCH, SWITCH_LEVEL), command.encode(), qos=1)

    subscriptions = [(topics.get_topic(REPORT), 0), (topics.get_topic("status"), 0)]
    client = ReconnectingClient(
        broker,
        f"rhostream:switch:{secrets.token_hex(4)}",
        subscriptions,
        update_status,
        publish_command,
    )
    await client.run_until(confirmed, CONFIRMATION_TIMEOUT_SECONDS)
    if not confirmed.is_set():
        timeout_message = f"no service has confirmed it for {topics.agent!r} at {broker}"
        raise RhostreamError(
            client.error_message
            or f"{timeout_message}; an offline service receives it on reconnecting"
        )
    if command == "ON":
        print(f"{topics.agent}: the learner may act, as far as the settings let it")
    elif successor := SUCCESSOR_LABELS.get(str(agent_status.get("successor"))):
        print(f"{topics.agent}: the {successor} has control")
    else:
        raise RhostreamError(
            f"the learner of {topics.agent!r} goes on acting, because it has no baseline or "
            "fallback to hand control to. The switch is off, and takes effect once there is one."
        )
