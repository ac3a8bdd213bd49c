import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import numpy as np

from support.servers import (
    REPOSITORY_ROOT,
    ServerProcess,
    find_executable,
    find_free_port,
    http_get,
    make_compose_mosquitto,
    run_cli,
)

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"
SETTINGS = (EXAMPLES_DIRECTORY / "settings.toml").read_text()


def test_shell_device_learns_to_pump_when_empty(start_server, start_service, tmp_path):
    find_executable("mosquitto_sub")
    broker = start_server(make_compose_mosquitto(tmp_path))
    service = start_service(SETTINGS, broker.url)
    subprocess.run(
        [EXAMPLES_DIRECTORY / "device.sh", "40", str(broker.port)], check=True, timeout=100
    )
    assert service.wait_for_transitions("tank", 39)["policy"][0] == 1


class GatewayProcess(ServerProcess):
    def __init__(self, directory, broker_url):
        self.port = find_free_port()
        command = [sys.executable, EXAMPLES_DIRECTORY / "gateway.py", self.port]
        super().__init__(directory, command, {"RHOSTREAM_BROKER": broker_url})


def test_gateway_serves_before_the_service_starts_and_loses_no_transition(
    start_server, start_service, mosquitto, tmp_path
):
    gateway = start_server(GatewayProcess(tmp_path, mosquitto.url))
    assert http_get(gateway.port, "/?tier=paid") == (200, "done\n")
    service = start_service(SETTINGS, mosquitto.url)
    with ThreadPoolExecutor(40) as pool:
        status_codes = list(pool.map(lambda _: http_get(gateway.port, "/")[0], range(300)))
    assert set(status_codes) == {200, 503}
    assert gateway.stop() == 0
    assert service.wait_for_transitions("gateway", 301)["acting"] == "baseline"


def test_llm_gateway_matches_the_best_threshold_and_loads_as_a_plugin(start_service, tmp_path):
    rng = np.random.default_rng(0)
    trace_path = tmp_path / "trace.csv"
    arrival_times = [
        datetime(2024, 1, 1) + timedelta(seconds=s) for s in rng.exponential(0.18, 4000).cumsum()
    ]
    rows = [f"{time},1000,{int(rng.exponential(200))}" for time in arrival_times]
    trace_path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    run_experiment = runpy.run_path(str(EXAMPLES_DIRECTORY / "llm_gateway.py"))["run_experiment"]
    rewards = run_experiment(trace_path, step_count=20_000)
    (threshold_reward,) = (rewards[name] for name in rewards if "best threshold" in name)
    assert rewards["admit everyone"] < 0.6 * threshold_reward
    assert rewards["learned"] >= 0.97 * threshold_reward
    env_arguments = [
        f"{EXAMPLES_DIRECTORY}/llm_gateway.py:LlmGateway",
        "--set",
        f"trace={trace_path}",
        "--agent",
        "llm",
    ]
    service = start_service(run_cli("init", *env_arguments).stdout)
    result = run_cli("simulate", *env_arguments, "--steps", 500, "--broker", service.broker_url)
    assert result.returncode == 0
    service.wait_for_transitions("llm", 500)
