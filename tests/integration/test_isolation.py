"""The failure of one agent, or a conflict with another service, must not affect other agents."""

import json
import os
import signal
import sqlite3
import sys
import threading
from contextlib import closing

import pytest

import rhostream as sdk
from support.servers import (
    QUEUE_SETTINGS,
    TABULAR_SETTINGS,
    Mosquitto,
    ServiceProcess,
    get_error_line,
    is_listening,
    run_cli,
    wait_until,
)
from support.streams import generate_random_columns

OTHER_AGENT = TABULAR_SETTINGS.replace("plain", "other")
FAILING_PLUGIN = """
from rhostream_agents.schemas import Schema
from rhostream_agents.uniform import Uniform

class LastReward(Schema):
    reward: float

class FailingLearner(Uniform):
    State = LastReward
    last_reward = 0

    def learn(self, transitions):
        self.last_reward = transitions.reward[-1]
        assert self.last_reward != 13, "cannot learn"

    def estimate(self):
        assert self.last_reward != 14, "cannot report"
        return super().estimate()

    def state(self):
        return LastReward(self.last_reward)

    def load(self, state):
        self.last_reward = state.reward
"""


def assert_set_aside(service, name, message):
    wait_until(lambda: f"{name}: set aside: " in service.request_path("/readyz")[1])
    status, text = service.request_path("/readyz")
    assert status == 503
    assert message in text
    assert message in service.log
    assert service.get_metric("set_aside", agent=name) == 1
    (entry,) = [
        agent
        for agent in json.loads(service.request_path("/api/agents")[1])
        if agent["name"] == name
    ]
    assert message in entry["problem"]
    assert service.request_path(f"/api/agents/{name}")[0] == 503
    assert f"{name} (set aside)" in run_cli("status", "--http", service.http_address).stdout


def assert_agent_learns(service, name):
    initial_count = wait_until(lambda: service.get_report(name))["transitions"]
    with sdk.connect_sync(name, service.broker_url) as agent:
        agent.observe_many(*generate_random_columns(100))
    service.wait_for_transitions(name, initial_count + 100)
    assert service.get_metric("set_aside", agent=name) == 0


@pytest.fixture
def stopped_service(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS + OTHER_AGENT, mosquitto.url)
    assert_agent_learns(service, "plain")
    service.kill()
    return service


def test_an_agent_with_incompatible_settings_is_set_aside_until_a_reload(stopped_service):
    stopped_service.config_path.write_text(TABULAR_SETTINGS.replace("44", "40") + OTHER_AGENT)
    service = stopped_service.start(wait=False)
    assert_set_aside(service, "plain", "no longer declared")
    assert_agent_learns(service, "other")
    service.config_path.write_text(
        TABULAR_SETTINGS.replace("44", "40") + OTHER_AGENT + 'mode = "frozen"'
    )
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: service.get_report("other")["mode"] == "frozen")
    service.config_path.write_text(TABULAR_SETTINGS + OTHER_AGENT)
    service.process.send_signal(signal.SIGHUP)
    wait_until(service.is_ready)
    service.wait_for_transitions("plain", 100)


@pytest.mark.parametrize("table", ["log", "snapshots"])
def test_a_corrupt_agent_is_set_aside_and_can_be_reset(stopped_service, table):
    with closing(
        sqlite3.connect(stopped_service.data_location / "rhostream.db", isolation_level=None)
    ) as db:
        db.execute(f"UPDATE rhostream_{table} SET data = zeroblob(99) WHERE agent = 'plain'")
    service = stopped_service.start(wait=False)
    data_options = ["--data", stopped_service.data_location]
    assert_set_aside(service, "plain", "is damaged")
    assert_agent_learns(service, "other")
    save_result = run_cli("snapshot", "save", *data_options)
    assert "other-" in save_result.stdout
    assert "'plain'" in get_error_line(save_result)
    assert service.stop() == 0
    backup_path = run_cli("snapshot", "reset", "plain", *data_options).stdout.split()[-1]
    assert bytes(99) in (service.data_location / "snapshots" / backup_path).read_bytes()
    assert "cannot be restored" in get_error_line(
        run_cli("snapshot", "restore", backup_path, *data_options)
    )
    assert service.start().get_report("plain")["transitions"] == 0


