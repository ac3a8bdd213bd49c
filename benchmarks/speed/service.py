"""The service's throughput and latency through a broker, with every transition stored."""

import json
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from statistics import median

import msgpack
import numpy as np
import psutil
from benchmarks.common import Table
from benchmarks.load_testing import (
    Performance,
    generate_background_load,
    measure_performance,
    start_broker,
    start_service,
    time_round_trips,
)
from benchmarks.speed.suites import HELD_OUT_WORKLOADS, WORKLOADS

import rhostream
from support.servers import MqttClient, find_executable, make_bulk_publisher, wait_until
from support.workloads import (
    BATCH_SIZE,
    format_toml,
    get_rows,
    iter_batches,
    make_reading_settings,
    make_tabular_settings,
    record_access_control,
    record_random_mdp,
    record_readings,
)

ROUND_COUNT = 3
TRANSITIONS_PER_SPEEDUP = 4 * BATCH_SIZE  # so that a run at its target takes about a second
IDLE_WINDOW_SECONDS = 2.0
MAX_IDLE_CPU_PERCENT = 5
MESSAGE_COUNT = 120_000
REFERENCE_MESSAGE_COUNT = 30_000
WARM_UP_STEP_COUNT = 1000
TIMED_STEP_COUNT = 3000
REFERENCE_LABEL = "the plain service"


def _run_single_messages(settings, qos, message_count=MESSAGE_COUNT, source_count=1, agent_count=1):
    """Return the `Performance` of a service that receives one transition per message."""
    messages = [
        (f"rhostream/a{i % agent_count}/transitions/s{i % source_count}", msgpack.packb(row))
        for i, row in enumerate(get_rows(record_access_control(), message_count))
    ]
    with start_service(settings) as (broker, service):
        return measure_performance(
            service, message_count, make_bulk_publisher(broker.port, messages, qos)
        )


def run_reference_service(qos=0) -> Performance:
    return _run_single_messages("learner", qos, REFERENCE_MESSAGE_COUNT)


def _run_batches(agent_settings, columns, transition_count, agent_count=1):
    """Return the `Performance` of a service that receives batches from the SDK.

    Two batches per agent, and the planning that they trigger, are an untimed warm-up.
    """
    names = [f"a{index}" for index in range(agent_count)]
    settings = format_toml(**dict.fromkeys(names, agent_settings))
    with start_service(settings) as (broker, service), ExitStack() as stack:
        sources = [stack.enter_context(rhostream.connect_sync(name, broker.url)) for name in names]

        def send_transitions(count):
            for index, (batch, optional_columns) in enumerate(iter_batches(columns, count)):
                sources[index % agent_count].observe_many(*batch, **optional_columns)
            for source in sources:
                source.flush()

        send_transitions(2 * agent_count * BATCH_SIZE)
        if agent_settings["algorithm"] == "model-based":
            process = psutil.Process(service.process.pid)
            wait_until(lambda: process.cpu_percent(IDLE_WINDOW_SECONDS) < MAX_IDLE_CPU_PERCENT)
        send_all = partial(send_transitions, transition_count)
        return measure_performance(service, transition_count, send_all)


def _measure_broker_rate(payload_bytes, message_count, qos):
    """Return the messages per second that the broker delivers to mosquitto_sub."""
    with start_broker() as broker:
        publisher = MqttClient(broker.port)
        publisher.publish_message("t", b"ready", retain=True)
        publisher.close()
        command = [
            find_executable("mosquitto_sub"),
            "-h",
            "127.0.0.1",
            "-p",
            str(broker.port),
            "-t",
            "t",
        ]
        options = ["-q", str(qos), "-C", str(message_count + 1), "-F", "%r", "-W", "60"]
        output_path = broker.directory / "out"
        with (
            output_path.open("w") as output,
            subprocess.Popen([*command, *options], stdout=output) as subscriber,
        ):
            wait_until(output_path.read_text)
            publish_all = make_bulk_publisher(
                broker.port, [("t", bytes(payload_bytes))] * message_count, qos
            )
            start_time = time.perf_counter()
            publish_all()
            assert subscriber.wait() == 0
        return message_count / (time.perf_counter() - start_time)


def _get_rates(results):
    return [result.transitions_per_second for result in results]


