"""Parsing of logs and sensor histories, and the `replay` command."""

import csv
import gzip
import json
import re
import shutil
import zipfile
from datetime import UTC, datetime, timedelta
from functools import partial
from random import Random
from typing import NamedTuple
from zoneinfo import ZoneInfo

import duckdb
import pytest

from rhostream.log_import.file_reader import InvalidLogError
from rhostream.log_import.log_reader import read_log
from rhostream.log_import.table import LogLayout
from rhostream.log_import.time_parsing import TimeNotation
from rhostream.log_import.upload import upload_log
from rhostream.mqtt.broker import find_broker
from rhostream.settings.agents import parse_agent_settings
from support.harness import AgentHarness
from support.servers import get_error_line, run_cli

PUMP_SPACES = {"actions": ["keep", "swap"], "state": {"hours": {"min": 0, "max": 4000, "bins": 4}}}
PUMP_SETTINGS = parse_agent_settings("a", PUMP_SPACES)
SERVICE_CONFIG = (
    '[agents.a]\nactions = ["keep", "swap"]\nstate.hours = { min = 0, max = 4000, bins = 4 }'
)
VALID_CSV = """pump,day,hours,did,cost
a,2024-01-01,500,keep,0.5
b,2024-01-01,2500,swap,1200.25
a,2024-01-03,1500,keep,1.5
b,2024-01-02,0,keep,0
a,2024-01-04,2500,,
"""
DEFAULT_LAYOUT = LogLayout(action_column=None, reward_column=None, is_cost=False)
DEFAULT_NOTATION = TimeNotation()
PARIS_NOTATION = TimeNotation(zone="Europe/Paris")


class Step(NamedTuple):
    state: int
    action: int
    reward: float
    next_state: int
    duration: float = 1


EXPECTED_STEPS = [Step(0, 0, -0.5, 1), Step(1, 0, -1.5, 2), Step(2, 1, -1200.25, 0)]


def ignore_progress(fraction):
    pass


def read_pump_log(
    path, content=None, time_column=None, unit_seconds=None, notation=DEFAULT_NOTATION
):
    """Write `content`, if any, to `path`, and read the file as a log of pumps."""
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    layout = LogLayout(
        action_column="did",
        reward_column="cost",
        is_cost=True,
        unit_column="pump",
        time_column=time_column,
        duration_unit_seconds=unit_seconds,
        time_notation=notation,
    )
    return read_log(path, PUMP_SETTINGS, layout, ignore_progress)


