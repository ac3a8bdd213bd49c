"""An agent that is bound to sensor and actuator topics, tested without a broker."""

import json
from itertools import groupby
from random import Random

import pytest

from rhostream.controller.sensor_reading import SensorReading
from rhostream.core.relearning import DataLossError
from rhostream.errors import SettingsError
from rhostream.reporting.status import WorkerStatus, build_status
from rhostream.settings.agents import parse_agent_settings
from rhostream_agents import schemas
from rhostream_agents.safety.action_selection import ActionReason
from support.harness import AgentHarness

HEATING_SETTINGS = {
    "actions": ["off", "on"],
    "state": {"room": "reading"},
    "every": "15m",
    "inputs": {
        "room": {"topic": "room", "path": "temperature", "valid": [0, 40], "timeout": "1h"},
        "kwh": {"topic": "meter", "counter": True, "scale": 0.001},
    },
    "output": {"topic": "pump", "payloads": {"on": "ON", "off": "OFF"}},
    "cost": "2 * kwh + max(0, 20 - room)",
    "baseline": "'on' if room < 20.3 else 'off'",
    "fallback": "on",
}
INPUTS_WITH_RELAY = HEATING_SETTINGS["inputs"] | {"executed": {"topic": "relay"}}


def create_harness(**overrides):
    harness = AgentHarness(
        **{"algorithm": "random", "states": None, "seed": 0} | HEATING_SETTINGS | overrides
    )
    harness.now = 1_800_000_000.0
    return harness


def read_status(harness):
    return build_status(harness.processor, WorkerStatus(), harness.now)


def send_and_tick(harness, room=21, meter=0, **other_topics):
    harness.now += 60
    for topic, content in {"room": {"temperature": room}, "meter": meter, **other_topics}.items():
        harness.publish_reading(topic, content)
    return harness.run_tick()


def get_transitions(harness):
    return [(row["state"]["room"], row["action"], row["reward"]) for row in harness.read_history()]


def test_tick_completes_the_previous_step_and_sends_a_command():
    harness = create_harness()
    readings = [(19, 7000), (21, 7500), (22, 7500)]
    assert [send_and_tick(harness, room, meter) for room, meter in readings] == ["on", "off", "off"]
    assert get_transitions(harness) == [(19, "on", -2), (21, "off", 0)]
    assert (read_status(harness).acting, read_status(harness).skipped) == ("baseline", 0)


@pytest.mark.parametrize(
    ("sensor", "payload", "expected"),
    [
        ({"path": "temperature"}, '{"battery":97,"temperature":21.3}', 21.3),
        ({"path": "DS18B20-1.Temperature"}, '{"Time":"x","DS18B20-1":{"Temperature":5}}', 5),
        ({"path": "params.switch:0.apower"}, '{"params":{"switch:0":{"apower":8.9}}}', 8.9),
        ({"path": "ENERGY.Power.1"}, '{"ENERGY":{"Power":[3,4]}}', 4),
        ({"path": "a.b"}, '{"a.b":"7.5","other":nan}', 7.5),
        ({}, " 21.30\n", 21.3),
        ({}, '"21.3"', 21.3),
        ({}, "ON", 1),
        ({"path": "contact"}, '{"contact":false}', 0),
        ({"values": {"high": 0.4}}, "HIGH", 0.4),
        ({"valid": [-500, 500]}, "-127", -127),
        *(({}, text, None) for text in ("unavailable", "unknown", "nan", "None", "", "-127.00")),
        ({}, "34.56;ok", 34.56),
        ({}, "-19.5;cutoff", None),
        ({}, "21.3\0", 21.3),
        ({"path": "t"}, '{"t":21.3}\0', 21.3),
        ({"path": "t"}, '{"a":inf,"b":[-inf, NAN],"t":21.3,"c": -Infinity }', 21.3),
        ({"path": "t"}, '{"t":inf}', None),
        *(({}, text, None) for text in ("-9999", "-32768", "65535", "6553.5", "-999.0")),
        *(
            ({"path": path, "where": {"id": 7}}, payload, 19)
            for path, payload in (
                ("t", '{"id":"7","t":19}'),
                ("t", '[{"id":12,"t":4},{"id":7,"t":19}]'),
                ("tags.t", '{"id":1,"tags":[{"id":12,"t":4},{"id":7.0,"t":19}]}'),
                ("tags.0.t", '{"tags":[{"id":12,"t":4},{"id":7,"t":19}]}'),
                ("data.1", '{"id":7,"data":[4,19]}'),
            )
        ),
        ({"path": "t", "where": {"id": 7}}, '{"id":12,"t":4}', None),
        ({"path": "t", "where": {"id": 7}}, '{"t":4}', None),
        ({"path": "t", "where": {"id": 2**60}}, json.dumps({"id": 2**60 + 1, "t": 4}), None),
        ({"path": "t"}, '{"t":null}', None),
        ({"path": "t"}, "unavailable", None),
        ({}, '{"t":1}', None),
        ({"valid": [0, 40]}, "85", None),
    ],
)
def test_device_payload_formats_are_parsed(sensor, payload, expected):
    harness = create_harness(inputs={"room": {"topic": "t"} | sensor}, cost="room")
    harness.publish_reading("t", payload)
    (entry,) = read_status(harness).inputs
    assert (entry["value"], entry["problem"] is None) == (expected, expected is not None)


