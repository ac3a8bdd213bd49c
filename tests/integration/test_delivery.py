"""Brokers with limits, slow networks, and sources that repeat, share a name or fork."""

import asyncio
import multiprocessing
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import msgpack
import numpy as np
import pytest

import rhostream
from rhostream.mqtt.connection import Connection
from rhostream.server.policy_parts import MAX_CACHED_VERSIONS, PART_BYTES, PolicyParts
from support.servers import TABULAR_SETTINGS, Mosquitto, TcpProxy, make_bulk_publisher, wait_until
from support.servers import run_cli as run_cli
from support.streams import assert_report_matches, generate_random_columns, train_on_columns

TOPIC = "rhostream/plain/transitions/pump"


def start_limited_broker(run, directory, max_packet_bytes):
    return run(Mosquitto(directory, f"allow_anonymous true\nmax_packet_size {max_packet_bytes}"))


def make_table_settings(states, actions=4):
    """Return settings whose values equal the last rewards, if every next state is absorbing 0."""
    options = "initial_value = 0\nstep_size = 1\nrho_step_size = 0\nepsilon = 0\n"
    return (
        f'[agents.big]\nalgorithm = "r-learning"\n{options}states = {states}\nactions = {actions}\n'
    )


def observe_all_pairs(agent, state_count):
    """Observe rewards for which the best action is the state index modulo 4."""
    state, action = np.divmod(np.arange(4, 4 * state_count), 4)
    agent.observe_many(state, action, 1.0 * (action == state % 4) + state / state_count, 0 * state)


def has_optimal_policy(agent, state_count):
    return all(agent.act(state) == state % 4 for state in range(1, state_count, 997))


@pytest.mark.parametrize(
    ("limit", "state_count", "is_mqtt3"),
    [(2_000_000, 60_000, False), (2**17, 1_000_000, False), (2**17, 20_000, True)],
)
def test_policy_over_the_packet_limit_reaches_sources(
    start_server, start_service, tmp_path, limit, state_count, is_mqtt3
):
    """A broker without MQTT 5 cannot declare its limit, so `--max-packet` sets it."""
    broker = start_limited_broker(start_server, tmp_path, limit)
    url = start_server(TcpProxy(broker.port, rejects_mqtt5=True)).url if is_mqtt3 else broker.url
    service = start_service(
        make_table_settings(state_count), url, *["--max-packet", limit] * is_mqtt3
    )
    with rhostream.connect_sync("big", broker.url) as idle_agent:
        with rhostream.connect_sync("big", broker.url) as writer:
            observe_all_pairs(writer, state_count)
        with rhostream.connect_sync("big", broker.url) as new_agent:
            assert has_optimal_policy(new_agent, state_count)
        assert service.stop() == 0
        service.start()
        wait_until(lambda: has_optimal_policy(idle_agent, state_count))
    assert service.get_metric("transitions_total") == 4 * (state_count - 1)
    assert "lost the connection" not in service.log
    assert "oversize" not in broker.log


def test_acting_source_receives_multipart_policy_updates(start_server, start_service, tmp_path):
    broker = start_limited_broker(start_server, tmp_path, 2**17)
    start_service(make_table_settings(60_000), broker.url)
    with rhostream.connect_sync("big", broker.url) as agent:
        agent.decide(0)
        observe_all_pairs(agent, 60_000)
        wait_until(lambda: has_optimal_policy(agent, 60_000))


def test_long_lists_of_labels_and_wide_transitions_fit_a_small_limit(
    start_server, start_service, tmp_path
):
    broker = start_limited_broker(start_server, tmp_path, 2**17)
    labels = [f"{n:0>99}x" for n in range(3000)]
    service = start_service(make_table_settings(labels, actions=1000), broker.url)
    with rhostream.connect_sync("big", broker.url) as agent:
        for label in labels[:600]:
            agent.observe(label, 5, 1, label, next_allowed=range(999))
    assert service.get_metric("transitions_total") == 600
    assert "oversize" not in broker.log


