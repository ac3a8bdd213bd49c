"""MQTT 5 on the embedded broker."""

import asyncio
import queue
import signal
import subprocess
from contextlib import closing

import paho.mqtt.client as paho
import pytest
from paho.mqtt.packettypes import PacketTypes

from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import ReconnectingClient
from support.mqtt_wire import (
    RawClient,
    build_properties,
    decode_properties,
    encode_connect,
    encode_publish,
    encode_unsubscribe,
    encode_will,
    start_broker,  # noqa: F401
)
from support.servers import encode_packet, find_executable, wait_until

NO_LOCAL = 0x04
RETAIN_AS_PUBLISHED = 0x08
SEND_RETAINED_IF_NEW = 0x10
DO_NOT_SEND_RETAINED = 0x20
MESSAGE_PROPERTIES = {
    "PayloadFormatIndicator": 1,
    "ContentType": "text/plain",
    "ResponseTopic": "replies",
    "CorrelationData": b"\0\xff",
    "UserProperty": [("b", "1"), ("a", "2"), ("b", "3" * 200)],
}


def get_connack_properties(client):
    return decode_properties(PacketTypes.CONNACK, client.connack[2:])[0]


def read_payloads(client):
    return [message.payload for message in client.read_messages()]


def read_disconnect_code(client):
    ((header, body),) = client.read_until_closed()
    assert header == 0xE0
    return body[0]


@pytest.fixture
def connect_paho(request):
    def connect_client(port, version):
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=version)
        client.messages = queue.Queue()
        client.subacks = queue.Queue()
        client.on_message = lambda _, __, message: client.messages.put(message)
        client.on_subscribe = lambda _, __, ___, codes, ____: client.subacks.put(codes)
        client.connect("127.0.0.1", port)
        client.loop_start()
        request.addfinalizer(client.loop_stop)
        request.addfinalizer(client.disconnect)
        return client

    return connect_client


def test_connack_declares_limits_and_assigns_a_client_id(broker):
    first, second = (
        get_connack_properties(broker.connect_client(5, flags=0, SessionExpiryInterval=60))
        for _ in range(2)
    )
    assert first.pop("AssignedClientIdentifier") != second.pop("AssignedClientIdentifier")
    assert first == {
        "MaximumPacketSize": 16 * 2**20,
        "SessionExpiryInterval": 0,
        "TopicAliasMaximum": 0,
        "SharedSubscriptionAvailable": 0,
    }
    client_with_id = broker.connect_client(5, "explicit-id")
    assert "AssignedClientIdentifier" not in get_connack_properties(client_with_id)
    assert client_with_id.add_subscription("$share/group/t") == 0x9E


def test_a_takeover_ends_a_transient_session_as_connack_declared(broker):
    first = broker.connect_client(5, flags=0, SessionExpiryInterval=60)
    first.add_subscription("t")
    client_id = get_connack_properties(first)["AssignedClientIdentifier"]
    second = broker.connect_client(5, client_id, flags=0, SessionExpiryInterval=60)
    assert read_disconnect_code(first) == 0x8E
    assert (second.connack[0], second.publish_message("t")) == (0, [])


def test_a_keepalive_timeout_and_a_shutdown_have_reason_codes(broker):
    idle = broker.connect_client(5, keep_alive_seconds=1)
    active = broker.connect_client(5)
    assert read_disconnect_code(idle) == 0x8D
    broker.launcher.stop_process()
    assert read_disconnect_code(active) == 0x8B


@pytest.mark.parametrize("publisher_version", [4, 5])
@pytest.mark.parametrize("qos", [0, 1, 2])
def test_paho_clients_of_both_versions_exchange_messages(
    broker, connect_paho, publisher_version, qos
):
    subscribers = [connect_paho(broker.port, version) for version in (4, 5)]
    for subscriber in subscribers:
        subscriber.subscribe("t", 2)
        assert subscriber.subacks.get(timeout=20) == [1]
    values = MESSAGE_PROPERTIES if publisher_version == 5 else {}
    properties = build_properties(PacketTypes.PUBLISH, **values)
    publisher = connect_paho(broker.port, publisher_version)
    result = publisher.publish("t", b"text", qos, properties=properties if values else None)
    wait_until(result.is_published)
    messages = [subscriber.messages.get(timeout=20) for subscriber in subscribers]
    assert [(message.payload, message.qos) for message in messages] == [(b"text", min(qos, 1))] * 2
    assert messages[1].properties.json() == properties.json()


