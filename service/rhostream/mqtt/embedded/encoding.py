"""Encoders for the packets that the broker sends, in the client's protocol version."""

import time

from rhostream.mqtt.embedded import packets
from rhostream.mqtt.embedded.data_types import encode_string, encode_variable_integer
from rhostream.mqtt.embedded.packets import MQTT_5, ApplicationMessage, ReasonCode
from rhostream.mqtt.embedded.properties import Property

# Before MQTT 5, any other failure closes the connection without a CONNACK.
_MQTT_3_RETURN_CODES = {
    ReasonCode.SUCCESS: 0,
    ReasonCode.UNSUPPORTED_PROTOCOL_VERSION: 1,
    ReasonCode.CLIENT_IDENTIFIER_NOT_VALID: 2,
    ReasonCode.BAD_USER_NAME_OR_PASSWORD: 5,
}


def encode_packet(packet_type: int, body: bytes = b"", flags: int = 0) -> bytes:
    return (packet_type << 4 | flags).to_bytes() + encode_variable_integer(len(body)) + body


def _encode_properties(version: int, properties: bytes = b"") -> bytes:
    return encode_variable_integer(len(properties)) + properties if version == MQTT_5 else b""


def encode_connack(
    version: int, reason_code: ReasonCode, properties: bytes = b"", session_present: bool = False
) -> bytes:
    """Return a CONNACK, or no bytes if `version` cannot express `reason_code`."""
    code = reason_code if version == MQTT_5 else _MQTT_3_RETURN_CODES.get(reason_code)
    if code is None:
        return b""
    body = bytes([session_present, code]) + _encode_properties(version, properties)
    return encode_packet(packets.CONNACK, body)


def encode_connack_properties(
    maximum_packet_size: int, session_expiry_interval: int, assigned_client_id: str
) -> bytes:
    """Return the properties of a successful CONNACK.

    The defaults of omitted properties enable QoS 2, retained messages, wildcards and Subscription
    Identifiers.
    """
    properties = [
        Property.MAXIMUM_PACKET_SIZE.encode_value(maximum_packet_size.to_bytes(4)),
        Property.SESSION_EXPIRY_INTERVAL.encode_value(session_expiry_interval.to_bytes(4)),
        Property.TOPIC_ALIAS_MAXIMUM.encode_value(bytes(2)),
        Property.SHARED_SUBSCRIPTION_AVAILABLE.encode_value(bytes(1)),
    ]
    if assigned_client_id:
        properties.append(
            Property.ASSIGNED_CLIENT_IDENTIFIER.encode_value(encode_string(assigned_client_id))
        )
    return b"".join(properties)


def encode_disconnect(version: int, reason_code: ReasonCode, properties: bytes = b"") -> bytes:
    """Return a DISCONNECT, or no bytes before MQTT 5, where only clients send that packet."""
    if version < MQTT_5:
        return b""
    body = reason_code.to_bytes() + _encode_properties(version, properties)
    return encode_packet(packets.DISCONNECT, body)


def encode_reason_string(text: str) -> bytes:
    return Property.REASON_STRING.encode_value(encode_string(text))


def encode_publish(
    version: int,
    message: ApplicationMessage,
    flags: int,
    packet_id: int,
    subscription_ids: tuple[int, ...],
) -> bytes:
    """Return a PUBLISH. `flags` holds the DUP, QoS and RETAIN bits of this delivery."""
    variable_header = encode_string(message.topic)
    if packet_id:
        variable_header += packet_id.to_bytes(2)
    if version == MQTT_5:
        properties = message.properties
        if message.expiry:
            seconds = message.expiry.get_remaining_seconds(time.monotonic())
            properties += Property.MESSAGE_EXPIRY_INTERVAL.encode_value(seconds.to_bytes(4))
        for subscription_id in subscription_ids:
            properties += Property.SUBSCRIPTION_IDENTIFIER.encode_value(
                encode_variable_integer(subscription_id)
            )
        variable_header += _encode_properties(version, properties)
    return encode_packet(packets.PUBLISH, variable_header + message.payload, flags)


def encode_acknowledgement(
    version: int, packet_type: int, packet_id: int, reason_code: int
) -> bytes:
    """Return a PUBACK, PUBREC or PUBCOMP."""
    body = packet_id.to_bytes(2)
    if reason_code and version == MQTT_5:
        body += reason_code.to_bytes()
    return encode_packet(packet_type, body)


def encode_suback(version: int, packet_id: int, reason_codes: list[int]) -> bytes:
    """Return a SUBACK. The reason code of an accepted subscription is its granted QoS."""
    if version < MQTT_5:
        reason_codes = [min(code, ReasonCode.UNSPECIFIED_ERROR) for code in reason_codes]
    body = packet_id.to_bytes(2) + _encode_properties(version) + bytes(reason_codes)
    return encode_packet(packets.SUBACK, body)


def encode_unsuback(version: int, packet_id: int, reason_codes: list[ReasonCode]) -> bytes:
    body = packet_id.to_bytes(2)
    if version == MQTT_5:
        body += _encode_properties(version) + bytes(reason_codes)
    return encode_packet(packets.UNSUBACK, body)
