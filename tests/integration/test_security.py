"""TLS, passwords, ACLs and the check of the Host header."""

import socket
import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

import rhostream as sdk
from rhostream.mqtt.broker import find_broker
from support.servers import (
    REPOSITORY_ROOT,
    TABULAR_SETTINGS,
    Mosquitto,
    find_executable,
    find_free_port,
    get_error_line,
    http_get,
    run_cli,
    wait_until,
)

PASSWORD = "correct-horse-9"


def write_password_file(directory, *names):
    """Return the line of Mosquitto's configuration that names the file."""
    path = directory / "passwords"
    path.touch(mode=0o600)
    for name in names:
        subprocess.run(
            [find_executable("mosquitto_passwd"), "-b", path, name, PASSWORD], check=True
        )
    return f"password_file {path}\n"


class Certificate(NamedTuple):
    cert_file: Path
    key_file: Path


def create_certificate(directory, name, issuer=None, omit_key_usage=False):
    command = [find_executable("openssl"), "req", "-x509", "-newkey", "ec", "-nodes", "-days", "2"]
    command += ["-pkeyopt", "ec_paramgen_curve:prime256v1", "-subj", f"/CN={name}"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    if issuer:
        command += ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key"]
        command += [
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ]
    elif not omit_key_usage:
        command += ["-addext", "keyUsage=critical,keyCertSign"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return Certificate(directory / f"{name}.crt", directory / f"{name}.key")


def test_tls_with_client_certificates(start_server, start_service, tmp_path):
    ca = create_certificate(tmp_path, "ca").cert_file
    other_ca = create_certificate(tmp_path, "other").cert_file
    server = create_certificate(tmp_path, "server", "ca")
    client = create_certificate(tmp_path, "client", "ca")
    config = f"cafile {ca}\ncertfile {server.cert_file}\nkeyfile {server.key_file}\n"
    broker = start_server(
        Mosquitto(tmp_path, config + "require_certificate true\nallow_anonymous true")
    )
    url = broker.url.replace("mqtt", "mqtts")
    service = start_service(
        TABULAR_SETTINGS,
        url,
        "--ca-file",
        ca,
        "--cert-file",
        client.cert_file,
        "--key-file",
        client.key_file,
    )
    with sdk.connect_sync(
        "plain", url, ca_file=ca, cert_file=client.cert_file, key_file=client.key_file
    ) as agent:
        agent.observe_many(*[[0] * 20_000] * 4)
    service.wait_for_transitions("plain", 20_000)
    service.stop()
    message = get_error_line(run_cli(*service.arguments, "--ca-file", other_ca))
    assert "cannot be trusted" in message
    assert "check the CA file" in message
    with pytest.raises(sdk.RhostreamError, match="client certificate"):
        sdk.connect_sync("plain", url, ca_file=ca, timeout=5).__enter__()


@pytest.mark.parametrize("is_embedded", [False, True])
def test_a_password_is_required_and_never_shown(start_server, start_service, tmp_path, is_embedded):
    url = (
        None
        if is_embedded
        else start_server(Mosquitto(tmp_path, write_password_file(tmp_path, "me"))).url
    )
    password_file = tmp_path / "secret"
    password_file.write_bytes(PASSWORD.encode() + b"\r\n")
    service = start_service(
        TABULAR_SETTINGS, url, "--username", "me", "--password-file", password_file
    )
    with sdk.connect_sync("plain", service.broker_url, username="me", password=PASSWORD) as agent:
        agent.observe(0, 0, 1, 0)
    simulate_command = [
        "simulate",
        "access-control",
        "--agent",
        "plain",
        "--broker",
        service.broker_url,
    ]
    wrong_credentials = {"RHOSTREAM_USERNAME": "me", "RHOSTREAM_PASSWORD": "wrong-pony"}
    message = get_error_line(run_cli(*simulate_command, env=wrong_credentials))
    assert "refused the user name or password" in message
    assert "wrong-pony" not in message
    with pytest.raises(sdk.RhostreamError, match="wants a user name and password"):
        sdk.connect_sync("plain", service.broker_url).__enter__()
    pages = [service.request_path(path)[1] for path in ("/metrics", "/readyz", "/api/agents", "/")]
    assert PASSWORD not in "".join([service.log, *pages])


def test_unsafe_options_are_rejected(tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text(TABULAR_SETTINGS)
    public_result = run_cli("serve", config, "--listen", f"0.0.0.0:{find_free_port()}")
    assert "without a password" in get_error_line(public_result)
    url_error = get_error_line(
        run_cli("serve", config, "--broker", f"mqtt://me:{PASSWORD}@127.0.0.1:1")
    )
    assert "RHOSTREAM_PASSWORD" in url_error
    assert PASSWORD not in url_error


def test_the_example_acl_confines_each_source(
    start_server, start_service, connect_device, tmp_path
):
    acl = f"acl_file {REPOSITORY_ROOT / 'examples/mosquitto.acl'}\n"
    broker = start_server(
        Mosquitto(tmp_path, write_password_file(tmp_path, "rhostream", "pump-1", "pump-2") + acl)
    )
    env = {"RHOSTREAM_USERNAME": "rhostream", "RHOSTREAM_PASSWORD": PASSWORD}
    service = start_service(TABULAR_SETTINGS, broker.url, env=env)
    pump = connect_device(broker.port, "rhostream/#", user="pump-1", password=PASSWORD)
    with sdk.connect_sync(
        "plain", broker.url, "pump-2", username="pump-2", password=PASSWORD
    ) as agent:
        agent.observe(0, 0, 1, 0)
    pump.publish_message("rhostream/plain/transitions/pump-2", [0, 0, 100, 0])
    pump.publish_message("rhostream/plain/policy", b"forged", retain=True)
    pump.publish_message("rhostream/plain/transitions/pump-1", [0, 0, 10, 0])
    pump.publish_message("rhostream/plain/transitions/pump-1", b"broken")
    messages = []
    wait_until(lambda: messages.append(pump.receive_message()) or "/error/" in messages[-1].topic)
    assert service.wait_for_transitions("plain", 2)["cumulative_reward"] == 11
    assert not [
        message for message in messages if "pump-2" in message.topic or message.payload == b"forged"
    ]


def test_http_on_loopback_accepts_only_allowed_hosts(start_service):
    service = start_service(TABULAR_SETTINGS, None, "--http-host", "Rho.example.org")
    for path in ("/", "/metrics", "/api/agents", "/page/main.js"):
        for host in ("rebound.example", f"localhost.rebound.example:{service.port}", "1.2.3.4.x"):
            status, text = http_get(service.port, path, Host=host)
            assert status == 403
            assert "--http-host" in text
    for host in ("localhost", service.http_address, f"[::1]:{service.port}", "rho.example.org:443"):
        assert http_get(service.port, "/metrics", Host=host)[0] == 200


def test_http_rejects_other_hosts_by_default(start_service):
    assert http_get(start_service().port, "/api/agents", Host="rebound.example")[0] == 403


def test_a_ca_without_extensions_is_trusted_under_python_3_13s_rules(
    start_server, tmp_path, monkeypatch
):
    def create_strict_context(**files):
        context = create_default_context(**files)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    ca = create_certificate(tmp_path, "ca", omit_key_usage=True).cert_file
    create_default_context = ssl.create_default_context
    server = create_certificate(tmp_path, "server", "ca")
    broker = start_server(
        Mosquitto(tmp_path, f"certfile {server.cert_file}\nkeyfile {server.key_file}")
    )

    def perform_handshake(context, host="127.0.0.1"):
        with socket.create_connection(("127.0.0.1", broker.port)) as tcp_socket:
            context.wrap_socket(tcp_socket, server_hostname=host).close()

    with pytest.raises(ssl.SSLCertVerificationError, match="key usage"):
        perform_handshake(create_strict_context(cafile=ca))
    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    broker_context = find_broker(f"mqtts://127.0.0.1:{broker.port}", ca_file=ca).tls
    perform_handshake(broker_context)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        perform_handshake(broker_context, "another.example")
