"""`rhostream serve`."""

import asyncio
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from rhostream import limits
from rhostream.cli import options
from rhostream.cli.signals import run_until_stopped
from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import BrokerConfig, find_broker, load_credentials
from rhostream.mqtt.embedded.launcher import EmbeddedBroker
lazy from rhostream.server.service import Service
lazy from rhostream.settings.files import read_settings

logger = logging.getLogger("rhostream")


def run_service(
    config: Annotated[Path, Argument(help="The settings file.", envvar="RHOSTREAM_CONFIG")],
    broker: options.BrokerUrl = None,
    listen: Annotated[
        str, options.make_option("listen", "The embedded broker's address.", "HOST:PORT")
    ] = "127.0.0.1:1883",
    http: options.HttpAddress = options.DEFAULT_HTTP_ADDRESS,
    http_hosts: Annotated[
        list[str] | None,
        options.make_option("http-host", "A further name by which HTTP may be asked for.", "NAME"),
    ] = None,
    data: options.DataLocation = None,
    prefix: options.Prefix = None,
    max_packet: Annotated[
        int,
        options.make_option(
            "max-packet",
            "The largest MQTT packet to send. A broker with MQTT 5 can lower it by itself.",
            "BYTES",
            min=limits.MAX_PORTABLE_PACKET_BYTES,
        ),
    ] = limits.MAX_PACKET_BYTES,
    username: options.Username = None,
    password_file: options.PasswordFile = None,
    ca_file: options.CaFile = None,
    cert_file: options.CertFile = None,
    key_file: options.KeyFile = None,
) -> None:
    """Run the service. Without --broker, it brings its own."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    # Lower the GIL switch interval from 5 ms: the store's thread needs it only for microseconds.
    sys.setswitchinterval(0.0002)
    agents = read_settings(config)
    http_address = options.parse_host_and_port(http, "--http")
    access_options = options.build_access(username, password_file, ca_file, cert_file, key_file)
    service_broker: BrokerConfig | EmbeddedBroker
    if broker:
        service_broker = find_broker(broker, **access_options)
    elif ca_file or cert_file or key_file:
        raise RhostreamError("the embedded broker has no TLS; pass --broker mqtts://HOST:PORT")
    else:
        service_broker = EmbeddedBroker(
            *options.parse_host_and_port(listen, "--listen"), *load_credentials(access_options)
        )

    async def main(stop: asyncio.Event) -> None:
        service = Service(agents, prefix, max_packet)
        reload_requested = asyncio.Event()
        if hasattr(signal, "SIGHUP"):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload_requested.set)
        async with service.run(service_broker, http_address, data, http_hosts or ()):
            logger.info("serving %s; see %s/ and /metrics there", ", ".join(agents), service.url)
            logger.info("storing in %s", service.store)
            await service.wait_for_any(
                stop.wait(), _reload_on_request(service, config, reload_requested)
            )

    run_until_stopped(main)


async def _reload_on_request(
    service: Service, config: Path, reload_requested: asyncio.Event
) -> None:
    while await reload_requested.wait():
        reload_requested.clear()
        try:
            await service.reload_settings(await asyncio.to_thread(read_settings, config))
        except RhostreamError as error:
            service.reload_error = f"the new settings are refused, and the old ones stay: {error}"
            logger.error("%s", service.reload_error)
        else:
            service.reload_error = None
            logger.info("reloaded %s", config)