def test_policy_within_the_limit_is_retained_in_one_message(
    start_service, mosquitto, connect_device
):
    service = start_service(make_table_settings(50_000), mosquitto.url)
    with rhostream.connect_sync("big", mosquitto.url) as agent:
        observe_all_pairs(agent, 50_000)
    service.stop()
    policy = msgpack.unpackb(
        connect_device(mosquitto.port, "rhostream/big/policy").receive_message().payload
    )
    assert (policy["transitions"], len(policy["rows"]) // 4) == (4 * 49_999, 49_999)


def test_undeclared_packet_limit_is_detected(start_server, start_service, tmp_path):
    broker = start_limited_broker(start_server, tmp_path, 2**17)
    service = start_service(
        make_table_settings(20_000), start_server(TcpProxy(broker.port, rejects_mqtt5=True)).url
    )
    with rhostream.connect_sync("big", broker.url) as agent:
        observe_all_pairs(agent, 20_000)
    wait_until(lambda: "give its limit as --max-packet" in service.log)
    with rhostream.connect_sync("big", broker.url) as agent:
        wait_until(lambda: has_optimal_policy(agent, 20_000))
    assert service.get_metric("transitions_total") == 4 * 19_999


def test_readers_finish_their_version_and_cached_versions_are_bounded():
    parts = PolicyParts()

    def read_part(reader, offset, version):
        reply = parts.get_part(
            reader, offset, version, lambda: bytes([version]) * 2 * PART_BYTES, 0
        )
        return reply["offset"], reply["data"][0]

    assert [read_part(str(n), 0, n)[1] for n in range(5)] == [
        0,
        1,
        2,
        *[MAX_CACHED_VERSIONS - 1] * 2,
    ]
    assert read_part("0", PART_BYTES, 9) == (PART_BYTES, 0)
    assert read_part("new", 0, 9) == (0, 9)
    parts.expire_idle_downloads(now=100)
    assert read_part("1", PART_BYTES, 10) == (0, 10)


def test_reconnects_do_not_extend_the_flush_timeout(start_server, start_service, tmp_path):
    broker = start_limited_broker(start_server, tmp_path, 20_000)
    start_service(TABULAR_SETTINGS, broker.url)
    agent = rhostream.connect_sync("plain", broker.url, timeout=3).__enter__()
    agent.observe_many(*generate_random_columns(5000))
    with pytest.raises(rhostream.NotStored, match="5,000 transitions"):
        agent.__exit__(None, None, None)
    assert broker.log.count("oversize") > 1


def test_a_burst_into_a_default_mosquitto_loses_nothing(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    for burst in (1, 2):  # a session that is resumed must have its window too
        make_bulk_publisher(mosquitto.port, [(TOPIC, b"[0,0,1,0]")] * 20_000, qos=1)()
        service.wait_for_transitions("plain", 20_000 * burst)
        assert service.stop() == 0
        service.start()


def test_broker_drops_during_downtime_are_reported(start_server, start_service, tmp_path):
    broker = start_server(Mosquitto(tmp_path, "allow_anonymous true\nsys_interval 1"))
    service = start_service(TABULAR_SETTINGS, broker.url)
    assert service.stop() == 0
    make_bulk_publisher(broker.port, [(TOPIC, b"[0,0,1,0]")] * 1500, qos=1)()
    service.start()
    wait_until(lambda: service.get_metric("broker_dropped_total"))
    dropped = int(service.get_metric("broker_dropped_total"))
    assert service.wait_for_transitions("plain", 1500 - dropped)["broker_dropped"] == dropped > 0
    for text in (service.log, run_cli("status", "--http", service.http_address).stdout):
        assert f"the broker has dropped {dropped} messages" in text


def test_connect_waits_for_an_ack_after_a_retained_policy(start_service, mosquitto, monkeypatch):
    start_service(TABULAR_SETTINGS, mosquitto.url)
    subscribe = Connection.subscribe
    connect = partial(rhostream.connect_sync, "plain", mosquitto.url, run="r")
    with connect() as agent:
        agent.observe_many(*generate_random_columns(300))

    async def subscribe_and_wait_for_policy(self, topics):
        codes = await subscribe(self, topics)
        await asyncio.to_thread(wait_until, lambda: agent._policy.replica)
        return codes

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "subscribe", subscribe_and_wait_for_policy)
        with (agent := connect()):
            assert agent.stored_before == 300


@pytest.mark.parametrize("source", [None, "archive"])
def test_a_recording_that_is_sent_again_is_stored_once(start_service, mosquitto, source):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    stored_counts = []
    for run in ["recording-1", *map(str, range(10)), "recording-1", "recording-1"]:
        with rhostream.connect_sync("plain", mosquitto.url, source, run=run) as agent:
            stored_counts.append(agent.stored_before)
            agent.observe_many(*generate_random_columns(300))
    assert stored_counts == [0] * 11 + [300] * 2
    service.wait_for_transitions("plain", 11 * 300)


def test_twelve_workers_with_one_source_are_counted_exactly(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)

    def run_worker(worker_index):
        with rhostream.connect_sync("plain", mosquitto.url, "web", timeout=60) as agent:
            for batch_index in range(100):
                if (worker_index, batch_index) == (0, 50):
                    service.kill()
                    service.start(wait=False)
                agent.observe_many(*generate_random_columns(30))
                agent.flush()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run_worker, range(12)))
    report = service.wait_for_transitions("plain", 36_000)
    assert (report["missing"], [source["name"] for source in report["sources"]]) == (0, ["web"])


