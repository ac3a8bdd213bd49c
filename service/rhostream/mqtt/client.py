"""An MQTT client that reconnects automatically, with exponential backoff."""

import asyncio
import logging
import random
import ssl
from collections.abc import Awaitable, Callable, Container, Iterator
from dataclasses import dataclass, field

import aiomqtt
from aiomqtt.exceptions import MqttConnectError

from rhostream import limits
from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.connection import Connection
from rhostream.protocol.payloads import Message

log = logging.getLogger(__name__)

_AUTH_FAILURE_CODES = (0x86, 0x87)  # Bad User Name or Password, and Not authorized
_MAX_CONSECUTIVE_OVERSIZE_DISCONNECTS = 2
# A shorter connection does not reset the backoff, and may have been ended by an oversized packet.
_MIN_STABLE_SECONDS = 10


class AccessDeniedError(RhostreamError):
    """Authentication, authorization or certificate verification failed, so a retry is futile."""


class TopicForbiddenError(AccessDeniedError):
    """The broker accepted the connection, but rejected a subscription."""


def _generate_backoff_delays(max_seconds: float) -> Iterator[float]:
    """Yield doubling delays, with jitter so that many clients do not reconnect simultaneously."""
    delay_seconds = 0.1
    while True:
        yield delay_seconds * random.uniform(0.5, 1)
        delay_seconds = min(2 * delay_seconds, max_seconds)


async def _do_nothing() -> None:
    pass


