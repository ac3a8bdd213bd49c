"""Crashes, failover and resource growth. Run: python -m benchmarks.durability [PART ...]"""

import random
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import rhostream
from benchmarks.common import Table, run_parts
from benchmarks.load_testing import get_peak_memory_mb
from support.servers import (
    TABULAR_SETTINGS,
    Mosquitto,
    MqttClient,
    Postgres,
    ServiceProcess,
    wait_until,
)
from support.streams import generate_random_columns, train_on_columns


@contextmanager
def _start_servers(settings=TABULAR_SETTINGS) -> Iterator[tuple[Mosquitto, ServiceProcess]]:
    """Start a service, and a Mosquitto with its default configuration."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = Mosquitto(directory)
        service = ServiceProcess(directory, settings, broker.url)
        for server in (broker, service):
            stack.callback(server.kill)
            server.start()
        yield broker, service


def _send_during_kills(source_count, total_count=1_000_000):
    """Send transitions while the service is killed 20 times and the broker 5, and return a row."""
    columns = generate_random_columns(total_count)
    count_per_source = total_count // source_count
    rng = random.Random(0)
    kill_targets = rng.sample(["service"] * 20 + ["broker"] * 5, 25)
    with _start_servers() as (broker, service), ThreadPoolExecutor(source_count) as pool:
        max_sent_fraction = 0.0  # throttles the sources, so that every kill is mid-stream

        def send_transitions(source_index):
            with rhostream.connect_sync("plain", broker.url, timeout=120) as agent:
                for offset in range(0, count_per_source, 100):
                    while offset > max_sent_fraction * count_per_source:
                        time.sleep(0.005)
                    start = source_index * count_per_source + offset
                    agent.observe_many(*(column[start : start + 100] for column in columns))

        futures = [pool.submit(send_transitions, index) for index in range(source_count)]
        for kill_index, target in enumerate(kill_targets):
            max_sent_fraction = (kill_index + 1) / 26
            kill_threshold = (kill_index + rng.uniform(0.1, 0.8)) / 26 * total_count
            while service.get_report("plain").get("transitions", 0) < kill_threshold:
                time.sleep(0.002)
            server = service if target == "service" else broker
            server.kill()
            server.start()
        max_sent_fraction = 1.0
        for future in futures:
            future.result()
        report = service.get_report("plain")
    is_equal = np.array_equal(np.array(report["values"], float), train_on_columns(columns).values)
    comparison = ("yes" if is_equal else "no") if source_count == 1 else "their order varies"
    counts = f"{total_count:,}", f"{report['transitions']:,}", report["missing"]
    return [source_count, *counts, comparison]


def measure_kills():
    headings = ["sources", "sent", "learned", "missing", "the same values, bit for bit"]
    return Table(headings, map(_send_during_kills, (1, 50)))


def measure_growth():
    """Restart nine times at each checkpoint, because the log's length varies between snapshots."""
    columns = generate_random_columns(1_000_000)
    rng = random.Random(0)
    sent_count = 0
    results = []
    with _start_servers() as (broker, service):
        for checkpoint in (10_000_000, 100_000_000):
            memory_mb, disk_mb, restart_seconds = [], [], []
            for _ in range(9):
                with rhostream.connect_sync("plain", broker.url) as agent:
                    target_count = max(checkpoint, sent_count + rng.randrange(1_000_000, 1_500_000))
                    while sent_count < target_count:
                        batch_size = min(target_count - sent_count, 1_000_000)
                        agent.observe_many(*(column[:batch_size] for column in columns))
                        sent_count += batch_size
                memory_mb.append(psutil.Process(service.process.pid).memory_info().rss / 1e6)
                disk_mb.append(
                    sum(file.stat().st_size for file in service.data_location.iterdir()) / 1e6
                )
                service.kill()
                start_time = time.perf_counter()
                service.start()
                restart_seconds.append(time.perf_counter() - start_time)
                service.wait_for_transitions("plain", sent_count)
            results.append([max(memory_mb), max(disk_mb), statistics.median(restart_seconds)])
    labels = ["most memory, MB", "most disk, MB", "median restart, s"]
    rows = [
        [label, f"{first:.3g}", f"{second:.3g}", f"{second / first:.2f}x"]
        for label, first, second in zip(labels, *results, strict=True)
    ]
    return Table(["after", "10M transitions", "100M", "ratio"], rows)