@pytest.mark.parametrize(("reward", "message"), [(13, "cannot learn"), (14, "cannot report")])
def test_a_learner_that_raises_is_set_aside(
    start_service, mosquitto, connect_device, tmp_path, reward, message
):
    (tmp_path / "failing.py").write_text(FAILING_PLUGIN)
    (dist_info := tmp_path / "failing-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: failing\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(
        "[rhostream.agents]\nfailing = failing:FailingLearner\n"
    )
    settings = TABULAR_SETTINGS.replace("r-learning", "failing") + OTHER_AGENT
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    service = start_service(settings, mosquitto.url, env=env)
    client = connect_device(mosquitto.port, "rhostream/plain/status")
    assert client.receive_json()["online"]
    client.publish_message("rhostream/plain/transitions/a", [0, 0, reward, 0])
    wait_until(lambda: service.get_metric("set_aside", agent="plain") == 1)
    assert_set_aside(service, "plain", message)
    wait_until(lambda: not client.receive_json()["online"])
    assert_agent_learns(service, "other")
    assert service.stop() == 0

    service.start(wait=False)  # the log still holds the cause
    assert_agent_learns(service, "other")
    assert_set_aside(service, "plain", message)
    assert service.stop() == 0
    assert (
        run_cli("snapshot", "reset", "plain", "--data", service.data_location, env=env).returncode
        == 0
    )


def test_sigterm_just_after_the_port_opens_stops_it_cleanly(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS + OTHER_AGENT, mosquitto.url, wait=False)
    for milliseconds in range(0, 40, 4):
        while not is_listening(service.port):
            assert service.process.poll() is None
        threading.Event().wait(milliseconds / 1000)  # varies the timing of the signal
        assert service.stop() == 0, service.log
        service.start(wait=False)
    assert "Traceback" not in service.log


def build_second_service(service, directory, settings):
    return ServiceProcess(directory, settings, service.broker_url, data=directory / "second")


def test_a_second_service_with_a_separate_store_is_rejected(start_service, mosquitto, tmp_path):
    first = start_service(TABULAR_SETTINGS, mosquitto.url)
    message = get_error_line(
        run_cli(*build_second_service(first, tmp_path, TABULAR_SETTINGS).arguments)
    )
    assert f"another service (process {first.process.pid} on" in message
    assert "already has an agent 'plain'" in message
    assert_agent_learns(first, "plain")
    assert "lost the connection" not in first.log


def test_a_second_service_keeps_the_agents_without_a_conflict(
    start_server, start_service, tmp_path
):
    first = start_service(TABULAR_SETTINGS)
    second = start_server(
        build_second_service(first, tmp_path, TABULAR_SETTINGS + OTHER_AGENT), wait=False
    )
    assert_set_aside(second, "plain", "another service")
    assert_agent_learns(second, "other")
    assert_agent_learns(first, "plain")


def test_one_of_two_simultaneous_services_releases_the_agent(start_server, start_service, tmp_path):
    broker = Mosquitto(tmp_path)
    first = start_service(TABULAR_SETTINGS + QUEUE_SETTINGS, broker.url, wait=False)
    services = [
        first,
        start_server(
            build_second_service(first, tmp_path, TABULAR_SETTINGS + OTHER_AGENT), wait=False
        ),
    ]
    wait_until(lambda: all("cannot reach" in service.log for service in services))
    start_server(broker)
    (rejected_service,) = wait_until(
        lambda: [service for service in services if service.get_metric("set_aside", agent="plain")]
    )
    assert_set_aside(rejected_service, "plain", "another service")
    assert_agent_learns(
        next(service for service in services if service is not rejected_service), "plain"
    )


def test_the_older_service_keeps_its_agent_even_if_it_did_not_respond(
    start_server, start_service, mosquitto, tmp_path
):
    first = start_service(TABULAR_SETTINGS, mosquitto.url)
    first.process.send_signal(signal.SIGSTOP)
    second = start_server(build_second_service(first, tmp_path, TABULAR_SETTINGS))
    first.process.send_signal(signal.SIGCONT)
    assert_set_aside(second, "plain", f"another service (process {first.process.pid} on")
    assert_agent_learns(first, "plain")


def test_messages_to_a_renamed_agent_are_reported(start_service, mosquitto, connect_device):
    start_service(TABULAR_SETTINGS, mosquitto.url).stop()
    service = start_service(TABULAR_SETTINGS.replace("plain", "renamed"), mosquitto.url)
    client = connect_device(mosquitto.port, "rhostream/plain/error/#")
    client.publish_message("rhostream/plain/transitions/pump", [0, 0, 1, 0])
    assert client.receive_json()["reason"] == "unknown_agent"
    assert "'plain' is not served" in service.request_path("/api/service")[1]