@dataclass
class ReconnectingClient:
    """A client that restores its connection and its subscriptions after a failure.

    `error_message` is None only while the client is connected, and each new value triggers
    `on_state_change`. With `persistent_session`, the client tries MQTT 5 first; otherwise
    it uses MQTT 3.1.1.
    """

    broker: BrokerConfig
    client_id: str
    subscriptions: list[tuple[str, int]]  # topic filters, each with its QoS
    on_messages: Callable[[list[Message]], None]
    on_state_change: Callable[[], None]
    max_payload_bytes: int = 2**28
    persistent_session: bool = False
    will: aiomqtt.Will | None = None
    before_connect: Callable[[], Awaitable[None]] = _do_nothing
    max_backoff_seconds: float = 3.0
    max_packet_bytes: int = limits.MAX_PACKET_BYTES
    error_message: str | None = field(default="not yet connected to the broker", init=False)
    connection: Connection | None = field(default=None, init=False)
    _oversize_disconnect_count: int = field(default=0, init=False)
    _has_connected: bool = field(default=False, init=False)

    async def run(self) -> None:
        """Stay connected until cancelled.

        Raise `AccessDeniedError` only if access is denied before the first successful connection.
        """
        loop = asyncio.get_running_loop()
        delays = _generate_backoff_delays(self.max_backoff_seconds)
        while True:
            await self.before_connect()
            start_time = loop.time()
            error_message = await self._run_connection(use_mqtt_5=self.persistent_session)
            if error_message != self.error_message:
                self.error_message = error_message
                self.on_state_change()
            if loop.time() - start_time > _MIN_STABLE_SECONDS:
                delays = _generate_backoff_delays(self.max_backoff_seconds)
            await asyncio.sleep(next(delays))

    async def run_until(self, stop_event: asyncio.Event, timeout_seconds: float | None) -> None:
        """Run until `stop_event` is set or the timeout expires.

        Afterwards, `error_message` still shows whether the client was connected.
        """
        tasks = [asyncio.create_task(self.run()), asyncio.create_task(stop_event.wait())]
        try:
            done, _ = await asyncio.wait(
                tasks, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _run_connection(self, use_mqtt_5: bool) -> str:
        """Connect, subscribe, and return an error message once the connection fails or ends."""
        loop = asyncio.get_running_loop()
        start_time = loop.time()
        connection = self.connection = Connection(
            self.broker,
            self.client_id,
            persistent_session=self.persistent_session,
            use_mqtt_5=use_mqtt_5,
            will=self.will,
            max_payload_bytes=self.max_payload_bytes,
            on_messages=self.on_messages,
        )
        is_accepted = False
        try:
            async with connection:
                is_accepted = True
                reason_codes = await connection.subscribe(subscriptions := self.subscriptions)
                for (topic, _), reason_code in zip(subscriptions, reason_codes, strict=False):
                    if getattr(reason_code, "is_failure", False):
                        raise TopicForbiddenError(
                            f"the broker at {self.broker} forbids reading {topic}"
                        )
                self.error_message = None
                self._has_connected = True
                self.on_state_change()
                await connection.close_future
        except (aiomqtt.MqttError, AccessDeniedError) as error:
            # Retry any rejection with MQTT 3.1.1, because brokers reject MQTT 5 in different ways.
            can_downgrade = use_mqtt_5 and connection.has_opened_socket and not is_accepted
            if self.error_message is not None and not can_downgrade:
                failure = self._translate_error(error, connection.read_error or error.__context__)
                if isinstance(failure, AccessDeniedError) and not self._has_connected:
                    raise failure from None
                return str(failure)
        finally:
            connection.abort_socket()
            self.connection = None
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError  # even if sending DISCONNECT raised another error
        if not is_accepted:
            return await self._run_connection(use_mqtt_5=False)
        self._record_disconnect(
            is_oversize_suspected=loop.time() - start_time < _MIN_STABLE_SECONDS
            and connection.largest_payload_bytes > limits.MAX_PORTABLE_PACKET_BYTES
        )
        return f"lost the connection to the broker at {self.broker}"

    def _record_disconnect(self, is_oversize_suspected: bool) -> None:
        """Lower `max_packet_bytes` after repeated disconnects that followed a large packet.

        A broker that declares no Maximum Packet Size just closes the connection on a larger packet.
        """
        if not is_oversize_suspected:
            self._oversize_disconnect_count = 0
            return
        self._oversize_disconnect_count += 1
        if self._oversize_disconnect_count == _MAX_CONSECUTIVE_OVERSIZE_DISCONNECTS:
            self.max_packet_bytes = limits.MAX_PORTABLE_PACKET_BYTES
            log.warning(
                "the broker at %s seems to refuse large packets, so they now stay under %s bytes; "
                "to avoid these reconnections, give its limit as --max-packet",
                self.broker,
                f"{self.max_packet_bytes:,}",
            )

    @property
    def packet_size_limit(self) -> int:
        """The lower of `max_packet_bytes` and the broker's Maximum Packet Size."""
        broker_limit = self.connection and self.connection.maximum_packet_size
        return min(self.max_packet_bytes, broker_limit or self.max_packet_bytes)

    def _translate_error(self, error: Exception, cause: BaseException | None) -> RhostreamError:
        """Return the error to show the user. `cause` is the socket or TLS error behind `error`."""
        broker_label = f"the broker at {self.broker}"
        if isinstance(error, AccessDeniedError):
            return error
        if isinstance(error, MqttConnectError):
            if getattr(error.rc, "value", None) not in _AUTH_FAILURE_CODES:
                return RhostreamError(f"{broker_label} refused the connection: {error.rc}")
            if self.broker.username is None:
                return AccessDeniedError(
                    f"{broker_label} wants a user name and password, and none is set"
                )
            return AccessDeniedError(f"{broker_label} refused the user name or password")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return AccessDeniedError(
                f"the certificate of {broker_label} cannot be trusted: {cause.verify_message}; "
                "check the CA file and the host name"
            )
        if isinstance(cause, ssl.SSLError) and "ALERT" in str(cause.reason):
            alert = cause.reason.lower().replace("_", " ")
            return AccessDeniedError(
                f"{broker_label} refused the TLS handshake: {alert}; check the client certificate"
            )
        reason = getattr(cause, "strerror", None) or error
        return RhostreamError(f"cannot reach {broker_label}: {reason}")

    def set_subscriptions(
        self, subscriptions: list[tuple[str, int]], renewed_filters: Container[str] = ()
    ) -> None:
        """Replace all subscriptions, without waiting for the broker's acknowledgements.

        Filters in `renewed_filters` are renewed even if unchanged, so that the broker resends
        their retained messages.
        """
        previous_subscriptions, self.subscriptions = self.subscriptions, subscriptions
        if self.connection is not None and self.connection.is_open:
            for topic_filter, _ in set(previous_subscriptions) - set(subscriptions):
                self.connection.unsubscribe_nowait(topic_filter)
            for topic_filter, qos in subscriptions:
                if (
                    topic_filter in renewed_filters
                    or (topic_filter, qos) not in previous_subscriptions
                ):
                    self.connection.subscribe_nowait(topic_filter, qos)

    def remove_subscription(self, topic_filter: str) -> None:
        """Unsubscribe on this and all later connections, without waiting for the UNSUBACK."""
        self.set_subscriptions([entry for entry in self.subscriptions if entry[0] != topic_filter])

    def abort_connection(self) -> None:
        """Close the connection without DISCONNECT, so the broker publishes the Will Message."""
        if self.connection is not None:
            self.connection.abort_socket()

    def publish_message(
        self, topic: str, payload: bytes, qos: int = 0, retain: bool = False
    ) -> None:
        """Publish without waiting. While the client is disconnected, the message is dropped."""
        if self.connection is not None:
            self.connection.publish_nowait(topic, payload, qos, retain)
