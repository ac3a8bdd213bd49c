"""Memory and disk stay bounded, and backups are durable."""

import json
import os
import signal
import socket
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

import rhostream as sdk
from rhostream.storage import backups
from rhostream.storage.atomic_files import open_atomic, remove_abandoned_temporary_files
from rhostream.storage.locations import open_store
from support.harness import AgentHarness
from support.servers import TABULAR_SETTINGS, wait_until
from support.streams import generate_random_columns

SENSOR_AGENT_SETTINGS = """
[agents.heat]
algorithm = "random"
states = 1
actions = 2
every = "2ms"
inputs.room = { topic = "room" }
cost = "room"
baseline = "0"
history = 1000000
"""


def test_stalled_history_readers_hold_little_memory(start_service):
    service = start_service(TABULAR_SETTINGS)
    with sdk.connect_sync("plain", service.broker_url) as agent:
        agent.observe_many(*generate_random_columns(150_000))
    process = psutil.Process(service.process.pid)
    assert service.request_path("/api/agents/plain/history?last=10")[0] == 200
    initial_rss = process.memory_info().rss
    with ExitStack() as stack:
        for _ in range(30):
            reader = stack.enter_context(socket.socket())
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.connect(("127.0.0.1", service.port))
            reader.sendall(b"GET /api/agents/plain/history HTTP/1.1\r\nHost: localhost\r\n\r\n")
            response = b""
            while b'"time"' not in response:
                response += reader.recv(1000)
        assert service.request_path("/api/agents/plain/history?last=10")[0] == 200
        assert process.memory_info().rss - initial_rss < 30 * 5 * 2**20


def test_ticks_without_a_transition_evict_no_history():
    binding = {
        "every": "15m",
        "inputs": {"room": {"topic": "room"}},
        "cost": "room",
        "baseline": "0",
    }
    harness = AgentHarness(algorithm="random", states=1, history=10, **binding)
    for room in ["20"] * 6 + ["unavailable"] * 1100:
        harness.publish_reading("room", room)
        harness.run_tick()
    assert len(harness.read_history()) == 5
    harness.write_snapshot()
    harness.simulate_crash()
    assert (
        len(harness.read_history()),
        len(harness.log),
        harness.state.control.skipped_step_count,
    ) == (5, 6, 1100)


def test_ticks_without_a_transition_do_not_fill_the_store(start_service, mosquitto, connect_device):
    client = connect_device(mosquitto.port)
    client.publish_message("room", 20, retain=True)
    service = start_service(SENSOR_AGENT_SETTINGS, mosquitto.url)
    wait_until(lambda: service.get_report("heat")["transitions"] > 3)
    client.publish_message("room", b"unavailable", retain=True)
    wait_until(lambda: service.get_report("heat")["inputs"][0]["problem"])

    def count_entries():
        with closing(open_store(str(service.data_location))) as store:
            return store.execute_sql("SELECT count(*) FROM rhostream_log").fetchone()[0]

    counts = [0]
    wait_until(lambda: counts.append(count_entries()) or counts[-1] < max(counts) - 500)
    transition_count = service.get_report("heat")["transitions"]
    service.kill()
    records = json.loads(service.start().request_path("/api/agents/heat/history")[1])["records"]
    assert len(records) == transition_count


def test_a_failed_attempt_to_relearn_keeps_no_backup(start_service, mosquitto, connect_device):
    connect_device(mosquitto.port).publish_message("room", 20, retain=True)
    service = start_service(text := SENSOR_AGENT_SETTINGS.replace("2ms", "50ms"), mosquitto.url)
    wait_until(lambda: service.get_report("heat")["transitions"] > 0)
    service.config_path.write_text(
        text.replace('cost = "room"', 'cost = "a"\ninputs.a.topic = "room"')
    )
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "cannot relearn" in service.log)
    assert list(service.data_location.glob("snapshots/*")) == []


def test_only_abandoned_temporary_files_are_removed(start_service, tmp_path):
    (directory := tmp_path / "data/snapshots").mkdir(parents=True)
    (directory / "a-20270101T000000.000Z.snapshot.partial").touch()
    (unrelated_path := directory / "download.partial").touch()
    with open_atomic(path := directory / "b-20270101T000000.000Z.snapshot"):
        start_service(TABULAR_SETTINGS)
        remove_abandoned_temporary_files(directory)
    assert sorted(directory.iterdir()) == [path, unrelated_path]


def test_a_backup_is_durable_before_reset_deletes_the_agent(tmp_path, monkeypatch):
    events = []
    directory = tmp_path / "new/backups"
    with closing(open_store(str(tmp_path))) as store:
        store.replace_agent("a", AgentHarness().snapshot_parts, [])
        monkeypatch.setattr(os, "fsync", lambda fd: events.append(Path(f"/dev/fd/{fd}").resolve()))
        monkeypatch.setattr(store, "delete_agent", events.append)
        backups.reset_agent(store, "a", directory)
    assert events[-2:] == [directory, "a"]
    assert {tmp_path, directory.parent} < set(events)
