"""The demo's house with injected faults and a crash of the service, on the wall clock.

Run: python -m benchmarks.faulty_house. Set TRACES as for `realistic`.
"""

import asyncio
import json
import time
from collections import Counter
from itertools import groupby, pairwise
from typing import NamedTuple

from benchmarks.common import Table, run_parts
from benchmarks.load_testing import start_service
from rhostream.mqtt.broker import find_broker
from rhostream.simulation.house import HOUSE_SETTINGS_TEMPLATE, SimulatedHouse
from support.house import compute_saving
from support.systems import ENERGY_SYSTEMS

STEP_COUNT = 180 * 96
PERIOD_SECONDS = 0.025
HOLD_STEP_COUNT = 2
MIN_OFF_TEMPERATURE = 20.35
DROPOUT_STEPS = range(3000, 3048)
OUTLIER_STEPS = range(6000, 6048)
METER_RESET_STEP = 9000
OVERRIDE_STEPS = range(12_000, 12_048)
KILL_STEP = 14_000
TOLERANCE_KWH = 1e-5
ROOM_TOPIC = "zigbee2mqtt/living"
OFF_LEVEL = 0
FULL_LEVEL = 2


class StepRecord(NamedTuple):
    command_time: float
    commanded_level: int
    kwh: float
    readings: dict  # before the step, by topic


class FaultyHouse(SimulatedHouse):
    """A house with sensor dropouts, outliers, a meter reset and manual overrides."""

    def __init__(self, broker):
        envs = (ENERGY_SYSTEMS["house"].make_env().unwrapped for _ in range(2))
        super().__init__(broker, *envs, seed=0)
        self.log = []

    def simulate_step(self, level):
        if self.step_count == METER_RESET_STEP:
            self.meter_wh = 0.0
        command_time = time.time()
        initial_wh = self.meter_wh
        true_readings = super().get_readings()
        super().simulate_step(FULL_LEVEL if self.step_count in OVERRIDE_STEPS else level)
        kwh = (self.meter_wh - initial_wh) / 1000
        self.log.append(StepRecord(command_time, level, kwh, true_readings))

    def get_readings(self):
        readings = super().get_readings()
        if self.step_count in DROPOUT_STEPS:
            del readings[ROOM_TOPIC]
        if self.step_count in OUTLIER_STEPS:
            readings[ROOM_TOPIC] = {"temperature": -127}
        return readings


def _build_settings():
    text = HOUSE_SETTINGS_TEMPLATE.format(discomfort=0.2).replace("15m", f"{PERIOD_SECONDS}s")
    text = text.replace("[0, 40]", f'[0, 40], timeout = "{4 * PERIOD_SECONDS}s"')
    text = text.replace("18.5", str(MIN_OFF_TEMPERATURE))
    return text + f'hold.full = "{HOLD_STEP_COUNT * PERIOD_SECONDS}s"\nseed = 0'


async def _simulate_with_crash(house: FaultyHouse, service):
    async def wait_for_step(step_count):
        while house.step_count < step_count:
            await asyncio.sleep(0.1)

    client_task = asyncio.create_task(house.client.run())
    await wait_for_step(KILL_STEP)
    service.kill()
    await asyncio.to_thread(service.start)
    await wait_for_step(STEP_COUNT)
    client_task.cancel()
    await asyncio.wait([client_task])


def _match_records(log, records):
    """Yield each history record's kWh, as its reward implies, and the rows of `log` it spans."""
    row = 0
    times = [step.command_time for step in log]
    for record in records:
        while row + 1 < len(log) and times[row + 1] < record["time"] - 4 * PERIOD_SECONDS:
            row += 1
        hours = [step.readings["home/clock/hour"] for step in log[row : row + 12]]
        start, end = (row + hours.index(record[key]["hour"]) for key in ("state", "next_state"))
        temperature = record["state"]["room"]
        discomfort_cost = 0.2 * max(0, 20 - temperature, temperature - 24)
        price = log[start].readings["home/sensor/price/state"]
        yield (-record["reward"] - discomfort_cost) / price, range(start, end)


def measure_faults():
    with start_service(_build_settings()) as (broker, service):
        house = FaultyHouse(find_broker(broker.url))
        asyncio.run(_simulate_with_crash(house, service))
        report = service.get_report("house")
        records = json.loads(service.request_path("/api/agents/house/history")[1])["records"]
    log = house.log
    records = [record for record in records if record["time"] < log[-2].command_time]
    matches = list(_match_records(log, records))
    match_counts = Counter(row for _, rows in matches for row in rows)
    duplicate_count = sum(count > 1 for count in match_counts.values())
    kwh_errors = [kwh - sum(log[row].kwh for row in rows) for kwh, rows in matches]
    total_kwh = sum(kwh for kwh, _ in matches)
    switches = [next(steps) for _, steps in groupby(log, key=lambda step: step.commanded_level)]
    short_hold_flags = [
        end.command_time - start.command_time < (HOLD_STEP_COUNT - 0.5) * PERIOD_SECONDS
        for start, end in pairwise(switches)
        if start.commanded_level == FULL_LEVEL
    ]
    violation_flags = [
        step.commanded_level == OFF_LEVEL
        for step in log
        if step.readings[ROOM_TOPIC]["temperature"] <= MIN_OFF_TEMPERATURE
    ]
    mismatch_flags = [abs(error) > TOLERANCE_KWH for error in kwh_errors]

    def format_count(flags):
        return f"{sum(flags)} of {len(flags):,}"

    rows = {
        "saved against the thermostat, less what the faults cost": f"{compute_saving(house):.1%}",
        "commands that broke `allow`": format_count(violation_flags),
        "holds that were cut short": format_count(short_hold_flags),
        "steps of the house that were learned twice": duplicate_count,
        "kWh in the history": f"{total_kwh:,.3f}",
        "kWh on the meter, over the same steps": f"{total_kwh - sum(kwh_errors):,.3f}",
        "transitions whose energy was not that of their own steps": format_count(mismatch_flags),
        "steps of the house that were not learned": len(log) - len(match_counts),
        "ticks that were reported as gaps": report["skipped"],
    }
    return Table(["", "over 180 days"], rows.items())


if __name__ == "__main__":
    run_parts([measure_faults])