# Python warns of a fork in a process with threads, which is the case under test.
FORKING_PYTHON = [sys.executable, "-W", "ignore:This process:DeprecationWarning"]
FORK_SCRIPT = """
import multiprocessing, os, sys, rhostream

def run_worker(agent, action_sequences):
    for _ in range(1000):
        agent.decide(0).reward(1)
    agent.observe(0, 0, 1, 0)
    action_sequences.put(tuple(agent.act(0) for _ in range(64)))

context = multiprocessing.get_context("fork")
action_sequences = context.SimpleQueue()
with rhostream.connect_sync("plain", source=sys.argv[1] or None, seed=0, run="parent-run") as agent:
    agent.observe(0, 0, 100, 0)
    pending = agent.decide(0)
    # These end without leaving the block, and without a flush.
    arguments = agent, action_sequences
    children = [context.Process(target=run_worker, args=arguments) for _ in range(2)]
    for child in children:
        child.start()
    if os.fork() == 0:
        assert not pending.reward(1)
        run_worker(agent, action_sequences)
        agent.flush()
        sys.exit()
    if os.fork() == 0:  # it never uses the agent
        sys.exit()
    assert [os.wait()[1] for _ in range(4)] == [0] * 4
    assert len({action_sequences.get() for _ in range(3)}) == 3
    assert pending.reward(100)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("source", ["", "web"])
def test_forked_children_reconnect_with_new_runs(start_service, mosquitto, monkeypatch, source):
    service = start_service(TABULAR_SETTINGS.replace("r-learning", "random"), mosquitto.url)
    monkeypatch.setenv("RHOSTREAM_BROKER", mosquitto.url)
    subprocess.run([*FORKING_PYTHON, "-c", FORK_SCRIPT, source], check=True, timeout=60)
    report = service.wait_for_transitions("plain", 3 * 1001 + 2)
    assert (report["cumulative_reward"], report["missing"]) == (3 * 1001 + 200, 0)


EXIT_WITHOUT_CLOSE_SCRIPT = """
import os, sys, rhostream

unentered = rhostream.connect_sync("plain")
agent = rhostream.connect_sync("plain").__enter__()
for _ in range(5):
    if os.fork() == 0:
        agent.observe(0, 0, 1, 0)
        sys.exit()
for _ in range(2):
    if os.fork() == 0:
        with unentered:
            unentered.observe(0, 0, 1, 0)
            os.write(1, bytes(48 + unentered.act(0) for _ in range(64)) + b" ")
        sys.exit()
assert [os.wait()[1] for _ in range(7)] == [0] * 7
agent.observe(0, 0, 1, 0)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_process_exit_flushes_an_open_connection(start_service, mosquitto, monkeypatch):
    service = start_service(TABULAR_SETTINGS.replace("r-learning", "random"), mosquitto.url)
    monkeypatch.setenv("RHOSTREAM_BROKER", mosquitto.url)
    action_sequences = subprocess.check_output(
        [*FORKING_PYTHON, "-c", EXIT_WITHOUT_CLOSE_SCRIPT], timeout=60
    )
    assert len(set(action_sequences.split())) == 2
    service.wait_for_transitions("plain", 8)


def test_nothing_is_sent_twice_over_a_slow_link(start_server, start_service, mosquitto):
    """At half a Mbit/s, each batch takes longer than the SDK waits before it sends a probe."""
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    columns = generate_random_columns(20_000)
    proxy = start_server(TcpProxy(mosquitto.port, bytes_per_second=62_500))
    with rhostream.connect_sync("plain", proxy.url) as agent:
        agent.observe_many(*columns)
    assert proxy.upstream_bytes < 1.02 * 18 * 20_000
    report = service.wait_for_transitions("plain", 20_000)
    assert_report_matches(report, train_on_columns(columns))
    assert report["duplicates"] == 0


