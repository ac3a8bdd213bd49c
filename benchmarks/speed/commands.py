"""The wall time of each command, including the start of its process."""

import csv
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from benchmarks.common import Table
from benchmarks.load_testing import start_service

import rhostream
from support.servers import CLI_COMMAND
from support.workloads import (
    BATCH_SIZE,
    READING_NAMES,
    format_toml,
    iter_batches,
    make_reading_settings,
    make_tabular_settings,
    record_readings,
)

ROUND_COUNT = 3
LOG_ROW_COUNTS = (10_000, 1_000_000)


def _time_function(function):
    """Return the median seconds that a call of `function` takes."""
    durations = []
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return median(durations)


def _time_command(*arguments, executable=CLI_COMMAND):
    command = [*executable, *map(str, arguments)]
    return _time_function(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))


def _write_log(path, field_names, encode_states, row_count):
    """Write a CSV log with a row per minute and rounded numbers, and return its transitions."""
    source = {
        name: np.resize(column, (row_count, *column.shape[1:]))
        for name, column in record_readings().items()
    }
    times = np.datetime64("2025-01-01T00:00:00") + np.arange(row_count) * np.timedelta64(60, "s")
    states = encode_states(source["states"])
    rewards = source["rewards"].round(4)
    columns = times.astype(str), *states.T, source["actions"], rewards
    with path.open("w", newline="") as file:
        rows = zip(*(column.tolist() for column in columns), strict=True)
        csv.writer(file).writerows([["time", *field_names, "action", "reward"], *rows])
    return states[:-1], source["actions"][:-1], rewards[:-1], states[1:]


def _parse_csv(path):
    with path.open(newline="") as file:
        for _ in csv.reader(file):
            pass


def _fit_agent(settings, columns):
    agent = rhostream.make_agent(**settings)
    agent.observe_many(*columns)
    assert agent.rho is not None


def measure_replay():
    cases = {
        "a table": (
            make_tabular_settings("model-based", 40, 3),
            ["state"],
            lambda states: (states[:, :1] * 5 % 40).astype(int),
        ),
        "four readings": (
            make_reading_settings("model-based"),
            READING_NAMES,
            partial(np.round, decimals=3),
        ),
    }
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.csv")
        config_path = Path(directory, "settings.toml")
        options = ["--config", config_path, "--agent", "a0", "--time", "time"]
        for label, (settings, field_names, encode_states) in cases.items():
            config_path.write_text(format_toml(a0=settings))
            for row_count in LOG_ROW_COUNTS:
                columns = _write_log(log_path, field_names, encode_states, row_count)
                parse_seconds = _time_function(partial(_parse_csv, log_path))
                fit_seconds = _time_function(partial(_fit_agent, settings, columns))
                replay_seconds = _time_command("replay", log_path, *options)
                cells = (f"{value:.3g} s" for value in (parse_seconds, fit_seconds, replay_seconds))
                ratio = (replay_seconds - fit_seconds) / parse_seconds
                rows.append([f"{row_count:,} rows, {label}", *cells, f"{ratio:.1f}x"])
    return Table(["log", "the csv module", "one fit", "`replay`", "less the fit, to csv"], rows)


def measure_commands():
    reference_seconds = _time_command("-c", "import numpy", executable=[sys.executable])
    durations = {
        "Python, importing NumPy": reference_seconds,
        "`rhostream --version`": _time_command("--version"),
    }
    with start_service(format_toml(a0=make_reading_settings("model-based"))) as (broker, service):
        http_option = "--http", service.http_address
        sent_count = 0
        for row_count in (BATCH_SIZE, 122 * BATCH_SIZE):
            with rhostream.connect_sync("a0", broker.url) as agent:
                for columns, _ in iter_batches(record_readings(), row_count - sent_count):
                    agent.observe_many(*columns)
            sent_count = row_count
            for format_name in ("csv", "json"):
                label = f"`history --format {format_name}`, {row_count:,} rows of four readings"
                options = "--format", format_name, *http_option
                durations[label] = _time_command("history", "a0", *options)
        durations["`status`"] = _time_command("status", *http_option)
        durations["`policy`"] = _time_command("policy", "a0", "--format", "csv", *http_option)
        state_arguments = [f"{name}=0.5" for name in READING_NAMES]
        durations["`explain`"] = _time_command("explain", "a0", *state_arguments, *http_option)
    for arguments in (
        "solve access-control",
        "solve Taxi-v4",
        "solve lost-sales",
        "compare access-control --seeds 2 --steps 2000",
        "compare access-control",
    ):
        durations[f"`{arguments}`"] = _time_command(*arguments.split())
    rows = [
        [label, f"{seconds:.2f} s", f"{seconds / reference_seconds:.0f}x"]
        for label, seconds in durations.items()
    ]
    return Table(["command", "takes", "to the first"], rows)


PARTS = [measure_replay, measure_commands]
