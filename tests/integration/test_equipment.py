"""The commands that equipment gets through restarts, crashes, floods and handovers."""

import json
import os
import signal
import sys
import threading
import time

import pytest

from support.servers import Mosquitto, get_error_line, make_bulk_publisher, run_cli, wait_until

SETTINGS = """
[agents.heat]
algorithm = "random"
mode = "shadow"
actions = ["off", "on"]
state.room = "reading"
every = "0.2s"
inputs.room = { topic = "room" }
output = { topic = "pump" }
cost = "room"
baseline = "'on'"
allow.on = "room < 25"
"""


def get_room(service):
    return service.get_report("heat").get("inputs", [{}])[0].get("value")


def receive_commands(client, count):
    """Return the next `count` commands, discarding those already received."""
    while not client.inbox.empty():
        client.inbox.get()
    return [client.receive_message("pump").payload.decode() for _ in range(count)]


def publish_room(service, client, room, retain):
    """Publish `room`, and wait until the service has stored it and seen the retained value."""
    client.publish_message("room", room, retain=retain)
    wait_until(lambda: get_room(service) == room)
    receive_commands(client, 4)


@pytest.mark.parametrize("retained_before_start", [True, False])
@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_an_old_retained_value_does_not_override_a_live_one_after_a_restart(
    start_service, mosquitto, connect_device, retained_before_start, stop_method
):
    client = connect_device(mosquitto.port, "pump")
    if retained_before_start:
        client.publish_message("room", 22, retain=True)
    service = start_service(SETTINGS, mosquitto.url)
    if not retained_before_start:
        client.publish_message("room", 22, retain=True)
    publish_room(service, client, 27, retain=False)
    getattr(service, stop_method)()
    service.start()
    assert (receive_commands(client, 3), get_room(service)) == (["off"] * 3, 27)


def test_a_value_that_reverted_during_an_outage_is_accepted(
    start_service, mosquitto, connect_device
):
    client = connect_device(mosquitto.port, "pump")
    client.publish_message("room", 22, retain=True)
    service = start_service(SETTINGS, mosquitto.url)
    publish_room(service, client, 27, retain=True)
    service.kill()
    client.publish_message("room", 22, retain=True)
    service.start()
    assert receive_commands(client, 2) == ["on"] * 2


@pytest.mark.parametrize("saved_before_start", [True, False])
@pytest.mark.parametrize("service_dies_too", [True, False])
def test_a_broker_that_restores_an_older_state_does_not_override_a_live_value(
    start_server, start_service, connect_device, tmp_path, saved_before_start, service_dies_too
):
    config = f"allow_anonymous true\npersistence true\npersistence_location {tmp_path}/"
    broker = start_server(Mosquitto(tmp_path, config))

    def save_broker_state():
        broker.process.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "mosquitto.db").exists)

    client = connect_device(broker.port, "pump")
    client.publish_message("room", 21, retain=True)
    if saved_before_start:
        save_broker_state()
    service = start_service(SETTINGS, broker.url)
    publish_room(service, client, 22, retain=True)
    if not saved_before_start:
        save_broker_state()
    publish_room(service, client, 27, retain=True)
    broker.kill()
    if service_dies_too:
        service.kill()
    broker.start()
    client = connect_device(broker.port, "pump")
    if service_dies_too:
        service.start()
    assert (receive_commands(client, 3), get_room(service)) == (["off"] * 3, 27)


def test_commands_continue_when_the_clock_is_set_back(
    start_service, mosquitto, connect_device, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nreal_time = time.time\n"
        f"time.time = lambda: real_time() - 3000 * os.path.exists({str(tmp_path / 'set-back')!r})"
    )
    client = connect_device(mosquitto.port, "pump")
    service = start_service(
        SETTINGS, mosquitto.url, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    )
    publish_room(service, client, 22, retain=True)
    age = service.get_report("heat")["inputs"][0]["age"]
    (tmp_path / "set-back").touch()
    assert receive_commands(client, 4) == ["on"] * 4
    report = service.get_report("heat")
    assert report["now"] < time.time() - 2900
    assert age < report["inputs"][0]["age"] < 100
    assert "the clock was set back" in [gap["cause"] for gap in report["gaps"]]


