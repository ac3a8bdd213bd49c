"""Packets that the embedded broker must reject."""

from contextlib import ExitStack

import pytest
from paho.mqtt.packettypes import PacketTypes

from support.mqtt_wire import (
    PINGREQ,
    BrokerProcess,
    decode_properties,
    encode_connect,
    encode_publish,
    encode_subscribe,
    encode_unsubscribe,
    encode_will,
)
from support.servers import encode_packet, encode_string

MALFORMED_PACKET = 0x81
PROTOCOL_ERROR = 0x82
TOPIC_NAME_INVALID = 0x90


@pytest.fixture(scope="module")
def broker():
    with ExitStack() as stack:
        yield BrokerProcess(stack)


def encode_raw_properties(data):
    return encode_packet(0x30, encode_string("t") + bytes([len(data)]) + data)


def list_invalid_packets(version):
    """Return test parameters: `version`, an invalid packet, and the MQTT 5 reason code for it."""
    no_properties = b"\0" * (version == 5)
    cases = [
        ("NUL in topic", encode_publish(version, "a\0b"), MALFORMED_PACKET),
        ("NUL in filter", encode_subscribe(version, "a\0b"), MALFORMED_PACKET),
        ("NUL in unsubscribe", encode_unsubscribe(version, "a\0b"), MALFORMED_PACKET),
        ("invalid UTF-8", encode_packet(0x30, b"\0\1\xff" + no_properties), MALFORMED_PACKET),
        ("surrogate", encode_packet(0x30, b"\0\3\xed\xa0\x80" + no_properties), MALFORMED_PACKET),
        ("truncated topic", encode_packet(0x30, b"\0\5t"), MALFORMED_PACKET),
        ("empty topic", encode_publish(version, ""), TOPIC_NAME_INVALID),
        ("wildcard in topic", encode_publish(version, "a/+"), TOPIC_NAME_INVALID),
        ("QoS 3", encode_publish(version, "t", packet_id=1, flags=6), MALFORMED_PACKET),
        ("DUP at QoS 0", encode_publish(version, "t", flags=8), MALFORMED_PACKET),
        ("packet id 0", encode_publish(version, "t", flags=2), PROTOCOL_ERROR),
        ("subscription QoS 3", encode_subscribe(version, "t", 3), MALFORMED_PACKET),
        (
            "reserved option",
            encode_subscribe(version, "t", 64 if version == 5 else 4),
            MALFORMED_PACKET,
        ),
        ("SUBSCRIBE flags", b"\x80" + encode_subscribe(version, "t")[1:], MALFORMED_PACKET),
        ("empty SUBSCRIBE", encode_packet(0x82, b"\0\1" + no_properties), PROTOCOL_ERROR),
        ("empty UNSUBSCRIBE", encode_unsubscribe(version), PROTOCOL_ERROR),
        ("PUBREL flags", encode_packet(0x60, b"\0\1"), MALFORMED_PACKET),
        ("long PUBACK", encode_packet(0x40, b"\0\1\0\0\0"), MALFORMED_PACKET),
        ("PINGREQ flags", encode_packet(0xC1), MALFORMED_PACKET),
        ("PINGREQ body", encode_packet(0xC0, b"x"), MALFORMED_PACKET),
        ("second CONNECT", encode_connect(version), PROTOCOL_ERROR),
        ("AUTH", encode_packet(0xF0), PROTOCOL_ERROR),
        ("too large", b"\x30\x80\x80\x80\x08", 0x95),
    ]
    if version == 5:
        cases += [
            ("topic alias", encode_publish(5, "t", TopicAlias=1), 0x94),
            ("subscription id", encode_publish(5, "t", SubscriptionIdentifier=1), MALFORMED_PACKET),
            ("response topic", encode_publish(5, "t", ResponseTopic="#"), TOPIC_NAME_INVALID),
            (
                "NUL in content type",
                encode_raw_properties(b"\3" + encode_string("\0")),
                MALFORMED_PACKET,
            ),
            (
                "NUL in user property",
                encode_raw_properties(b"\x26" + encode_string("\0") * 2),
                MALFORMED_PACKET,
            ),
            ("repeated property", encode_raw_properties(b"\1\0\1\0"), PROTOCOL_ERROR),
            ("payload format 2", encode_raw_properties(b"\1\2"), PROTOCOL_ERROR),
            ("unknown property", encode_raw_properties(b"\x7f"), MALFORMED_PACKET),
            ("truncated property", encode_raw_properties(b"\2\0"), MALFORMED_PACKET),
            ("no property length", encode_packet(0x30, encode_string("t")), MALFORMED_PACKET),
            ("Retain Handling 3", encode_subscribe(5, "t", 0x30), PROTOCOL_ERROR),
            ("subscription id 0", encode_packet(0x82, b"\0\1\2\x0b\0\0\1t\0"), PROTOCOL_ERROR),
            ("late session expiry", encode_packet(0xE0, b"\0\5\x11\0\0\0\1"), PROTOCOL_ERROR),
        ]
    return [pytest.param(version, *case, id=f"{version}-{name}") for name, *case in cases]


