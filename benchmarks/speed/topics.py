"""The sensor throughput and command latency of an agent that is bound to topics."""

import json
import time

import numpy as np
from benchmarks.common import Table
from benchmarks.load_testing import start_service
from benchmarks.speed.service import ROUND_COUNT, run_reference_service

from rhostream.controller.tick_controller import READ_DELAY_FRACTION
from support.servers import MqttClient, ServiceProcess, make_bulk_publisher, wait_until

PERIOD_SECONDS = 0.02
TICK_COUNT = 300
MESSAGE_COUNT = 60_000
SETTINGS = f"""
[agents.a]
actions = ["off", "on"]
state.room = "reading"
every = "{PERIOD_SECONDS}s"
inputs.room = {{ topic = "room", path = "temperature" }}
output.topic = "relay"
cost = "(action == 'on') + max(0, 20 - room)"
baseline = "'on' if room < 20.3 else 'off'"
"""


def _measure_sensor_rate(broker_port, service: ServiceProcess, extra_key_count):
    """Return the sensor messages that `service` processes per second."""

    def build_message(temperature):
        extra_items = {f"key_{index}": index / 7 for index in range(extra_key_count)}
        return "room", json.dumps({"temperature": temperature} | extra_items).encode()

    messages = [build_message(19.0)] * MESSAGE_COUNT + [build_message(21.0)]
    publish_all = make_bulk_publisher(broker_port, messages, qos=0)
    start_time = time.perf_counter()
    publish_all()
    wait_until(
        lambda: json.loads(service.request_path("/api/agents")[1])[0]["inputs"][0]["value"] == 21
    )
    return MESSAGE_COUNT / (time.perf_counter() - start_time)


def _measure_command_latency(broker_port):
    """Return the median milliseconds from the scheduled read of the inputs to the command."""
    relay = MqttClient(broker_port, "relay")
    latencies = []

    def record_latency(*_):
        latencies.append((time.time() - READ_DELAY_FRACTION * PERIOD_SECONDS) % PERIOD_SECONDS)

    relay.client.on_message = record_latency
    relay.publish_message("room", {"temperature": 20})
    wait_until(lambda: len(latencies) >= TICK_COUNT)
    relay.close()
    return np.median(latencies) * 1e3


def measure_bound():
    rows = []
    for extra_key_count in (0, 40):
        results = []
        for _ in range(ROUND_COUNT):
            reference_rate = run_reference_service().transitions_per_second
            with start_service(SETTINGS) as (broker, service):
                latency_ms = _measure_command_latency(broker.port)
                rate = _measure_sensor_rate(broker.port, service, extra_key_count)
            results.append([rate, rate / reference_rate, latency_ms])
        rate, ratio, latency_ms = np.median(results, axis=0)
        rows.append([1 + extra_key_count, f"{rate:,.0f}", f"{ratio:.1f}x", f"{latency_ms:.1f} ms"])
    return Table(
        ["keys in a message", "messages a second", "to the plain", "tick to command"], rows
    )


PARTS = [measure_bound]
