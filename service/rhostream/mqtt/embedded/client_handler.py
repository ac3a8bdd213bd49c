"""The server side of the MQTT protocol: a handler for each packet type that a client sends."""

import asyncio
import hmac
import secrets
import time
from dataclasses import dataclass, field
from typing import cast

from rhostream.mqtt.embedded import decoding, encoding, packets
from rhostream.mqtt.embedded.acknowledgements import AcknowledgementQueue
from rhostream.mqtt.embedded.data_types import FieldReader
from rhostream.mqtt.embedded.framing import PacketSplitter
from rhostream.mqtt.embedded.network_connection import NetworkConnection
from rhostream.mqtt.embedded.packets import (
    ApplicationMessage,
    ConnectPacket,
    PacketError,
    ReasonCode,
)
from rhostream.mqtt.embedded.router import Router
from rhostream.mqtt.embedded.sessions import (
    MAX_UNSENT_BYTES,
    AgentSession,
    Session,
    TransientSession,
)
from rhostream.mqtt.embedded.topics import is_valid_topic_filter
from rhostream.protocol.payloads import DUP_FLAG

MAX_PACKET_BYTES = 16 * 2**20
MAX_CONNECT_BYTES = 2**18  # the limit for a client that is not yet authenticated
KEEP_ALIVE_TIMEOUT_FACTOR = 1.5
MAX_GRANTED_QOS = 1
_NEVER_EXPIRES = 2**32 - 1


@dataclass
class BrokerState:
    """The state that all client handlers share."""

    credentials: tuple[bytes, bytes] | None  # user name and password; None accepts any client
    router: Router = field(default_factory=Router)
    handlers: set[ClientHandler] = field(default_factory=set)
    handlers_by_client_id: dict[str, ClientHandler] = field(default_factory=dict)


