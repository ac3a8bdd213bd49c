"""A simulated house with sensors and a relay on its devices' topics, independent of rhostream."""

import secrets
from typing import Any

import orjson

from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import ReconnectingClient
from rhostream.protocol.payloads import Message
from rhostream_envs.energy import House

COMMAND_TOPIC = "cmnd/heatpump/LEVEL"
LEVEL_PAYLOADS = (b"0", b"50", b"100")
HOUSE_SETTINGS_TEMPLATE = """\
[agents.house]
actions = ["off", "half", "full"]
state.room = "reading"
state.outside = "reading"
state.hour = {{ period = 24 }}
every = "15m"
inputs.room = {{ topic = "zigbee2mqtt/living", path = "temperature", valid = [0, 40] }}
inputs.outside = {{ topic = "tele/garden/SENSOR", path = "DS18B20.Temperature" }}
inputs.hour = {{ topic = "home/clock/hour" }}
inputs.price = {{ topic = "home/sensor/price/state" }}
inputs.kwh = {{ topic = "shelly/status", path = "aenergy.total", scale = 0.001, counter = true }}
inputs.executed = {{ topic = "stat/heatpump/LEVEL" }}
output = {{ topic = "cmnd/heatpump/LEVEL", payloads = {{ off = 0, half = 50, full = 100 }} }}
cost = "price * kwh + {discomfort} * max(0, 20 - room, room - 24)"
baseline = "'full' if room < 20.3 else 'off'"
allow.off = "room > 18.5"
fallback = "half"
home_assistant = true
"""


class SimulatedHouse:
    """Each command advances it by 15 minutes. `twin` runs the thermostat, with the same seed."""

    def __init__(
        self, broker: BrokerConfig, house: House, twin: House, seed: int | None, retain: bool = True
    ) -> None:
        self._retain = retain
        seed = secrets.randbits(32) if seed is None else seed
        self._house = house
        self._twin = twin
        self._state, _ = house.reset(seed=seed)
        self._twin_state, _ = twin.reset(seed=seed)
        self._level = 0
        self.meter_wh = 0.0
        self.step_count = 0
        self.cost = 0.0
        self.thermostat_cost = 0.0
        client_id = f"house:{secrets.token_hex(4)}"
        self.client = ReconnectingClient(
            broker, client_id, [(COMMAND_TOPIC, 0)], self._handle_commands, self.publish_readings
        )

    def _handle_commands(self, messages: list[Message]) -> None:
        for message in messages:
            if message.payload in LEVEL_PAYLOADS:
                self.simulate_step(LEVEL_PAYLOADS.index(message.payload))

    def simulate_step(self, level: int) -> None:
        self._level = level
        self.meter_wh += 1000 * self._house.compute_energy_kwh(level)
        self._state, reward, *_ = self._house.step(level)
        self._twin_state, twin_reward, *_ = self._twin.step(self._twin.rule(self._twin_state))
        self.step_count += 1
        self.cost -= reward
        self.thermostat_cost -= twin_reward
        self.publish_readings()

    def get_readings(self) -> dict[str, Any]:
        """Return the content of each sensor's message, by topic."""
        state = self._state
        return {
            "stat/heatpump/LEVEL": int(LEVEL_PAYLOADS[self._level]),
            "zigbee2mqtt/living": {"temperature": round(state["room"], 2), "linkquality": 120},
            "tele/garden/SENSOR": {"DS18B20": {"Temperature": round(state["outside"], 1)}},
            "home/clock/hour": state["hour"],
            "home/sensor/price/state": self._house.price,
            "shelly/status": {"id": 0, "aenergy": {"total": round(self.meter_wh, 3)}},
        }

    def publish_readings(self) -> None:
        for topic, content in self.get_readings().items():
            self.client.publish_message(
                topic, orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), retain=self._retain
            )
        if self.client.connection:
            self.client.connection.flush()