def _format_row(label, results, reference_results, *extra_cells):
    """Return a table row. `results` and `reference_results` hold a `Performance` per round."""
    medians = Performance(*np.median(results, axis=0))
    speedup = np.median(np.divide(_get_rates(results), _get_rates(reference_results)))
    return [
        label,
        f"{medians.transitions_per_second:,.0f}",
        f"{speedup:.1f}x" if speedup < 10 else f"{speedup:.0f}x",
        *extra_cells,
        f"{medians.cpu_microseconds:.2f}",
        f"{medians.peak_memory_mb:.0f}",
    ]


def measure_batches(workloads=WORKLOADS):
    """Run the reference service before each workload, because a shared machine's speed drifts."""
    reference_results, broker_rates = [], []
    results = defaultdict(list)
    paired_results = defaultdict(list)
    for _ in range(ROUND_COUNT):
        reference_results.append(run_reference_service())
        broker_rates.append(BATCH_SIZE * _measure_broker_rate(18 * BATCH_SIZE, 1000, qos=0))
        for workload in workloads:
            paired_results[workload.label].append(run_reference_service())
            transition_count = workload.target_speedup * TRANSITIONS_PER_SPEEDUP
            result = _run_batches(workload.settings, workload.record_columns(), transition_count)
            results[workload.label].append(result)
    rows = [_format_row(REFERENCE_LABEL, reference_results, reference_results, "")]
    for workload in workloads:
        label = workload.label
        target = f"{workload.target_speedup}x"
        rows.append(_format_row(label, results[label], paired_results[label], target))
    max_speedup = f"{median(np.divide(broker_rates, _get_rates(reference_results))):.0f}x"
    rows.append(["the broker alone", f"{median(broker_rates):,.0f}", max_speedup, "", "", ""])
    return Table(["agent", "a second", "to the plain", "aim", "CPU, µs each", "peak MB"], rows)


def measure_held_out():
    return measure_batches(HELD_OUT_WORKLOADS)


def measure_sustained():
    """Run long enough for the default learner to spend its steady-state share of time fitting."""
    reference_result = run_reference_service()
    result = _run_batches(
        make_reading_settings("model-based"), record_readings(), 6000 * BATCH_SIZE
    )
    row = _format_row("`model-based`, four raw readings", [result], [reference_result])
    return Table(["agent", "a second", "to the plain", "CPU, µs each", "peak MB"], [row])


def measure_singles():
    rows = []
    for qos in (0, 1):
        cases = {REFERENCE_LABEL: partial(run_reference_service, qos)}
        for name in ("r-learning", "model-based"):
            settings = format_toml(a0=make_tabular_settings(name))
            cases[f"`{name}`"] = partial(_run_single_messages, settings, qos)
        broker_rates = []
        results_by_label = defaultdict(list)
        for _ in range(ROUND_COUNT):
            broker_rates.append(_measure_broker_rate(13, MESSAGE_COUNT, qos))
            for label, run_case in cases.items():
                results_by_label[label].append(run_case())
        reference_results = results_by_label[REFERENCE_LABEL]
        for label, results in results_by_label.items():
            fraction = f"{median(np.divide(_get_rates(results), broker_rates)):.0%}"
            rows.append(_format_row(f"{label}, QoS {qos}", results, reference_results, fraction))
    headings = ["agent", "a second", "to the plain", "of the broker's", "CPU, µs each", "peak MB"]
    return Table(headings, rows)


def _measure_step_latency(settings, qos, record_columns=record_access_control, has_load=False):
    """Return the median and the 99th percentile of a device's round trip, in milliseconds."""
    rows = get_rows(record_columns(), WARM_UP_STEP_COUNT + TIMED_STEP_COUNT)
    requests = [json.dumps({"state": state, "reward": reward}) for state, _, reward, _ in rows]
    with start_service(settings) as (broker, _), ExitStack() as stack:
        if has_load:
            stack.enter_context(generate_background_load(broker.url, record_access_control()))
        latencies = time_round_trips(broker.port, requests, qos)[WARM_UP_STEP_COUNT:]
        return np.percentile(latencies, [50, 99]) * 1e3


