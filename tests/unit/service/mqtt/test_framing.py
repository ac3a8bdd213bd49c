"""The client's incremental packet parser."""

from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rhostream.mqtt.framing import Framer
from rhostream.protocol.payloads import Message
from support.servers import encode_packet, encode_string

MAX_PAYLOAD_BYTES = 200
PAYLOAD_SIZES = [0, 1, 120, 125, MAX_PAYLOAD_BYTES, MAX_PAYLOAD_BYTES + 1, 900]
PINGRESP = b"\xd0\x00"
# MQTT 3.1.1 has no properties. In MQTT 5, they begin with the Property Length.
ENCODED_PROPERTIES = [b"", b"\0", b"\2\1\1", b"\x82\1" + b"\1" * 130]


class PublishPacket(NamedTuple):
    topic: str
    payload: bytes
    packet_id: int
    retain: bool

    @property
    def header(self):
        return 0x30 | 2 * bool(self.packet_id) | self.retain

    def encode_packet(self, properties):
        packet_id = self.packet_id.to_bytes(2) if self.packet_id else b""
        return encode_packet(
            self.header, encode_string(self.topic) + packet_id + properties + self.payload
        )

    def build_expected_message(self):
        size = len(self.payload)
        payload = self.payload if size <= MAX_PAYLOAD_BYTES else b""
        return Message(self.topic, payload, size, self.packet_id, self.retain, self.header)


publish_packets = st.builds(
    PublishPacket,
    topic=st.text("aé/", min_size=1, max_size=5),
    payload=st.sampled_from(PAYLOAD_SIZES).map(lambda size: b"\x90" * size),
    packet_id=st.sampled_from([0, 1, 65_535]),
    retain=st.booleans(),
)


@given(
    packets=st.lists(publish_packets | st.none(), max_size=8),  # None stands for a PINGRESP
    segment_size=st.integers(1, 700),
    properties=st.sampled_from(ENCODED_PROPERTIES),
)
def test_any_segmentation_yields_the_same_packets_and_skips_oversized_payloads(
    packets, segment_size, properties
):
    stream = b"".join(item.encode_packet(properties) if item else PINGRESP for item in packets)
    framer = Framer(MAX_PAYLOAD_BYTES, has_properties=bool(properties))
    messages = []
    other_packets = []
    for offset in range(0, len(stream), segment_size):
        new_messages, new_packets = framer.feed_data(stream[offset : offset + segment_size])
        messages += new_messages
        other_packets += new_packets
    assert messages == [item.build_expected_message() for item in packets if item]
    assert other_packets == [PINGRESP] * packets.count(None)


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b"\x30\xff\xff\xff\xff\x7f", "longer than 4 bytes"),
        (b"\x20\x81\x80\x40", "packet type 2 has a Remaining Length of 1048577"),
        (encode_packet(0x30, b"\0\5t"), "exceeds the Remaining Length 3"),
    ],
)
def test_a_malformed_packet_raises_value_error(data, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        Framer(MAX_PAYLOAD_BYTES).feed_data(data)