def test_source_updates_a_large_policy_by_deltas(
    start_server, start_service, mosquitto, connect_device
):
    service = start_service(make_table_settings(2000), mosquitto.url)
    proxy = start_server(TcpProxy(mosquitto.port))
    subscriber = connect_device(mosquitto.port, "rhostream/big/policy")
    with rhostream.connect_sync("big", mosquitto.url) as writer:
        observe_all_pairs(writer, 2000)
        policy_bytes = wait_until(
            lambda: (size := len(subscriber.receive_message().payload)) > 70_000 and size
        )
        with rhostream.connect_sync("big", proxy.url) as reader:
            for action in range(3):
                writer.observe(1, action, 10 + action, 0)
                wait_until(lambda action=action: reader.act(1) == action)
    assert (
        proxy.downstream_bytes < 2.5 * policy_bytes
    )  # retained, and perhaps in the reply to the first probe
    assert service.is_ready()


def test_messages_committed_after_a_disconnect_are_deduplicated(
    start_server, start_service, mosquitto
):
    proxy = start_server(TcpProxy(mosquitto.port))
    service = start_service(TABULAR_SETTINGS, proxy.url)
    with closing(
        sqlite3.connect(service.data_location / "rhostream.db", isolation_level=None)
    ) as db:
        db.execute("BEGIN IMMEDIATE")  # commits block, so messages accumulate
        make_bulk_publisher(mosquitto.port, [(TOPIC, b"[0,0,1,0]")] * 5000, qos=1)()
        wait_until(lambda: service.get_metric("intake_messages") > 4000)
        proxy.drop_connections()
        wait_until(lambda: service.get_metric("broker_connected") == 0)
    wait_until(service.is_ready)
    make_bulk_publisher(mosquitto.port, [(TOPIC, b"[0,0,0.5,0]")], qos=1)()
    wait_until(lambda: service.get_metric("cumulative_reward") % 1)
    assert service.wait_for_transitions("plain", 5001)["duplicates"] > 4000


def test_observe_times_out_and_reports_the_queued_count(start_service, mosquitto, caplog):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    columns = generate_random_columns(2500)
    with rhostream.connect_sync("plain", mosquitto.url, buffer=1000, timeout=3) as agent:
        service.process.send_signal(signal.SIGSTOP)
        with pytest.raises(
            rhostream.NotStored, match="buffer is full, and no service"
        ) as error_info:
            agent.observe_many(*columns)
        assert "the buffer is full, so observe waits" in caplog.text
        assert (error_info.value.count, error_info.value.taken) == (1000, 1000)
        with pytest.raises(rhostream.NotStored):
            agent.observe(0, 0, 1, 0)
        service.process.send_signal(signal.SIGCONT)
        agent.observe_many(*(column[error_info.value.taken :] for column in columns))
    assert_report_matches(service.wait_for_transitions("plain", 2500), train_on_columns(columns))


@pytest.mark.parametrize("changed_rows", [slice(None), slice(200, None)])
@pytest.mark.parametrize("count", [300, 500])
def test_a_run_that_is_reused_with_other_data_is_refused(start_service, count, changed_rows):
    service = start_service(TABULAR_SETTINGS)
    states, actions, rewards, next_states = (np.array(x) for x in generate_random_columns(500))
    connect = partial(rhostream.connect_sync, "plain", service.broker_url, run="day-1")
    with connect() as agent:
        agent.observe_many(states[:300], actions[:300], rewards[:300], next_states[:300])
    service.kill()
    service.start()
    rewards[changed_rows] += 1
    with (
        pytest.raises(rhostream.RhostreamError, match="'day-1' already has other data"),
        connect() as agent,
    ):
        agent.observe_many(states[:count], actions[:count], rewards[:count], next_states[:count])
    service.wait_for_transitions("plain", 300)


def test_single_transitions_of_a_reused_run_are_refused():
    agent = rhostream.make_agent(states=2, actions=2)
    for seq in [*range(10), *range(10)]:
        agent.observe(0, 0, 1, 0, run="boot", seq=seq)
    for seq in (0, 7):
        with pytest.raises(rhostream.RhostreamError, match="already has other data at seq 0"):
            agent.observe(0, 0, 5, 0, run="boot", seq=seq)
    assert agent.transitions == 10
