"""Servers, load generators and resource measurements for the benchmarks."""

import multiprocessing
import re
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import paho.mqtt.client as paho
import psutil

import rhostream
from support.servers import (
    REPOSITORY_ROOT,
    Mosquitto,
    ServerProcess,
    ServiceProcess,
    find_free_port,
    http_get,
    make_compose_mosquitto,
)

TIMEOUT_SECONDS = 120


class ReferenceService(ServerProcess):
    """A service from `speed/plain_services.py`. `kind` is "learner" or "echo"."""

    def __init__(self, directory, kind, broker_port):
        self.port = find_free_port()
        script = REPOSITORY_ROOT / "benchmarks/speed/plain_services.py"
        super().__init__(directory, [sys.executable, script, kind, broker_port, self.port])


@contextmanager
def start_broker() -> Iterator[Mosquitto]:
    with tempfile.TemporaryDirectory() as directory:
        broker = make_compose_mosquitto(Path(directory)).start()
        try:
            yield broker
        finally:
            broker.kill()


@contextmanager
def start_service(settings) -> Iterator[tuple[Mosquitto, ServiceProcess]]:
    """Start a new Mosquitto and a service, and yield both.

    `settings` is rhostream's TOML, or the kind of a `ReferenceService`.
    """
    with start_broker() as broker:
        if settings in ("learner", "echo"):
            service = ReferenceService(broker.directory, settings, broker.port)
        else:
            service = ServiceProcess(broker.directory, settings, broker.url)
        try:
            yield broker, service.start()
        finally:
            service.kill()


class Performance(NamedTuple):
    transitions_per_second: float
    cpu_microseconds: float  # of the service, per transition
    peak_memory_mb: float


def get_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def get_peak_memory_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def measure_performance(service, transition_count, send_transitions):
    """Measure from the call of `send_transitions` until `service` has counted every transition."""
    process = psutil.Process(service.process.pid)

    def get_transition_count():
        text = http_get(service.port, "/metrics")[1]
        return sum(map(float, re.findall(r"^rhostream_transitions_total\S* (.*)", text, re.M)))

    initial_count = get_transition_count()
    initial_cpu_seconds = get_cpu_seconds(process)
    start_time = time.perf_counter()
    send_transitions()
    while (received_count := get_transition_count() - initial_count) < transition_count:
        elapsed_seconds = time.perf_counter() - start_time
        assert elapsed_seconds < TIMEOUT_SECONDS, (
            f"only {received_count:,.0f} of {transition_count:,} transitions arrived"
        )
        remaining_ratio = (transition_count - received_count) / max(received_count, 1)
        time.sleep(min(0.3, max(0.01, elapsed_seconds * remaining_ratio / 2)))
    elapsed_seconds = time.perf_counter() - start_time
    cpu_seconds = get_cpu_seconds(process) - initial_cpu_seconds
    assert received_count == transition_count
    return Performance(
        transitions_per_second=transition_count / elapsed_seconds,
        cpu_microseconds=cpu_seconds / transition_count * 1e6,
        peak_memory_mb=get_peak_memory_mb(process.pid),
    )


def time_round_trips(port, requests, qos):
    """Publish each of `requests` as a device's step, and return the seconds until each reply."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    replies, latencies = [], []
    client.on_message = client.on_subscribe = lambda *_: replies.append(True)
    client.connect("127.0.0.1", port)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.subscribe("rhostream/device/action/d", qos)
    while not replies:
        client.loop()
    for request in requests:
        replies.clear()
        start_time = time.perf_counter()
        client.publish("rhostream/device/step/d", request, qos)
        while not replies:
            client.loop()
        latencies.append(time.perf_counter() - start_time)
    client.disconnect()
    return latencies


def _send_until_stopped(broker_url, columns, start_event, stop_event):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with rhostream.connect_sync("a0", broker_url) as agent:
        while not stop_event.is_set() and time.monotonic() < deadline:
            agent.observe_many(**columns)
            start_event.set()


@contextmanager
def generate_background_load(broker_url, columns):
    """Send `columns` to the agent a0 repeatedly, at the maximum rate, from another process."""
    start_event = multiprocessing.Event()
    stop_event = multiprocessing.Event()
    sender = multiprocessing.Process(
        target=_send_until_stopped, args=(broker_url, columns, start_event, stop_event)
    )
    sender.start()
    start_event.wait(30)
    try:
        yield
    finally:
        stop_event.set()
        sender.join()
