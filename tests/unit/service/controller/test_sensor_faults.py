"""Faulty sensors, meters, relays and clocks. Each recording is run live and replayed."""

import csv
import json
from random import Random

import pytest

from rhostream.errors import SettingsError
from rhostream.log_import.file_reader import InvalidLogError
from rhostream.log_import.log_reader import read_log
from rhostream.log_import.table import LogLayout
from rhostream.reporting.status import WorkerStatus, build_status
from rhostream.settings.files import read_settings
from rhostream_agents.safety.action_selection import ActionReason
from support.harness import AgentHarness

START_TIME = 1_800_000_000.0
STEP_SECONDS = 900
INPUTS = {
    "room": {"topic": "room"},
    "kwh": {"topic": "meter", "counter": True},
    "executed": {"topic": "relay"},
}
PASSIVE_SETTINGS = {
    "algorithm": "random",
    "states": None,
    "actions": ["off", "on"],
    "state": {"room": "reading"},
    "every": "15m",
    "inputs": INPUTS,
    "cost": "kwh",
}
CONTROL_SETTINGS = {
    "inputs": {"room": {"topic": "room"}},
    "cost": "max(0, 20 - room)",
    "output": {"topic": "pump"},
    "baseline": "'on' if room < 20.3 else 'off'",
    "fallback": "off",
    "mode": "shadow",
}


def create_harness(**overrides):
    harness = AgentHarness(**PASSIVE_SETTINGS | overrides)
    harness.now = START_TIME - 1
    return harness


def read_status(harness):
    return build_status(harness.processor, WorkerStatus(), harness.now)


def send_and_tick(harness, **values):
    harness.now += 60 * (harness.now > START_TIME)
    for topic, value in values.items():
        harness.publish_reading(topic, str(value))
    return harness.run_tick()


def build_recording(totals, relay=None, rooms=None):
    """Return (step, topic, value) rows. A total of None is not reported."""
    rows = [(index, "meter", total) for index, total in enumerate(totals) if total is not None]
    rows += [(index, "room", room) for index, room in enumerate(rooms or [20] * len(totals))]
    return sorted(rows + [(step, "relay", label) for step, label in (relay or {0: "on"}).items()])


def run_live(recording, **overrides):
    harness = create_harness(**overrides)
    tick_count = 0
    for step, topic, value in [*recording, (recording[-1][0] + 0.5, "unused", 0)]:
        while tick_count < step:
            harness.run_tick()
            tick_count += 1
        harness.now = START_TIME + STEP_SECONDS * step
        harness.publish_reading(topic, str(value))
    return harness


def replay_recording(tmp_path, recording, **overrides):
    with (path := tmp_path / "log.csv").open("w") as file:
        rows = [
            (START_TIME + STEP_SECONDS * step, topic, value) for step, topic, value in recording
        ]
        csv.writer(file).writerows([("time", "topic", "payload"), *rows])
    return read_log(
        path, create_harness(**overrides).state.settings, LogLayout(None, None, False), id
    )


def get_costs(tmp_path, recording, **overrides):
    live_costs = [-record["reward"] for record in run_live(recording, **overrides).read_history()]
    assert (
        -replay_recording(tmp_path, recording, **overrides).transitions.reward
    ).tolist() == live_costs
    return live_costs


@pytest.mark.parametrize("start", [0, 1, 2, 8])
@pytest.mark.parametrize("length", [1, 3, 20])
@pytest.mark.parametrize("offset", [-270, -811, 5000])
def test_temporary_meter_offset_skips_only_its_first_and_last_step(tmp_path, start, length, offset):
    totals = [812 + index / 2 + offset * (start <= index < start + length) for index in range(40)]
    assert get_costs(tmp_path, build_recording(totals)) == [0.5] * (37 if start else 38)


