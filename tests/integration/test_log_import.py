"""Log import: supported layouts, and deduplication of uploaded steps."""

import csv
import json
import signal
from functools import partial

import msgpack
import numpy as np
import pytest

import rhostream
from rhostream.core.relearning import DataLossError
from rhostream.log_import.file_reader import InvalidLogError
from rhostream.log_import.log_reader import read_log
from rhostream.log_import.table import LogLayout
from rhostream.log_import.time_parsing import TimeNotation
from rhostream.log_import.upload import upload_log
from rhostream.mqtt.broker import find_broker
from rhostream.settings.agents import parse_agent_settings
from rhostream.settings.files import read_settings
from support.harness import AgentHarness
from support.servers import wait_until

START_TIME = 1_700_000_100  # a multiple of 15 minutes
TABLE_SETTINGS = {"actions": ["off", "on"], "state": {"room": "reading"}}
BOUND_CONFIG = """
[agents.heat]
actions = ["off", "on"]
state.room = { min = 15, max = 25, bins = 1 }
every = "15m"
inputs.room = { topic = "room" }
inputs.kwh = { topic = "meter", counter = true }
inputs.executed = { topic = "relay" }
cost = "0.3 * kwh"
"""
RECORDS = [{"room": 19 + n, "action": "on", "reward": -n} for n in range(3)]


def ignore_progress(fraction):
    pass


def make_layout(time_column=None, unit_seconds=None, pattern=None):
    return LogLayout(
        action_column=None,
        reward_column=None,
        is_cost=False,
        time_column=time_column,
        duration_unit_seconds=unit_seconds,
        time_notation=TimeNotation(pattern=pattern),
    )


def read_file(path, content, settings=TABLE_SETTINGS, **layout_options):
    path.write_text(content)
    return read_log(
        path, parse_agent_settings("a", settings), make_layout(**layout_options), ignore_progress
    )


@pytest.mark.parametrize("header", ["terminals,timeouts", "terminal,timeout", "dones,truncations"])
def test_episode_columns_of_offline_datasets_are_recognised(tmp_path, header):
    rows = "17,on,-1,False,False\n18,on,10,True,False\n17,on,-2,0,0\n16,on,-3,0,1\n17,on,5,1,0"
    log = read_file(tmp_path / "log.csv", f"room,action,reward,{header}\n{rows}")
    assert log.transitions.reward.tolist() == [-1, 10, -2, 5]


@pytest.mark.parametrize(("column", "cell"), [("timeout", "true"), ("timeouts", "30")])
def test_unrelated_timeout_column_is_ignored(tmp_path, column, cell):
    content = f"room,action,reward,{column}\n" + f"17,on,-1,{cell}\n" * 3
    assert len(read_file(tmp_path / "log.csv", content).transitions) == 2


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("envelope", [{"data": RECORDS}, {"count": 3, "result": {"rows": RECORDS}}])
def test_records_in_a_json_envelope_are_read(tmp_path, envelope, indent):
    log = read_file(tmp_path / "log.json", json.dumps(envelope, indent=indent))
    assert log.transitions.reward.tolist() == [0, -1]


def test_envelope_with_two_arrays_is_rejected(tmp_path):
    with pytest.raises(InvalidLogError, match=r"has several: \['a', 'b'\]"):
        read_file(tmp_path / "log.json", json.dumps({"a": RECORDS, "b": RECORDS}))


@pytest.mark.parametrize("column", ["time", "date"])
@pytest.mark.parametrize("pattern", [None, "%H:%M", "%Y-%m-%d", "%Y-%m-%d %H:%M"])
def test_date_and_time_columns_are_joined(tmp_path, column, pattern):
    times = ["2027-01-15,23:30", "2027-01-15,23:45", "2027-01-16,00:00", "2027-01-16,00:15"]
    content = "Date,Time,room,action,reward\n" + "".join(
        f"{time},20,on,{index}\n" for index, time in enumerate(times)
    )
    log = read_file(
        tmp_path / "log.csv", content, time_column=column, unit_seconds=60, pattern=pattern
    )
    assert log.transitions.reward.tolist() == [0, 1, 2]
    assert log.transitions.duration.tolist() == [15] * 3


def test_times_without_a_date_are_not_sorted_across_midnight(tmp_path):
    content = "time,room,action,reward\n23:30,20,on,0\n23:45,20,on,1\n00:00,20,on,2\n"
    with pytest.raises(InvalidLogError, match=r"line 4.* pass midnight"):
        read_file(tmp_path / "log.csv", content, time_column="time", pattern="%H:%M")


