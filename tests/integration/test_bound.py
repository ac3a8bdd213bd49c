"""A bound agent in the service, through a real broker."""

import asyncio
import json
import signal
import threading
import time
from itertools import groupby, pairwise
from typing import NamedTuple

import pytest

from rhostream.mqtt.broker import find_broker
from support.house import simulate_house_over_mqtt
from support.servers import get_error_line, run_cli, wait_until

PERIOD_SECONDS = 0.1
SETTINGS = f"""
[agents.heat]
algorithm = "random"
mode = "live"
actions = ["off", "on"]
state.room = "reading"
every = "{PERIOD_SECONDS}s"
inputs.room = {{ topic = "z2m/living", path = "temperature", valid = [0, 40], timeout = "0.25s" }}
inputs.kwh = {{ topic = "shelly/status", path = "aenergy.total", scale = 0.001, counter = true }}
inputs.executed = {{ topic = "stat/pump/POWER" }}
output = {{ topic = "cmnd/pump/POWER", payloads = {{ on = "ON", off = "OFF" }} }}
cost = "kwh"
baseline = "'on' if room < 20.3 else 'off'"
allow.off = "room > 18.5"
hold = {{ on = "0.3s", off = "0.2s" }}
fallback = "on"
home_assistant = true
"""


class Command(NamedTuple):
    time: float
    payload: str


class FakeHouse:
    """Publishes readings in the middle of each step, and records the commands that it receives."""

    def __init__(self, client):
        self.client = client
        self.commands = []
        self.room = 21
        self.meter = 50_000
        self.relay = "OFF"
        self.manual_override = None
        self.is_room_sensor_offline = False
        self._stop = threading.Event()
        client.client.on_message = self._handle_command
        self._thread = threading.Thread(target=self._publish_periodically, daemon=True)
        self._thread.start()

    def _handle_command(self, _, __, message):
        self.commands.append(Command(time.time(), message.payload.decode()))
        self.relay = self.manual_override or message.payload.decode()
        self._publish_reading("stat/pump/POWER", self.relay)

    def _publish_reading(self, topic, content):
        text = content if isinstance(content, str) else json.dumps(content)
        self.client.publish_message(topic, text.encode(), qos=0, retain=True, wait=False)

    def _publish_periodically(self):
        self._publish_reading("stat/pump/POWER", self.relay)
        while not self._stop.wait(
            PERIOD_SECONDS - (time.time() - PERIOD_SECONDS / 2) % PERIOD_SECONDS
        ):
            self.meter += 500 * (self.relay == "ON")
            self._publish_reading("shelly/status", {"aenergy": {"total": self.meter}})
            if not self.is_room_sensor_offline:
                self._publish_reading("z2m/living", {"temperature": self.room})

    def wait_for_commands(self, count):
        expected_count = len(self.commands) + count
        wait_until(lambda: len(self.commands) >= expected_count)

    def stop_publishing(self):
        self._stop.set()
        self._thread.join()


@pytest.fixture
def house(mosquitto, connect_device):
    yield (house := FakeHouse(connect_device(mosquitto.port, "cmnd/pump/POWER")))
    house.stop_publishing()


def get_history(service):
    return json.loads(service.request_path("/api/agents/heat/history")[1])["records"]


