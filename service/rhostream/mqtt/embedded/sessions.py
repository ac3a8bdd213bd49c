"""Session state. An agent's session is persistent; any other ends with its connection."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container
from typing import NamedTuple

from rhostream.mqtt.embedded.acknowledgements import Acknowledgement
from rhostream.mqtt.embedded.encoding import encode_publish
from rhostream.mqtt.embedded.network_connection import NetworkConnection
from rhostream.mqtt.embedded.packets import MAX_PACKET_ID, MQTT_5, ApplicationMessage, ReasonCode
from rhostream.protocol.payloads import DUP_FLAG

MAX_AGENT_QUEUE_BYTES = 16 * 2**20
MAX_UNSENT_BYTES = 24 * 2**20  # a transient session that exceeds this limit is disconnected
MAX_AGENT_IN_FLIGHT_MESSAGES = 10_000


class Delivery(NamedTuple):
    """One subscriber's copy of a message."""

    message: ApplicationMessage
    qos: int
    retain: bool
    subscription_ids: tuple[int, ...]
    acknowledgement: Acknowledgement | None = None  # the publisher's; None if either QoS is 0
    packet_id: int = 0  # nonzero only for a retransmission


class Session(ABC):
    """A client's topic filters, and the deliveries that are queued for the client."""

    def __init__(self, connection: NetworkConnection | None) -> None:
        self.topic_filters: set[str] = set()
        self.connection = connection
        self._queue: deque[Delivery] = deque()
        self._queued_bytes = 0
        self._last_packet_id = 0

    @abstractmethod
    def deliver_message(self, delivery: Delivery, publisher: NetworkConnection | None) -> None: ...

    @abstractmethod
    def handle_puback(self, packet_id: int, reason_code: int) -> None: ...

    @abstractmethod
    def send_queued_messages(self) -> None: ...

    def _allocate_packet_id(self, in_flight: Container[int]) -> int:
        packet_id = self._last_packet_id % MAX_PACKET_ID + 1
        while packet_id in in_flight:
            packet_id = packet_id % MAX_PACKET_ID + 1
        self._last_packet_id = packet_id
        return packet_id


def _transmit_delivery(connection: NetworkConnection, delivery: Delivery, packet_id: int) -> bool:
    """Write a PUBLISH, or return False if it has expired or exceeds the Maximum Packet Size."""
    message = delivery.message
    flags = delivery.qos << 1 | delivery.retain
    if delivery.packet_id:
        flags |= DUP_FLAG
    elif message.expiry and message.expiry.has_expired(time.monotonic()):
        return False
    packet = encode_publish(
        connection.version, message, flags, packet_id, delivery.subscription_ids
    )
    if len(packet) > connection.maximum_packet_size:
        return False
    connection.write_packet(packet)
    return True


class TransientSession(Session):
    """A session that ends with its connection, and therefore never retransmits."""

    connection: NetworkConnection

    def __init__(self, connection: NetworkConnection) -> None:
        super().__init__(connection)
        self._in_flight: set[int] = set()  # packet identifiers; only MQTT 5 has flow control

    def deliver_message(self, delivery: Delivery, publisher: NetworkConnection | None) -> None:
        if self._queue or not self._try_send_delivery(delivery):
            self._queue.append(delivery)
            self._queued_bytes += delivery.message.memory_bytes
        if self._queued_bytes + self.connection.unsent_bytes > MAX_UNSENT_BYTES:
            self.connection.abort_socket()

    def handle_puback(self, packet_id: int, reason_code: int) -> None:
        self._in_flight.discard(packet_id)
        self.send_queued_messages()

    def send_queued_messages(self) -> None:
        while self._queue and self._try_send_delivery(self._queue[0]):
            self._queued_bytes -= self._queue.popleft().message.memory_bytes

    def _try_send_delivery(self, delivery: Delivery) -> bool:
        """Send `delivery`, or return False if the client's Receive Maximum is reached."""
        connection = self.connection
        packet_id = 0
        if delivery.qos:
            if len(self._in_flight) >= connection.receive_maximum:
                return False
            packet_id = self._allocate_packet_id(self._in_flight)
        is_sent = _transmit_delivery(connection, delivery, packet_id)
        if is_sent and packet_id and connection.version == MQTT_5:
            self._in_flight.add(packet_id)
        return True


class AgentSession(Session):
    """A persistent session, which exists before its agent connects and after it disconnects."""

    def __init__(self) -> None:
        super().__init__(None)
        self.has_connected = False
        self._in_flight: dict[int, Delivery] = {}  # by packet identifier
        self._max_in_flight = MAX_AGENT_IN_FLIGHT_MESSAGES
        self._paused_publishers: set[NetworkConnection] = set()

    def deliver_message(self, delivery: Delivery, publisher: NetworkConnection | None) -> None:
        if delivery.acknowledgement:
            delivery.acknowledgement.reference_count += 1
        if self._queued_bytes > MAX_AGENT_QUEUE_BYTES:
            # Backpressure needs a connected agent to drain the queue, and a connected publisher.
            if not (self.connection and publisher and publisher.is_open):
                _abort_publisher(delivery)
                return
            publisher.pause_reading(self)
            self._paused_publishers.add(publisher)
        self._queue.append(delivery)
        self._queued_bytes += delivery.message.memory_bytes
        self.send_queued_messages()

    def set_connection(self, connection: NetworkConnection | None) -> None:
        """Replace the connection. In-flight messages are resent first, within Receive Maximum."""
        self.connection = connection
        while self._in_flight:
            packet_id, delivery = self._in_flight.popitem()
            self._queue.appendleft(delivery._replace(packet_id=packet_id))
        if connection:
            self.has_connected = True
            self._max_in_flight = min(MAX_AGENT_IN_FLIGHT_MESSAGES, connection.receive_maximum)
        self.send_queued_messages()

    def handle_puback(self, packet_id: int, reason_code: int) -> None:
        if delivery := self._in_flight.pop(packet_id, None):
            self._complete_delivery(
                delivery, has_failed=reason_code >= ReasonCode.UNSPECIFIED_ERROR
            )
            self.send_queued_messages()

    def send_queued_messages(self) -> None:
        connection = self.connection
        queue = self._queue
        in_flight = self._in_flight
        while (
            queue and connection and connection.is_writable and len(in_flight) < self._max_in_flight
        ):
            delivery = queue.popleft()
            packet_id = 0
            if delivery.qos:
                packet_id = delivery.packet_id or self._allocate_packet_id(in_flight)
            is_sent = _transmit_delivery(connection, delivery, packet_id)
            if is_sent and packet_id:
                in_flight[packet_id] = delivery
            else:
                self._complete_delivery(delivery, has_failed=not is_sent)
        while self._paused_publishers and (
            connection is None or self._queued_bytes < MAX_AGENT_QUEUE_BYTES / 2
        ):
            self._paused_publishers.pop().resume_reading(self)

    def _complete_delivery(self, delivery: Delivery, has_failed: bool) -> None:
        self._queued_bytes -= delivery.message.memory_bytes
        if delivery.acknowledgement:
            delivery.acknowledgement.release_reference(has_failed)

    def close(self) -> None:
        self.set_connection(None)
        while self._queue:
            _abort_publisher(self._queue.pop())


def _abort_publisher(delivery: Delivery) -> None:
    """Disconnect a publisher that would never be acknowledged, so that it retransmits."""
    if delivery.acknowledgement:
        delivery.acknowledgement.queue.connection.abort_socket()