def list_invalid_connects(version):
    """Return test parameters for invalid CONNECTs. A reason code of None means no CONNACK."""

    def encode_with_will(flags, topic):
        return encode_connect(version, flags=flags, payload_suffix=encode_will(version, topic))

    cases = [
        ("will QoS 3", encode_with_will(0x1E, "t"), MALFORMED_PACKET),
        ("NUL in will topic", encode_with_will(6, "a\0b"), MALFORMED_PACKET),
        ("wildcard in will topic", encode_with_will(6, "#"), TOPIC_NAME_INVALID),
        ("NUL in client id", encode_connect(version, "a\0b"), MALFORMED_PACKET),
        (
            "NUL in user name",
            encode_connect(version, flags=0x82, payload_suffix=encode_string("\0")),
            MALFORMED_PACKET,
        ),
        ("will QoS without will", encode_connect(version, flags=0x0A), MALFORMED_PACKET),
        ("will retain without will", encode_connect(version, flags=0x22), MALFORMED_PACKET),
        ("reserved flag", encode_connect(version, flags=3), MALFORMED_PACKET),
        ("trailing bytes", encode_connect(version, payload_suffix=b"x"), MALFORMED_PACKET),
    ]
    if version == 5:
        variable_header = b"\0\4MQTT\5\2\0\0"
        cases += [
            ("authentication method", encode_connect(5, AuthenticationMethod="m"), 0x8C),
            ("authentication data", encode_connect(5, AuthenticationData=b"d"), PROTOCOL_ERROR),
            (
                "Receive Maximum 0",
                encode_packet(0x10, variable_header + b"\3\x21\0\0\0\0"),
                PROTOCOL_ERROR,
            ),
            (
                "packet size 0",
                encode_packet(0x10, variable_header + b"\5\x27" + bytes(6)),
                PROTOCOL_ERROR,
            ),
            ("CONNACK too large", encode_connect(5, MaximumPacketSize=8), 0x95),
        ]
    else:
        cases = [(name, data, None) for name, data, _ in cases] + [
            (
                "password only",
                encode_connect(4, flags=0x42, payload_suffix=encode_string("p")),
                None,
            ),
            ("header flags", b"\x11" + encode_connect(4)[1:], None),
            ("empty id without Clean Session", encode_connect(4, flags=0), 2),
            ("protocol level 6", encode_connect(6), 1),
        ]
    return [pytest.param(version, *case, id=f"{version}-{name}") for name, *case in cases]


@pytest.mark.parametrize(
    ("version", "data", "reason_code"), [*list_invalid_packets(4), *list_invalid_packets(5)]
)
def test_an_invalid_packet_ends_the_connection(broker, version, data, reason_code):
    client = broker.connect_client(version)
    client.send_packets(data, PINGREQ)
    if version == 5:
        header, body = client.read_packet()
        assert (header, body[0]) == (0xE0, reason_code)
        assert decode_properties(PacketTypes.DISCONNECT, body[1:])[0]["ReasonString"]
    assert client.read_packet() is None


@pytest.mark.parametrize(
    ("version", "data", "reason_code"), [*list_invalid_connects(4), *list_invalid_connects(5)]
)
def test_an_invalid_connect_is_rejected(broker, version, data, reason_code):
    client = broker.open_client(version)
    client.send_packets(data)
    if reason_code:
        header, body = client.read_packet()
        assert (header, body[:2]) == (0x20, bytes([0, reason_code]))
    assert client.read_packet() is None


@pytest.mark.parametrize(("version", "reason_code"), [(4, 0x80), (5, 0x8F)])
def test_a_misplaced_wildcard_fails_only_its_subscription(broker, version, reason_code):
    client = broker.connect_client(version)
    assert [client.add_subscription(topic_filter) for topic_filter in ("a/#/b", "a+", "")] == [
        reason_code
    ] * 3
    assert client.add_subscription("+/é/#", 2) == 1


@pytest.mark.parametrize(("version", "reason_code"), [(4, 5), (5, 0x86)])
def test_a_password_is_checked_and_may_contain_any_byte(version, reason_code):
    with ExitStack() as stack:
        broker = BrokerProcess(stack, "user", "a\0b")
        broker.connect_client(
            version, flags=0xC2, payload_suffix=encode_string("user") + encode_string("a\0b")
        )
        client = broker.open_client(version)
        client.send_packets(
            encode_connect(
                version, flags=0xC2, payload_suffix=encode_string("user") + encode_string("a")
            )
        )
        ((header, body),) = client.read_until_closed()
        assert (header, body[1]) == (0x20, reason_code)
