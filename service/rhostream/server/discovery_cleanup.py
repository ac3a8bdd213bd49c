"""Deletion of Home Assistant's entities for agents that were removed from the settings."""

import asyncio
import secrets
from collections.abc import Collection
from contextlib import suppress

from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import AccessDeniedError, ReconnectingClient
from rhostream.protocol import topics
from rhostream.protocol.payloads import Message
from rhostream.protocol.sensor_payloads import get_value_at_path, parse_sensor_payload
from rhostream.server.discovery import build_discovery_messages
from rhostream.settings.agents import get_discovery_prefix
from rhostream.storage.recovery import read_stored_settings
from rhostream.storage.store import Store, StoreError

STATUS_TIMEOUT_SECONDS = 10  # long enough for an agent that is shutting down to go offline


async def remove_stale_entities(
    store: Store, broker: BrokerConfig, prefix: str, agents: Collection[str]
) -> None:
    """Delete the discovery messages of each stored agent that is not in `agents`, and is offline.

    An agent that is online has moved to another service.
    """
    with suppress(StoreError, AccessDeniedError):  # the supervisor and the workers report both
        discovery_prefixes = await asyncio.to_thread(_find_removed_agents, store, set(agents))
        if discovery_prefixes:
            await _delete_when_offline(broker, prefix, discovery_prefixes, agents)


def _find_removed_agents(store: Store, agents: set[str]) -> dict[str, str]:
    """Return the discovery prefix of each stored agent that has one and is not in `agents`."""
    return {
        agent_name: prefix
        for agent_name in set(store.list_agents()) - agents
        if (
            prefix := get_discovery_prefix(
                read_stored_settings(store, agent_name).get("home_assistant")
            )
        )
    }


async def _delete_when_offline(
    broker: BrokerConfig, prefix: str, discovery_prefixes: dict[str, str], agents: Collection[str]
) -> None:
    stop_event = asyncio.Event()

    def handle_statuses(messages: list[Message]) -> None:
        for message in messages:
            agent_name = topics.split_topic(prefix, message.topic)[0]
            if (
                get_value_at_path(parse_sensor_payload(message.payload), "online") is False
                and agent_name not in agents
            ):
                agent_topics = topics.Topics(prefix, agent_name)
                for topic in (
                    *build_discovery_messages(discovery_prefixes[agent_name], agent_topics),
                    agent_topics.get_topic(topics.REPORT),
                ):
                    client.publish_message(topic, b"", retain=True)

    def start_timer() -> None:
        if client.error_message is None:
            asyncio.get_running_loop().call_later(STATUS_TIMEOUT_SECONDS, stop_event.set)

    subscriptions = [
        (topics.Topics(prefix, agent_name).get_topic("status"), 0)
        for agent_name in discovery_prefixes
    ]
    client = ReconnectingClient(
        broker,
        f"rhostream:cleanup:{secrets.token_hex(4)}",
        subscriptions,
        handle_statuses,
        start_timer,
    )
    await client.run_until(stop_event, None)
