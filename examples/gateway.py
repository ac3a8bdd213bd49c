"""An HTTP gateway that sheds load. Its baseline rule acts until the guard admits the learner.

Usage: python gateway.py [PORT], with RHOSTREAM_BROKER set if the broker is not the default.
"""

import asyncio
import sys
import time

from aiohttp import web

import rhostream

REWARD_BY_TIER = {"free": 1, "paid": 5}
DEADLINE_SECONDS = 0.05


class Gateway:
    def __init__(self):
        self.agent = None
        self.in_flight_count = 0

    async def connect_agent(self, app):
        # With wait=False the gateway starts, on its baseline, even if the service is unreachable.
        async with rhostream.connect("gateway", wait=False, reward_timeout=5) as self.agent:
            yield

    async def handle_request(self, request):
        tier = "paid" if request.query.get("tier") == "paid" else "free"
        baseline = "serve" if self.in_flight_count < 16 else "shed"
        state = {"in_flight": self.in_flight_count, "tier": tier}
        decision = self.agent.decide(state, baseline=baseline)
        if decision.action == "shed":
            decision.reward(0)
            return web.Response(status=503, text="busy\n")
        start_time = time.monotonic()
        self.in_flight_count += 1
        try:
            await asyncio.sleep(0.005 * self.in_flight_count)  # backend latency grows with load
        finally:
            self.in_flight_count -= 1
        is_on_time = time.monotonic() - start_time < DEADLINE_SECONDS
        decision.reward(REWARD_BY_TIER[tier] if is_on_time else -1)
        return web.Response(text="done\n")


if __name__ == "__main__":
    gateway = Gateway()
    app = web.Application()
    app.cleanup_ctx.append(gateway.connect_agent)
    app.router.add_get("/", gateway.handle_request)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
