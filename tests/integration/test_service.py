"""The service as a process: from a publisher, through a real broker, to its metrics."""

import json
import signal
import subprocess

import msgpack
import psutil
import pytest

from support.servers import (
    QUEUE_SETTINGS,
    TABULAR_SETTINGS,
    Prometheus,
    find_executable,
    is_listening,
    run_cli,
    run_mosquitto_pub,
    wait_until,
)
from support.streams import (
    assert_report_matches,
    convert_to_rows,
    generate_random_columns,
    train_on_columns,
)


def test_transitions_from_mosquitto_pub_reach_promql(
    start_server, start_service, mosquitto, tmp_path
):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    target = {
        "job_name": "r",
        "scrape_interval": "200ms",
        "static_configs": [{"targets": [service.http_address]}],
    }
    prometheus = start_server(Prometheus(tmp_path, json.dumps({"scrape_configs": [target]})))
    assert service.get_metric("rho") is None
    columns = generate_random_columns(500)
    run_mosquitto_pub(mosquitto.port, "rhostream/plain/transitions/shell", convert_to_rows(columns))
    expected = train_on_columns(columns)
    assert_report_matches(service.wait_for_transitions("plain", 500), expected)
    query = 'rhostream_rho{agent="plain"} and rhostream_transitions_total == 500'
    (series,) = wait_until(lambda: prometheus.run_query(query))
    assert float(series["value"][1]) == expected.rho
    assert service.get_metric("cumulative_reward") == pytest.approx(columns[2].sum(), rel=1e-12)


@pytest.mark.parametrize("qos", [0, 1])
def test_the_embedded_broker_delivers_all_messages_of_a_publisher_that_disconnects(
    start_service, qos
):
    service = start_service()
    columns = generate_random_columns(3000)
    run_mosquitto_pub(
        service.broker_port, "rhostream/plain/transitions/shell", convert_to_rows(columns), qos
    )
    assert_report_matches(service.wait_for_transitions("plain", 3000), train_on_columns(columns))


def test_the_embedded_broker_serves_one_shot_clients_and_filters_by_topic(
    start_service, connect_device
):
    service = start_service()
    for _ in range(10):
        command = [
            find_executable("mosquitto_pub"),
            "-h",
            "127.0.0.1",
            "-p",
            str(service.broker_port),
        ]
        subprocess.run(
            [*command, "-t", "rhostream/plain/transitions/a", "-m", "[0,0,1,0]"], check=True
        )
    service.wait_for_transitions("plain", 10)
    client = connect_device(service.broker_port, "rhostream/plain/error/d")
    client.publish_message("rhostream/plain/steps/d", {"state": 0})
    assert client.receive_json()["message"] == "topic: write 'step', not 'steps'"


def test_errors_are_answered_in_the_format_of_the_request(start_service, mosquitto, connect_device):
    service = start_service(QUEUE_SETTINGS, mosquitto.url)
    sender = connect_device(mosquitto.port, "rhostream/+/error/me")
    state = {"free": 3, "priority": 3}
    invalid_transition = {"state": state, "action": "acept", "reward": 8, "next_state": state}
    expected = {
        "reason": "bad_action",
        "message": "action: 'acept' is not one of ['reject', 'accept'] (did you mean 'accept'?)",
    }
    sender.publish_message("rhostream/queue/transitions/me", invalid_transition)
    assert sender.receive_json() == expected
    sender.publish_message("rhostream/queue/transitions/me", msgpack.packb(invalid_transition))
    assert msgpack.unpackb(sender.receive_message().payload) == expected
    sender.publish_message("rhostream/queue/transitions/me", b"\x84broken")
    assert sender.receive_json()["reason"] == "malformed"
    sender.publish_message("rhostream/queue/transitions/me", bytes(5 * 2**20))
    assert "5,242,880 bytes" in sender.receive_json()["message"]
    sender.publish_message("rhostream/queue/transitions", invalid_transition)
    wait_until(lambda: service.get_metric("rejected_total", reason="bad_topic") == 1)
    assert service.get_metric("rejected_total", agent="queue", reason="bad_action") == 2
    assert service.get_metric("transitions_total") == 0
    wait_until(lambda: "refused a message" in service.log)
    assert service.log.count("refused a message") == 1
    assert "'acept'" in run_cli("status", "--http", service.http_address).stdout


def test_an_unknown_agent_is_answered_without_becoming_a_label(
    start_service, mosquitto, connect_device
):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    sender = connect_device(mosquitto.port, "rhostream/+/error/me")
    sender.publish_message("rhostream/plane/transitions/me", [0, 0, 0, 0])
    assert (
        sender.receive_json()["message"] == "agent: 'plane' is not served (did you mean 'plain'?)"
    )
    assert service.get_metric("rejected_total", reason="unknown_agent") == 1
    assert "plane" not in service.request_path("/metrics")[1]
    assert service.request_path("/api/agents/plane")[0] == 404


def test_policy_and_status_are_retained_and_the_will_is_offline(
    start_service, mosquitto, connect_device
):
    service = start_service(TABULAR_SETTINGS, mosquitto.url, "--prefix", "plant/7")
    connect_device(mosquitto.port).publish_message("plant/7/plain/transitions/a", [0, 1, 2.5, 1])
    subscriber = connect_device(mosquitto.port, "plant/7/plain/status")
    wait_until(lambda: subscriber.receive_json() == {"online": True, "rho": 2.5, "transitions": 1})
    message = connect_device(mosquitto.port, "plant/7/plain/policy").receive_message()
    assert message.retain
    assert msgpack.unpackb(message.payload)["spaces"]["actions"] == {"min": 0, "max": 1}
    service.kill()
    wait_until(lambda: subscriber.receive_json() == {"online": False})


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_process_outlives_the_service(start_service, signal_number):
    service = start_service()
    (child,) = psutil.Process(service.process.pid).children()
    assert {
        connection.laddr.ip
        for connection in child.net_connections()
        if connection.status == "LISTEN"
    } == {"127.0.0.1"}
    service.process.send_signal(signal_number)
    assert service.process.wait(20) == (-signal_number if signal_number == signal.SIGKILL else 0)
    wait_until(lambda: not is_listening(service.broker_port))
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert "Traceback" not in service.log


def test_a_retained_transition_is_learned_once(start_service, mosquitto, connect_device):
    sender = connect_device(mosquitto.port)
    sender.publish_message("rhostream/plain/transitions/a", [0, 1, 2, 1], retain=True)
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    service.wait_for_transitions("plain", 1)
    assert service.stop() == 0
    service.start()
    sender.publish_message("rhostream/plain/transitions/a", [0, 1, 10, 1])
    assert service.wait_for_transitions("plain", 2)["cumulative_reward"] == 12