def read_steps(path, content=None, **options):
    """Return the transitions from `read_pump_log`, with states as bin indices."""
    rows = read_pump_log(path, content, **options).transitions
    features = PUMP_SETTINGS.spaces.problem.features
    state = features.encode(rows.state)[:, 0]
    next_state = features.encode(rows.next_state)[:, 0]
    columns = state, rows.action, rows.reward, next_state, rows.duration
    return list(map(Step, *(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV,
        VALID_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace(",", "\t").replace("keep", "KEEP"),
        VALID_CSV.replace(",", " , ").replace("pump", "Pump").replace("cost", "COST"),
        "Pumps, 2024\n\n" + VALID_CSV.replace("\nb", "\n,,,,\n\nb"),
        "sep=;\n"
        + VALID_CSV.replace(",", ";").replace(".", ",").replace("500", ".500").replace(";.", ";"),
        VALID_CSV.replace("1200.25", '"1,200.25"').replace("2500", '"2,500"'),
        VALID_CSV.replace("\nb", "\n" + VALID_CSV.splitlines()[0] + "\nb", 1)
        + "Total,,7000,,1202.25\n",
        VALID_CSV.replace("keep,", "keep,€ ").replace("swap,", "swap,€ ").replace("500,", "500 h,"),
    ],
)
def test_csv_dialects_give_the_same_steps(tmp_path, content):
    assert read_steps(tmp_path / "log.csv", content) == EXPECTED_STEPS


def test_json_lines_and_parquet_are_read(tmp_path):
    lines = "\n".join(map(json.dumps, csv.DictReader(VALID_CSV.splitlines())))
    assert read_steps(tmp_path / "log.jsonl", lines) == EXPECTED_STEPS
    (tmp_path / "log.csv").write_text(VALID_CSV)
    duckdb.read_csv(str(tmp_path / "log.csv")).write_parquet(str(tmp_path / "log[1].parquet"))
    assert read_steps(tmp_path / "log[1].parquet", time_column="day") == EXPECTED_STEPS


def test_time_column_sorts_rows_and_sets_durations(tmp_path):
    header, *rows = VALID_CSV.splitlines()
    steps = read_steps(
        tmp_path / "log.csv",
        "\n".join([header, *reversed(rows)]),
        time_column="day",
        unit_seconds=86400,
    )
    assert steps == [EXPECTED_STEPS[0]._replace(duration=2), *EXPECTED_STEPS[1:]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.replace("1500", "many"), "line 4, column 'hours': 'many' is not a number"),
        ("\n" + VALID_CSV.replace("swap", "swop"), "line 4, column 'did': .*did you mean 'swap'"),
        (
            VALID_CSV.replace("1.5\n", "$1.5\n"),
            "line 4, column 'cost': .* not like the cells above",
        ),
        (VALID_CSV.replace("1.5\n", "1,5\n"), "line 4 has 6 cells, but the header has 5"),
        (VALID_CSV.replace("1.5\n", '"1,5"\n'), "not a number with the decimal mark '.'"),
        ('pump,day,hours,did,cost\na,1,"1,500",keep,1', "can be read two ways; give --decimal"),
        ("pump;day;hours;did;cost\na;1;1.500;keep;1", "can be read two ways; give --decimal"),
        (VALID_CSV.replace("2024-01-03", "03/01/2024"), "line 4, column 'day': .* --time-format"),
        (VALID_CSV.replace("hours", "hour"), "no column 'hours' .did you mean 'hour'"),
        (VALID_CSV.encode("utf-16"), "not UTF-8 text; give --encoding"),
        (VALID_CSV + "a,2024-01-03,1500,keep,1.5", "lines 4 and 7 have the same 'day'"),
        (VALID_CSV.splitlines()[0], "holds no transition"),
        ("", "it is empty"),
    ],
)
def test_invalid_log_is_rejected_with_line_and_column(tmp_path, content, message):
    with pytest.raises(InvalidLogError, match=message):
        read_steps(tmp_path / "log.csv", content, time_column="day")


def test_replay_prints_a_report_and_uploads_once(start_service, tmp_path):
    service = start_service(
        '[agents.a]\nactions = ["keep", "swap"]\nstate.hours = { min = 0, max = 3000, bins = 3 }'
    )
    # Swapping in the second bin earns -1.5 per step, and in the third -4. The log alternates.
    cycle = "0,keep,0\n1000,swap,3\n0,keep,0\n1000,keep,9\n2000,swap,3\n"
    log = tmp_path / "log.csv"
    log.write_text("hours,did,cost\n" + cycle * 200 + "0,,\n")
    command = ["replay", log, "--config", service.config_path, "--agent", "a", "--action", "did"]
    assert "either --reward or --cost" in get_error_line(run_cli(*command))
    command += ["--cost", "cost", "--broker", service.broker_url]
    report = " ".join(run_cli(*command).stdout.split())
    for expected_text in (
        "1,000 transitions",
        "sample mean -3 ",
        "the logged policy -3.0000",
        "the learned policy -1.500",
        "is better, by more than chance",
        "never with hours below 1,000",
        "stored 1,000 new transitions",
    ):
        assert expected_text in report
    service.kill()
    service.start()
    log.write_text(log.read_text().replace(",", ";"))
    assert "stored 0 new transitions; it had 1,000" in run_cli(*command).stdout
    assert service.wait_for_transitions("a", 1000)["policy"] == [0, 1, 1]


@pytest.mark.parametrize("time_column", ["day", None])
def test_overlapping_logs_store_each_step_once(start_service, tmp_path, time_column):
    service = start_service(SERVICE_CONFIG)

    def send_log(days, pumps="ab", cost_offset=0):
        """Upload a log in which every row has a unique cost."""
        rows = [
            f"{pump},{day},500,keep,{cost_offset + 1000 * ord(pump) + day}\n"
            for day in days
            for pump in pumps
        ]
        content = "pump,day,hours,did,cost\n" + "".join(rows)
        log = read_pump_log(tmp_path / "log.csv", content, time_column)
        return upload_log(
            log, PUMP_SETTINGS, find_broker(service.broker_url), None, ignore_progress
        )

    new_counts = [
        send_log(range(21)),
        send_log(range(31)),
        send_log(range(11)),
        send_log(range(31), "cba"),
    ]
    assert new_counts == [40, 20, 0, 30]
    if time_column:
        assert [send_log(range(25, 41)), send_log(range(-5, 46), "b")] == [20, 10]
    assert send_log(range(21), cost_offset=0.5) == 40  # other pumps with the same names
    expected_count = 160 if time_column else 130
    service.wait_for_transitions("a", expected_count)
    records = json.loads(service.request_path("/api/agents/a/history")[1])["records"]
    assert len({record["reward"] for record in records}) == expected_count
    service.stop()
    shutil.rmtree(service.data_location)
    service.start()
    assert send_log(range(31)) == 60


