"""The reference services that rhostream is compared with: a naive R-learner, and an echo.

Usage: python -m benchmarks.speed.plain_services learner|echo BROKER_PORT HTTP_PORT
"""

import asyncio
import socket
import sys

import aiomqtt
import msgpack
import numpy as np
from prometheus_client import Counter, Gauge, start_http_server


async def run_learner(client):
    q = np.zeros((44, 2))
    rho = 0.0
    gauge = Gauge("rhostream_rho", "rho")
    counter = Counter("rhostream_transitions", "transitions")
    async for message in client.messages:
        state, action, reward, next_state = msgpack.unpackb(message.payload)
        next_value = q[next_state].max()
        q[state, action] += 0.01 * (reward - rho + next_value - q[state, action])
        if q[state, action] == q[state].max():
            rho += 0.01 * (reward + next_value - q[state, action] - rho)
        gauge.set(rho)
        counter.inc()


async def run_echo(client):
    async for message in client.messages:
        await client.publish("rhostream/device/action/d", message.payload, message.qos)


async def main(kind, broker_port, http_port):
    socket_options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    async with aiomqtt.Client(
        "127.0.0.1", int(broker_port), socket_options=socket_options
    ) as client:
        await client.subscribe(
            "rhostream/+/step/+" if kind == "echo" else "rhostream/+/transitions/+", 1
        )
        start_http_server(int(http_port), "127.0.0.1")
        await {"learner": run_learner, "echo": run_echo}[kind](client)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
