"""A broker's address, credentials and TLS settings, from arguments or the environment."""

import ipaddress
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, Unpack
from urllib.parse import urlsplit

from rhostream.errors import RhostreamError

DEFAULT_URL = "mqtt://127.0.0.1:1883"
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


class AuthOptions(TypedDict, total=False):
    """Credentials and TLS files. Each key defaults to the environment variable RHOSTREAM_<KEY>."""

    username: str | None
    password: str | None
    password_file: str | Path | None
    ca_file: str | Path | None
    cert_file: str | Path | None
    key_file: str | Path | None


@dataclass(frozen=True)
class BrokerConfig:
    """The parameters for connecting to a broker."""

    host: str
    port: int
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None

    def __str__(self) -> str:
        return f"{'mqtts' if self.tls else 'mqtt'}://{format_address(self.host, self.port)}"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def find_broker(url: str | None = None, **access: Unpack[AuthOptions]) -> BrokerConfig:
    """Return the connection parameters for `url`, which defaults to RHOSTREAM_BROKER."""
    for unknown_key in access.keys() - AuthOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {unknown_key!r}")
    url = url or os.environ.get("RHOSTREAM_BROKER") or DEFAULT_URL
    if "@" in url:  # the message omits the URL, which may contain a password
        raise RhostreamError(
            "keep the user and password out of the broker's URL; set RHOSTREAM_USERNAME, and "
            "RHOSTREAM_PASSWORD or RHOSTREAM_PASSWORD_FILE"
        )
    try:
        parts = urlsplit(url if "://" in url else f"mqtt://{url}")
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        if (
            not parts.hostname
            or parts.scheme not in _DEFAULT_PORTS
            or parts.path.strip("/")
            or parts.query
        ):
            raise ValueError
        parts.hostname.encode("idna")
    except ValueError, KeyError:
        raise RhostreamError(
            f"broker {url!r}: specify mqtt://HOST:PORT or mqtts://HOST:PORT"
        ) from None
    tls_files = {key: _get_option(access, key) for key in ("ca_file", "cert_file", "key_file")}
    if any(tls_files.values()) and parts.scheme != "mqtts":
        raise RhostreamError(f"certificates are set, but {url} is not encrypted; use mqtts://")
    tls = _create_tls_context(**tls_files) if parts.scheme == "mqtts" else None
    username, password = load_credentials(access)
    return BrokerConfig(parts.hostname, port, username, password, tls)


def load_credentials(access: AuthOptions) -> tuple[str | None, str | None]:
    """Return the user name and password. Only a `password` argument overrides a password file."""
    username = _get_option(access, "username")
    password = _get_option(access, "password")
    if not access.get("password") and (path := _get_option(access, "password_file")):
        try:
            password = Path(path).read_text(encoding="utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise RhostreamError(f"cannot read the password file {path}: {cause}") from None
        if not password:
            raise RhostreamError(f"the password file {path} is empty")
    if password and not username:
        raise RhostreamError("a password is set without a user; set RHOSTREAM_USERNAME")
    return username, password


def _get_option(access: AuthOptions, key: str) -> str | None:
    value = access.get(key) or os.environ.get(f"RHOSTREAM_{key.upper()}")
    return str(value) if value else None


def _create_tls_context(
    ca_file: str | None, cert_file: str | None, key_file: str | None
) -> ssl.SSLContext:
    if key_file and not cert_file:
        raise RhostreamError("a key file is set without its certificate")
    file_description = f"the CA file {ca_file}"
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if ca_file:
            # Disable strict mode: a CA created by Mosquitto's manual lacks the required extensions.
            # The user chose this CA explicitly, and the chain and host name are still verified.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if cert_file:
            file_description = (
                f"the certificate {cert_file} with the key in {key_file or 'the same file'}"
            )
            context.load_cert_chain(cert_file, key_file)
    except OSError as error:
        raise RhostreamError(f"cannot load {file_description}: {error.strerror or error}") from None
    return context
