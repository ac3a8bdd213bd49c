"""Agents that are bound to topics. Run: python -m benchmarks.bound [PART ...]

Set TRACES as for `realistic`.
"""

import asyncio
import json
import math
import time
from itertools import pairwise
from random import Random
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.common import Table, run_in_parallel, run_parts
from benchmarks.load_testing import get_cpu_seconds, start_broker, start_service
from rhostream.mqtt.broker import find_broker
from support.harness import AgentHarness
from support.house import compute_saving, get_house_settings, make_house, simulate_house_over_mqtt
from support.servers import MqttClient

HOUSE_STEP_COUNT = 180 * 96
SEEDS = range(5)
AGENT_COUNT = 200
WINDOW_SECONDS = 120
ROOM_SETTINGS_TEMPLATE = """
[agents.room{n}]
actions = ["off", "on"]
state = {{ room = "reading", outside = "reading", price = "reading" }}
every = "1s"
inputs.room = {{ topic = "r{n}/room", path = "temperature", valid = [0, 40] }}
inputs.outside = {{ topic = "r{n}/outside" }}
inputs.price = {{ topic = "r{n}/price" }}
inputs.kwh = {{ topic = "r{n}/meter", path = "aenergy.total", counter = true }}
inputs.executed = {{ topic = "r{n}/relay" }}
output.topic = "set/{n}"
cost = "price * kwh + max(0, 20 - room)"
baseline = "'on' if room < 20.3 else 'off'"
"""


def _run_over_mqtt(seed):
    """Return the saving, and the number of skipped ticks."""
    with start_broker() as broker:
        house, status = asyncio.run(
            simulate_house_over_mqtt(find_broker(broker.url), seed, HOUSE_STEP_COUNT)
        )
    return compute_saving(house), status.skipped


def _run_in_process(seed):
    """Return the saving."""
    house = make_house(None, seed)
    harness = AgentHarness(**get_house_settings(seed), algorithm=None, states=None)
    for _ in range(HOUSE_STEP_COUNT):
        for topic, content in house.get_readings().items():
            harness.publish_reading(topic, content)
        house.simulate_step(harness.spaces.encode_action(harness.run_tick()))
    return compute_saving(house)


def measure_house():
    local_savings = run_in_parallel(_run_in_process, zip(SEEDS))
    mqtt_savings, skip_counts = zip(*map(_run_over_mqtt, SEEDS), strict=True)
    rows = [
        [name, *(f"{saving:.1%}" for saving in (*savings, median(savings)))]
        for name, savings in (("in process", local_savings), ("through Mosquitto", mqtt_savings))
    ]
    rows.append(["steps not learned there", *skip_counts, median(skip_counts)])
    return Table(["saved", *(f"seed {seed}" for seed in SEEDS), "median"], rows)


class UsageSample(NamedTuple):
    elapsed_seconds: int
    cpu_seconds: float
    memory_mb: float
    transition_count: int
    skip_count: int


def measure_many():
    """Send each of many agents five messages a second, and scrape the metrics every 15 seconds."""
    settings = "".join(ROOM_SETTINGS_TEMPLATE.format(n=index) for index in range(AGENT_COUNT))
    rng = Random(0)
    temperatures = [20.0] * AGENT_COUNT
    meters = [0.0] * AGENT_COUNT
    relays = ["off"] * AGENT_COUNT
    samples = []
    with start_service(settings) as (broker, service):
        client = MqttClient(broker.port, "set/#")
        process = psutil.Process(service.process.pid)
        for second in range(3 * WINDOW_SECONDS + 1):
            time.sleep(1 - (time.time() - 0.3) % 1)
            while not client.inbox.empty():
                command = client.receive_message()
                relays[int(command.topic.removeprefix("set/"))] = command.payload.decode()
            outside = 5 + 3 * math.sin(second / 15)
            price = 1 + 0.5 * math.sin(second / 4)
            for index, relay in enumerate(relays):
                drift = (outside - temperatures[index]) / 160 + 0.22 * (relay == "on")
                temperatures[index] += drift + rng.gauss(0, 0.02)
                meters[index] += 0.5 * (relay == "on")
                payloads = {
                    "room": json.dumps({"temperature": temperatures[index]}),
                    "outside": json.dumps(outside),
                    "price": json.dumps(price),
                    "meter": json.dumps({"aenergy": {"total": meters[index]}}),
                    "relay": relay,
                }
                for topic, payload in payloads.items():
                    client.publish_message(f"r{index}/{topic}", payload.encode(), qos=0, wait=False)
            if second % 15 == 0:
                service.request_path("/metrics")
            if second % WINDOW_SECONDS == 0:
                reports = json.loads(service.request_path("/api/agents")[1])
                sample = UsageSample(
                    elapsed_seconds=second,
                    cpu_seconds=get_cpu_seconds(process),
                    memory_mb=process.memory_info().rss / 1e6,
                    transition_count=sum(report["transitions"] for report in reports),
                    skip_count=sum(report["skipped"] for report in reports),
                )
                samples.append(sample)
        client.close()
    rows = [
        [
            f"{start.elapsed_seconds} to {end.elapsed_seconds}",
            f"{(end.cpu_seconds - start.cpu_seconds) / WINDOW_SECONDS:.2f}",
            f"{end.memory_mb:.0f}",
            f"{end.transition_count - start.transition_count:,}",
            f"{end.skip_count - start.skip_count:,}",
        ]
        for start, end in pairwise(samples)
    ]
    return Table(["seconds", "cores", "MB at the end", "steps learned", "steps missed"], rows)


if __name__ == "__main__":
    run_parts([measure_house, measure_many])