@pytest.mark.parametrize("stuck_total", [0, 6553.5])
@pytest.mark.parametrize("start", [1, 8])
def test_stuck_meter_does_not_produce_zero_costs(tmp_path, start, stuck_total):
    totals = [
        stuck_total if start <= index < start + 10 else 812 + index / 2 for index in range(30)
    ]
    assert get_costs(tmp_path, build_recording(totals)) == [0.5] * 18


def test_small_decrease_of_an_idle_meter_adds_no_cost(tmp_path):
    totals = [811.5, 812, 812.5, 813, 813, 812.7, 812.7, 813, 813]
    assert get_costs(tmp_path, build_recording(totals, {0: "on", 3: "off"})) == [0.5] * 3 + [0] * 3


def test_small_decrease_of_a_large_total_is_not_jitter(tmp_path):
    totals = [40_800 + index / 2 - 3 * (8 <= index < 20) for index in range(30)]
    assert get_costs(tmp_path, build_recording(totals)) == [0.5] * 27


@pytest.mark.parametrize(
    ("totals", "expected"),
    [
        ([0, 0.5, 0, 0.5, 1], [0.5] * 3),
        ([9000, 9000.25, 9000.5, 9060.5, 9120.5, 9180.5], [0.25, 0.25, 60, 60]),
    ],
    ids=["daily total", "large load"],
)
def test_valid_increases_are_counted(tmp_path, totals, expected):
    assert get_costs(tmp_path, build_recording(totals)) == expected


METER_TIMEOUT_SETTINGS = {"inputs": INPUTS | {"kwh": INPUTS["kwh"] | {"timeout": "1h"}}}


@pytest.mark.parametrize("initial_idle_steps", [0, 10])
def test_idle_meter_is_not_stale(tmp_path, initial_idle_steps):
    totals = [812, *[None] * initial_idle_steps, 812.5, 813, 813.5, *[None] * 20, 814, 814.5]
    switches = {0: "on", 3: "off", 23: "on"}
    relay = {0: "off"} | {initial_idle_steps + step: label for step, label in switches.items()}
    expected = [0] * initial_idle_steps + [0.5] * 3 + [0] * 20 + [0.5] * 2
    assert get_costs(tmp_path, build_recording(totals, relay), **METER_TIMEOUT_SETTINGS) == expected


@pytest.mark.parametrize(
    ("totals", "relay"),
    [([812, 812.5, 813], {0: "on"}), ([812, 812, 812], {0: "off"})],
    ids=["under load", "periodic reports"],
)
def test_failed_meter_is_stale(totals, relay):
    harness = run_live(build_recording(totals + [None] * 20, relay), **METER_TIMEOUT_SETTINGS)
    assert (len(harness.read_history()), read_status(harness).gaps[0]["cause"]) == (
        5,
        "kwh is stale",
    )


def test_meter_with_a_period_longer_than_a_step_is_refused(tmp_path):
    totals = [None if index % 4 else 812 + index / 4 for index in range(49)]
    recording = build_recording(
        totals, {step: "off" if step % 4 else "on" for step in range(0, 48, 2)}
    )
    with pytest.raises(
        InvalidLogError, match="kwh reports only every 60 min, which is longer than `every`"
    ):
        replay_recording(tmp_path, recording)
    harness = run_live(recording)
    assert len(harness.read_history()) == 7  # until its second interval shows the period
    assert "kwh reports only every 60 min" in read_status(harness).health.troubles[0].text


