"""End-to-end tests of the commands that run or query a service."""

import re
import signal
import socket
import tomllib
from contextlib import ExitStack, suppress

import pytest

from support.servers import (
    QUEUE_SETTINGS,
    REPOSITORY_ROOT,
    TABULAR_SETTINGS,
    find_free_port,
    get_error_line,
    run_cli,
    wait_until,
)


def test_demo_learns_with_default_ports_in_use_and_leaves_no_files(tmp_path):
    for name in ("envs", "agents", "service"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('imported')")
    initial_paths = set(tmp_path.rglob("*"))
    with ExitStack() as stack:
        for port in (1883, 9180):
            with suppress(OSError):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        env = {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
        result = run_cli("demo", "--steps", 150_000, "--seed", 1, cwd=tmp_path, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    rho = float(re.search(r"learned rho +(\S+)", result.stdout)[1])
    assert rho == pytest.approx(3.734421, rel=0.04)
    assert re.search(r"exact optimum +3.734421", result.stdout)
    assert "The best policy" in result.stdout
    assert set(tmp_path.rglob("*")) == initial_paths


def test_init_serve_simulate_and_status_work_together(start_service):
    settings = run_cli("init", "access-control", "--set", "servers=3", "--agent", "q").stdout
    assert tomllib.loads(settings)["agents"]["q"]["state"]["free"] == {"min": 0, "max": 3}
    service = start_service(settings + TABULAR_SETTINGS)
    env = {"RHOSTREAM_BROKER": service.broker_url, "RHOSTREAM_HTTP": service.http_address}
    simulate_command = ["simulate", "access-control", "--steps", 1500]
    result = run_cli(
        *simulate_command, "--agent", "q", "--set", "servers=3", "--copies", 2, env=env
    )
    assert result.stdout.startswith("3,000 transitions stored")
    result = run_cli(*simulate_command, "--agent", "plain", env=env)
    assert result.returncode == 0
    assert result.stdout.startswith("1,500 transitions stored")
    assert re.search(r"3,000, at .*\n +sources +2 active", run_cli("status", env=env).stdout)
    assert "free: 10 is not" in get_error_line(run_cli(*simulate_command, "--agent", "q", env=env))
    assert "did you mean 'plain'" in get_error_line(
        run_cli(*simulate_command, "--agent", "plan", env=env)
    )


def test_user_errors_print_a_single_message(tmp_path):
    config = tmp_path / "settings.toml"
    assert "No such file" in get_error_line(run_cli("serve", config))
    config.write_text(QUEUE_SETTINGS + "epsilon = 7")
    assert "agent 'queue': epsilon: must be" in get_error_line(run_cli("serve", config))
    config.write_text(TABULAR_SETTINGS)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_address = f"127.0.0.1:{listener.getsockname()[1]}"
        free_address = f"127.0.0.1:{find_free_port()}"
        for listen, http in ((used_address, free_address), (free_address, used_address)):
            message = get_error_line(run_cli("serve", config, "--listen", listen, "--http", http))
            assert f"{used_address}: Address already in use" in message
    assert "mqtt://HOST:PORT" in get_error_line(
        run_cli("serve", config, "--broker", f"http://{free_address}")
    )
    simulate_command = ["simulate", "access-control", "--agent", "a", "--timeout", 0.5]
    assert "Connection refused" in get_error_line(
        run_cli(*simulate_command, "--broker", free_address)
    )
    assert "no rhostream service answers" in get_error_line(
        run_cli("status", "--http", free_address)
    )


def test_ineffective_switch_and_rejected_reload_are_reported(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    message = get_error_line(run_cli("learner", "plain", "off", "--broker", mosquitto.url))
    assert "goes on acting" in message

    service.config_path.write_text(TABULAR_SETTINGS + "epsilom = 0.1")
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: service.get_metric("trouble", kind="settings_refused"))
    assert "the old ones stay" in run_cli("status", "--http", service.http_address).stdout
    service.config_path.write_text(TABULAR_SETTINGS)
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not service.get_metric("trouble", kind="settings_refused"))


def test_simulate_on_topics_stops_at_the_step_limit_and_retains_no_message(
    start_service, mosquitto, connect_device
):
    start_service((REPOSITORY_ROOT / "service/deploy/rhostream.toml").read_text(), mosquitto.url)
    result = run_cli("simulate", "house", "--on-topics", "--steps", 3, "--broker", mosquitto.url)
    assert result.returncode == 0, result.stderr
    late_subscriber = connect_device(mosquitto.port, "zigbee2mqtt/living")
    late_subscriber.publish_message("zigbee2mqtt/living", "real")
    assert late_subscriber.receive_json() == "real"