def test_an_output_on_change_is_not_repeated(start_service, mosquitto, connect_device):
    client = connect_device(mosquitto.port, "pump")
    client.publish_message("room", 22, retain=True)
    service = start_service(SETTINGS.replace('"pump"', '"pump", on_change = true'), mosquitto.url)
    wait_until(lambda: service.get_report("heat")["transitions"] > 3)
    client.publish_message("room", 27)
    assert [client.receive_message().payload for _ in range(2)] == [b"on", b"off"]


def test_a_backlog_of_transitions_does_not_delay_a_cut_off(
    start_server, start_service, connect_device, tmp_path
):
    broker = start_server(Mosquitto(tmp_path, "allow_anonymous true\nmax_queued_messages 0"))
    client = connect_device(broker.port, "pump")
    service = start_service(SETTINGS, broker.url)
    publish_room(service, client, 22, retain=True)
    service.process.send_signal(signal.SIGSTOP)
    flood = [("rhostream/heat/transitions/flood", b"[20,0,1,20]")] * 150_000
    make_bulk_publisher(broker.port, flood, qos=1)()
    client.publish_message("room", 27)
    service.process.send_signal(signal.SIGCONT)
    wait_until(lambda: client.receive_message().payload == b"off")
    assert json.loads(service.request_path("/api/agents")[1])[0]["transitions"] < len(flood) / 2


def test_learner_off_fails_if_nothing_can_take_control(start_service, mosquitto, connect_device):
    settings = SETTINGS.replace("baseline", "# baseline").replace("shadow", "live")
    client = connect_device(mosquitto.port, "pump")
    service = start_service(settings, mosquitto.url)
    publish_room(service, client, 22, retain=True)
    command = "learner", "heat", "off", "--broker", mosquitto.url
    assert "no baseline or fallback to hand control to" in get_error_line(run_cli(*command))
    assert len(receive_commands(client, 2)) == 2

    service.config_path.write_text(settings + 'fallback = "on"')
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: service.get_report("heat")["acting"] == "fallback")
    assert "the fallback has control" in run_cli(*command).stdout


def test_restore_and_reset_keep_the_learner_off(start_service, mosquitto):
    service = start_service(SETTINGS, mosquitto.url)
    backup = run_cli("snapshot", "save", "--data", service.data_location).stdout.strip()
    assert run_cli("learner", "heat", "off", "--broker", mosquitto.url).returncode == 0
    for command in (["restore", backup], ["reset", "heat"]):
        service.stop()
        assert run_cli("snapshot", *command, "--data", service.data_location).returncode == 0
        assert service.start().get_report("heat")["handed_back"]


@pytest.mark.parametrize("simultaneously", [False, True])
def test_only_the_last_instance_to_stop_sends_the_fallback(
    start_service, mosquitto, postgres, connect_device, simultaneously
):
    client = connect_device(mosquitto.port, "pump")
    settings = SETTINGS + 'fallback = "off"\nhold.on = "1h"'
    owner = start_service(settings, mosquitto.url, data=postgres.url)
    publish_room(owner, client, 22, retain=True)
    standby = start_service(settings, mosquitto.url, data=postgres.url)
    commands = []
    client.client.on_message = lambda _, __, message: commands.append(message.payload)
    stop_thread = threading.Thread(target=owner.stop)
    stop_thread.start()
    if not simultaneously:
        stop_thread.join()
        count = len(commands)
        wait_until(lambda: len(commands) > count + 2)
        assert set(commands) == {b"on"}
    assert standby.stop() == 0
    stop_thread.join()
    wait_until(lambda: commands[-1:] == [b"off"])


@pytest.mark.parametrize("change", ["SIGHUP", "restart"])
@pytest.mark.parametrize("removed", ["the agent", "the setting"])
def test_home_assistant_entities_are_removed(
    start_service, mosquitto, connect_device, change, removed
):
    other_agent = "\n[agents.other]\nstates = 1\nactions = 2\n"
    service = start_service(SETTINGS + 'home_assistant = "ha"' + other_agent, mosquitto.url)
    home_assistant = connect_device(mosquitto.port, "ha/#")
    entities = {home_assistant.receive_message().topic for _ in range(7)}
    service.config_path.write_text(
        other_agent if removed == "the agent" else SETTINGS + other_agent
    )
    if change == "restart":
        service.stop()
        service.start()
    else:
        service.process.send_signal(signal.SIGHUP)
    while entities:
        message = home_assistant.receive_message()
        entities -= set() if message.payload else {message.topic}
