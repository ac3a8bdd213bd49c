"""A bound agent's MQTT connection for its sensors and its output.

It is separate from the connection for transitions, whose backlog must delay no reading or command.

After a reconnection, a retained value may be newer or older than the last live value. Two signals
determine which: the previously retained value, which resubscribing reveals; and a retained
heartbeat, which shows whether a crash has rolled the broker back to an earlier state.
"""

import asyncio
import secrets
from collections.abc import Callable

from rhostream import limits
from rhostream.controller.tick_controller import TickController
from rhostream.mqtt.client import ReconnectingClient
from rhostream.protocol.payloads import Message
from rhostream.protocol.sensor_payloads import parse_sensor_payload
from rhostream.protocol.topics import HEARTBEAT, Topics
from rhostream.server.context import WorkerContext
from rhostream.server.tick_timer import TickTimer

MIN_SYNC_SECONDS = 0.25
SYNC_SECONDS_PER_AGENT = 0.05


class EquipmentConnection:
    """Connects once `get_controller` returns a controller, which only a bound agent has."""

    def __init__(
        self,
        topics: Topics,
        context: WorkerContext,
        get_controller: Callable[[], TickController | None],
        on_tick_due: Callable[[], None],
    ) -> None:
        self._context = context
        self._get_controller = get_controller
        self._heartbeat_topic = topics.get_topic(HEARTBEAT)
        self.timer = TickTimer(context.clock, get_controller, on_tick_due)
        self._is_bound = asyncio.Event()
        self._needs_sync = asyncio.Event()
        self._updated_topics: set[str] = set()  # topics with a live message since the last sync
        self._last_command: int | None = None  # reset on each connection change
        self._client = ReconnectingClient(
            context.broker,
            client_id=f"rhostream:inputs:{secrets.token_hex(4)}",
            subscriptions=[],
            on_messages=self._handle_messages,
            on_state_change=self._handle_connection_change,
            max_payload_bytes=limits.MAX_BATCH_BYTES,
        )
        self.update_subscriptions()

    @property
    def problem(self) -> str | None:
        return self._client.error_message if self._get_controller() else None

    async def run(self) -> None:
        await self._is_bound.wait()
        async with asyncio.TaskGroup() as tasks:
            for run_task in (self._client.run, self.timer.run, self._sync_periodically):
                tasks.create_task(run_task())

    def update_subscriptions(self) -> None:
        """Subscribe at QoS 0, so that a missed reading is not delivered later as a new one."""
        topics = []
        topics_without_value = set[str]()
        self._last_command = None
        if controller := self._get_controller():
            # The heartbeat is first, so that it arrives before the retained values.
            topics = [self._heartbeat_topic, *sorted(controller.binding.topics)]
            topics_without_value = controller.inputs.topics_without_reading
            self._is_bound.set()
        self._client.set_subscriptions(
            [(topic, 0) for topic in topics], renewed_filters=topics_without_value
        )

    def send_command(self, action: int | None) -> None:
        """Publish `action`; by default at every tick, so that a device can detect an outage."""
        controller = self._get_controller()
        if action is None or controller is None or (output := controller.binding.output) is None:
            return
        reported_action = controller.actuator.reported_action
        is_unchanged = action == self._last_command and reported_action in (None, action)
        if output.on_change and is_unchanged:
            return
        self._client.publish_message(
            output.topic, controller.binding.payloads[action], 1, output.retain
        )
        self._last_command = action
        if self._client.connection:
            self._client.connection.flush()
        if controller.last_tick and controller.last_tick.has_switched:
            controller.actuator.record_publish_time(self._context.clock.get_time())

    def send_heartbeat(self) -> None:
        if self._get_controller():
            self._client.publish_message(
                self._heartbeat_topic, repr(self._context.clock.get_time()).encode(), retain=True
            )

    def _handle_messages(self, messages: list[Message]) -> None:
        if (controller := self._get_controller()) is None:
            return
        now = self._context.clock.get_time()
        for message in messages:
            if message.topic == self._heartbeat_topic:
                if isinstance(heartbeat_time := parse_sensor_payload(message.payload), int | float):
                    controller.inputs.broker_time = heartbeat_time
                continue
            if controller.receive_message(message.topic, message.payload, now, message.retained):
                self._needs_sync.set()
            if not message.retained:
                self._updated_topics.add(message.topic)

    async def _sync_periodically(self) -> None:
        while True:
            await self._needs_sync.wait()
            self._needs_sync.clear()
            self._client.set_subscriptions(
                self._client.subscriptions, renewed_filters=self._updated_topics
            )
            self._updated_topics = set()
            self.send_heartbeat()
            agent_count = len(self._context.agents)
            await asyncio.sleep(max(MIN_SYNC_SECONDS, SYNC_SECONDS_PER_AGENT * agent_count))

    def _handle_connection_change(self) -> None:
        self._last_command = None
        self.timer.set_connected(self._client.error_message is None)
