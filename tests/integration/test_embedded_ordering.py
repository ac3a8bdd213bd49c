"""The order in which the embedded broker applies packets and acknowledges messages."""

from itertools import batched

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rhostream.mqtt.embedded.framing import PacketSplitter
from support.mqtt_wire import (
    PINGREQ,
    PINGRESP,
    encode_connect,
    encode_publish,
    encode_subscribe,
    encode_unsubscribe,
    start_broker,  # noqa: F401
)
from support.servers import encode_packet

parametrize_versions = pytest.mark.parametrize("version", [4, 5])


def build_pubacks(*packet_ids):
    return [(0x40, packet_id.to_bytes(2)) for packet_id in packet_ids]


@parametrize_versions
def test_packets_of_one_read_take_effect_in_order(broker, version):
    client = broker.open_client(version)
    client.send_packets(
        encode_connect(version),
        encode_publish(version, "t", b"before"),
        encode_publish(version, "t", b"retained", flags=1),
        encode_subscribe(version, "t"),
        encode_publish(version, "t", b"during"),
        encode_unsubscribe(version, "t"),
        encode_publish(version, "t", b"after"),
    )
    received = client.read_pending_packets()
    assert [header for header, _ in received] == [0x20, 0x90, 0x31, 0x30, 0xB0]
    payloads = [client.decode_publish(*item).payload for item in received[2:4]]
    assert payloads == [b"retained", b"during"]


@parametrize_versions
@pytest.mark.parametrize(
    "last_packet", [encode_packet(0xE0), encode_packet(0x00), b"\x30\xff\xff\xff\xff\x7f"]
)
def test_only_packets_before_a_disconnect_or_an_error_take_effect(broker, version, last_packet):
    subscriber = broker.connect_client(version)
    publisher = broker.connect_client(version)
    subscriber.add_subscription("t")
    publisher.send_packets(
        encode_publish(version, "t", b"before", 1),
        last_packet,
        encode_publish(version, "t", b"after", 2),
    )
    assert [item for item in publisher.read_until_closed() if item[0] == 0x40] == build_pubacks(1)
    assert [message.payload for message in subscriber.read_messages()] == [b"before"]


def test_a_publish_before_connect_is_not_delivered(broker):
    subscriber = broker.connect_client(4)
    publisher = broker.open_client(4)
    subscriber.add_subscription("t")
    publisher.send_packets(encode_publish(4, "t"), encode_connect(4), encode_packet(0xE0))
    assert publisher.read_until_closed() == []
    assert subscriber.read_messages() == []


@parametrize_versions
def test_acknowledgements_follow_the_order_of_the_publishes(broker, version):
    agent = broker.connect_client(version, "agent")
    other_agent = broker.connect_client(version, "other-agent")
    publisher = broker.connect_client(version)
    assert publisher.publish_message("in/a", packet_id=9) == []
    assert publisher.publish_message("unsubscribed", packet_id=3) == []
    assert publisher.publish_message("other/a", packet_id=7, flags=4) == []
    assert publisher.publish_message("in/a", packet_id=1) == []
    assert publisher.publish_message("unsubscribed", packet_id=2) == []
    other_agent.send_pubacks(*other_agent.read_messages())
    assert other_agent.read_pending_packets() == publisher.read_pending_packets() == []
    first, second = agent.read_messages()
    agent.send_pubacks(first)
    assert agent.read_pending_packets() == []
    assert publisher.read_pending_packets() == [*build_pubacks(9, 3), (0x50, b"\0\7")]
    agent.send_pubacks(second)
    assert agent.read_pending_packets() == []
    assert publisher.read_pending_packets() == build_pubacks(1, 2)


def test_a_message_for_two_agents_is_acknowledged_after_both(broker):
    publisher = broker.connect_client(4)
    publisher.publish_message("both", packet_id=1)
    for client_id, expected in [("agent", []), ("other-agent", build_pubacks(1))]:
        agent = broker.connect_client(4, client_id)
        agent.send_pubacks(*agent.read_messages())
        assert agent.read_pending_packets() == []
        assert publisher.read_pending_packets() == expected


@parametrize_versions
def test_a_qos_2_packet_id_is_delivered_once_until_it_is_released(broker, version):
    subscriber = broker.connect_client(version)
    publisher = broker.connect_client(version)
    subscriber.add_subscription("t")
    for flags in (4, 4, 12):
        assert publisher.publish_message("t", b"first", 1, flags) == [(0x50, b"\0\1")]
    publisher.send_packets(encode_packet(0x62, b"\0\1"), encode_packet(0x62, b"\0\1"))
    not_found = b"\0\1\x92" if version == 5 else b"\0\1"
    assert publisher.publish_message("t", b"second", 1, 4) == [
        (0x70, b"\0\1"),
        (0x70, not_found),
        (0x50, b"\0\1"),
    ]
    assert [message.payload for message in subscriber.read_messages()] == [b"first", b"second"]


def test_more_publishes_than_packet_ids_behind_a_pending_one_are_all_acknowledged(broker):
    publisher = broker.connect_client(4)
    agent = broker.connect_client(4, "agent")
    agent.add_subscription("limit", 0)
    topics = ["in/a", *["t"] * 65_534, "limit", *["t"] * 100]
    packet_ids = [index % 65_535 + 1 for index in range(len(topics))]
    pairs = zip(topics, packet_ids, strict=True)
    publisher.send_packets(
        *(encode_publish(4, topic, b"", packet_id) for topic, packet_id in pairs)
    )
    pending_message = agent.read_message()
    assert agent.read_message().topic == "limit"
    publisher.send_packets(PINGREQ)
    agent.send_pubacks(pending_message)
    received = [publisher.read_packet() for _ in range(len(topics) + 1)]
    assert received == [*build_pubacks(*packet_ids), PINGRESP]


@given(st.lists(st.sampled_from([0, 1, 127, 128, 300]), max_size=6), st.integers(1, 400))
def test_packets_are_the_same_however_the_stream_is_segmented(body_sizes, segment_size):
    expected = [(0x30 + index, b"\x90" * size) for index, size in enumerate(body_sizes)]
    stream = b"".join(encode_packet(*item) for item in expected)
    splitter = PacketSplitter(303)
    segments = map(bytes, batched(stream, segment_size, strict=False))
    assert [item for data in segments for item in splitter.split_packets(data)] == expected
