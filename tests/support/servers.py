"""Servers that run as subprocesses on free loopback ports, and clients for them."""

import getpass
import itertools
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Self
from urllib.parse import quote

import paho.mqtt.client as paho
import psutil
import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

REPOSITORY_ROOT = next(path for path in Path(__file__).parents if path.name == "tests").parent
CLI_COMMAND = [sys.executable, "-m", "rhostream"]
QUEUE_SETTINGS = '[agents.queue]\nalgorithm = "r-learning"\nenv = "access-control"\n'
TABULAR_SETTINGS = '[agents.plain]\nalgorithm = "r-learning"\nstates = 44\nactions = 2\n'

# Below the ephemeral range, so that no client takes a port while its server is restarting.
_PORTS = itertools.count(10_000 + os.getpid() % 40 * 500)


def find_free_port():
    """Return a loopback port that is unused, and that this process has not returned before."""
    for port in _PORTS:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port


def wait_until(condition, timeout_seconds=40):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"the condition was still false after {timeout_seconds} s"
        )
        time.sleep(0.02)
    return result


def find_executable(name, *extra_directories):
    """Return the path of the executable `name`. If it is missing, skip the test, or fail in CI."""
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *extra_directories])
    path = shutil.which(name, path=search_path)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return path


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def http_get(port, path, **headers):
    """Return the response's status code and body, or (None, "") if the request fails."""
    connection = HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except OSError, HTTPException:
        return None, ""
    finally:
        connection.close()


def run_cli(*arguments, env=None, **options):
    """Run the command line in a subprocess, with the variables in `env` added."""
    command = [*CLI_COMMAND, *map(str, arguments)]
    env = os.environ | {"COLUMNS": "140"} | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=env, **options)


def get_error_line(result):
    """Assert that the command failed with exactly one error line, and return that line."""
    assert result.returncode != 0, result.stdout
    assert "Traceback" not in result.stderr, result.stderr
    (line,) = [line for line in result.stderr.splitlines() if " INFO " not in line]
    return line


