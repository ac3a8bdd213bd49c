"""MQTT 5 properties: their identifiers, the packets that may carry them, and their validation."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from rhostream.mqtt.embedded.data_types import FieldReader
from rhostream.mqtt.embedded.packets import PacketError, ReasonCode
from rhostream.mqtt.embedded.topics import validate_topic_name


class Property(IntEnum):
    PAYLOAD_FORMAT_INDICATOR = 0x01
    MESSAGE_EXPIRY_INTERVAL = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_IDENTIFIER = 0x0B
    SESSION_EXPIRY_INTERVAL = 0x11
    ASSIGNED_CLIENT_IDENTIFIER = 0x12
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY_INTERVAL = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    SERVER_REFERENCE = 0x1C
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER_PROPERTY = 0x26
    MAXIMUM_PACKET_SIZE = 0x27
    SHARED_SUBSCRIPTION_AVAILABLE = 0x2A

    def encode_value(self, value: bytes) -> bytes:
        return self.to_bytes() + value


class Properties(NamedTuple):
    values: Mapping[int, object]
    forwarded_bytes: bytes  # the application message's properties, encoded, in their original order

    def get_integer(self, property_id: Property, default: int = 0) -> int:
        value = self.values.get(property_id)
        return value if isinstance(value, int) else default


NO_PROPERTIES = Properties({}, b"")

type PropertyReaders = Mapping[int, Callable[[FieldReader], object]]


def _read_flag(reader: FieldReader) -> int:
    if (value := reader.read_integer(1)) > 1:
        raise PacketError(f"a property must be 0 or 1, not {value}", ReasonCode.PROTOCOL_ERROR)
    return value


def _require_nonzero(value: int) -> int:
    if not value:
        raise PacketError("a property that must be positive is 0", ReasonCode.PROTOCOL_ERROR)
    return value


def _read_interval(reader: FieldReader) -> int:
    return reader.read_integer(4)


def _reject_topic_alias(reader: FieldReader) -> None:
    raise PacketError("Topic Alias Maximum is 0", ReasonCode.TOPIC_ALIAS_INVALID)


USER_PROPERTIES: PropertyReaders = {
    Property.USER_PROPERTY: lambda reader: (reader.read_string(), reader.read_string())
}
_FORWARDED_PROPERTIES: PropertyReaders = {
    **USER_PROPERTIES,
    Property.PAYLOAD_FORMAT_INDICATOR: _read_flag,
    Property.CONTENT_TYPE: FieldReader.read_string,
    Property.RESPONSE_TOPIC: lambda reader: validate_topic_name(reader.read_string()),
    Property.CORRELATION_DATA: FieldReader.read_binary,
}
PUBLISH_PROPERTIES: PropertyReaders = {
    **_FORWARDED_PROPERTIES,
    Property.MESSAGE_EXPIRY_INTERVAL: _read_interval,
    Property.TOPIC_ALIAS: _reject_topic_alias,
}
WILL_PROPERTIES: PropertyReaders = {
    **_FORWARDED_PROPERTIES,
    Property.MESSAGE_EXPIRY_INTERVAL: _read_interval,
    Property.WILL_DELAY_INTERVAL: _read_interval,
}
CONNECT_PROPERTIES: PropertyReaders = {
    **USER_PROPERTIES,
    Property.SESSION_EXPIRY_INTERVAL: _read_interval,
    Property.AUTHENTICATION_METHOD: FieldReader.read_string,
    Property.AUTHENTICATION_DATA: FieldReader.read_binary,
    Property.REQUEST_PROBLEM_INFORMATION: _read_flag,
    Property.REQUEST_RESPONSE_INFORMATION: _read_flag,
    Property.RECEIVE_MAXIMUM: lambda reader: _require_nonzero(reader.read_integer(2)),
    Property.TOPIC_ALIAS_MAXIMUM: lambda reader: reader.read_integer(2),
    Property.MAXIMUM_PACKET_SIZE: lambda reader: _require_nonzero(reader.read_integer(4)),
}
SUBSCRIBE_PROPERTIES: PropertyReaders = {
    **USER_PROPERTIES,
    Property.SUBSCRIPTION_IDENTIFIER: lambda reader: _require_nonzero(
        reader.read_variable_integer()
    ),
}
ACKNOWLEDGEMENT_PROPERTIES: PropertyReaders = {
    **USER_PROPERTIES,
    Property.REASON_STRING: FieldReader.read_string,
}
DISCONNECT_PROPERTIES: PropertyReaders = {
    **ACKNOWLEDGEMENT_PROPERTIES,
    Property.SESSION_EXPIRY_INTERVAL: _read_interval,
    Property.SERVER_REFERENCE: FieldReader.read_string,
}


def read_properties(packet_reader: FieldReader, allowed_properties: PropertyReaders) -> Properties:
    if not (property_length := packet_reader.read_variable_integer()):
        return NO_PROPERTIES
    reader = FieldReader(packet_reader.read_bytes(property_length))
    forwarded_bytes = bytearray()
    values: dict[int, object] = {}
    while reader:
        start = reader.offset
        property_id = reader.read_variable_integer()
        if property_id not in allowed_properties:
            raise PacketError(f"property {property_id:#04x} is not allowed in this packet")
        if property_id in values and property_id != Property.USER_PROPERTY:
            raise PacketError(f"property {property_id:#04x} is repeated", ReasonCode.PROTOCOL_ERROR)
        values[property_id] = allowed_properties[property_id](reader)
        if property_id in _FORWARDED_PROPERTIES:
            forwarded_bytes += reader.data[start : reader.offset]
    return Properties(values, bytes(forwarded_bytes))
