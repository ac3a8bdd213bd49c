import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests run in parallel
# Mirrors `filterwarnings` in pyproject.toml, for the subprocesses that the tests start.
os.environ["PYTHONWARNINGS"] = (
    "error::DeprecationWarning,error::FutureWarning,ignore:Prefer using dashboardv2"
)

import pytest
from hypothesis import HealthCheck, settings

from support.servers import TABULAR_SETTINGS, Mosquitto, MqttClient, Postgres, ServiceProcess

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """Hide the user's RHOSTREAM_* variables and data directory from every test."""
    for name in [name for name in os.environ if name.startswith("RHOSTREAM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user-data"))


@pytest.fixture
def start_server(request):
    """Return a function that starts a server, which is killed after the test."""

    def start_process[T](server: T, wait=True) -> T:
        request.addfinalizer(server.kill)
        return server.start(wait)

    return start_process


@pytest.fixture
def mosquitto(start_server, tmp_path) -> Mosquitto:
    return start_server(Mosquitto(tmp_path))


@pytest.fixture
def postgres(start_server) -> Postgres:
    return start_server(Postgres())


@pytest.fixture
def start_service(start_server, tmp_path):
    """Return a function that starts a `ServiceProcess`, which is killed after the test."""

    def start_instance(
        settings=TABULAR_SETTINGS, broker=None, *arguments, wait=True, **options
    ) -> ServiceProcess:
        return start_server(ServiceProcess(tmp_path, settings, broker, *arguments, **options), wait)

    return start_instance


@pytest.fixture
def connect_device(request):
    """Return a function that connects a `MqttClient`, which is closed after the test."""

    def connect_client(*arguments, **options) -> MqttClient:
        client = MqttClient(*arguments, **options)
        request.addfinalizer(client.close)
        return client

    return connect_client
