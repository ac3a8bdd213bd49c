"""A standalone embedded broker, packet encoders, and an MQTT client that sends raw bytes.

paho encodes and decodes the properties, as an implementation independent of the broker's.
"""

import asyncio
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from rhostream.mqtt.embedded.launcher import EmbeddedBroker
from support.servers import encode_packet, encode_string

AGENT_FILTERS = {"agent": ["in/#", "both"], "other-agent": ["other/#", "both"]}
PINGREQ = encode_packet(0xC0)
PINGRESP = (0xD0, b"")  # as `read_packet` returns it


def build_properties(packet_type, **values):
    properties = Properties(packet_type)
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def encode_properties(version, packet_type, **values):
    return bytes(build_properties(packet_type, **values).pack()) if version == 5 else b""


def decode_properties(packet_type, data):
    """Return the properties by name, and the remaining bytes."""
    properties, size = Properties(packet_type).unpack(data)
    names = [name.replace(" ", "") for name in properties.names]
    values = {name: getattr(properties, name) for name in names if hasattr(properties, name)}
    return values, data[size:]


def encode_connect(
    version, client_id="", flags=2, payload_suffix=b"", keep_alive_seconds=0, **properties
):
    variable_header = (
        encode_string("MQTT") + bytes([version, flags]) + keep_alive_seconds.to_bytes(2)
    )
    variable_header += encode_properties(version, PacketTypes.CONNECT, **properties)
    return encode_packet(0x10, variable_header + encode_string(client_id) + payload_suffix)


def encode_will(version, topic, **properties):
    encoded_properties = encode_properties(version, PacketTypes.WILLMESSAGE, **properties)
    return encoded_properties + encode_string(topic) + encode_string("offline")


def encode_publish(version, topic, payload=b"x", packet_id=0, flags=None, **properties):
    """Return a PUBLISH. `flags` defaults to QoS 1 with a `packet_id`, and to QoS 0 without."""
    flags = 2 * bool(packet_id) if flags is None else flags
    variable_header = encode_string(topic) + (packet_id.to_bytes(2) if flags & 6 else b"")
    variable_header += encode_properties(version, PacketTypes.PUBLISH, **properties)
    return encode_packet(0x30 | flags, variable_header + payload)


def encode_subscribe(version, topic_filter, options=1, **properties):
    encoded_properties = encode_properties(version, PacketTypes.SUBSCRIBE, **properties)
    return encode_packet(
        0x82, b"\0\1" + encoded_properties + encode_string(topic_filter) + bytes([options])
    )


def encode_unsubscribe(version, *topic_filters):
    encoded_properties = encode_properties(version, PacketTypes.UNSUBSCRIBE)
    return encode_packet(
        0xA2, b"\0\1" + encoded_properties + b"".join(map(encode_string, topic_filters))
    )


class PublishPacket(NamedTuple):
    topic: str
    payload: bytes
    flags: int
    packet_id: int
    properties: dict


class RawClient:
    def __init__(self, port, version):
        self.version = version
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=20)
        self._stream = self.socket.makefile("rb")

    def close(self):
        self._stream.close()
        self.socket.close()

    def send_packets(self, *packets):
        self.socket.sendall(b"".join(packets))

    def read_packet(self):
        """Return the first byte and the body, or None if the broker has closed the connection."""
        if not (header := self._stream.read(1)):
            return None
        size = 0
        for shift in range(0, 28, 7):
            (byte,) = self._stream.read(1)
            size += byte % 128 << shift
            if byte < 128:
                break
        return header[0], self._stream.read(size)

    def read_pending_packets(self):
        """Send a PINGREQ, and return the packets that precede the PINGRESP."""
        self.send_packets(PINGREQ)
        received = []
        while (item := self.read_packet()) != PINGRESP:
            assert item, f"the connection was closed after {received}"
            received.append(item)
        return received

    def read_until_closed(self):
        return list(iter(self.read_packet, None))

    def decode_publish(self, header, body):
        assert header >> 4 == 3
        topic_end = 2 + int.from_bytes(body[:2])
        packet_id_end = topic_end + (2 if header & 6 else 0)
        properties = {}
        payload = body[packet_id_end:]
        if self.version == 5:
            properties, payload = decode_properties(PacketTypes.PUBLISH, payload)
        packet_id = int.from_bytes(body[topic_end:packet_id_end])
        return PublishPacket(
            topic=body[2:topic_end].decode(),
            payload=payload,
            flags=header & 15,
            packet_id=packet_id,
            properties=properties,
        )

    def read_message(self):
        return self.decode_publish(*self.read_packet())

    def read_messages(self):
        return [self.decode_publish(*item) for item in self.read_pending_packets()]

    def add_subscription(self, topic_filter, options=1, **properties):
        """Subscribe, and return the SUBACK's reason code."""
        self.send_packets(encode_subscribe(self.version, topic_filter, options, **properties))
        header, body = self.read_packet()
        assert header == 0x90
        return body[-1]

    def publish_message(self, *arguments, **options):
        """Publish, and return the packets that the broker has sent by the end of routing."""
        self.send_packets(encode_publish(self.version, *arguments, **options))
        return self.read_pending_packets()

    def send_pubacks(self, *messages):
        self.send_packets(
            *(encode_packet(0x40, message.packet_id.to_bytes(2)) for message in messages)
        )


class BrokerProcess:
    """A broker that stops when `stack` closes, and must not have written to standard error."""

    def __init__(self, stack, username=None, password=None):
        self._stack = stack
        self.launcher = EmbeddedBroker("127.0.0.1", 0, username, password)
        self.launcher.set_agent_filters(AGENT_FILTERS)
        # Without this check, a crashed handler would look like a deliberate disconnect.
        self._stderr = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        stack.callback(self._assert_stderr_is_empty)
        stack.callback(self.launcher.stop_process)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess, "Popen", partial(subprocess.Popen, stderr=self._stderr))
            self.port = asyncio.run(self.launcher.start_process()).port

    def _assert_stderr_is_empty(self):
        self._stderr.seek(0)
        assert self._stderr.read() == ""

    def open_client(self, version):
        client = RawClient(self.port, version)
        self._stack.callback(client.close)
        return client

    def connect_client(self, version, *arguments, **options):
        client = self.open_client(version)
        client.send_packets(encode_connect(version, *arguments, **options))
        header, client.connack = client.read_packet()
        assert (header, client.connack[1]) == (0x20, 0)
        return client


@pytest.fixture(name="broker")
def start_broker():
    with ExitStack() as stack:
        yield BrokerProcess(stack)
