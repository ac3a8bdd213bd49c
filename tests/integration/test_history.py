"""The history: raw readings, who chose each action, trimming, and saved files."""

import csv
import io
import json
import math
import time
from contextlib import closing
from itertools import pairwise

import msgpack
import numpy as np
import pytest

import rhostream as sdk
from rhostream.storage import agent_files
from rhostream.storage.encoding import unpack_entry
from rhostream.storage.locations import open_store
from support.harness import AgentHarness, make_transitions
from support.servers import TABULAR_SETTINGS, get_error_line, run_cli
from support.streams import assert_report_matches, generate_random_columns, train_on_columns

HOUSE_SETTINGS = """[agents.heat]
actions = ["=off", "+on"]
state.room = "reading"
state.starts = "count"
state.hour = { period = 24 }
state.price = { min = 0, max = 1, bins = 4 }
state.time = ["@day", "night"]
"""
EDGE_CASE_FLOATS = [20.1, -0.0, 1e-300, 0.1 + 0.2, -1234567.890123456, 3.0]


def make_states():
    return [
        {"room": x, "starts": 2**53 - n, "hour": 30.5 + n, "price": 7 * x, "time": "@day"}
        for n, x in enumerate(EDGE_CASE_FLOATS)
    ]


def run_history(service, name, *arguments):
    result = run_cli("history", name, "--http", service.http_address, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fetch_records(service, name, *arguments):
    return json.loads(run_history(service, name, "--format", "json", *arguments))


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_readings_round_trip_exactly_through_every_interface(
    request, start_service, connect_device, store, tmp_path
):
    data = request.getfixturevalue("postgres").url if store == "postgres" else None
    service = start_service(HOUSE_SETTINGS, data=data)
    states = make_states()
    start_time = time.time()
    client = connect_device(service.broker_port, "rhostream/heat/action/#")
    for state, next_state in pairwise(states):
        client.publish_message(
            "rhostream/heat/transitions/=plain", [state, "=off", -0.25, next_state]
        )
    with sdk.connect_sync("heat", service.broker_url, "single") as agent:
        for state, next_state in pairwise(states):
            agent.observe(state, "=off", -0.25, next_state)
    with sdk.connect_sync("heat", service.broker_url, "many") as agent:
        agent.observe_many(states[:-1], ["=off"] * 5, np.full(5, -0.25), states[1:])
    for state in states:
        client.publish_message(
            "rhostream/heat/step/d", {"state": state, "reward": -0.25, "executed": "=off"}
        )
        client.receive_message()
    service.kill()
    records = fetch_records(service.start(), "heat")
    assert [r["source"] for r in records[::5]] == ["=plain", "single", "many", "d"]
    assert repr([r["state"] for r in records]) == repr(states[:-1] * 4)
    assert repr([r["next_state"] for r in records]) == repr(states[1:] * 4)

    text = run_history(service, "heat", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert text.startswith("time,source,room,starts,hour,price,state.time,action,reward,next_room,")
    assert [row["room"] for row in rows] == list(map(repr, EDGE_CASE_FLOATS[:-1])) * 4
    first_cells = [rows[0][key] for key in ("source", "state.time", "action", "reward", "starts")]
    assert first_cells == ["'=plain", "'@day", "'=off", "-0.25", str(2**53)]
    assert len(run_history(service, "heat").splitlines()) == 21
    assert len(fetch_records(service, "heat", "--since", str(start_time), "--until", "0s")) == 20
    assert fetch_records(service, "heat", "--until", "1h") == []
    assert fetch_records(service, "heat", "--since", records[15]["time"])[-5:] == records[15:]


def test_replay_imports_an_exported_csv(start_service, tmp_path):
    service = start_service(HOUSE_SETTINGS.replace("state.time", "state.shift"))
    states = [{**state, "shift": "@day"} for state in make_states()]
    with sdk.connect_sync("heat", service.broker_url) as agent:
        agent.observe_many(states[:-1], ["=off", "+on"] * 2 + ["+on"], [1, 2, 3, 4, 5], states[1:])
    (log := tmp_path / "log.csv").write_text(run_history(service, "heat", "--format", "csv"))
    columns = ["--action", "action", "--reward", "reward", "--by", "source"]
    replay = ["replay", log, "--config", service.config_path, "--agent", "heat", *columns]
    assert "has stored 5 new" in run_cli(*replay, "--broker", service.broker_url).stdout
    records = fetch_records(service, "heat")
    for key in ("state", "action", "reward", "next_state"):
        assert [r[key] for r in records[5:]] == [r[key] for r in records[:5]]


def test_records_have_the_actor_and_the_probability(start_service, connect_device):
    text = 'algorithm = "random"\nstates = 2\nactions = 4\n'
    service = start_service(f"[agents.a]\n{text}")
    client = connect_device(service.broker_port, "rhostream/a/action/#")
    with sdk.connect_sync("a", service.broker_url) as agent:
        agent.observe(0, agent.act(0), 1, 0)
        agent.observe(0, agent.act(0, allowed=[1, 2]), 2, 0)
        agent.observe(0, (agent.act(0) + 1) % 4, 3, 0)
        agent.observe(1, 0, 4, 0)
        agent.observe_many([0, 1], [agent.act(0), agent.act(1)], [5, 6], [0, 0])
        agent.observe(0, agent.act(0, baseline=3), 7, 0)
    with sdk.connect_sync("a", service.broker_url) as agent:
        agent.decide(0).reward(8)
        agent.decide(0)
    for message in ({}, {"reward": 9, "allowed": [0]}, {"reward": 10, "executed": 1}):
        client.publish_message("rhostream/a/step/d", {"state": 0} | message)
        client.receive_message()
    assert [
        (r["reward"], r["chosen_by"], r["probability"]) for r in fetch_records(service, "a")
    ] == [
        (1, "learner", 0.25),
        (2, "learner", 0.5),
        (3, "source", None),
        (4, "source", None),
        (5, "learner", 0.25),
        (6, "learner", 0.25),
        (7, "baseline", 1),
        (8, "learner", 0.25),
        (None, "learner", 0.25),
        (9, "learner", 0.25),
        (10, "source", None),
    ]


def test_invalid_requests_get_a_specific_error(start_service):
    service = start_service()
    command = ["history", "--http", service.http_address]
    assert "no agent 'other'" in get_error_line(run_cli(*command, "other"))
    assert "'yesterday' is not a time" in get_error_line(
        run_cli(*command, "plain", "--since", "yesterday")
    )
    assert service.request_path("/api/agents/plain/history?until=nan")[0] == 400
    assert json.loads(service.request_path("/api/agents/plain/history")[1])["records"] == []


@pytest.mark.parametrize("max_rows", [0, 1, 250])
def test_the_history_retains_only_the_latest_rows(max_rows):
    bench = AgentHarness(history=max_rows)
    for start in range(0, 2000, 40):
        bench.send_messages(*([0, 0, reward, 0] for reward in range(start, start + 40)))
        (bench.write_snapshot if start % 400 else bench.simulate_crash)()
    assert [record["reward"] for record in bench.read_history()] == list(
        range(2000 - max_rows, 2000)
    )
    assert len(bench.log) <= max_rows / 40 + 2
    bench.change_settings(history=10_000)
    assert len(bench.read_history()) == max_rows


def test_empty_entries_do_not_accumulate():
    bench = AgentHarness(history=100)
    for _ in range(3000):
        bench.send_messages({"state": 0, "terminated": True}, kind="step")
    bench.write_snapshot()
    assert not bench.log


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_the_stored_log_is_trimmed(request, start_service, mosquitto, store):
    data = request.getfixturevalue("postgres").url if store == "postgres" else None
    service = start_service(TABULAR_SETTINGS + "history = 20_000", mosquitto.url, data=data)
    columns = generate_random_columns(1_500_000)
    with sdk.connect_sync("plain", mosquitto.url) as agent:
        agent.observe_many(*columns)
    service.kill()
    with closing(open_store(str(service.data_location))) as opened_store:
        assert (
            sum(len(row.data) for row in opened_store.read_log_rows("plain", 0)) < 9 * 2**20
        )  # of 16 MB
    assert_report_matches(service.start().get_report("plain"), train_on_columns(columns))
    assert [r["reward"] for r in fetch_records(service, "plain")] == columns[2][-20_000:].tolist()


def test_bin_indices_are_learned_and_marked_as_binned():
    bench = AgentHarness(states=None, state={"x": {"min": 0, "max": 8, "bins": 4}})
    columns = {
        "state": ("<u4", 3),
        "action": ("<u2", 1),
        "reward": ("<f8", 2),
        "next_state": ("<u4", 0),
    }
    message = {key: np.array([value], dtype).tobytes() for key, (dtype, value) in columns.items()}
    bench.send_messages(msgpack.packb(message | {"batch": 1, "run": "r", "seq": 0}))
    (record,) = bench.read_history()
    assert (record["state"], record["next_state"], record["binned"]) == ({"x": 7}, {"x": 1}, True)
    assert not math.isnan(bench.values[3, 1])


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.5, 2.0**60])
def test_a_raw_batch_with_an_invalid_state_is_refused(value):
    bench = AgentHarness(states=None, state={"n": "count"})
    (reply,) = bench.send_messages(
        bench.encode_batch(make_transitions([1, value], [0, 0], [0, 0], [1, 1]))
    )
    assert reply["reason"] == "bad_state"
    assert reply["message"] == f"state.n: {value} in row 1 does not fit 'count'"


