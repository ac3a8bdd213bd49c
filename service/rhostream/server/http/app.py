"""The HTTP application: its routes, its check of the Host header, and its listener."""

import ipaddress
import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CollectorRegistry, generate_latest

from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import format_address, is_loopback
from rhostream.server.http.api import Api

STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"


def build_host_check(allowed_hosts: Collection[str]) -> Middleware:
    """Return a middleware that prevents DNS rebinding, by which any web page could read the API.

    On loopback, or if there are `allowed_hosts`, the Host header must be an IP address, a name of
    this machine, or one of `allowed_hosts`.
    """
    valid_hosts = {
        "localhost",
        socket.gethostname().lower(),
        *(name.lower() for name in allowed_hosts),
    }

    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = re.sub(r":\d*$", "", request.headers.get("Host", "localhost")).lower().rstrip(".")
        local_address = request.get_extra_info("sockname", ("127.0.0.1",))[0]
        if (
            (allowed_hosts or is_loopback(local_address))
            and host not in valid_hosts
            and not _is_ip_address(host)
        ):
            raise web.HTTPForbidden(
                text="This is not a name of this service. To add one, use --http-host NAME.\n"
            )
        return await handler(request)

    return check_host


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True


def build_application(
    api: Api,
    registry: CollectorRegistry,
    get_problems: Callable[[], list[str]],
    allowed_hosts: Collection[str],
) -> web.Application:
    routes = web.RouteTableDef()

    @routes.get("/metrics")
    async def get_metrics(request: web.Request) -> web.Response:
        await api.refresh_all_plans()
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(registry), headers=headers)

    @routes.get("/healthz")
    async def get_health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    @routes.get("/readyz")
    async def get_readiness(request: web.Request) -> web.Response:
        problems = get_problems()
        return web.Response(
            status=503 if problems else 200, text="\n".join(problems or ["ready"]) + "\n"
        )

    @routes.get("/")
    async def get_page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(
            STATIC_DIRECTORY / "index.html",
            headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY},
        )

    routes.static("/page", STATIC_DIRECTORY)
    app = web.Application(middlewares=[build_host_check(allowed_hosts)])
    app.add_routes([*routes, *api.build_routes()])
    return app


@asynccontextmanager
async def serve_application(app: web.Application, host: str, port: int) -> AsyncIterator[int]:
    """Serve `app`, and yield the bound port, which the system chooses if `port` is 0."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise RhostreamError(
                f"cannot serve HTTP on {format_address(host, port)}: {cause}. "
                f"Choose another --http."
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
