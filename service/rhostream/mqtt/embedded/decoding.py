"""Decoders for the packets that a client sends. An invalid packet raises `PacketError`."""

import time

from rhostream.mqtt.embedded import packets
from rhostream.mqtt.embedded.data_types import FieldReader
from rhostream.mqtt.embedded.packets import (
    MQTT_5,
    ApplicationMessage,
    ConnectPacket,
    MessageExpiry,
    PacketError,
    ReasonCode,
    RetainHandling,
    Subscription,
)
from rhostream.mqtt.embedded.properties import (
    ACKNOWLEDGEMENT_PROPERTIES,
    CONNECT_PROPERTIES,
    DISCONNECT_PROPERTIES,
    NO_PROPERTIES,
    PUBLISH_PROPERTIES,
    SUBSCRIBE_PROPERTIES,
    USER_PROPERTIES,
    WILL_PROPERTIES,
    Properties,
    Property,
    PropertyReaders,
    read_properties,
)
from rhostream.mqtt.embedded.topics import validate_topic_name
from rhostream.protocol.payloads import DUP_FLAG

_SUPPORTED_PROTOCOLS = {
    (b"MQIsdp", packets.MQTT_3_1),
    (b"MQTT", packets.MQTT_3_1_1),
    (b"MQTT", MQTT_5),
}
_REQUIRED_FLAGS = {packets.PUBREL: 2, packets.SUBSCRIBE: 2, packets.UNSUBSCRIBE: 2}

# Connect Flags
_RESERVED = 0x01
_CLEAN_START = 0x02
_WILL_FLAG = 0x04
_WILL_QOS = 0x18
_WILL_RETAIN = 0x20
_PASSWORD_FLAG = 0x40
_USER_NAME_FLAG = 0x80

# Subscription Options
_NO_LOCAL = 0x04
_RETAIN_AS_PUBLISHED = 0x08


def validate_header_flags(header: int, version: int) -> None:
    """Validate the fixed header's flags, for any packet type except PUBLISH."""
    flags = header & 15
    expected_flags = _REQUIRED_FLAGS.get(header >> 4, 0)
    # MQTT 3.1 sets DUP when it retransmits these packets too.
    if flags != expected_flags and version != packets.MQTT_3_1:
        raise PacketError(f"packet type {header >> 4} has flags {flags}, expected {expected_flags}")


def read_version(reader: FieldReader) -> int:
    """Read the Protocol Name and Protocol Version that begin a CONNECT, and return the version."""
    protocol_name = reader.read_binary()
    version = reader.read_integer(1)
    if (protocol_name, version) not in _SUPPORTED_PROTOCOLS:
        raise PacketError(
            f"protocol level {version} is not supported", ReasonCode.UNSUPPORTED_PROTOCOL_VERSION
        )
    return version


def read_connect(reader: FieldReader, version: int) -> ConnectPacket:
    """Read the remainder of a CONNECT, after `read_version`."""
    flags = reader.read_integer(1)
    keep_alive_seconds = reader.read_integer(2)
    _validate_connect_flags(flags, version)
    properties = _read_properties_if_mqtt_5(reader, version, CONNECT_PROPERTIES)
    client_id = reader.read_string()
    will = _read_will(reader, flags, version) if flags & _WILL_FLAG else None
    username = reader.read_string().encode() if flags & _USER_NAME_FLAG else b""
    password = reader.read_binary() if flags & _PASSWORD_FLAG else b""
    reader.require_end()
    if Property.AUTHENTICATION_METHOD in properties.values:
        raise PacketError(
            "enhanced authentication is not supported", ReasonCode.BAD_AUTHENTICATION_METHOD
        )
    if Property.AUTHENTICATION_DATA in properties.values:
        raise PacketError(
            "Authentication Data requires an Authentication Method", ReasonCode.PROTOCOL_ERROR
        )
    if version < MQTT_5 and not client_id and not flags & _CLEAN_START:
        raise PacketError(
            "an empty client id requires Clean Session", ReasonCode.CLIENT_IDENTIFIER_NOT_VALID
        )
    return ConnectPacket(
        client_id=client_id,
        clean_start=bool(flags & _CLEAN_START),
        keep_alive_seconds=keep_alive_seconds,
        will=will,
        username=username,
        password=password,
        session_expiry_interval=properties.get_integer(Property.SESSION_EXPIRY_INTERVAL),
        receive_maximum=properties.get_integer(Property.RECEIVE_MAXIMUM, packets.MAX_PACKET_ID),
        maximum_packet_size=properties.get_integer(
            Property.MAXIMUM_PACKET_SIZE, packets.UNLIMITED_PACKET_SIZE
        ),
    )


def _validate_connect_flags(flags: int, version: int) -> None:
    if flags & _RESERVED:
        raise PacketError("the reserved connect flag is set")
    if flags & (_WILL_QOS | _WILL_RETAIN) and not flags & _WILL_FLAG:
        raise PacketError("Will QoS or Will Retain is set without the Will Flag")
    if version < MQTT_5 and flags & _PASSWORD_FLAG and not flags & _USER_NAME_FLAG:
        raise PacketError("the Password Flag is set without the User Name Flag")