def test_mosquitto_clients_exchange_a_retained_message_with_properties(broker):
    common_options = ["-h", "127.0.0.1", "-p", str(broker.port), "-V", "5", "-t", "t", "-q", "2"]
    publish_options = ["-r", "-m", "text", "-D", "publish", "user-property", "key", "value"]
    subprocess.run(
        [find_executable("mosquitto_pub"), *common_options, *publish_options],
        check=True,
        timeout=20,
    )
    subscribe_options = [
        "-C",
        "1",
        "-F",
        "%p %r %P %S",
        "-D",
        "subscribe",
        "subscription-identifier",
        "7",
    ]
    command = [find_executable("mosquitto_sub"), *common_options, *subscribe_options]
    assert subprocess.check_output(command, text=True, timeout=20) == "text 1 key:value 7\n"


def test_a_message_carries_the_identifier_of_each_matching_subscription(broker):
    """Home Assistant dispatches a message only to the wildcard subscriptions that it names."""
    client = broker.connect_client(5)
    publisher = broker.connect_client(4)
    publisher.publish_message("a/b", flags=1)
    subscriptions = [("a/b", 0, 1), ("a/+", 0, 9), ("a/+", 1, 2), ("#", 0, 2**28 - 1)]
    for topic_filter, qos, identifier in subscriptions:
        client.add_subscription(topic_filter, qos, SubscriptionIdentifier=identifier)
        assert client.read_message().properties == {"SubscriptionIdentifier": [identifier]}
    client.add_subscription("unrelated", SubscriptionIdentifier=3)
    publisher.publish_message("a/b", packet_id=1)
    (message,) = client.read_messages()
    assert sorted(message.properties["SubscriptionIdentifier"]) == [1, 2, 2**28 - 1]
    assert message.flags == 2


def test_no_local_withholds_only_messages_from_the_same_client(broker):
    client = broker.connect_client(5)
    client.add_subscription("t", NO_LOCAL)
    assert client.publish_message("t", b"local") == []
    broker.connect_client(5).publish_message("t", b"remote")
    assert read_payloads(client) == [b"remote"]
    client.add_subscription("+", 0)
    assert client.publish_message("t", b"local") == [(0x30, b"\0\1t\0local")]


@pytest.mark.parametrize(
    ("options", "expected_flags"), [(0, [0, 0]), (RETAIN_AS_PUBLISHED, [1, 0])]
)
def test_retain_as_published_keeps_the_flag(broker, options, expected_flags):
    client = broker.connect_client(5)
    publisher = broker.connect_client(4)
    client.add_subscription("t", options)
    publisher.publish_message("t", flags=1)
    publisher.publish_message("t")
    assert [message.flags for message in client.read_messages()] == expected_flags


@pytest.mark.parametrize(
    ("options", "expected_counts"),
    [(0, [1, 1]), (SEND_RETAINED_IF_NEW, [1, 0]), (DO_NOT_SEND_RETAINED, [0, 0])],
)
def test_retain_handling_selects_when_retained_messages_are_sent(broker, options, expected_counts):
    client = broker.connect_client(5)
    client.publish_message("t", flags=1)
    for expected_count in expected_counts:
        client.add_subscription("t", options)
        assert len(client.read_messages()) == expected_count


def test_unsuback_has_a_reason_code_for_each_filter(broker):
    client = broker.connect_client(5)
    client.add_subscription("t")
    client.send_packets(encode_unsubscribe(5, "t", "unknown"))
    assert client.publish_message("t") == [(0xB0, b"\0\1\0\0\x11")]


@pytest.mark.parametrize(
    ("body", "has_will"),
    [(b"", False), (b"\0", False), (b"\0\5\x11\0\0\0\1", False), (b"\4", True), (b"\x80\0", True)],
)
def test_only_a_normal_disconnect_discards_the_will(broker, body, has_will):
    subscriber = broker.connect_client(5)
    subscriber.add_subscription("will")
    will = encode_will(
        5, "will", WillDelayInterval=60, MessageExpiryInterval=600, **MESSAGE_PROPERTIES
    )
    client = broker.connect_client(5, flags=0x16, payload_suffix=will, SessionExpiryInterval=60)
    client.send_packets(encode_packet(0xE0, body))
    assert client.read_until_closed() == []
    expected = (b"offline", 2, MESSAGE_PROPERTIES | {"MessageExpiryInterval": 600})
    messages = subscriber.read_messages()
    actual = [(message.payload, message.flags, message.properties) for message in messages]
    assert actual == [expected] * has_will


@pytest.mark.parametrize("client_id", ["subscriber", "agent"])
def test_receive_maximum_and_maximum_packet_size_limit_deliveries(broker, client_id):
    maximum_packet_size = len(encode_publish(5, "in/a", bytes(50), 1))
    client = broker.connect_client(
        5, client_id, ReceiveMaximum=2, MaximumPacketSize=maximum_packet_size
    )
    client.add_subscription("in/#")
    publisher = broker.connect_client(4)
    for packet_id, size in enumerate([51, 1, 50, 51, 2, 3], 1):
        publisher.publish_message("in/a", bytes(size), packet_id)
    first, second = client.read_messages()
    assert (first.payload, second.payload) == (bytes(1), bytes(50))
    for message, next_size in [(first, 2), (second, 3)]:
        client.send_pubacks(message)
        assert read_payloads(client) == [bytes(next_size)]