class ClientHandler(asyncio.Protocol):
    """The protocol state of one network connection."""

    def __init__(self, broker: BrokerState) -> None:
        self._broker = broker
        self._router = broker.router
        self._splitter = PacketSplitter(MAX_CONNECT_BYTES)
        self._session: Session | None = None  # None before CONNECT succeeds, and after closing
        self._client_id = ""
        self._will: ApplicationMessage | None = None
        self._requested_session_expiry = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._connection = NetworkConnection(cast(asyncio.Transport, transport))
        self._acknowledgements = AcknowledgementQueue(self._connection)
        self._broker.handlers.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._connection.is_open = False
        self._broker.handlers.discard(self)
        self._detach_session()

    def pause_writing(self) -> None:
        self._connection.is_writable = False

    def resume_writing(self) -> None:
        self._connection.is_writable = True
        if self._session:
            self._session.send_queued_messages()

    def disconnect_client(self, reason_code: ReasonCode, reason: str = "") -> None:
        """Send `reason_code`, with `reason` if it fits the Maximum Packet Size, and close."""
        encode_packet = encoding.encode_disconnect if self._session else encoding.encode_connack
        for properties in (encoding.encode_reason_string(reason) if reason else b"", b""):
            packet = encode_packet(self._connection.version, reason_code, properties)
            if len(packet) <= self._connection.maximum_packet_size:
                self._connection.write_packet(packet)
                break
        self._close_connection()

    def _close_connection(self) -> None:
        self._connection.close()
        self._detach_session()

    def close_if_timed_out(self, now: float) -> None:
        if not self._connection.has_timed_out(now):
            return
        if self._session:
            self.disconnect_client(ReasonCode.KEEP_ALIVE_TIMEOUT)
        else:
            self._connection.abort_socket()

    def data_received(self, data: bytes) -> None:
        connection = self._connection
        if not connection.is_open:
            return
        try:
            for header, body in self._splitter.split_packets(data):
                if self._session:
                    self._handle_packet(self._session, header, FieldReader(body))
                else:
                    self._handle_connect(header, FieldReader(body))
                if not connection.is_open:
                    return
        except PacketError as error:
            self.disconnect_client(error.reason_code, str(error))
        if self._session:
            connection.record_activity()
        if (
            isinstance(self._session, TransientSession)
            and connection.unsent_bytes > MAX_UNSENT_BYTES
        ):
            connection.abort_socket()  # the client is not reading the responses to its packets

    def _handle_packet(self, session: Session, header: int, reader: FieldReader) -> None:
        packet_type = header >> 4
        version = self._connection.version
        if packet_type == packets.PUBLISH:
            self._handle_publish(session, header, reader)
            return
        decoding.validate_header_flags(header, version)
        match packet_type:
            case packets.PUBACK:
                packet_id, reason_code = decoding.read_acknowledgement(reader, version)
                session.handle_puback(packet_id, reason_code)
            case packets.PUBREL:
                packet_id, _ = decoding.read_acknowledgement(reader, version)
                self._acknowledgements.send_pubcomp(packet_id)
            case packets.SUBSCRIBE:
                self._handle_subscribe(session, reader)
            case packets.UNSUBSCRIBE:
                self._handle_unsubscribe(session, reader)
            case packets.PINGREQ:
                reader.require_end()
                self._connection.write_packet(encoding.encode_packet(packets.PINGRESP))
            case packets.DISCONNECT:
                self._handle_disconnect(reader)
            case _:
                raise PacketError(
                    f"packet type {packet_type} is unexpected", ReasonCode.PROTOCOL_ERROR
                )

    def _handle_connect(self, header: int, reader: FieldReader) -> None:
        connection = self._connection
        if header != packets.CONNECT << 4:
            raise PacketError(f"the first packet has header {header:#04x}, expected CONNECT")
        connection.version = decoding.read_version(reader)
        connect = decoding.read_connect(reader, connection.version)
        connection.receive_maximum = connect.receive_maximum
        connection.maximum_packet_size = connect.maximum_packet_size
        if not self._has_valid_credentials(connect):
            raise PacketError("wrong user name or password", ReasonCode.BAD_USER_NAME_OR_PASSWORD)
        self._client_id = connect.client_id or f"auto-{secrets.token_hex(9)}"
        agent_session = self._router.agent_sessions.get(self._client_id)
        self._send_connack(connect, agent_session)
        if previous_handler := self._broker.handlers_by_client_id.get(self._client_id):
            previous_handler.disconnect_client(ReasonCode.SESSION_TAKEN_OVER)
        self._broker.handlers_by_client_id[self._client_id] = self
        self._will = connect.will
        self._requested_session_expiry = connect.session_expiry_interval
        self._splitter.maximum_packet_size = MAX_PACKET_BYTES
        connection.idle_timeout_seconds = KEEP_ALIVE_TIMEOUT_FACTOR * connect.keep_alive_seconds
        self._session = agent_session or TransientSession(connection)
        if agent_session:
            agent_session.set_connection(connection)

    def _has_valid_credentials(self, connect: ConnectPacket) -> bool:
        if self._broker.credentials is None:
            return True
        username, password = self._broker.credentials
        # Both comparisons always run, so that timing does not reveal which one failed.
        is_username_valid = hmac.compare_digest(username, connect.username)
        is_password_valid = hmac.compare_digest(password, connect.password)
        return is_username_valid and is_password_valid

    def _send_connack(self, connect: ConnectPacket, agent_session: AgentSession | None) -> None:
        """Accept `connect`, overriding its Session Expiry Interval: only agent sessions persist."""
        version = self._connection.version
        properties = encoding.encode_connack_properties(
            maximum_packet_size=MAX_PACKET_BYTES,
            session_expiry_interval=_NEVER_EXPIRES if agent_session else 0,
            assigned_client_id="" if connect.client_id else self._client_id,
        )
        session_present = (
            bool(agent_session and agent_session.has_connected) and not connect.clean_start
        )
        self._send_response(
            encoding.encode_connack(version, ReasonCode.SUCCESS, properties, session_present)
        )

    def _send_response(self, packet: bytes) -> None:
        if len(packet) > self._connection.maximum_packet_size:
            raise PacketError(
                f"the response of {len(packet)} bytes exceeds the client's Maximum Packet Size",
                ReasonCode.PACKET_TOO_LARGE,
            )
        self._connection.write_packet(packet)

    def _handle_subscribe(self, session: Session, reader: FieldReader) -> None:
        version = self._connection.version
        packet_id, requests = decoding.read_subscribe(reader, version)
        reason_codes = [
            self._grant_qos(topic_filter, subscription.qos)
            for topic_filter, subscription in requests
        ]
        self._send_response(encoding.encode_suback(version, packet_id, reason_codes))
        for (topic_filter, subscription), reason_code in zip(requests, reason_codes, strict=True):
            if reason_code <= MAX_GRANTED_QOS:
                self._router.add_subscription(
                    session, topic_filter, subscription._replace(qos=reason_code)
                )

    def _grant_qos(self, topic_filter: str, qos: int) -> int:
        """Return the granted QoS, or the reason code of the rejection."""
        if not is_valid_topic_filter(topic_filter):
            return ReasonCode.TOPIC_FILTER_INVALID
        if self._connection.version == packets.MQTT_5 and topic_filter.startswith("$share/"):
            return ReasonCode.SHARED_SUBSCRIPTIONS_NOT_SUPPORTED
        return min(qos, MAX_GRANTED_QOS)

    def _handle_unsubscribe(self, session: Session, reader: FieldReader) -> None:
        packet_id, topic_filters = decoding.read_unsubscribe(reader, self._connection.version)
        reason_codes = [
            ReasonCode.SUCCESS
            if self._router.remove_subscription(session, topic_filter)
            else ReasonCode.NO_SUBSCRIPTION_EXISTED
            for topic_filter in topic_filters
        ]
        self._send_response(
            encoding.encode_unsuback(self._connection.version, packet_id, reason_codes)
        )

    def _handle_publish(self, session: Session, header: int, reader: FieldReader) -> None:
        message, packet_id = decoding.read_publish(reader, header, self._connection.version)
        queue = self._acknowledgements
        if packet_id and queue.handle_duplicate(packet_id, message.qos, header & DUP_FLAG != 0):
            return
        if message.retain and not self._retain_message(session, message):
            raise PacketError("the store of retained messages is full", ReasonCode.QUOTA_EXCEEDED)
        acknowledgement = queue.add_acknowledgement(packet_id, message.qos) if packet_id else None
        self._router.route_message(message, session, acknowledgement)
        if acknowledgement:
            acknowledgement.release_reference()

    def _retain_message(self, session: Session, message: ApplicationMessage) -> bool:
        return self._router.retained_messages.store_message(
            message, is_from_agent=isinstance(session, AgentSession)
        )

    def _handle_disconnect(self, reader: FieldReader) -> None:
        reason_code, session_expiry = decoding.read_disconnect(reader, self._connection.version)
        if session_expiry and not self._requested_session_expiry:
            raise PacketError(
                f"Session Expiry Interval is {session_expiry}, but was 0 in CONNECT",
                ReasonCode.PROTOCOL_ERROR,
            )
        if reason_code == ReasonCode.SUCCESS:
            self._will = None
        self._close_connection()

    def _detach_session(self) -> None:
        """Detach an agent session or remove any other session, then publish the Will Message."""
        session, self._session = self._session, None
        if session is None:
            return
        del self._broker.handlers_by_client_id[self._client_id]
        is_current_agent = session is self._router.agent_sessions.get(self._client_id)
        if isinstance(session, AgentSession) and is_current_agent:
            session.set_connection(None)
        else:
            self._router.remove_session(session)
        if will := self._will:
            if will.expiry:  # the interval counts from the will's publication
                will = will._replace(expiry=will.expiry._replace(start_time=time.monotonic()))
            if will.retain:
                self._retain_message(session, will)
            self._router.route_message(will, session, acknowledgement=None)
