"""Checks of the Compose stack that need no Docker engine."""

import importlib.metadata
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import venv

import pytest
import yaml
from packaging.requirements import Requirement

from rhostream.settings.files import read_settings
from rhostream.simulation.house import HOUSE_SETTINGS_TEMPLATE
from support.servers import (
    REPOSITORY_ROOT,
    CommandProcess,
    find_free_port,
    http_get,
    make_compose_mosquitto,
    wait_until,
)

COMPOSE = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())
DOCKERFILE = (REPOSITORY_ROOT / "Dockerfile").read_text()


def test_ports_are_loopback_mounts_are_directories_and_images_are_pinned():
    for name, service in COMPOSE["services"].items():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        for source, *_ in (volume.split(":") for volume in service.get("volumes", [])):
            assert (
                (REPOSITORY_ROOT / source).is_dir()
                if "/" in source
                else source in COMPOSE["volumes"]
            )
        assert "build" in service or re.search(r":v?\d+\.\d+", service["image"]), name
        assert "healthcheck" in service or service["command"][0] == "simulate", name
    ha_settings = read_settings(REPOSITORY_ROOT / "service/deploy/rhostream-ha.toml")
    assert all(COMPOSE["services"][name]["command"][3] == name for name in ha_settings)
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.M) == ["rhostream"]


def test_the_compose_house_is_the_demo_house_with_a_shorter_period():
    compose_house = tomllib.loads((REPOSITORY_ROOT / "service/deploy/rhostream.toml").read_text())[
        "agents"
    ]["house"]
    demo_house = tomllib.loads(HOUSE_SETTINGS_TEMPLATE.format(discomfort=0.2))["agents"]["house"]
    assert compose_house | {"every": "15m", "home_assistant": True} == demo_house


def map_to_host(name, argument):
    """Return the host path for `argument` if it is in a volume of the service `name`."""
    for source, target, *_ in (
        volume.split(":") for volume in COMPOSE["services"][name].get("volumes", [])
    ):
        if "/" in source and argument.startswith(f"{target}/"):
            return REPOSITORY_ROOT / source / argument.removeprefix(f"{target}/")
    return argument


def test_each_image_finds_its_configuration():
    home_dashboard = COMPOSE["services"]["grafana"]["environment"][
        "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"
    ]
    for name, path in (
        ("mosquitto", "/mosquitto/config/mosquitto.conf"),
        ("prometheus", "/etc/prometheus/prometheus.yml"),
        ("prometheus", "/etc/prometheus/alerts.yml"),
        ("grafana", "/etc/grafana/provisioning/datasources/rhostream.yml"),
        ("grafana", "/etc/grafana/provisioning/dashboards/rhostream.yml"),
        ("grafana", home_dashboard),
    ):
        assert map_to_host(name, path).is_file()
    assert list(map_to_host("grafana", home_dashboard).parent.rglob("*.json")) == [
        map_to_host("grafana", home_dashboard)
    ]


def link_requirements(distribution, extras, site, linked_keys):
    """Symlink the transitive requirements of `distribution` from this environment into `site`."""
    for requirement in map(Requirement, distribution.requires or []):
        marker = requirement.marker
        key = (requirement.name, *requirement.extras)
        is_required = not marker or any(
            marker.evaluate({"extra": extra}) for extra in ["", *extras]
        )
        if is_required and key not in linked_keys:
            linked_keys.add(key)
            dependency = importlib.metadata.distribution(requirement.name)
            for entry in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site / entry).exists():
                    (site / entry).symlink_to(dependency.locate_file(entry))
            link_requirements(dependency, requirement.extras, site, linked_keys)


@pytest.fixture
def image(tmp_path):
    """A Python interpreter with only what the Dockerfile copies and installs."""
    source = tmp_path / "src"
    python = tmp_path / "image/bin/python"
    source.mkdir()
    for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.M):
        *names, target = shlex.split(line)
        for name in names:
            copy = shutil.copytree if (REPOSITORY_ROOT / name).is_dir() else shutil.copy
            copy(REPOSITORY_ROOT / name, source / target)
    venv.create(tmp_path / "image", symlinks=True)
    (site,) = (tmp_path / "image").glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps"]
    subprocess.run([*pip, "--no-index", "--target", site, source], check=True)
    assert (site / "rhostream/dashboard.json").is_file()
    install_target = shlex.split(re.search(r"^RUN pip install (.*)", DOCKERFILE, re.M)[1])[-1]
    (distribution,) = importlib.metadata.distributions(name="rhostream", path=[str(site)])
    link_requirements(
        distribution, Requirement(f"rhostream{install_target[1:]}").extras, site, set()
    )
    assert subprocess.run([python, "-c", "import pytest"], capture_output=True).returncode
    return python


def test_the_commands_of_both_profiles_run_in_the_image(start_server, image, postgres, tmp_path):
    env = {
        "RHOSTREAM_BROKER": start_server(make_compose_mosquitto(tmp_path)).url,
        "RHOSTREAM_DATA": "data",
    }
    for service, agents in {
        "rhostream": ["queue", "inventory", "house"],
        "rhostream-ha": ["battery", "routing"],
    }.items():
        port = find_free_port()
        host_values = {
            "0.0.0.0:9180": f"127.0.0.1:{port}",
            "postgresql://postgres@postgres/postgres": postgres.url,
        }
        for name in (service, *agents):
            arguments = [
                map_to_host(name, argument) for argument in COMPOSE["services"][name]["command"]
            ]
            command = [
                image,
                "-m",
                "rhostream",
                *(host_values.get(argument, argument) for argument in arguments),
            ]
            start_server(CommandProcess(image.parent, command, env), wait=False)
            wait_until(
                lambda port=port: http_get(port, "/readyz")[0] == 200
            )  # as `depends_on` does
        for series in (f'rhostream_rho{{agent="{agent}"}}' for agent in agents):
            wait_until(lambda port=port, series=series: series in http_get(port, "/metrics")[1])
        probe = COMPOSE["services"][service]["healthcheck"]["test"][-1].replace("9180", str(port))
        subprocess.run([image, "-c", probe], check=True, env={"no_proxy": "*"})
        assert http_get(port, "/page/main.js")[0] == 200
        if service == "rhostream":  # as Prometheus asks
            assert http_get(port, "/metrics", Host="rhostream:9180")[0] == 200