def record_thermostat(seed, report_steps, resolution, standby=0.0):
    """Return four days of random switching with a long idle period, and the energy consumed.

    The load takes 0.5 kWh a step, and the meter reports only changes.
    """
    rng = Random(seed)
    rows = []
    total = 812.0
    reported_total = None
    is_on = False
    next_switch_step = 0.0
    for minute in range(4 * 1440 + 1):
        if (step := minute / 15) >= next_switch_step:
            is_on = not is_on and not 120 < step < 280
            next_switch_step = step + rng.uniform(1.5, 7)
            rows.append((step, "relay", "on" if is_on else "off"))
        rounded_total = round(total // resolution * resolution, 6)
        if minute % round(15 * report_steps) == 0 and rounded_total != reported_total:
            rows.append((step, "meter", reported_total := rounded_total))
        rows += [(step, "room", 20)] * (minute % 15 == 0)
        total += (0.5 * is_on + standby) / 15
    return rows, total - 812


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("resolution", "standby"), [(0.01, 0), (0.1, 0.001), (1, 0)])
def test_healthy_meter_skips_no_step_under_a_thermostat(tmp_path, seed, resolution, standby):
    recording, energy = record_thermostat(seed, 1 / 15, resolution, standby)
    costs = get_costs(tmp_path, recording)
    assert (len(costs), sum(costs)) == (4 * 96, pytest.approx(energy, abs=resolution + 0.05))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("report_steps", [2, 4])
def test_slow_meter_is_refused_under_a_thermostat(tmp_path, seed, report_steps):
    with pytest.raises(InvalidLogError, match=f"reports only every {15 * report_steps} min"):
        replay_recording(tmp_path, record_thermostat(seed, report_steps, 0.01)[0])


def test_dropouts_do_not_make_a_constant_tariff_stale():
    overrides = {
        "inputs": CONTROL_SETTINGS["inputs"] | {"price": {"topic": "price"}},
        "cost": "price",
    }
    harness = create_harness(**CONTROL_SETTINGS | overrides)
    for step in range(96 * 6):
        for price in ("unavailable", 0.3) * 6 if step in (0, 70, 72) else ():
            harness.now += 45
            harness.publish_reading("price", str(price))
        send_and_tick(harness, room=20)
    assert read_status(harness).skipped == 0


def test_relay_that_pulses_within_a_step_is_refused(tmp_path):
    pulse = {0.3: "on", 0.7: "off"}
    relay = {0: "off"} | {step + phase: pulse[phase] for step in range(16) for phase in pulse}
    recording = build_recording([812 + index / 5 for index in range(17)], relay)
    cause = "executed is 'on' for 40% of the step, so `every` is too long"
    with pytest.raises(InvalidLogError, match=cause):
        replay_recording(tmp_path, recording)
    harness = run_live(recording)
    assert harness.read_history() == []
    assert cause in read_status(harness).health.troubles[0].text


def test_mid_step_switch_is_recorded_as_the_longer_action():
    harness = run_live(build_recording([812] * 5, {0: "off", 1.3: "on", 2.7: "off"}))
    assert [record["action"] for record in harness.read_history()] == ["off", "on", "on", "off"]


def test_error_codes_exclude_adjacent_steps(tmp_path):
    rooms = [19, 19.5, 19, -9999, 19, 19.5, -32768, 19.5, 19]
    recording = build_recording([812] * 9, rooms=rooms)
    assert get_costs(tmp_path, recording, cost="20 - room") == [1, 0.5, 1, 0.5]


@pytest.mark.parametrize("values", [[-9999], [-32768], [1e6], [-273.1, -273.2, -273.3, -273.4]])
def test_persistent_outlier_stays_invalid(values):
    harness = create_harness(**CONTROL_SETTINGS)
    assert [send_and_tick(harness, room=room) for room in (19, 19.5, 20)] == ["on"] * 3
    for index in range(200):
        assert send_and_tick(harness, room=values[index % len(values)]) == "off"
        if index == 100:
            harness.simulate_crash()
    assert (read_status(harness).acting, read_status(harness).health.state) == (
        "fallback",
        "bad input",
    )
    assert send_and_tick(harness, room=19) == "on"


@pytest.mark.parametrize(("room", "command"), [(-25, "on"), (150, "off")])
def test_extreme_but_plausible_reading_reaches_the_baseline(room, command):
    harness = create_harness(**CONTROL_SETTINGS)
    commands = [send_and_tick(harness, room=value) for value in [21] * 20 + [room]]
    assert (commands[-1], read_status(harness).acting) == (command, "baseline")