def test_sensor_awaits_a_message_until_any_arrives_on_its_topic():
    harness = create_harness()
    inputs = harness.processor.controller.inputs
    assert list(filter(inputs.is_awaiting_message, ["room", "kwh", "hour"])) == ["room", "kwh"]
    harness.publish_reading("room", {"wrong_path": 3})
    harness.publish_reading("meter", "unavailable")
    assert not any(map(inputs.is_awaiting_message, ["room", "kwh"]))


def test_message_without_the_path_is_ignored():
    harness = create_harness()
    harness.publish_reading("room", {"temp": 3})
    assert "no path 'temperature', but ['temp']" in read_status(harness).inputs[0]["problem"]
    send_and_tick(harness, 19)
    harness.publish_reading("room", {"linkquality": 3})
    assert (harness.run_tick(), read_status(harness).inputs[0]["value"]) == ("on", 19)


def test_invalid_reading_skips_learning_and_uses_baseline_or_fallback():
    harness = create_harness(mode="live")
    send_and_tick(harness)
    send_and_tick(harness)
    assert (send_and_tick(harness, meter="unavailable"), read_status(harness).acting) == (
        "off",
        "baseline",
    )
    assert (send_and_tick(harness, room=-127), read_status(harness).acting) == ("on", "fallback")
    assert read_status(harness).reason == "room is -127, outside 0 to 40"
    send_and_tick(harness)
    send_and_tick(harness)
    assert len(get_transitions(harness)) == 2
    actors = [harness.run_tick() and read_status(harness).acting for _ in range(5)]
    assert actors == ["learner"] * 3 + ["fallback"] * 2
    assert read_status(harness).gaps[0]["cause"] == "room is stale"
    assert read_status(harness).skipped + len(get_transitions(harness)) == 10


def measure_timeout(harness, values):
    """Send `values` 5 minutes apart, skipping None, and return the minutes until staleness."""
    for value in values:
        harness.now += 300
        if value is not None:
            harness.publish_reading("room", str(value))
    inputs = harness.processor.controller.inputs
    return next(
        minute for minute in range(2000) if inputs.get_error("room", harness.now + 60 * minute + 1)
    )


@pytest.mark.parametrize(
    ("values", "expected_minutes"),
    [
        ([21] * 5 + [20, 21] * 150, 60),
        ([21, *[None] * 9] * 40 + [21], 200),
        ([21] * 12, 60),  # also within its first day
        ([21] * 5, 26 * 60),  # too few reports for an estimate
        ([20, 21] * 300, 180),  # the sensor may report only changes
        ([20, 20, 21, 21] * 300, 180),  # or changes of another key in its message
        ([5] * 100 + [0], 26 * 60),  # zero may mean a pause in its first night
        ([21] * 300 + [None] * 150 + [21], 60),  # one outage does not mask the next
        (([21] * 100 + [None] * 95) * 2 + [21], 1856),  # an 8-hour pause every night
    ],
)
def test_default_timeout_is_estimated_from_report_intervals(values, expected_minutes):
    harness = create_harness(inputs=HEATING_SETTINGS["inputs"] | {"room": {"topic": "room"}})
    assert measure_timeout(harness, values) == expected_minutes


