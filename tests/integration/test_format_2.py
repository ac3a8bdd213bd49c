"""Stores and backups in format 2 must open without loss. See data/format-2/write.py."""

import gzip
import json
import lzma
from contextlib import closing

import numpy as np
import pytest

import rhostream as sdk
from rhostream.protocol.imports import BOUND_SYSTEM_LOG, StepIds
from rhostream.storage import agent_files, backups
from rhostream.storage.encoding import FORMAT_VERSION
from rhostream.storage.locations import open_store
from rhostream.storage.recovery import recover_agent
from support import format_2
from support.harness import AgentHarness
from support.servers import REPOSITORY_ROOT

FIXTURE = REPOSITORY_ROOT / "tests/data/format-2"
EXPECTED = json.loads(gzip.decompress((FIXTURE / "expected.json.gz").read_bytes()))


def extract_fixture(name, directory):
    directory.mkdir(exist_ok=True)
    (path := directory / name).write_bytes(lzma.decompress((FIXTURE / f"{name}.xz").read_bytes()))
    return path


def flatten_figures(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten_figures(item, f"{path}/{key}").items()}


def assert_figures(bench, expected):
    assert flatten_figures(format_2.read_figures(bench)) == {
        path: pytest.approx(value, rel=1e-7, abs=1e-9, nan_ok=True)
        if type(value) is float
        else value
        for path, value in flatten_figures(expected).items()
    }


def open_agent(store, name, now):
    bench = AgentHarness(recover_agent(store, name).state)
    bench.log = list(store.read_log_rows(name, -1))
    bench.now = now
    return bench


@pytest.mark.parametrize("name", format_2.AGENTS)
def test_an_agent_opens_and_continues_as_in_the_release(tmp_path, name):
    expected = EXPECTED[name]
    with closing(open_store(str(extract_fixture("rhostream.db", tmp_path).parent))) as store:
        bench = open_agent(store, name, expected["opened"]["last_transition"])
    assert_figures(bench, expected["opened"])
    bench.simulate_crash()  # a round trip through the current format
    format_2.send_phase(bench, name, 2)
    assert_figures(bench, expected["later"])


@pytest.mark.parametrize("name", format_2.BACKUPS)
def test_a_backup_opens_in_a_store_and_in_process(tmp_path, name):
    path = extract_fixture(f"{name}.snapshot", tmp_path)
    expected = EXPECTED[name]["backup"]
    with (
        agent_files.open_agent_file(path) as backup,
        closing(open_store(str(tmp_path / "data"))) as store,
    ):
        backups.restore_backup(store, backup, tmp_path)
        assert_figures(open_agent(store, name, expected["last_transition"]), expected)
    assert sdk.load_agent(path).transitions == expected["transitions"]


def test_the_service_upgrades_the_format_before_it_appends(tmp_path, start_service):
    data = extract_fixture("rhostream.db", tmp_path / "old").parent
    service = start_service(
        '[agents.sarsa]\nalgorithm = "sarsa"\nstates = 5\nactions = 3\nseed = 0', data=data
    )
    with sdk.connect_sync("sarsa", service.broker_url) as agent:
        agent.observe(0, 0, 1, 0)
    service.kill()
    with closing(open_store(str(data))) as store:
        assert store.execute_sql("SELECT version FROM rhostream_format").fetchall() == [
            (FORMAT_VERSION,)
        ]
        transition_count = recover_agent(store, "sarsa").state.agent.statistics.transition_count
    assert transition_count == EXPECTED["sarsa"]["opened"]["transitions"] + 1


@pytest.mark.parametrize("origin", ["store", "backup"])
def test_a_bound_agent_gets_its_step_length_and_its_step_index(tmp_path, origin):
    if origin == "store":
        with closing(open_store(str(extract_fixture("rhostream.db", tmp_path).parent))) as store:
            state = recover_agent(store, "bound").state
    else:
        with agent_files.open_agent_file(extract_fixture("bound.snapshot", tmp_path)) as backup:
            state = backup.state
    start = format_2.START_TIME
    times = np.array([start - 450, start + 10 * 900 + 450, start + 104 * 900 + 450])
    steps = StepIds(b"", {}, times.tobytes(), 900.0)
    assert state.step_index.find_stored([BOUND_SYSTEM_LOG], steps).tolist() == [False, True, True]
    assert [era.step_seconds for era in state.history.epochs] == [900]