def test_interrupted_upload_is_resumed(start_service, tmp_path, monkeypatch):
    service = start_service(SERVICE_CONFIG)
    log = read_pump_log(tmp_path / "log.csv", VALID_CSV)
    send_log = partial(upload_log, log, PUMP_SETTINGS, find_broker(service.broker_url), None)
    monkeypatch.setattr("rhostream.log_import.upload.MAX_MESSAGE_BYTES", 1)
    with pytest.raises(ZeroDivisionError):
        send_log(lambda fraction: 1 / fraction)
    assert [send_log(ignore_progress), send_log(ignore_progress)] == [2, 0]
    records = json.loads(service.request_path("/api/agents/a/history")[1])["records"]
    assert [record["reward"] for record in records] == [step.reward for step in EXPECTED_STEPS]


def test_compressed_files_and_json_arrays_are_read(tmp_path):
    records = json.dumps(list(csv.DictReader(VALID_CSV.splitlines())), indent=1)
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.writestr("export.csv", VALID_CSV)
    for name, content in (
        ("log.json", records),
        ("log.json.gz", gzip.compress(records.encode())),
        ("log.csv.gz", gzip.compress(VALID_CSV.encode())),
        ("log.zip", None),
    ):
        assert read_steps(tmp_path / name, content) == EXPECTED_STEPS
    with pytest.raises(InvalidLogError, match="cannot be read"):
        read_steps(tmp_path / "cut.csv.gz", gzip.compress(VALID_CSV.encode())[:-20])


def read_timed_log(tmp_path, times, hours=None, notation=DEFAULT_NOTATION):
    """Read a log of one pump, with durations in hours."""
    hours = hours or [100 * n for n in range(len(times))]
    rows = [f"{time},{runtime},keep,1" for time, runtime in zip(times, hours, strict=True)]
    (path := tmp_path / "log.csv").write_text("\n".join(["at,hours,did,cost", *rows]))
    layout = LogLayout(
        action_column="did",
        reward_column="cost",
        is_cost=True,
        time_column="at",
        duration_unit_seconds=3600,
        time_notation=notation,
    )
    return read_log(path, PUMP_SETTINGS, layout, ignore_progress)


def make_half_hour_times(start, count=12):
    return [datetime(*start, tzinfo=UTC) + timedelta(minutes=30 * n) for n in range(count)]


@pytest.mark.parametrize(
    ("format_time", "unit"),
    [
        (lambda t: t.timestamp(), None),
        (lambda t: int(t.timestamp() * 1e3), None),
        (lambda t: int(t.timestamp() * 1e9), None),
        (lambda t: f"{t.timestamp() / 86400 + 25569:.6f}", "spreadsheet"),
        (lambda t: t.strftime("%m/%d/%Y %I:%M %p"), None),
        (
            lambda t: (t + timedelta(hours=t.hour % 2)).strftime(f"%FT%T.000000Z+0{t.hour % 2}00"),
            None,
        ),
        (lambda t: t.strftime("%d.%m.%y %H:%M"), None),
        (lambda t: t.strftime("%d %b %Y %H:%M UTC"), None),
    ],
)
def test_common_time_formats_are_parsed(tmp_path, format_time, unit):
    log = read_timed_log(
        tmp_path,
        list(map(format_time, make_half_hour_times((2025, 6, 12, 21)))),
        notation=TimeNotation(unit=unit),
    )
    assert log.transitions.duration.tolist() == pytest.approx([0.5] * 11)