def test_a_client_that_never_acknowledges_is_disconnected_at_the_queue_limit(broker):
    client = broker.connect_client(5, ReceiveMaximum=1)
    publisher = broker.connect_client(5)
    client.add_subscription("t")
    publisher.publish_message("t", b"first", 1)
    assert client.read_message().payload == b"first"
    for _ in range(25):
        publisher.publish_message("t", bytes(2**20), 1)
    assert client.read_packet() is None


def test_messages_expire_while_retained_or_queued(broker):
    client = broker.connect_client(5)
    publisher = broker.connect_client(5)
    publisher.publish_message("in/short-expiry", packet_id=1, flags=3, MessageExpiryInterval=1)
    publisher.publish_message("in/long-expiry", packet_id=2, flags=3, MessageExpiryInterval=600)

    def read_aged_messages():
        client.add_subscription("in/#", 0)
        messages = client.read_messages()
        return messages[-1].properties["MessageExpiryInterval"] < 600 and messages

    assert [message.topic for message in wait_until(read_aged_messages)] == ["in/long-expiry"]
    agent = broker.connect_client(5, "agent")
    (message,) = agent.read_messages()
    assert message.topic == "in/long-expiry"
    assert publisher.read_pending_packets() == [(0x40, b"\0\1\x80")]  # the expired message failed


def test_unacknowledged_messages_are_retransmitted_when_an_agent_reconnects(broker):
    publisher = broker.connect_client(5)
    first = broker.connect_client(5, "agent", flags=0)
    for packet_id in (1, 2, 3):
        assert (
            publisher.publish_message("in/a", bytes([packet_id]), packet_id, ContentType="c") == []
        )
    originals = first.read_messages()
    first.close()
    assert publisher.publish_message("in/a", b"new", 4) == []
    agent = broker.connect_client(5, "agent", flags=0, ReceiveMaximum=2)
    assert (first.connack[0], agent.connack[0]) == (0, 1)  # Session Present
    assert get_connack_properties(agent)["SessionExpiryInterval"] == 2**32 - 1
    assert agent.read_messages() == [message._replace(flags=10) for message in originals[:2]]
    assert publisher.read_pending_packets() == []
    agent.send_pubacks(*originals[:2])
    third, fourth = agent.read_messages()
    assert (third, fourth.payload) == (originals[2]._replace(flags=10), b"new")
    assert publisher.read_pending_packets() == [(0x40, b"\0\1"), (0x40, b"\0\2")]


def test_the_service_stores_an_mqtt_5_message_before_it_is_acknowledged(start_service):
    service = start_service()
    with closing(RawClient(service.broker_port, 5)) as client:
        client.send_packets(encode_connect(5))
        assert client.read_packet()[0] == 0x20
        service.process.send_signal(signal.SIGSTOP)
        topic = "rhostream/plain/transitions/pump"
        assert client.publish_message(topic, b"[0,0,5,0]", 1, **MESSAGE_PROPERTIES) == []
        service.process.send_signal(signal.SIGCONT)
        assert client.read_packet() == (0x40, b"\0\1")
    assert service.wait_for_transitions("plain", 1)["cumulative_reward"] == 5


async def test_a_client_with_a_persistent_session_uses_mqtt_5_and_recovers_from_a_takeover(broker):
    received = asyncio.Queue()
    broker_config = BrokerConfig("127.0.0.1", broker.port)
    client = ReconnectingClient(
        broker_config,
        "agent",
        [("in/#", 1)],
        received.put_nowait,
        lambda: None,
        persistent_session=True,
    )
    publisher = broker.connect_client(4)
    task = asyncio.create_task(client.run())
    try:
        async with asyncio.timeout(30):
            publisher.publish_message("in/a", packet_id=1)
            (original,) = await received.get()
            assert client.connection.maximum_packet_size == 16 * 2**20  # only MQTT 5 declares it
            broker.connect_client(5, "agent")
            (retransmitted,) = await received.get()
        assert (retransmitted.packet_id, retransmitted.is_resent) == (original.packet_id, True)
        assert publisher.read_pending_packets() == []
        client.connection.queue_pubacks([retransmitted.packet_id])
        client.connection.flush()
        assert publisher.read_packet() == (0x40, b"\0\1")
    finally:
        task.cancel()
        await asyncio.wait([task])