@pytest.mark.parametrize(
    "watts", [[-3000, 2000, -127], [9000, 9800, 9999], [2, 2, 2, 2010, 1990, 2, 2005]]
)
def test_power_meter_readings_are_not_outliers(watts):
    harness = create_harness(**CONTROL_SETTINGS)
    for value in watts:
        send_and_tick(harness, room=value)
    assert read_status(harness).inputs[0]["value"] == watts[-1]


def test_empty_array_invalidates_its_input():
    harness = create_harness(
        **CONTROL_SETTINGS | {"inputs": {"room": {"topic": "room", "path": "tags.0.t"}}}
    )
    harness.publish_reading("room", {"tags": [{"t": 19}]})
    assert harness.run_tick() == "on"
    harness.publish_reading("room", {"tags": []})
    assert (harness.run_tick(), read_status(harness).acting) == ("off", "fallback")


def test_where_ignores_another_sensor_on_the_topic(tmp_path):
    inputs = INPUTS | {"room": {"topic": "room", "path": "t", "where": {"id": 7}}}
    recording = build_recording([812] * 4, rooms=[json.dumps({"id": 7, "t": 19})] * 4)
    recording += [(step + 0.001, "room", json.dumps({"id": 12, "t": 4})) for step in range(3)]
    assert get_costs(tmp_path, sorted(recording), inputs=inputs, cost="room") == [19] * 3


@pytest.mark.parametrize(
    "interrupt",
    [AgentHarness.simulate_crash, lambda harness: harness.processor.controller.record_disconnect()],
)
def test_executed_is_unknown_after_an_outage_until_it_is_reported(interrupt):
    harness = create_harness()
    send_and_tick(harness, room=20, meter=812, relay="off")
    interrupt(harness)  # meanwhile, the relay is switched on
    for index in range(11):
        send_and_tick(harness, room=20, meter=813 + index)
    assert harness.read_history() == []
    assert "executed has not been heard since" in read_status(harness).health.troubles[0].text
    for index in range(3):
        send_and_tick(harness, room=20, meter=824 + index, relay="on")
    assert [record["action"] for record in harness.read_history()] == ["on", "on"]


@pytest.mark.parametrize("is_in_state", [False, True])
def test_tariff_that_is_constant_over_the_weekend_stays_valid(is_in_state):
    overrides = {
        "inputs": CONTROL_SETTINGS["inputs"] | {"price": {"topic": "price"}},
        "cost": "price",
    }
    overrides["state"] = {"room": "reading"} | ({"price": "reading"} if is_in_state else {})
    harness = create_harness(**CONTROL_SETTINGS | overrides)
    prices_by_step = {
        96 * day + step: price for day in range(5) for step, price in ((28, 0.3), (88, 0.2))
    }
    for step in range(96 * 7 + 28):
        price = {0: 0.2, **prices_by_step}.get(step)
        send_and_tick(harness, room=20, **({"price": price} if price else {}))
    assert read_status(harness).skipped == 0


def test_sensor_with_only_a_retained_message_is_reported_within_hours():
    harness = create_harness(**CONTROL_SETTINGS)
    harness.publish_reading("room", "19", retained=True)
    for _ in range(14):
        harness.run_tick()
    assert "room has been silent for 3 h" in read_status(harness).health.troubles[0].text


@pytest.mark.parametrize(("seconds", "second_command"), [(3000, "on"), (7200, "off")])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_backward_clock_step_preserves_commands_and_ages(seconds, second_command, is_restarted):
    inputs = {"room": {"topic": "room", "timeout": "1h"}}
    harness = create_harness(**CONTROL_SETTINGS | {"inputs": inputs, "hold": {"on": "30m"}})
    assert [send_and_tick(harness, room=19), harness.run_tick(), harness.run_tick()] == ["on"] * 3
    harness.now -= seconds
    if is_restarted:
        harness.simulate_crash()
    ticker = harness.processor.controller
    ticker.sync_clock(harness.now)
    assert read_status(harness).inputs[0]["age"] == pytest.approx(2 * STEP_SECONDS, abs=5)
    assert ticker.is_new_tick(ticker.get_latest_tick_time(harness.now + 1.5 * STEP_SECONDS))
    assert [harness.run_tick() for _ in range(3)] == ["on", second_command, "off"]
    assert read_status(harness).reason == "room is stale"