def test_control_survives_sensor_faults_and_a_kill(house, start_service, mosquitto):
    service = start_service(SETTINGS, mosquitto.url)
    house.wait_for_commands(15)
    for name, value in (("is_room_sensor_offline", True), ("room", -127), ("room", 18)):
        normal_value = getattr(house, name)
        setattr(house, name, value)
        house.wait_for_commands(8)
        assert house.commands[-1].payload == "ON"
        setattr(house, name, normal_value)
        house.wait_for_commands(6)
    house.meter = 0
    house.wait_for_commands(6)
    service.kill()
    service.start()
    house.wait_for_commands(10)
    automatic_commands = list(house.commands)
    house.manual_override = "ON"
    wait_until(
        lambda: any(
            record["chosen_by"] == "source" and record["action"] == "on"
            for record in get_history(service)[-3:]
        )
    )
    report = service.get_report("heat")
    records = get_history(service)

    switches = [
        next(group) for _, group in groupby(automatic_commands, key=lambda command: command.payload)
    ]
    hold_times = [(start.payload, end.time - start.time) for start, end in pairwise(switches)]
    assert (
        min(seconds for payload, seconds in hold_times if payload == "ON")
        > 0.3 - PERIOD_SECONDS / 2
    )
    assert (
        sum(seconds < 0.2 - PERIOD_SECONDS / 2 for _, seconds in hold_times) <= 1
    )  # `allow` overrides it once
    assert len({int(record["time"] / PERIOD_SECONDS) for record in records}) == len(records) > 20
    # A busy machine may move one report of the meter into the next step.
    is_exact = [
        record["reward"] == pytest.approx(-0.5 * (record["action"] == "on")) for record in records
    ]
    assert sum(is_exact) > 0.7 * len(is_exact)
    assert all(
        -1.6 < record["reward"] <= 0 and record["state"]["room"] in (18, 21) for record in records
    )
    causes = " ".join(gap["cause"] for gap in report["gaps"])
    for cause in ("room is stale", "room is -127", "kwh was reset", "the service was away"):
        assert cause in causes
    assert service.get_metric("input_usable", input="kwh") == 1
    assert "room = 21, heard" in run_cli("status", "--http", service.http_address).stdout


def test_the_switch_discovery_and_a_clean_stop(house, start_service, mosquitto, connect_device):
    service = start_service(SETTINGS, mosquitto.url)
    house.wait_for_commands(1)
    home_assistant = connect_device(mosquitto.port, "homeassistant/switch/#")
    switch = home_assistant.receive_json()
    assert "rule has control" in run_cli("learner", "heat", "off", "--broker", mosquitto.url).stdout
    service.kill()
    service.start()
    house.wait_for_commands(12)
    assert {command.payload for command in house.commands[-6:]} == {"OFF"}
    subscriber = connect_device(mosquitto.port, switch["state_topic"])
    wait_until(lambda: subscriber.receive_json()["reason"] == "control was handed back to the rule")
    assert service.get_metric("handed_back") == 1
    subscriber.publish_message(switch["command_topic"], b"ON")
    wait_until(lambda: subscriber.receive_json()["learner"] == "ON")

    service.config_path.write_text(
        SETTINGS.replace("home_assistant = true", "").replace('"live"', '"shadow"')
    )
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: home_assistant.receive_message().payload == b"")
    house.wait_for_commands(6)
    assert house.commands[-1].payload == "OFF"
    assert service.stop() == 0
    wait_until(lambda: house.commands[-1].payload == "ON")


def test_check_reports_errors_and_sends_no_command(house, mosquitto, tmp_path):
    def run_check(text, *options):
        (config := tmp_path / "settings.toml").write_text(text)
        return run_cli("check", config, "--broker", mosquitto.url, *options)

    valid_result = run_check(SETTINGS)
    assert valid_result.returncode == 0
    for expected_text in ("room = 21", "the baseline would take 'off'", "as 'OFF'", "0 for 'on'"):
        assert expected_text in valid_result.stdout
    invalid_result = run_check(
        SETTINGS.replace("z2m/living", "z2m/livng").replace("aenergy.", "energy."), "--seconds", 1
    )
    assert invalid_result.returncode == 1
    for expected_text in (
        "were seen are 'z2m/living'",
        "did you mean 'aenergy.total'",
        "fallback would",
    ):
        assert expected_text in invalid_result.stdout
    assert "every: 'often' is not a time" in get_error_line(
        run_check(SETTINGS.replace("0.1s", "often"))
    )
    assert house.commands == []


def test_a_house_on_a_stepped_clock_loses_no_step(mosquitto):
    house, status = asyncio.run(simulate_house_over_mqtt(find_broker(mosquitto.url), 0, 500))
    assert status.skipped == 0
    assert house.step_count - 3 <= status.transitions < house.step_count
    assert house.cost != house.thermostat_cost


def test_the_demo_runs_a_house_from_its_topics():
    output = run_cli("demo", "house", "--steps", 300, "--http", "127.0.0.1:0").stdout
    assert "a twin under its thermostat" in output
    assert "too early to tell" in output