def test_error_codes_in_a_table_are_missing_values(tmp_path):
    rooms = [19, 20, -9999, 21, 22, 6553.5, 20, 19]
    content = "room,action,reward\n" + "".join(f"{room},on,1\n" for room in rooms)
    assert read_file(tmp_path / "log.csv", content).transitions.state[:, 0].tolist() == [19, 21, 20]


CLIMATE_SETTINGS = TABLE_SETTINGS | {
    "every": "15m",
    "inputs": {
        "room": {"topic": "a", "path": "current_temperature", "entity": "climate.room"},
        "executed": {"topic": "a", "path": "hvac_action", "entity": "climate.room"}
        | {"values": {"heating": "on", "idle": "off"}},
        "outside": {"topic": "b", "path": "temperature"},
    },
    "cost": "room + outside",
}


@pytest.mark.parametrize(("suffix", "room"), [("csv", 19.5), ("csv", '"19,5"'), ("json", 19.5)])
def test_entity_attributes_are_read_by_path(tmp_path, suffix, room):
    names = ["current_temperature", "hvac_action", "temperature"]
    changes = [(START_TIME, [19, "heating", 21]), (START_TIME + 900, [20, "idle", 21])]
    changes.append((START_TIME + 1800, [room, "idle", 21]))
    lines = [f"entity_id,state,last_changed,{','.join(names)}", f"sensor.outside,5,{START_TIME}"]
    lines += [f"climate.room,heat,{time},{','.join(map(str, row))}" for time, row in changes]
    records = [{"entity_id": "sensor.outside", "state": "5", "last_updated": START_TIME}] + [
        {
            "entity_id": "climate.room",
            "state": "heat",
            "last_changed": START_TIME,
            "last_updated": time,
        }
        | {"attributes": dict(zip(names, row, strict=True))}
        for time, row in changes
    ]
    content = "\n".join(lines) if suffix == "csv" else json.dumps(records)
    rows = read_file(tmp_path / f"log.{suffix}", content, CLIMATE_SETTINGS).transitions
    assert (rows.action.tolist(), rows.reward.tolist()) == ([1, 0], [-24, -25])


@pytest.mark.parametrize("start", ["room,action,reward\n", '{"room": "'])
def test_overlong_line_is_rejected(tmp_path, monkeypatch, start):
    monkeypatch.setattr("rhostream.limits.MAX_LINE_CHARACTERS", 100_000)
    monkeypatch.setattr("rhostream.limits.MAX_JSON_LINE_CHARACTERS", 100_000)
    with pytest.raises(InvalidLogError, match="a line has over 100,000 characters"):
        read_file(tmp_path / "log.txt", start + "9" * 200_000)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_block_boundaries_do_not_split_lines(tmp_path, monkeypatch, newline):
    content = newline.join(["room,action,reward", *(f"20,on,{n}" for n in range(12)), "x,on,1"])
    for block_size in range(1, 24):
        monkeypatch.setattr("rhostream.log_import.file_reader.CHARACTERS_PER_BLOCK", block_size)
        with pytest.raises(InvalidLogError, match="line 14, column 'room'"):
            read_file(tmp_path / "log.csv", content)