def _read_will(reader: FieldReader, flags: int, version: int) -> ApplicationMessage:
    # Ignore Will Delay Interval: a will is due when its session ends, which here is at disconnect.
    properties = _read_properties_if_mqtt_5(reader, version, WILL_PROPERTIES)
    topic = reader.read_string()
    payload = reader.read_binary()
    qos = _decode_qos(flags >> 3)
    retain = bool(flags & _WILL_RETAIN)
    return _build_message(topic, payload, qos, retain, properties)


def read_publish(reader: FieldReader, header: int, version: int) -> tuple[ApplicationMessage, int]:
    """Return the message and its packet identifier, which is 0 at QoS 0."""
    qos = _decode_qos(header >> 1)
    if header & DUP_FLAG and not qos:
        raise PacketError("DUP is set at QoS 0")
    topic = reader.read_string()
    packet_id = reader.read_packet_id() if qos else 0
    properties = _read_properties_if_mqtt_5(reader, version, PUBLISH_PROPERTIES)
    retain = header & 1 == 1
    return _build_message(topic, reader.read_remainder(), qos, retain, properties), packet_id


def _build_message(
    topic: str, payload: bytes, qos: int, retain: bool, properties: Properties
) -> ApplicationMessage:
    validate_topic_name(topic)
    expiry = None
    if properties.values and Property.MESSAGE_EXPIRY_INTERVAL in properties.values:
        expiry = MessageExpiry(
            properties.get_integer(Property.MESSAGE_EXPIRY_INTERVAL), time.monotonic()
        )
    return ApplicationMessage(topic, payload, qos, retain, properties.forwarded_bytes, expiry)


def read_acknowledgement(reader: FieldReader, version: int) -> tuple[int, int]:
    """Return the packet identifier and the reason code of a PUBACK or PUBREL."""
    packet_id = reader.read_packet_id()
    if not reader:
        return packet_id, ReasonCode.SUCCESS
    reason_code, _ = _read_reason_and_properties(reader, version, ACKNOWLEDGEMENT_PROPERTIES)
    return packet_id, reason_code


def read_subscribe(reader: FieldReader, version: int) -> tuple[int, list[tuple[str, Subscription]]]:
    """Return the packet identifier, and each topic filter with its options."""
    packet_id = reader.read_packet_id()
    properties = _read_properties_if_mqtt_5(reader, version, SUBSCRIBE_PROPERTIES)
    subscription_id = properties.get_integer(Property.SUBSCRIPTION_IDENTIFIER)
    _require_topic_filter(reader)
    requests = []
    while reader:
        topic_filter = reader.read_string()
        options = reader.read_integer(1)
        if options >> (6 if version == MQTT_5 else 2):
            raise PacketError(f"subscription options {options:#04x} have reserved bits set")
        if options >> 4 not in RetainHandling:
            raise PacketError("Retain Handling is 3", ReasonCode.PROTOCOL_ERROR)
        subscription = Subscription(
            qos=_decode_qos(options),
            no_local=bool(options & _NO_LOCAL),
            retain_as_published=bool(options & _RETAIN_AS_PUBLISHED),
            retain_handling=RetainHandling(options >> 4),
            identifiers=(subscription_id,) if subscription_id else (),
        )
        requests.append((topic_filter, subscription))
    return packet_id, requests


def read_unsubscribe(reader: FieldReader, version: int) -> tuple[int, list[str]]:
    """Return the packet identifier and the topic filters."""
    packet_id = reader.read_packet_id()
    _read_properties_if_mqtt_5(reader, version, USER_PROPERTIES)
    _require_topic_filter(reader)
    topic_filters = []
    while reader:
        topic_filters.append(reader.read_string())
    return packet_id, topic_filters


def read_disconnect(reader: FieldReader, version: int) -> tuple[int, int]:
    """Return the reason code and the Session Expiry Interval, which is 0 if it is absent."""
    reason_code, properties = _read_reason_and_properties(reader, version, DISCONNECT_PROPERTIES)
    return reason_code, properties.get_integer(Property.SESSION_EXPIRY_INTERVAL)


def _read_reason_and_properties(
    reader: FieldReader, version: int, allowed_properties: PropertyReaders
) -> tuple[int, Properties]:
    """Read the optional reason code and properties that end an MQTT 5 packet."""
    reason_code = reader.read_integer(1) if reader and version == MQTT_5 else ReasonCode.SUCCESS
    properties = (
        _read_properties_if_mqtt_5(reader, version, allowed_properties) if reader else NO_PROPERTIES
    )
    reader.require_end()
    return reason_code, properties


def _read_properties_if_mqtt_5(
    reader: FieldReader, version: int, allowed_properties: PropertyReaders
) -> Properties:
    return read_properties(reader, allowed_properties) if version == MQTT_5 else NO_PROPERTIES


def _decode_qos(bits: int) -> int:
    if (qos := bits & 3) == 3:
        raise PacketError("QoS must be 0, 1 or 2, not 3")
    return qos


def _require_topic_filter(reader: FieldReader) -> None:
    if not reader:
        raise PacketError("the packet has no topic filter", ReasonCode.PROTOCOL_ERROR)
