"""The Grafana dashboard, the alerts, and the metrics that they query."""

import json
import re
import shutil
import subprocess
import sys

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import dashboard, units

from rhostream import connect_sync, make_env
from rhostream.reporting.health_issues import REMEDIES, IssueKind
from support.servers import (
    CLI_COMMAND,
    REPOSITORY_ROOT,
    CommandProcess,
    DemoProcess,
    Prometheus,
    find_executable,
    run_cli,
    wait_until,
)

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "service/deploy"
COMPOSE = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())
DASHBOARD_JSON = (REPOSITORY_ROOT / "service/rhostream/dashboard.json").read_text()
PANELS = [panel for panel in json.loads(DASHBOARD_JSON)["panels"] if panel["type"] != "row"]


def run_promtool(*arguments, **options):
    command = [find_executable("promtool"), *arguments]
    result = subprocess.run(
        command, cwd=DEPLOY_DIRECTORY, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_dashboard_is_current():
    script = DEPLOY_DIRECTORY / "grafana/build_dashboard.py"
    assert subprocess.check_output([sys.executable, script], text=True) == DASHBOARD_JSON, (
        "make dashboard"
    )
    assert run_cli("dashboard").stdout == DASHBOARD_JSON


def test_the_dashboard_matches_the_grafana_schema():
    """Reading it into the types generated from Grafana's schema, and back, loses no key."""
    register_default_plugins()
    round_trip = JSONEncoder().encode(dashboard.Dashboard.from_json(json.loads(DASHBOARD_JSON)))
    assert json.loads(round_trip) == json.loads(DASHBOARD_JSON)
    valid_units = {value for value in vars(units).values() if isinstance(value, str)}
    occupied_cells = set()
    assert PANELS[0]["title"] == "Rho against reward earned"
    for panel in PANELS:
        assert panel["type"] in ("timeseries", "stat")
        assert panel["fieldConfig"]["defaults"]["unit"] in valid_units
        assert panel["description"]
        position = panel["gridPos"]
        cells = {
            (position["x"] + x, position["y"] + y)
            for x in range(position["w"])
            for y in range(position["h"])
        }
        assert not cells & occupied_cells
        assert position["x"] + position["w"] <= 24
        occupied_cells |= cells


def test_the_issues_panel_is_colored_by_severity(tmp_path):
    (panel,) = [panel for panel in PANELS if panel["title"].startswith("What is wrong")]
    defaults = panel["fieldConfig"]["defaults"]
    assert (panel["options"]["colorMode"], defaults["color"]["mode"]) == ("value", "thresholds")
    assert defaults["thresholds"]["mode"] == "absolute"
    steps = [(step.get("value"), step["color"]) for step in defaults["thresholds"]["steps"]]
    assert steps == [(None, "green"), (1, "orange"), (2, "red")]

    levels = {'{agent="healthy"}': 0, '{agent="slow"}': 1, '{agent="broken"}': 2}
    issues = {
        '{agent="slow",kind="refusing",remedy="r"}': 1,
        '{agent="broken",kind="refusing",remedy="r"}': 2,
        '{agent="broken",kind="diverged",remedy="r"}': 2,
        '{kind="unknown_agent",remedy="r"}': 1,
    }
    series = {f"rhostream_health{labels}": level for labels, level in levels.items()}
    series |= {f"rhostream_trouble{labels}": 1 for labels in issues}
    expected = issues | {'{agent="healthy"}': 0}
    query_test = {
        "expr": panel["targets"][0]["expr"].replace("$agent", ".+"),
        "exp_samples": [{"labels": labels, "value": value} for labels, value in expected.items()],
    }
    inputs = [{"series": name, "values": str(value)} for name, value in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [query_test]}
    (path := tmp_path / "panel_test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    run_promtool("test", "rules", path)


def test_each_issue_kind_has_a_documented_alert():
    run_promtool("check", "config", "prometheus.yml")
    run_promtool("test", "rules", "alerts_test.yml")
    rules = yaml.safe_load((DEPLOY_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]
    assert {kind for rule in rules for kind in re.findall(r'kind="(\w+)"', rule["expr"])} == set(
        IssueKind
    )
    assert all(
        f"`{rule['alert']}`" in (REPOSITORY_ROOT / "docs/monitoring.md").read_text()
        for rule in rules
    )


def test_every_query_returns_data_from_what_compose_runs(
    start_server, start_service, mosquitto, connect_device, tmp_path
):
    service = start_service((DEPLOY_DIRECTORY / "rhostream.toml").read_text(), mosquitto.url)
    for name in ("queue", "inventory", "house"):
        command = [*CLI_COMMAND, *COMPOSE["services"][name]["command"], "--broker", mosquitto.url]
        start_server(CommandProcess(tmp_path, command), wait=False)
    shutil.copy(DEPLOY_DIRECTORY / "alerts.yml", tmp_path)
    config = (
        (DEPLOY_DIRECTORY / "prometheus.yml").read_text().partition("    # The instances of")[0]
    )
    prometheus = start_server(
        Prometheus(tmp_path, config.replace("rhostream:9180", service.http_address))
    )
    with connect_sync("queue", mosquitto.url) as agent:  # the house has no interval yet
        env = make_env("access-control")
        state, _ = env.reset(seed=0)
        while service.get_metric("advantage_low") is None:
            for _ in range(1000):
                next_state, reward, *_ = env.step(action := agent.act(state, baseline="accept"))
                agent.observe(state, action, reward, state := next_state)
            agent.flush()
    connect_device(mosquitto.port).publish_message("rhostream/queue/transitions/typo", [0, 0, 0])
    (alert,) = wait_until(
        lambda: prometheus.run_query("ALERTS{alertname='RhostreamMessagesRefused'}")
    )
    assert (alert["metric"]["agent"], alert["metric"]["remedy"]) == ("queue", REMEDIES["refusing"])
    for target in [target for panel in PANELS for target in panel["targets"]]:
        query = target["expr"].replace("$agent", ".+").replace("$__rate_interval", "1m")
        series = wait_until(lambda query=query: prometheus.run_query(query))
        assert series[0]["value"][1] != "NaN", query
        labels = {label for result in series for label in result["metric"]}
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels
    assert len(prometheus.run_query("ALERTS{alertname!='RhostreamDown',alertstate='firing'}")) == 1

    metrics = service.request_path("/metrics")[1]
    run_promtool("check", "metrics", input=metrics)
    exported_names = set(re.findall(r"# TYPE (rhostream_\w+)(?<!_created) ", metrics))
    assert exported_names == set(
        re.findall(r"\| `(rhostream_\w+)", (REPOSITORY_ROOT / "docs/metrics.md").read_text())
    )


def test_the_demo_serves_metrics_until_it_is_stopped(start_server, tmp_path):
    demo = start_server(DemoProcess(tmp_path))
    assert demo.stop() == 0
    assert f"http://127.0.0.1:{demo.port}/metrics" in demo.log
    assert "learned rho" in demo.log
