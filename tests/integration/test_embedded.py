"""The embedded broker as a child process of the service."""

import json
import signal
import socket
import subprocess
import threading

import paho.mqtt.client as paho
import psutil
import pytest

from support.mqtt_wire import PINGREQ, encode_connect, encode_publish, encode_subscribe, encode_will
from support.servers import (
    TABULAR_SETTINGS,
    encode_packet,
    encode_string,
    find_executable,
    make_bulk_publisher,
    wait_until,
)

TOPIC = "rhostream/plain/transitions/pump"
TRANSITION = {"state": 0, "action": 0, "reward": 1, "next_state": 0}
CONNACK = b"\x20\2\0\0"
PINGRESP = b"\xd0\0"
DISCONNECT = encode_packet(0xE0)


def connect_socket(port, keep_alive_seconds=0, will_topic=None):
    """Return a socket that has completed an MQTT 3.1.1 handshake."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    will_options = {"flags": 6, "payload_suffix": encode_will(4, will_topic)} if will_topic else {}
    connection.sendall(encode_connect(4, keep_alive_seconds=keep_alive_seconds, **will_options))
    assert connection.recv(4) == CONNACK
    return connection


def get_broker_rss(service):
    return psutil.Process(service.process.pid).children()[0].memory_info().rss


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_acknowledged_messages_are_stored_exactly_once_across_restarts(start_service, stop_signal):
    """The client publishes continuously, and reconnects at once. Only SIGKILL requires `seq`."""
    service = start_service(TABULAR_SETTINGS.replace("44", "200000"))
    stop_event = threading.Event()
    in_flight_slots = threading.Semaphore(10)
    published_count = 0
    acknowledged_count = 0

    def count_puback(*_):
        nonlocal acknowledged_count
        acknowledged_count += 1
        in_flight_slots.release()

    def publish_transitions():
        nonlocal published_count
        while in_flight_slots.acquire(timeout=60) and not stop_event.is_set():
            sequence = {"run": "r", "seq": published_count} if stop_signal == signal.SIGKILL else {}
            client.publish(TOPIC, json.dumps(TRANSITION | sequence), qos=1)
            published_count += 1

    def wait_for_pubacks(count):
        target_count = acknowledged_count + count
        wait_until(lambda: acknowledged_count > target_count)

    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_publish = count_puback
    client.reconnect_delay_set(0.01, 0.01)
    client.connect("127.0.0.1", service.broker_port)
    client.loop_start()
    publisher = threading.Thread(target=publish_transitions, daemon=True)
    publisher.start()
    try:
        for _ in range(3):
            wait_for_pubacks(300)
            service.process.send_signal(stop_signal)
            service.process.wait(20)
            service.start()
        stop_event.set()
        publisher.join()
        wait_until(lambda: acknowledged_count == published_count)
    finally:
        client.loop_stop()
    status = service.get_report("plain")
    assert (status["transitions"], status["missing"]) == (published_count, 0)


def test_a_message_is_not_acknowledged_before_the_agent_has_stored_it(start_service):
    def encode_transition(packet_id, flags):
        return encode_publish(4, TOPIC, b"[0,0,1,0]", packet_id, flags)

    service = start_service()
    service.process.send_signal(signal.SIGSTOP)
    with connect_socket(service.broker_port) as client:
        client.sendall(encode_transition(1, flags=0x2))
        client.sendall(encode_transition(1, flags=0xA) + PINGREQ)  # an early retransmission
        assert client.recv(100) == PINGRESP
        service.process.send_signal(signal.SIGCONT)
        assert client.recv(100) == b"\x40\2\0\1"  # PUBACK
        for flags in (0x4, 0xC):  # QoS 2, without and with DUP
            client.sendall(encode_transition(2, flags))
            assert client.recv(100) == b"\x50\2\0\2"  # PUBREC
    assert service.get_report("plain")["transitions"] == 2


def test_an_agent_that_fails_to_load_does_not_block_a_gateway(start_service, connect_device):
    other_settings = TABULAR_SETTINGS.replace("plain", "other")
    other_topic = TOPIC.replace("plain", "other")
    service = start_service(TABULAR_SETTINGS + other_settings)
    connect_device(service.broker_port).publish_message(other_topic, [43, 0, 1, 0])
    service.stop()
    service.config_path.write_text(TABULAR_SETTINGS + other_settings.replace("44", "40"))
    service.start(wait=False)
    wait_until(
        lambda: (
            "set aside" in service.request_path("/readyz")[1]
            and service.get_metric("broker_connected")
        )
    )
    gateway = connect_device(service.broker_port, "rhostream/other/error/pump")
    for _ in range(50):
        gateway.publish_message(other_topic, [0, 0, 1, 0], wait=False)
        gateway.publish_message(TOPIC, [0, 0, 1, 0])
    service.wait_for_transitions("plain", 50)
    assert "it is set aside" in gateway.receive_json()["message"]


def test_a_keep_alive_timeout_disconnects_the_client_and_publishes_its_will(
    start_service, connect_device
):
    service = start_service()
    port = service.broker_port
    subscriber = connect_device(port, "wills/#")
    with (
        connect_socket(port, will_topic="wills/no-timeout") as client_without_timeout,
        connect_socket(port, keep_alive_seconds=1, will_topic="wills/idle") as idle_client,
    ):
        assert idle_client.recv(1) == b""
        assert subscriber.receive_message().topic == "wills/idle"
        client_without_timeout.sendall(PINGREQ + DISCONNECT)
        assert client_without_timeout.recv(100) == PINGRESP
    subscriber.publish_message("wills/sentinel", b"")
    assert subscriber.receive_message().topic == "wills/sentinel"


def test_qos_is_never_upgraded_and_retained_messages_match_the_topic_filter(
    start_service, connect_device
):
    service = start_service()
    publisher = connect_device(service.broker_port)
    for topic, payload in [
        ("a/1", b"old"),
        ("a/1", b"new"),
        ("a/2", b"x"),
        ("a/2", b""),
        ("b", b"x"),
    ]:
        publisher.publish_message(topic, payload, retain=True)
    subscriber = connect_device(service.broker_port, "a/+")
    for qos in (0, 1, 2):
        publisher.publish_message("a/3", b"live", qos)
    messages = [subscriber.receive_message() for _ in range(4)]
    assert [(message.payload, message.qos, message.retain) for message in messages] == [
        (b"new", 1, True),
        *((b"live", qos, False) for qos in (0, 1, 1)),
    ]


def test_a_stalled_subscriber_is_disconnected_and_memory_stays_bounded(
    start_service, connect_device
):
    service = start_service()
    initial_rss = get_broker_rss(service)
    publisher = connect_device(service.broker_port)
    with connect_socket(service.broker_port) as subscriber:
        subscriber.sendall(encode_subscribe(4, "bulk"))
        assert subscriber.recv(5) == b"\x90\3\0\1\1"  # SUBACK
        for _ in range(2000):
            publisher.publish_message("bulk", bytes(100_000))
        assert get_broker_rss(service) < initial_rss + 40e6
        received_bytes = 0
        while data := subscriber.recv(2**20):
            received_bytes += len(data)
        assert received_bytes < 20e6  # only what the kernel had buffered


def test_a_stalled_agent_applies_backpressure_to_its_publisher(start_service):
    service = start_service()
    initial_rss = get_broker_rss(service)
    payload = json.dumps(TRANSITION | {"meta": "x" * 100_000}).encode()
    publish_all = make_bulk_publisher(service.broker_port, [(TOPIC, payload)] * 1500, qos=0)
    service.process.send_signal(signal.SIGSTOP)
    publisher = threading.Thread(target=publish_all)
    publisher.start()
    wait_until(lambda: get_broker_rss(service) > initial_rss + 15e6)
    publisher.join(timeout=1)
    assert publisher.is_alive()
    assert get_broker_rss(service) < initial_rss + 55e6
    service.process.send_signal(signal.SIGCONT)
    publisher.join()
    service.wait_for_transitions("plain", 1500)


def test_an_agent_that_a_reload_adds_gets_a_persistent_session(start_service, connect_device):
    service = start_service()
    service.config_path.write_text(TABULAR_SETTINGS.replace("plain", "new"))
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in service.log)
    publisher = connect_device(service.broker_port, "rhostream/+/error/#")
    publisher.publish_message("rhostream/new/transitions/a", [0, 0, 1, 0])
    assert service.get_report("new")["transitions"] == 1


@pytest.mark.parametrize(
    "invalid_data",
    [
        pytest.param(b"GET / HTTP/1.1\r\n\r\n" * 20, id="HTTP request"),
        pytest.param(encode_publish(4, TOPIC, b"[0,0,1,0]"), id="PUBLISH before CONNECT"),
        pytest.param(encode_packet(0x10, encode_string("MQTT") + b"\4"), id="truncated CONNECT"),
        pytest.param(b"\x10\xff\xff\xff\xff\x7f", id="five-byte Remaining Length"),
    ],
)
def test_a_client_without_a_valid_connect_is_disconnected(start_service, invalid_data):
    service = start_service()
    with socket.create_connection(("127.0.0.1", service.broker_port), timeout=20) as client:
        client.sendall(invalid_data)
        assert client.recv(100) == b""
    command = [find_executable("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(service.broker_port)]
    subprocess.run(
        [*command, "-V", "mqttv31", "-q", "2", "-t", TOPIC, "-m", "[0,0,5,0]"], check=True
    )
    assert service.wait_for_transitions("plain", 1)["cumulative_reward"] == 5
    assert "Traceback" not in service.log


def test_a_sensor_that_publishes_at_qos_1_is_acknowledged(start_service, connect_device):
    """The agent subscribes to inputs at QoS 0. Without PUBACKs, paho stops after 20 messages."""
    binding = 'every = "0.1s"\ncost = "room"\nstate.room = "reading"\ninputs.room.topic = "room"'
    service = start_service(f"[agents.a]\nactions = 2\nbaseline = '0'\n{binding}")
    sensor = connect_device(service.broker_port)
    for reading in range(30):
        sensor.publish_message("room", reading, qos=1)
    wait_until(lambda: service.get_report("a")["inputs"][0]["value"] == 29)