def test_interval_estimate_survives_restarts_and_sensor_outages():
    harness = create_harness(inputs=HEATING_SETTINGS["inputs"] | {"room": {"topic": "room"}})
    measure_timeout(harness, [21] * 300)
    harness.run_tick()
    harness.simulate_crash()
    assert measure_timeout(harness, [None] * 100 + [21]) == 60
    harness.processor.controller.record_disconnect()
    assert measure_timeout(harness, [None] * 100 + [21]) == 60
    assert measure_timeout(harness, ([None] * 23 + [21]) * 2) == 480
    assert measure_timeout(harness, [21] * 288 * 7) == 240


def test_stored_reading_without_interval_statistics_loads():
    reading = schemas.validate_schema([21.0, 5.0, None, 7, [21.0, 21.0]], SensorReading)
    assert (reading.value, reading.intervals.is_frequent) == (21, False)


def test_retained_message_does_not_refresh_a_stale_sensor_after_restart():
    harness = create_harness()
    send_and_tick(harness)
    harness.now += 7200
    harness.simulate_crash()
    harness.publish_reading("room", {"temperature": 21}, retained=True)
    assert read_status(harness).inputs[0]["problem"] == "is stale"


@pytest.mark.parametrize(
    ("totals", "expected_costs"),
    [
        ([5000, 6000, 200, 700], [2, 1]),
        ([5000, 6000, 0, 6500, 7000], [2, 1]),
        ([5000, 6000, "unavailable", 0, 1, 6500, 7000], [2, 0.002, 1]),
        ([50_000, 51_000, 50_999.9, 51_500], [2, 0, 1]),
    ],
    ids=["reset", "transient zero", "reboot", "rounding"],
)
def test_counter_input_is_the_increase_per_step(totals, expected_costs):
    harness = create_harness()
    for total in totals:
        send_and_tick(harness, meter=total)
    assert [-reward for *_, reward in get_transitions(harness)] == pytest.approx(expected_costs)


def test_fallback_acts_while_the_baselines_counter_is_invalid():
    harness = create_harness(baseline="'off' if kwh < 1 else 'on'", mode="guarded")
    actors = [
        send_and_tick(harness, meter=total) and read_status(harness).acting
        for total in (900, 950, 0, 50)
    ]
    assert actors == ["fallback", "baseline", "fallback", "baseline"]


def test_settings_change_preserves_readings_and_their_ages():
    harness = create_harness()
    send_and_tick(harness, meter=5000)
    harness.now += 7200
    harness.change_settings(inputs=HEATING_SETTINGS["inputs"] | {"more": {"topic": "more"}})
    harness.publish_reading("room", {"temperature": 21}, retained=True)
    assert [entry["problem"] for entry in read_status(harness).inputs] == [
        "is stale",
        None,
        "has not been heard",
    ]


def test_shutdown_fallback_uses_the_latest_readings():
    harness = create_harness(allow={"on": "room < 25"})
    send_and_tick(harness, 24)
    harness.publish_reading("room", {"temperature": 30})
    assert (
        harness.processor.controller.switch_to_fallback(
            harness.now, ActionReason.STOPPED
        ).running_label
        == "off"
    )


def test_executed_input_matches_table_payloads():
    payloads = {"idle": {"state": "OFF"}, "run": {"state": "ON", "on_time": 60}}
    inputs = HEATING_SETTINGS["inputs"] | {"executed": {"topic": "relay", "path": "state"}}
    output = {"topic": "set", "payloads": payloads}
    harness = create_harness(
        actions=["idle", "run"], baseline="'idle'", fallback=None, inputs=inputs, output=output
    )
    send_and_tick(harness, relay={"state": "ON"})
    send_and_tick(harness)
    assert get_transitions(harness) == [(21, "run", 0)]


def test_consumption_during_an_outage_is_not_attributed_to_one_step():
    harness = create_harness()
    send_and_tick(harness, meter=0)
    send_and_tick(harness, meter=1000)
    harness.simulate_crash()
    harness.run_tick(skipped_count=5)
    send_and_tick(harness, meter=9000)
    send_and_tick(harness, meter=9500)
    assert [reward for *_, reward in get_transitions(harness)] == [-2, -1]
    assert [gap["steps"] for gap in read_status(harness).gaps] == [1, 6]
    assert not harness.processor.controller.is_new_tick(harness.state.control.tick.time)