def upload_rows(service, rows, source=None, time_column=None):
    with (path := service.directory / "log.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    (settings,) = read_settings(service.config_path).values()
    log = read_log(path, settings, make_layout(time_column), ignore_progress)
    return upload_log(log, settings, find_broker(service.broker_url), None, ignore_progress, source)


def make_history(steps, start=START_TIME, every=900):
    """Return a history in which the relay toggles every 3 steps and the meter adds 1 per step."""
    rows = [("time", "topic", "payload")]
    for step in steps:
        values = {"room": 20, "meter": 500 + step, "relay": "on" if step // 3 % 2 else "off"}
        rows += [(start + every * step, topic, value) for topic, value in values.items()]
    return rows


def change_settings(service, config):
    relearn_count = service.log.count("has relearned")
    service.config_path.write_text(config)
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: service.log.count("has relearned") > relearn_count)


def test_imported_history_is_relearned_and_deduplicated_after_a_cost_change(start_service):
    service = start_service(BOUND_CONFIG)
    assert upload_rows(service, make_history(range(41))) == 40
    assert service.get_report("heat")["rho"] == pytest.approx(-0.3)
    change_settings(service, BOUND_CONFIG.replace("0.3 * kwh", "kwh"))
    assert service.get_report("heat")["rho"] == pytest.approx(-1)
    service.kill()
    assert upload_rows(service.start(), make_history(range(51))) == 10


def test_overlapping_histories_are_learned_once_with_a_hold(start_service):
    service = start_service(BOUND_CONFIG + 'hold.on = "45m"')
    assert upload_rows(service, make_history(range(21))) == 20
    assert upload_rows(service, make_history(range(10, 31))) == 10
    assert [upload_rows(service, make_history(range(21)), "attic") for _ in range(2)] == [20, 0]


def test_steps_observed_live_are_not_imported(start_service, mosquitto, connect_device):
    client = connect_device(mosquitto.port)
    for topic, value in (("room", 20), ("meter", 500), ("relay", b"on")):
        client.publish_message(topic, value, retain=True)
    service = start_service(BOUND_CONFIG.replace("15m", "0.25s"), mosquitto.url)
    wait_until(lambda: service.get_report("heat")["transitions"] >= 4)
    records = json.loads(service.request_path("/api/agents/heat/history")[1])["records"]
    observed_ticks = {int(record["time"] * 4) for record in records[:4]}
    start = (min(observed_ticks) - 20) / 4
    steps = range(max(observed_ticks) - min(observed_ticks) + 21)
    assert upload_rows(service, make_history(steps, start, 0.25)) == len(steps) - 1 - len(
        observed_ticks
    )


@pytest.mark.parametrize("time_column", ["day", None])
def test_table_is_deduplicated_after_a_correction_and_after_relearning(start_service, time_column):
    config = '[agents.a]\nactions = ["off", "on"]\nstate = { room = "reading", fan = ["a", "b"] }\n'
    service = start_service(config + 'cost = "room"')
    send_rows = partial(upload_rows, service, time_column=time_column)
    rows = [["day", "room", "fan", "action"], *([n, n % 7, "ab"[n % 2], "on"] for n in range(61))]
    assert send_rows(rows[:42]) == 40
    assert send_rows(rows[:42], time_column=None if time_column else "day") == 0
    rows[9][1] = 19.5
    assert send_rows(rows[:52]) == 10
    config = config.replace('"off", "on"', '"on", "off"').replace('"a", "b"', '"b", "a"')
    change_settings(service, config + 'cost = "2 * room"')
    assert send_rows(rows) == 10
    assert service.get_report("a")["transitions"] == 60


def test_steps_discarded_by_relearning_can_be_imported_again(start_service):
    config = '[agents.a]\nactions = ["off", "on"]\nstate.room = "reading"\n'
    service = start_service(config)
    rows = [["room", "wind", "action", "reward"], *([n, 1, "on", n] for n in range(21))]
    assert upload_rows(service, rows) == 20
    service.config_path.write_text(extended_config := config + 'state.wind = "reading"\n')
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "accept_loss" in service.log)
    token = service.log.split('accept_loss = "')[1][:8]
    change_settings(service, extended_config + f'accept_loss = "{token}"')
    assert [upload_rows(service, rows) for _ in range(2)] == [20, 0]


def test_changing_the_step_length_discards_earlier_steps():
    inputs = {"room": {"topic": "room"}}
    binding = {"states": None, "every": "15m", "inputs": inputs, "cost": "room", "baseline": "'on'"}
    bench = AgentHarness(**TABLE_SETTINGS | binding)
    for _ in range(5):
        bench.publish_reading("room", "20")
        bench.run_tick()
    expected_message = r"every changed .* 4 transitions that are steps of 900 s"
    with pytest.raises(DataLossError, match=expected_message) as error_info:
        bench.change_settings(every="5m")
    bench.change_settings(every="5m", accept_loss=str(error_info.value).split('"')[1])
    assert np.isnan(bench.values).all()


@pytest.mark.parametrize(
    "change",
    [
        {"import": "delete"},
        {"logs": []},
        {"rows": b"\xc1"},
        {"steps": [b"123", {}, b"", None]},
        {"steps": [bytes(8), {"action": b""}, b"", None]},
        {"inputs": {"kwh": b"1"}},
    ],
)
def test_malformed_upload_is_rejected(change):
    message = {"import": "upload", "echo": 1, "steps": [bytes(8), {}, b"", None], "logs": ["a"]}
    (reply,) = AgentHarness().send_messages(
        msgpack.packb(message | {"rows": b"", "inputs": {}} | change)
    )
    assert reply["reason"] == "malformed"


def test_format_2_upload_is_recognised_by_its_run_name(start_service):
    """In format 2, the run's name is a hash of the log, and the source is named after the run."""
    service = start_service('[agents.a]\nactions = ["off", "on"]\nstate.room = "reading"')
    rows = [["room", "action", "reward"], [19.5, "on", -1], [20, "off", 0], [21, "on", -2]]
    run = "9f0fb10b5c3ea14f4d51377a"
    with rhostream.connect_sync("a", service.broker_url, f"replay-{run}", run=run) as agent:
        agent.observe_many([19.5, 20], ["on", "off"], [-1, 0], [20, 21])
    assert upload_rows(service, rows) == 0