@pytest.mark.parametrize(
    ("times", "option"),
    [
        ([45000 + n / 48 for n in range(5)], "--time-unit"),
        ([202601052330, 202601052345, 202601060000], "--time-format"),
        (["26-01-30", "26-01-31", "26-02-01"], "--time-format"),
        (["2026-01-05 10.15", "2026-01-05 10.30"], "--time-format"),
        (["2026-01-05 10:00-10:15", "2026-01-05 10:15-10:30"], "--time-format"),
        ([1.7e12, 0, 1.7e12 + 1000], "--time-unit"),
        (["03/04/2025", "04/04/2025", "05/04/2025"], "--time-format"),
        (["2025-06-01T10:00+02:00", "2025-06-01T11:00"], "--zone"),
    ],
)
def test_ambiguous_times_are_rejected_with_the_option_to_set(tmp_path, times, option):
    with pytest.raises(InvalidLogError, match=option):
        read_timed_log(tmp_path, times)


@pytest.mark.parametrize("start", [(2025, 10, 25, 22), (2025, 3, 29, 22)], ids=["autumn", "spring"])
@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_local_times_across_a_dst_change_require_a_zone(tmp_path, start, newest_first, stride):
    zone = "Europe/Berlin"
    order = -1 if newest_first else 1
    timestamps = make_half_hour_times(start, 16)[::stride]
    times = [t.astimezone(ZoneInfo(zone)).strftime("%Y-%m-%d %H:%M") for t in timestamps][::order]
    hours = list(range(len(times)))[::order]
    with pytest.raises(InvalidLogError, match="give the time zone"):
        read_timed_log(tmp_path, times, hours)
    rows = read_timed_log(tmp_path, times, hours, TimeNotation(zone=zone)).transitions
    assert rows.state[:, 0].tolist() == sorted(hours)[:-1]
    assert set(rows.duration.tolist()) == {stride / 2}


def test_outage_or_missing_reading_splits_the_sequence_and_is_reported(tmp_path):
    timestamps = make_half_hour_times((2025, 1, 1), 8) + make_half_hour_times((2025, 1, 9), 8)
    hours = [*range(3), "unavailable", *range(4, 12), -127, *range(13, 16)]
    log = read_timed_log(tmp_path, [t.isoformat() for t in timestamps], hours)
    assert log.transitions.state[:, 0].tolist() == [0, 1, 4, 5, 6, 8, 9, 10, 13, 14]
    assert set(log.transitions.duration.tolist()) == {0.5}
    assert log.skip_messages == [
        "4 with a reading missing, first in line 4.",
        "1 across a gap in time that is taken for an outage (see --max-gap), first in line 9.",
    ]


def test_long_running_action_is_not_an_outage(tmp_path):
    rows = ["pump,day,hours,did,cost"]
    time = 0
    for n in range(100):
        rows.append(f"a,{time},{n},{'keep' if n % 20 else 'swap'},1")
        time += 60 if n % 20 else 900
    assert (
        len(read_steps(tmp_path / "log.csv", "\n".join(rows), time_column="day", unit_seconds=60))
        == 99
    )


@pytest.mark.parametrize(
    ("content", "is_episodic", "expected"),
    [
        ("u,s,a,r,done\n1,0,1,0,0\n1,1,1,9,1\n2,0,0,1,1", False, [(0, 1, 0), (1, 1, 1), (0, 0, 1)]),
        (
            "u,s,a,r\n1,0,1,0\n1,1,1,9\n2,0,0,1\n2,2,,",
            True,
            [(0, 1, 0), (1, 1, 1), (0, 2, 1)],
        ),
        ("u,s,a,r,next_s\n1,0,1,0,2\n1,1,1,9,0", False, [(0, 2, 2), (1, 0, 2)]),
    ],
)
def test_explicit_next_states_and_episode_ends_are_used(tmp_path, content, is_episodic, expected):
    (path := tmp_path / "log.csv").write_text(content)
    settings = parse_agent_settings("a", {"state": {"s": 3}, "actions": 2})
    layout = LogLayout(
        action_column="a",
        reward_column="r",
        is_cost=False,
        unit_column="u",
        units_are_episodes=is_episodic,
    )
    rows = read_log(path, settings, layout, ignore_progress).transitions
    assert list(zip(rows.state[:, 0], rows.next_state[:, 0], rows.flags, strict=True)) == expected