def test_manual_override_is_recorded_as_the_executed_action():
    harness = create_harness(inputs=INPUTS_WITH_RELAY)
    for relay in ("OFF", "ON", "ON", "OFF"):
        assert send_and_tick(harness, relay=relay) == "off"
    assert [(row["action"], row["chosen_by"]) for row in harness.read_history()] == [
        ("on", "source"),
        ("on", "source"),
        ("off", "baseline"),
    ]


def test_allow_overrides_hold_and_both_survive_restarts():
    harness = create_harness(
        mode="live", hold={"on": "45m", "off": "30m"}, allow={"off": "room > 18.5"}
    )
    rng = Random(0)
    rooms = []
    commands = []
    for _ in range(600):
        rooms.append(18 if rng.random() < 0.05 else 21)
        commands.append(send_and_tick(harness, rooms[-1]))
        if rng.random() < 0.1:
            harness.simulate_crash()
    assert all(command == "on" for room, command in zip(rooms, commands, strict=True) if room == 18)
    end_index = 0
    lengths = {"on": [], "off": []}
    for command, run in groupby(commands):
        end_index += (length := len(list(run)))
        if end_index < len(rooms) and (rooms[end_index] != 18 or command == "on"):
            lengths[command].append(length)
    assert (min(lengths["on"]), min(lengths["off"])) == (3, 2)
    assert {row["state"]["held"] for row in harness.read_history()} == {0, 1, 2, 3}


def test_planner_accounts_for_hold():
    """Running pays 1 while the price is low, and costs 3 in the step after."""
    settings = {"state": {"low": 2}, "inputs": {"low": {"topic": "low"}}, "baseline": None}
    settings |= {"cost": "(action == 'on') * (3 - 4 * low)", "mode": "live", "algorithm": None}
    for hold, expected_fraction in (({}, 0.5), ({"on": "30m"}, 0)):
        harness = create_harness(**settings, hold=hold)
        commands = []
        for index in range(1500):
            harness.publish_reading("low", index % 2)
            commands.append(harness.run_tick())
        assert commands[-400:].count("on") / 400 == pytest.approx(expected_fraction, abs=0.06)


def test_clock_formula_and_last_action_inputs():
    inputs = {
        "hour": {"clock": "hour", "zone": "Asia/Kolkata"},
        "room": {"formula": "(a + b) / 2"},
        "a": {"topic": "a"},
        "b": {"formula": "a + 2"},
    }
    rule = "'on' if room < 20 or (last_action == 'on' and room < 22) else 'off'"
    state = {"room": "reading", "hour": {"period": 24}}
    harness = create_harness(inputs=inputs, state=state, baseline=rule, cost="next.b - b")
    assert [send_and_tick(harness, a=a) for a in (18, 20, 22, 20)] == ["on", "on", "off", "off"]
    assert harness.read_history()[0]["state"] == {"room": 19, "hour": 13.75}
    assert [reward for *_, reward in get_transitions(harness)] == [-2, -2, 2]


def test_agent_without_output_learns_but_sends_no_commands():
    harness = create_harness(output=None, inputs=INPUTS_WITH_RELAY)
    assert [send_and_tick(harness, relay="on") for _ in range(3)] == [None] * 3
    assert [action for _, action, _ in get_transitions(harness)] == ["on", "on"]
    assert (read_status(harness).mode, read_status(harness).acting) == ("shadow", "nobody")


def test_learner_switch_survives_restart_and_does_not_override_the_mode():
    harness = create_harness(mode="live")
    assert harness.send_messages(b"off", kind="learner", source="set") == []
    harness.simulate_crash()
    assert {send_and_tick(harness) for _ in range(30)} == {"off"}
    assert (
        harness.send_messages(b"perhaps", kind="learner", source="set")[0]["reason"] == "bad_value"
    )
    harness.send_messages(b"ON", kind="learner", source="set")
    assert {send_and_tick(harness) for _ in range(30)} == {"off", "on"}
    harness.change_settings(mode="shadow")
    harness.send_messages(b"ON", kind="learner", source="set")
    assert {send_and_tick(harness) for _ in range(30)} == {"off"}