def _restart_large_agent(algorithm, state_count=1_000_000):
    """Return a row of peak memory and recovery times, for a table of four million values."""
    settings = f'[agents.plain]\nalgorithm = "{algorithm}"\nstates = {state_count}\nactions = 4\n'
    states, actions, rewards, noise = generate_random_columns(
        4_000_000, state_count=state_count, action_count=4
    )
    next_states = (states * 7919 + actions + noise % 3) % state_count
    with _start_servers(settings) as (broker, service):
        device = MqttClient(broker.port, "rhostream/plain/action/d")

        def time_first_reply(trigger):
            start_time = time.perf_counter()
            trigger()
            device.publish_message("rhostream/plain/step/d", {"state": 0})
            device.receive_message()
            return time.perf_counter() - start_time

        def reload_settings():
            service.config_path.write_text(settings + "epsilon = 0.05")
            service.process.send_signal(signal.SIGHUP)
            wait_until(lambda: "reloaded" in service.log)

        with rhostream.connect_sync("plain", broker.url, timeout=120) as agent:
            agent.observe_many(states, actions, rewards, next_states)
        wait_until(lambda: service.get_metric("rho") is not None, timeout_seconds=300)
        initial_peak_mb = get_peak_memory_mb(service.process.pid)
        delays, restart_peaks_mb = [], []
        for stop_service in (service.kill, service.stop):
            stop_service()
            delays.append(time_first_reply(lambda: service.start(wait=False)))
            restart_peaks_mb.append(get_peak_memory_mb(service.process.pid))
        delays.append(time_first_reply(reload_settings))
        device.close()
    memory_cells = (f"{peak:,.0f} MB" for peak in (initial_peak_mb, max(restart_peaks_mb)))
    return [f"`{algorithm}`", *memory_cells, *(f"{delay:.1f} s" for delay in delays)]


def measure_large():
    headings = ["learner", "peak memory", "after a restart"]
    headings += ["after SIGKILL", "after a clean stop", "after SIGHUP"]
    return Table(headings, map(_restart_large_agent, ("r-learning", "model-based")))


def measure_failover(agent_count=12):
    """Measure the seconds from each fault until every agent has stored another transition."""
    names = [f"a{index}" for index in range(agent_count)]
    settings = "".join(TABULAR_SETTINGS.replace("plain", name) for name in names)

    def has_equal_share(instance: ServiceProcess):
        return sum(bool(instance.get_report(name)) for name in names) == agent_count / 3

    rows = []
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = Mosquitto(directory)
        database = Postgres()
        instances = [
            ServiceProcess(directory, settings, broker.url, data=database.url) for _ in range(3)
        ]
        for server in (broker, database, *instances):
            stack.callback(server.start().kill)
        wait_until(lambda: all(map(has_equal_share, instances)))
        sources = [stack.enter_context(rhostream.connect_sync(name, broker.url)) for name in names]
        for label, inject_fault in {
            "an instance is killed": instances[0].kill,
            "another is paused": partial(instances[1].process.send_signal, signal.SIGSTOP),
            "that one wakes": partial(instances[1].process.send_signal, signal.SIGCONT),
            "PostgreSQL crashes and restarts": lambda: (database.kill(), database.start()),
        }.items():
            start_time = time.perf_counter()
            inject_fault()
            for source in sources:
                source.observe(0, 0, 1, 0)
            for source in sources:
                source.flush()
            rows.append([label, f"{time.perf_counter() - start_time:.1f}"])
    return Table(["what happens", "seconds"], rows)


if __name__ == "__main__":
    run_parts([measure_kills, measure_growth, measure_large, measure_failover])