def test_descending_log_requires_the_time_option(tmp_path):
    rows = [f"a,2024-01-0{day},{day * 1000 - 500},keep,{day}\n" for day in (4, 3, 2, 1)]
    (path := tmp_path / "log.csv").write_text("".join(["pump,Date,hours,did,cost\n", *rows]))
    with pytest.raises(InvalidLogError, match=r"newest first.* --time date"):
        read_steps(path)
    assert read_steps(path, time_column="date") == [Step(n, 0, -n - 1, n + 1) for n in range(3)]


def test_bandit_log_needs_no_state_column(tmp_path):
    (path := tmp_path / "log.csv").write_text("arm,paid\n0,1\n1,5\n1,3\n")
    settings = parse_agent_settings("a", {"states": 1, "actions": 2})
    layout = LogLayout(action_column="arm", reward_column="paid", is_cost=False)
    rows = read_log(path, settings, layout, ignore_progress).transitions
    assert rows.reward.tolist() == [1, 5, 3]


BOUND_SETTINGS = {
    "actions": ["off", "on"],
    "state": {"room": "reading", "hour": {"period": 24}},
    "every": "15m",
    "inputs": {
        "room": {"topic": "home/sensor/room/state", "timeout": "40m"},
        "hour": {"clock": "hour", "zone": "Europe/Brussels"},
        "kwh": {"topic": "home/sensor/meter/state", "counter": True},
        "executed": {"topic": "home/switch/pump/state"},
    },
    "output": {"topic": "pump"},
    "cost": "kwh + max(0, 20 - room)",
    "baseline": "'on' if room < 20.3 else 'off'",
    "hold": {"on": "30m"},
}


@pytest.mark.parametrize("name_column", ["topic", "entity_id"])
def test_recorded_messages_give_the_same_transitions_as_live_ones(tmp_path, name_column):
    bench = AgentHarness(algorithm="random", states=None, **BOUND_SETTINGS)
    bench.now = 1_800_000_010.0
    rng = Random(0)
    recorded_rows = []
    meter = 0
    pump = "off"

    def publish_and_record(entity, value):
        bench.now += rng.uniform(1, 60)
        bench.publish_reading(topic := f"home/{entity.replace('.', '/')}/state", str(value))
        recorded_rows.append([topic if name_column == "topic" else entity, value, bench.now])

    for number in range(300):
        publish_and_record("switch.pump", "on" if 100 < number < 110 else pump)
        meter = 0 if number == 200 else meter + (pump == "on") + 0.25
        publish_and_record("sensor.meter", meter)
        if rng.random() < 0.6:
            publish_and_record(
                "sensor.room", rng.choice([19.5, 20.1, 21, 22, 23, 20.5, "unavailable", -127])
            )
        pump = bench.run_tick() or pump
    publish_and_record("sensor.meter", meter)
    with (path := tmp_path / "log.csv").open("w") as file:
        csv.writer(file).writerows(
            [[name_column, "value", "time"], *sorted(recorded_rows, key=lambda row: row[0])]
        )
    log = read_log(path, bench.state.settings, DEFAULT_LAYOUT, ignore_progress)
    rows = log.transitions
    live_records = bench.read_history()
    assert len(live_records) == 132
    assert rows.state.tolist() == [
        [state["room"], state["hour"], state["last_action"] == "on", state["held"]]
        for state in (record["state"] for record in live_records)
    ]
    assert rows.reward.tolist() == [record["reward"] for record in live_records]
    assert rows.action.tolist() == [record["action"] == "on" for record in live_records]
    assert any("room is stale" in text for text in log.skip_messages)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("entity_id,state\nsensor.room,21", "give the column of its time with --time"),
        ("entity_id,state,time\nsensor.room,21,", "no row has both 'entity_id' and 'time'"),
        ("\n", "it is empty"),
    ],
)
def test_invalid_sensor_history_is_rejected_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "log.csv").write_text(content)
    with pytest.raises(InvalidLogError, match=message):
        read_log(path, parse_agent_settings("a", BOUND_SETTINGS), DEFAULT_LAYOUT, ignore_progress)