def test_changed_cost_is_recomputed_from_logged_inputs():
    settings = {"algorithm": "q-learning", "state": {"room": {"min": 0, "max": 40, "bins": 2}}}
    settings["mode"] = "shadow"
    reconfigured = create_harness(**settings)
    reference = create_harness(**settings, cost="5 * kwh")
    for harness in (reconfigured, reference):
        for meter in range(0, 9000, 1000):
            send_and_tick(harness, meter=meter)
    reconfigured.change_settings(cost="5 * kwh")
    assert json.dumps(reconfigured.values.tolist()) == json.dumps(reference.values.tolist())
    with pytest.raises(DataLossError, match="lack an input"):
        reconfigured.change_settings(
            cost="kwh * price", inputs=HEATING_SETTINGS["inputs"] | {"price": {"topic": "p"}}
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"baseline": None}, 'set mode = "live"'),
        ({"every": None}, "inputs: needs the time between"),
        ({"every": "15 minutes"}, "every: '15 minutes' is not a time"),
        ({"every": 900}, "every: must be a time in quotes"),
        ({"cost": None}, "needs a formula for the cost"),
        ({"cost": "kwhs"}, "did you mean 'kwh'"),
        ({"state": {"rooms": "reading", "room": "reading"}}, "state.rooms: has no input"),
        ({"inputs": HEATING_SETTINGS["inputs"] | {"room": {"topic": "a/#"}}}, "is not one topic"),
        ({"inputs": HEATING_SETTINGS["inputs"] | {"room": {"topic": "pump"}}}, "is the output's"),
        (
            {"inputs": HEATING_SETTINGS["inputs"] | {"room": {"topic": "a", "pth": "b"}}},
            "did you mean 'path'",
        ),
        ({"inputs": HEATING_SETTINGS["inputs"] | {"room": {"formula": "room"}}}, "names itself"),
        (
            {"inputs": HEATING_SETTINGS["inputs"] | {"h": {"clock": "hour", "zone": "../x"}}},
            "not a time zone",
        ),
        ({"output": {"topic": "p", "payloads": {"on": 1}}}, "has nothing for 'off'"),
        ({"output": None, "baseline": None}, "to know what ran"),
        ({"hold": {"of": "1h"}}, "hold: 'of' is not one of"),
        ({"fallback": "auto"}, "fallback: 'auto' is not one of"),
        (
            {"inputs": HEATING_SETTINGS["inputs"] | {"a": {"topic": "a", "where": {"b": {}}}}},
            "a.where.b: must",
        ),
        ({"meters": ["kwh"]}, "meters: is not a setting"),
    ],
)
def test_invalid_settings_raise_a_specific_error(overrides, message):
    with pytest.raises(SettingsError, match=message):
        parse_agent_settings(
            "a",
            {
                key: value
                for key, value in (HEATING_SETTINGS | overrides).items()
                if value is not None
            },
        )


def create_device_harness(**settings):
    state = {"room": {"min": 0, "max": 40, "bins": 4}, "wind": "reading"}
    return AgentHarness(states=None, state=state, actions=["off", "on"], **settings)


@pytest.mark.parametrize("invalid_value", [None, "unavailable", -127, -9999, -32768])
def test_device_with_invalid_reading_receives_an_error_and_a_safe_action(invalid_value):
    harness = create_device_harness(baseline="'on' if room < 20 else 'off'", fallback="on")

    def send_step(room, wind, **extra_keys):
        return harness.send_messages(
            {"state": {"room": room, "wind": wind}, "reward": 1, **extra_keys}, kind="step"
        )

    send_step(25, 0)
    error, reply = send_step(25, invalid_value)
    assert (reply["action"], error["message"][:11]) == ("off", "state.wind:")
    assert send_step(invalid_value, 0)[1]["action"] == "on"
    assert send_step(invalid_value, 0, baseline="off")[1]["action"] == "off"
    for room in (25, 40, 41):
        send_step(room, 0)
    assert (
        harness.agent.statistics.transition_count,
        harness.agent.missing_rewards.total_missing,
    ) == (
        2,
        0,
    )
    assert read_status(harness).out_of_range_by_field == {"room": 1}


def test_slow_device_keeps_its_first_transition_and_counts_as_active():
    harness = AgentHarness()
    for hour in range(3):
        harness.now = 3600.0 * hour
        harness.send_messages({"state": 0, "reward": 1}, kind="step")
        harness.now += 3000
        harness.send_messages()
    assert (
        harness.agent.statistics.transition_count,
        harness.agent.missing_rewards.total_missing,
    ) == (
        2,
        0,
    )
    assert read_status(harness).active_sources == 1
    harness.now += 4 * 3600
    assert read_status(harness).active_sources == 0
