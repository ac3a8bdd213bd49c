"""An aiomqtt client with two features that aiomqtt 2 lacks: deferred PUBACKs and backpressure.

This is the only module that uses private members of aiomqtt and paho.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Iterable
from typing import Any, cast

import aiomqtt
from paho.mqtt.client import PUBACK
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.framing import Framer
from rhostream.protocol.payloads import Message

# A large limit on unacknowledged messages lets many messages share one commit. An MQTT 3.1.1
# client cannot request a limit, and Mosquitto then uses 20.
_RECEIVE_MAXIMUM = 65_000
_NEVER_EXPIRES = 2**32 - 1
_MAX_READ_BYTES = 256 * 2**10
_KEEP_ALIVE_SECONDS = 30
# Disables delayed TCP ACKs, for which a broker with Nagle's algorithm would delay its next packet.
_TCP_QUICKACK = getattr(socket, "TCP_QUICKACK", None)

# Suppresses aiomqtt's log messages, because the caller reports failures.
_NULL_LOGGER = logging.Logger(__name__, logging.CRITICAL)


def _build_connect_properties() -> Any:
    properties: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
    properties.ReceiveMaximum = _RECEIVE_MAXIMUM
    properties.SessionExpiryInterval = _NEVER_EXPIRES
    return properties


class Connection(aiomqtt.Client):
    """One network connection to a broker, which passes incoming messages to `on_messages`.

    The caller must pass the packet identifier of each QoS 1 message to `queue_pubacks`, in order.
    `use_mqtt_5` implies a persistent session.
    """

    def __init__(
        self,
        broker: BrokerConfig,
        client_id: str,
        *,
        persistent_session: bool,
        use_mqtt_5: bool,
        will: aiomqtt.Will | None,
        max_payload_bytes: int,
        on_messages: Callable[[list[Message]], None],
    ) -> None:
        session_options: dict[str, Any] = {"clean_session": not persistent_session}
        if use_mqtt_5:
            session_options = {"clean_start": False, "properties": _build_connect_properties()}
            session_options["protocol"] = aiomqtt.ProtocolVersion.V5
        super().__init__(
            broker.host,
            broker.port,
            username=broker.username,
            password=broker.password,
            tls_context=broker.tls,
            identifier=client_id,
            will=will,
            keepalive=_KEEP_ALIVE_SECONDS,
            timeout=5,
            logger=_NULL_LOGGER,
            max_inflight_messages=0,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            **session_options,
        )
        self._framer = Framer(max_payload_bytes, has_properties=use_mqtt_5)
        self._on_messages = on_messages
        self._paho_input = b""  # the unread part of the packet that paho is handling
        self._socket: Any = None
        self._is_aborted = False
        self._has_writer = True  # in the event loop; `_register_socket` adds the first writer
        self.close_future: asyncio.Future[None] = self._loop.create_future()
        self.read_error: Exception | None = None
        self.has_opened_socket = False
        self.maximum_packet_size: int | None = None  # from CONNACK, if present
        self.largest_payload_bytes = 0  # of all published messages
        self._paho = cast(Any, self._client)
        self._paho._sock_recv = self._read_paho_input
        self._paho.on_publish = None  # unused, and paho would allocate objects for each call

    def publish_nowait(self, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        self.largest_payload_bytes = max(self.largest_payload_bytes, len(payload))
        self._paho.publish(topic, payload, qos, retain)

    def subscribe_nowait(self, topic_filter: str, qos: int) -> None:
        self._paho.subscribe(topic_filter, qos)

    def unsubscribe_nowait(self, topic_filter: str) -> None:
        self._paho.unsubscribe(topic_filter)

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def queue_pubacks(self, packet_ids: Iterable[int]) -> None:
        """Queue a PUBACK for each of `packet_ids`, in one buffer."""
        # paho's public `ack` makes a system call for each PUBACK: 20 times the CPU time for 100.
        if packets := b"".join([b"\x40\x02" + packet_id.to_bytes(2) for packet_id in packet_ids]):
            self._paho._packet_queue(PUBACK, packets, mid=0, qos=0)

    @property
    def unsent_bytes(self) -> int:
        return sum(packet["to_process"] for packet in self._paho._out_packet)

    def flush(self) -> None:
        """Write the queued packets now, instead of in the event loop's next iteration."""
        if self._socket is not None and self._paho.want_write():
            self._paho.loop_write()

    def pause_reading(self) -> None:
        if self._socket is not None:
            self._loop.remove_reader(self._socket)

    def resume_reading(self) -> None:
        if self._socket is not None:
            self._loop.add_reader(self._socket, self._read_socket)

    def abort_socket(self) -> None:
        """Close the socket without sending DISCONNECT, in any state of the aiomqtt client."""
        self._is_aborted = True
        if self._socket is not None:
            self._paho._sock_close()
        for future in (self._connected, self._disconnected):
            if future.done() and not future.cancelled():
                future.exception()  # otherwise asyncio logs "exception was never retrieved"

    def _read_socket(self) -> None:
        try:
            data = self._socket.recv(_MAX_READ_BYTES)
            if not data:
                raise ConnectionError("the broker closed the connection")
            while isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
                data += self._socket.recv(_MAX_READ_BYTES)
            if _TCP_QUICKACK:
                self._socket.setsockopt(socket.IPPROTO_TCP, _TCP_QUICKACK, 1)
            messages, other_packets = self._framer.feed_data(data)
        except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
            return
        except (OSError, ValueError) as error:
            self.read_error = error
            self._paho._sock_close()
            return
        self._paho._ping_t = 0  # cancel the ping timeout: PINGRESP may follow a long backlog
        for packet in other_packets:
            self._paho_input = packet
            self._paho.loop_read()
        if messages:
            self._on_messages(messages)

    def _read_paho_input(self, size: int) -> bytes:
        """Replace paho's socket read, so that paho receives every packet except PUBLISH."""
        if not self._paho_input:
            raise BlockingIOError
        data, self._paho_input = self._paho_input[:size], self._paho_input[size:]
        return data

    def _on_connect(
        self, client: Any, userdata: Any, flags: Any, reason_code: Any, properties: Any = None
    ) -> None:
        self.maximum_packet_size = getattr(properties, "MaximumPacketSize", None)
        self._paho._max_inflight_messages = getattr(properties, "ReceiveMaximum", 0)
        super()._on_connect(client, userdata, flags, reason_code, properties)

    def _on_socket_open(self, client: Any, userdata: Any, sock: Any) -> None:
        # aiomqtt connects in another thread.
        self.has_opened_socket = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._register_socket, sock)

    def _register_socket(self, sock: Any) -> None:
        if sock.fileno() < 0:
            return
        self._socket = sock
        self._misc_task = self._loop.create_task(self._misc_loop())
        self.resume_reading()
        self._loop.add_writer(sock, self._paho.loop_write)
        if self._is_aborted:
            self.abort_socket()

    def _on_socket_close(self, client: Any, userdata: Any, sock: Any) -> None:
        if self._socket is None:
            return
        self._socket = None
        super()._on_socket_close(client, userdata, sock)
        self._loop.remove_writer(sock)
        self._loop.call_soon(self._resolve_futures)

    def _resolve_futures(self) -> None:
        if not self._connected.done():
            self._connected.set_exception(aiomqtt.MqttError("the broker closed the connection"))
            self._connected.exception()
        if not self._disconnected.done():
            self._disconnected.set_result(None)
        if not self.close_future.done():
            self.close_future.set_result(None)

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        if self._socket is not None:
            self._loop.call_soon(self._register_writer)

    def _register_writer(self) -> None:
        if self._socket is not None and self._paho.want_write():
            self._has_writer = True
            self._loop.add_writer(self._socket, self._paho.loop_write)

    def _on_socket_unregister_write(self, client: Any, userdata: Any, sock: Any) -> None:
        if self._socket is not None and self._has_writer:
            self._has_writer = False
            self._loop.remove_writer(sock)