class ServerProcess:
    """A subprocess with a log file. A subclass sets `port` before it calls this constructor."""

    port: int
    user = None

    def __init__(self, directory, command, env=None):
        self.directory = directory
        self.command = list(map(str, command))
        self.env = env or {}
        self.process = None
        self._log_path = directory / f"{type(self).__name__}-{self.port}.log"

    def start(self, wait=True) -> Self:
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                user=self.user,
                env=os.environ | self.env,
            )
        if wait:
            wait_until(lambda: self.is_ready() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        return self

    def is_ready(self):
        return is_listening(self.port)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        return self.process.wait(20)

    @property
    def log(self):
        return self._log_path.read_text()


class Mosquitto(ServerProcess):
    """A Mosquitto broker. If `config` is None, it runs with its default configuration."""

    def __init__(self, directory, config=None, port=None):
        self.port = port or find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        arguments = ["-p", self.port]
        if config is not None:
            path = directory / f"mosquitto-{self.port}.conf"
            listener = "" if "listener" in config else f"listener {self.port} 127.0.0.1\n"
            path.write_text(f"user {getpass.getuser()}\n{listener}{config}\n")
            arguments = ["-c", path]
        super().__init__(directory, [find_executable("mosquitto"), *arguments])


def make_compose_mosquitto(directory) -> Mosquitto:
    """Return a broker with the Compose configuration, apart from its address and data path."""
    port = find_free_port()
    config = (REPOSITORY_ROOT / "service/deploy/mosquitto.conf").read_text()
    config = config.replace("listener 1883", f"listener {port} 127.0.0.1")
    return Mosquitto(directory, config.replace("/mosquitto/data", str(directory)), port)


class ServiceProcess(ServerProcess):
    """A `rhostream serve` process. If `broker` is None, it runs the embedded broker."""

    def __init__(self, directory, settings, broker=None, *arguments, env=None, data=None):
        self.port = find_free_port()
        self.data_location = data or directory / "data"
        self.http_address = f"127.0.0.1:{self.port}"
        self.config_path = directory / f"settings-{self.port}.toml"
        self.config_path.write_text(settings)
        self.broker_url = broker or f"mqtt://127.0.0.1:{find_free_port()}"
        self.broker_port = int(self.broker_url.rpartition(":")[2])
        mqtt_options = (
            ["--broker", broker] if broker else ["--listen", f"127.0.0.1:{self.broker_port}"]
        )
        self.arguments = [
            "serve",
            self.config_path,
            *mqtt_options,
            "--http",
            self.http_address,
            "--data",
            self.data_location,
        ]
        self.arguments += arguments
        super().__init__(directory, [*CLI_COMMAND, *self.arguments], env)

    def is_ready(self):
        return self.request_path("/readyz")[0] == 200

    def request_path(self, path):
        return http_get(self.port, path)

    def get_report(self, name):
        """Return the report of the agent `name`, or an empty dict if it is unavailable."""
        status, body = self.request_path(f"/api/agents/{name}")
        return json.loads(body) if status == 200 else {}

    def wait_for_transitions(self, name, expected_count):
        """Wait until the agent has exactly `expected_count` transitions, and return its report."""
        wait_until(lambda: self.get_report(name).get("transitions", -1) >= expected_count)
        report = self.get_report(name)
        assert report["transitions"] == expected_count
        return report

    def get_metric(self, name, **labels):
        """Return the first value of the metric rhostream_`name` that has `labels`, or None."""
        for family in text_string_to_metric_families(self.request_path("/metrics")[1]):
            for sample in family.samples:
                if sample.name == f"rhostream_{name}" and labels.items() <= sample.labels.items():
                    return sample.value
        return None


class Postgres(ServerProcess):
    def __init__(self):
        debian_directories = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
        bin_directory = Path(find_executable("initdb", *debian_directories)).resolve().parent
        # PostgreSQL refuses to run as root, and other users cannot access pytest's directories.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="rhostream-postgres-")
        directory = Path(self._temporary_directory.name)
        self.port = find_free_port()
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(directory, self.user)
        initdb = [bin_directory / "initdb", "-D", "db", "-U", "test", "-A", "trust", "--no-sync"]
        subprocess.run(initdb, cwd=directory, user=self.user, check=True, capture_output=True)
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        listen_options = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        super().__init__(directory, [bin_directory / "postgres", "-D", "db", *listen_options])

    def is_ready(self):
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True

    def kill(self):
        """Stop the server and its children immediately, which simulates a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


class PgBouncer(ServerProcess):
    def __init__(self, postgres: Postgres, pool_mode):
        self.port = find_free_port()
        self.user = postgres.user
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        (postgres.directory / "users").write_text('"test" ""\n')
        (postgres.directory / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = users\npool_mode = {pool_mode}\n"
        )
        super().__init__(postgres.directory, [find_executable("pgbouncer"), "pgbouncer.ini"])


class TcpProxy:
    """A TCP proxy to a broker, with an optional rate limit. It can also reject MQTT 5."""

    def __init__(self, broker_port, bytes_per_second=None, rejects_mqtt5=False):
        self._broker_port = broker_port
        self._bytes_per_second = bytes_per_second
        self._rejects_mqtt5 = rejects_mqtt5
        self._clients = []
        self.upstream_bytes = 0  # bytes to the broker
        self.downstream_bytes = 0  # bytes from the broker
        self.port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def start(self, wait=True) -> Self:
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept_clients, daemon=True).start()
        return self

    def kill(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def drop_connections(self):
        """Shut down the open connections, and keep accepting new ones."""
        for client in self._clients:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept_clients(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._clients.append(client)
                threading.Thread(target=self._forward_upstream, args=[client], daemon=True).start()

    def _forward_upstream(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._broker_port)) as upstream,
        ):
            if self._rejects_mqtt5 and b"MQTT\5" in client.recv(20, socket.MSG_PEEK):
                return
            threading.Thread(
                target=self._forward_downstream, args=[upstream, client], daemon=True
            ).start()
            while data := client.recv(4096):
                upstream.sendall(data)
                self.upstream_bytes += len(data)
                time.sleep(len(data) / self._bytes_per_second if self._bytes_per_second else 0)
            upstream.shutdown(socket.SHUT_RDWR)

    def _forward_downstream(self, upstream, client):
        with suppress(OSError):
            while data := upstream.recv(2**16):
                client.sendall(data)
                self.downstream_bytes += len(data)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


class RabbitMq(ServerProcess):
    def __init__(self, directory):
        self.port = find_free_port()
        self._epmd_port = find_free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        (directory / "rabbitmq.conf").write_text(
            f"listeners.tcp = none\nmqtt.listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        (directory / "plugins").write_text("[rabbitmq_mqtt].")
        paths = {"CONFIG_FILE": "rabbitmq.conf", "ENABLED_PLUGINS_FILE": "plugins"}
        paths |= {"MNESIA_BASE": "data", "LOG_BASE": "log"}
        env = {f"RABBITMQ_{name}": str(directory / path) for name, path in paths.items()}
        env |= {
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
        }
        env |= {
            "HOME": str(directory),
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
        }
        super().__init__(directory, [find_executable("rabbitmq-server")], env)

    def start(self, wait=True) -> Self:
        # RabbitMQ would otherwise start Erlang's port mapper as a daemon that outlives the test.
        self._epmd = subprocess.Popen([find_executable("epmd")], env=os.environ | self.env)
        wait_until(lambda: is_listening(self._epmd_port))
        return super().start(wait)

    def kill(self):
        for child in psutil.Process(self.process.pid).children():
            child.kill()
        super().kill()
        self._epmd.kill()


class CommandProcess(ServerProcess):
    """A subprocess that does not listen on a port."""

    def __init__(self, directory, command, env=None):
        self.port = find_free_port()  # used only in the log file's name
        super().__init__(directory, command, env)


class DemoProcess(ServerProcess):
    def __init__(self, directory):
        self.port = find_free_port()
        super().__init__(
            directory, [*CLI_COMMAND, "demo", "--forever", "--http", f"127.0.0.1:{self.port}"]
        )

    def is_ready(self):
        return 'rhostream_rho{agent="queue"}' in http_get(self.port, "/metrics")[1]


class Prometheus(ServerProcess):
    def __init__(self, directory, config):
        self.port = find_free_port()
        (directory / "prometheus.yml").write_text(config)
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        listen_options = f"--web.listen-address=127.0.0.1:{self.port}"
        super().__init__(directory, [find_executable("prometheus"), *flags, listen_options])

    def is_ready(self):
        return http_get(self.port, "/-/ready")[0] == 200

    def run_query(self, expression):
        status, body = http_get(self.port, f"/api/v1/query?query={quote(expression)}")
        assert status == 200, body
        return json.loads(body)["data"]["result"]


class MqttClient:
    """An MQTT client that uses only paho, as a device without the SDK would."""

    def __init__(self, port, *subscriptions, user=None, password=None):
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.username_pw_set(user, password)
        self.inbox = queue.Queue()
        suback_event = threading.Event()
        self.client.on_message = lambda _, __, message: self.inbox.put(message)
        self.client.on_subscribe = lambda *_: suback_event.set()
        self.client.connect("127.0.0.1", port)
        self.client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client.loop_start()
        self.client.subscribe([(topic, 1) for topic in subscriptions or ["nothing"]])
        assert suback_event.wait(20)

    def publish_message(self, topic, payload, qos=1, retain=False, wait=True):
        """Publish `payload`, as JSON unless it is bytes. If `wait`, wait for the broker."""
        payload = payload if isinstance(payload, bytes) else json.dumps(payload)
        message_info = self.client.publish(topic, payload, qos, retain)
        if wait:
            message_info.wait_for_publish(20)
            assert message_info.is_published(), f"the broker did not acknowledge {topic}"

    def receive_message(self, topic_substring=""):
        """Return the next message whose topic contains `topic_substring`; discard the others."""
        while topic_substring not in (message := self.inbox.get(timeout=30)).topic:
            pass
        return message

    def receive_json(self, topic_substring=""):
        return json.loads(self.receive_message(topic_substring).payload)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


def encode_packet(first_byte, body=b""):
    """Return an MQTT packet: `first_byte`, the remaining length, and `body`."""
    remaining_length = len(body)
    length_bytes = []
    while not length_bytes or remaining_length:
        length_bytes.append(remaining_length & 127 | (128 if remaining_length > 127 else 0))
        remaining_length >>= 7
    return bytes([first_byte, *length_bytes]) + body


def encode_string(text):
    """Return `text` as an MQTT string, which is prefixed with its length."""
    return len(text.encode()).to_bytes(2) + text.encode()


def make_bulk_publisher(port, messages, qos):
    """Return a function that publishes the (topic, payload) pairs in `messages`.

    The packets are encoded in advance, so that sending takes almost no CPU time.
    """
    stream = b"".join(
        encode_packet(
            0x30 | qos << 1, encode_string(topic) + (index % 65535 + 1).to_bytes(2) * qos + payload
        )
        for index, (topic, payload) in enumerate(messages)
    )

    def publish_all():
        with socket.create_connection(("127.0.0.1", port)) as connection:

            def read_until_closed():
                while connection.recv(2**16):
                    pass

            reader = threading.Thread(target=read_until_closed)
            reader.start()
            connection.sendall(
                encode_packet(0x10, b"\0\4MQTT\4\2\0\0\0\0") + stream + encode_packet(0xE0)
            )
            reader.join()

    return publish_all


def run_mosquitto_pub(port, topic, payloads, qos=1):
    """Publish each of `payloads` as JSON with the mosquitto_pub executable."""
    command = [find_executable("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(port), "-q", str(qos)]
    text = "".join(json.dumps(payload) + "\n" for payload in payloads)
    subprocess.run([*command, "-t", topic, "-l"], input=text, text=True, check=True, timeout=60)