def test_allow_is_enforced_while_an_unrelated_input_is_stale():
    inputs = {"room": {"topic": "room"}, "outside": {"topic": "outside", "timeout": "20m"}}
    rules = {"baseline": "'on' if outside < 10 else 'off'", "allow": {"on": "room < 25"}}
    harness = create_harness(**CONTROL_SETTINGS | rules | {"inputs": inputs, "fallback": None})
    assert send_and_tick(harness, room=20, outside=5) == "on"
    assert [send_and_tick(harness, room=room) for room in (20, 20, 27)] == ["on", None, "off"]


def test_allow_is_enforced_for_a_device_with_an_unrelated_invalid_reading():
    state = {"room": "reading", "wind": "reading"}
    allow = {"on": "room < 25", "off": "room > 18"}
    harness = AgentHarness(states=None, state=state, actions=["off", "on"], allow=allow)
    assert harness.send_messages({"state": [10, 0]}, kind="step")[0]["action"] == "on"
    assert (
        harness.send_messages({"state": {"room": 27, "wind": None}}, kind="step")[1]["action"]
        == "off"
    )


def test_shutdown_fallback_obeys_an_allow_rule_on_last_action():
    allow = {"off": "last_action == 'off' or held == 0"}
    harness = create_harness(**CONTROL_SETTINGS | {"allow": allow, "hold": {"on": "1h"}})
    send_and_tick(harness, room=19)
    assert (
        harness.processor.controller.switch_to_fallback(
            harness.now, ActionReason.STOPPED
        ).running_label
        == "on"
    )


def test_step_with_infinite_cost_is_dropped_reported_and_answered():
    harness = AgentHarness(cost="1 / state")
    replies = [harness.send_messages({"state": state}, kind="step") for state in (0, 1, 2, 0, 3, 1)]
    assert [len(reply) for reply in replies] == [1, 2, 1, 1, 2, 1]
    assert all(reply[-1]["action"] in (0, 1) for reply in replies)
    assert "the last transition is not learned" in replies[1][0]["message"]
    assert harness.agent.statistics.total_reward == pytest.approx(-1 - 1 / 2 - 1 / 3)


@pytest.mark.parametrize(
    ("first_payload", "second_payload", "is_valid"),
    [
        ('"{}"', '"{}"', False),
        ('{{ state = "{}" }}', '{{ state = "{}", fade = 1 }}', False),
        ('{{ state_l1 = "{}" }}', '{{ state_l2 = "{}" }}', True),
        ('{{ id = 0, on = "{}" }}', '{{ id = 1, on = "{}" }}', True),
    ],
)
def test_two_agents_cannot_command_one_actuator(tmp_path, first_payload, second_payload, is_valid):
    text = "".join(
        f'[agents.{name}]\nstates = 1\nactions = ["off", "on"]\nevery = "1s"\ncost = "0"\n'
        f'mode = "live"\noutput.topic = "pump"\noutput.payloads.off = {payload.format("OFF")}\n'
        f"output.payloads.on = {payload.format('ON')}\n"
        for name, payload in (("a", first_payload), ("b", second_payload))
    )
    (path := tmp_path / "settings.toml").write_text(text)
    if is_valid:
        assert list(read_settings(path)) == ["a", "b"]
    else:
        with pytest.raises(SettingsError, match=r"'a' and 'b' both have the output\.topic 'pump'"):
            read_settings(path)