def measure_steps():
    def make_case(device_settings, **options):
        settings = format_toml(a0=make_tabular_settings("r-learning"), device=device_settings)
        return partial(_measure_step_latency, settings, **options)

    default_settings = make_tabular_settings("model-based")
    cases = {
        "a bare echo": partial(_measure_step_latency, "echo"),
        "`r-learning`": make_case(make_tabular_settings("r-learning")),
        "`model-based`": make_case(default_settings),
        "`model-based`, fitting four readings": make_case(
            make_reading_settings("model-based"), record_columns=record_readings
        ),
        "`model-based`, beside batches": make_case(default_settings, has_load=True),
    }
    rows = []
    for qos in (0, 1):
        results = np.array([[case(qos) for case in cases.values()] for _ in range(ROUND_COUNT)])
        latencies = np.median(results, axis=0)
        ratios = np.median(results / results[:, :1], axis=0)
        for index, label in enumerate(cases):
            pairs = zip(latencies[index], ratios[index], strict=True)
            cells = (f"{latency_ms:.2f} ms, {ratio:.1f}x" for latency_ms, ratio in pairs)
            rows.append([f"{label}, QoS {qos}", *cells])
    return Table(["round trip", "median", "p99"], rows)


def measure_growth():
    """Measure the CPU time per transition as the sources, agents or states grow tenfold."""
    small_settings = make_tabular_settings("r-learning")

    def run_many_sources(source_count):
        return _run_single_messages(format_toml(a0=small_settings), 1, source_count=source_count)

    def run_many_agents(agent_count):
        settings = format_toml(**{f"a{index}": small_settings for index in range(agent_count)})
        return _run_single_messages(settings, 1, agent_count=agent_count)

    def run_many_batch_agents(agent_count):
        return _run_batches(small_settings, record_access_control(), 2000 * BATCH_SIZE, agent_count)

    def run_many_states(algorithm, state_count):
        settings = make_tabular_settings(algorithm, state_count)
        return _run_batches(settings, record_random_mdp(state_count, 2), 1200 * BATCH_SIZE)

    rows = []
    for label, run_case, base_size in (
        ("sources, one a message", run_many_sources, 100),
        ("agents, one a message", run_many_agents, 10),
        ("agents, batches", run_many_batch_agents, 10),
        ("states, `r-learning`", partial(run_many_states, "r-learning"), 10_000),
        ("states, `model-based`", partial(run_many_states, "model-based"), 10_000),
    ):
        sizes = base_size, 10 * base_size
        cpu_times = np.array(
            [[run_case(size).cpu_microseconds for size in sizes] for _ in range(ROUND_COUNT)]
        )
        cells = (f"{cpu_time:.2f}" for cpu_time in np.median(cpu_times, axis=0))
        ratio = f"{np.median(cpu_times[:, 1] / cpu_times[:, 0]):.2f}x"
        rows.append([f"from {sizes[0]:,} to {sizes[1]:,} {label}", *cells, ratio])
    return Table(["growth", "CPU before, µs each", "after", "ratio"], rows)


def measure_start_up():
    """Measure the start-up time, and the peak memory before and after a burst that overloads."""
    transition = {"state": 0, "action": 0, "reward": 1, "next_state": 0, "meta": "x" * 200}
    message = "rhostream/a0/transitions/s", msgpack.packb(transition)
    rows = []
    for name in ("r-learning", "model-based"):
        with start_service(format_toml(a0=make_tabular_settings(name))) as (broker, service):
            results = [
                measure_performance(
                    service, count, make_bulk_publisher(broker.port, [message] * count, qos=0)
                )
                for count in (2000, 500_000)
            ]
            start_seconds = []
            for _ in range(ROUND_COUNT):
                service.stop()
                start_time = time.perf_counter()
                service.start()
                start_seconds.append(time.perf_counter() - start_time)
        memory_cells = (f"{result.peak_memory_mb:.0f} MB" for result in results)
        rows.append([f"`{name}`", f"{median(start_seconds):.1f} s", *memory_cells])
    return Table(["agent", "ready after", "peak memory", "in a flood"], rows)


PARTS = [
    measure_batches,
    measure_held_out,
    measure_sustained,
    measure_singles,
    measure_steps,
    measure_growth,
    measure_start_up,
]