@pytest.mark.parametrize("repeats_switch_state", [True, False])
def test_gap_in_a_sensor_history_is_an_outage(tmp_path, repeats_switch_state):
    rows = [["Entity ID", "State", "Last Changed"], ["switch.pump", "on", 1_800_000_000]]
    rows += [["switch.pump", "on", 1_800_000_000 + 60 * 720]] * repeats_switch_state
    for minute in [*range(0, 180, 5), *range(720, 900, 5)]:
        time = 1_800_000_000 + 60 * minute
        rows += [["sensor.room", 21, time], ["sensor.meter", minute / 15, time]]
    with (path := tmp_path / "log.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    log = read_log(path, parse_agent_settings("a", BOUND_SETTINGS), DEFAULT_LAYOUT, ignore_progress)
    assert log.transitions.reward.tolist() == pytest.approx(
        [-1] * (22 if repeats_switch_state else 11)
    )
    assert "as in an outage" in log.skip_messages[0]


def make_long_log(row_count=5000, **overrides):
    """Return a CSV of several chunks. `overrides` maps column names to cells by line number."""
    start = datetime(2024, 10, 25, tzinfo=UTC)
    lines = [
        {
            "pump": "a",
            "day": (start + timedelta(minutes=n)).astimezone(ZoneInfo("Europe/Paris")).isoformat(),
            "hours": f"{n % 4000}.5",
            "did": "keep",
            "cost": str(n % 7),
        }
        | {
            name: cells_by_line[n + 2]
            for name, cells_by_line in overrides.items()
            if n + 2 in cells_by_line
        }
        for n in range(row_count)
    ]
    return "pump,day,hours,did,cost\n" + "".join(",".join(x.values()) + "\n" for x in lines)


def test_multi_chunk_log_gives_the_same_steps_in_every_notation(tmp_path):
    """The log spans the end of DST."""
    path = tmp_path / "log.csv"
    text = make_long_log(hours={3000: "NA", 3010: "-127.0"})
    expected = read_steps(
        path,
        re.sub(r"(\.\d),", r"\1 h,", text.replace("T", "  ")),
        time_column="day",
        unit_seconds=60,
    )
    assert len(expected) == 4999 - 4
    assert {step.duration for step in expected} == {1}
    assert read_steps(path, text, time_column="day", unit_seconds=60) == expected
    assert read_steps(path, text + "Total,,,,3\n", time_column="day", unit_seconds=60) == expected
    assert (
        read_steps(
            path, text.replace(",", ";").replace(".", ","), time_column="day", unit_seconds=60
        )
        == expected
    )
    naive_text = re.sub(r"\+0\d:00", "", text)
    assert (
        read_steps(path, naive_text, time_column="day", unit_seconds=60, notation=PARIS_NOTATION)
        == expected
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cost": {4500: "1e999"}}, "line 4500, column 'cost'"),
        ({"cost": {4500: "1_0"}}, "line 4500, column 'cost'"),
        ({"cost": {4500: "3 EUR"}}, "line 4500, .* which are plain numbers"),
        ({"hours": {4600: "x"}, "did": {4500: "kept"}}, "line 4500, column 'did'"),
        ({"day": {4500: "2024-10-28T03:61:00+01:00"}}, "line 4500, column 'day'"),
    ],
)
def test_error_in_a_later_chunk_reports_its_line(tmp_path, overrides, message):
    with pytest.raises(InvalidLogError, match=message):
        read_steps(tmp_path / "log.csv", make_long_log(**overrides), time_column="day")


def test_reward_column_overrides_the_formula(tmp_path):
    (path := tmp_path / "log.csv").write_text("hours,action,reward\n" + "1,keep,5\n" * 3)
    settings = parse_agent_settings("a", PUMP_SPACES | {"cost": "1"})
    log = read_log(path, settings, DEFAULT_LAYOUT, ignore_progress)
    assert log.transitions.reward.tolist() == [5, 5]


def test_year_9999_is_an_outage_and_year_0_is_rejected(tmp_path):
    path = tmp_path / "log.csv"
    naive_text = re.sub(r"\+0\d:00", "", make_long_log(9, day={10: "9999-12-31T00:00:00"}))
    steps = read_steps(path, naive_text, time_column="day", notation=PARIS_NOTATION)
    assert len(steps) == 7  # the last step is an outage
    with pytest.raises(InvalidLogError, match="line 10, column 'day'"):
        read_steps(path, naive_text.replace("9999", "0000"), time_column="day")


def test_decimal_comma_is_inferred_from_a_late_row(tmp_path):
    content = "pump;hours;did;cost\r\r\n" + "a;1;keep;1\r\r\n" * 1200 + "a;1;keep;1,5\r\r\n" * 2
    assert read_steps(tmp_path / "log.csv", content)[-1].reward == -1.5