def test_an_agent_round_trips_through_a_service_with_its_history(start_service, tmp_path):
    columns = generate_random_columns(3000)
    data = ["--data", tmp_path / "data"]
    agent = train_on_columns([column[:2990] for column in columns])
    for row in range(2990, 3000):
        agent.observe(*(column[row] for column in columns), source="late")
    agent.save(path := tmp_path / "trained.snapshot")
    assert "trained is restored at 3,000" in run_cli("snapshot", "restore", path, *data).stdout
    assert run_cli("snapshot", "restore", path, "--agent", "plain", *data).returncode == 0
    service = start_service(TABULAR_SETTINGS)
    assert_report_matches(service.get_report("plain"), agent)
    records = fetch_records(service, "plain")
    assert [record["reward"] for record in records] == columns[2].tolist()
    assert records[-1]["source"] == "late"

    loaded = sdk.load_agent(run_cli("snapshot", "save", "plain", *data).stdout.strip())
    for instance in (agent, loaded):
        instance.observe_many(*generate_random_columns(1500, seed=1))
    assert (loaded.transitions, loaded.rho) == (4500, agent.rho)
    np.testing.assert_array_equal(loaded.values, agent.values)


@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:-10], lambda b: b[:200], lambda b: b[:-50] + bytes(50), lambda b: b""]
)
def test_a_corrupt_file_is_refused_and_replaces_nothing(tmp_path, corrupt):
    path = tmp_path / "a.snapshot"
    data = ["--data", tmp_path / "data"]
    train_on_columns(generate_random_columns(100)).save(path)
    assert run_cli("snapshot", "restore", path, *data).returncode == 0
    train_on_columns(generate_random_columns(200)).save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(sdk.RhostreamError, match="is damaged"):
        sdk.load_agent(path)
    assert "is damaged" in get_error_line(run_cli("snapshot", "restore", path, *data))
    assert sdk.load_agent(run_cli("snapshot", "save", *data).stdout.strip()).transitions == 100


def test_a_saved_history_that_starts_with_an_empty_entry_is_complete(tmp_path):
    bench = AgentHarness(history=16)
    for message in ({}, {"reward": 1}, {"reward": 2}, {"reward": 3}):
        bench.send_messages({"state": 0} | message, kind="step")
    bench.write_snapshot()
    agent_files.write_agent(tmp_path / "a", "a", bench.state, [row.data for row in bench.log])
    with agent_files.open_agent_file(tmp_path / "a") as copy:
        rewards = [unpack_entry(row.data).transitions.reward.tolist() for row in copy.entries]
    assert rewards == [[], [1], [2], [3]]


def test_the_unnamed_source_of_a_saved_agent_can_be_evicted():
    agent = sdk.make_agent(states=4, actions=2, max_sources=1)
    agent.observe_many([0], [0], [1], [0])
    bench = AgentHarness(agent._state)
    bench.now = time.time() + 90_000
    assert (bench.send_messages([0, 0, 1, 0]), list(bench.state.sources)) == ([], ["s"])
