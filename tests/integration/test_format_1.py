"""Stores and backups in format 1 must open without loss.

data/format-1/write.py made the fixture with release 0.1.0, and recorded each agent's figures. It
then sent further messages and recorded them again, which exposes any state that a migration loses.
"""

import gzip
import json
import lzma
import shutil
import signal
from contextlib import closing

import msgspec
import numpy as np
import pytest

import rhostream as sdk
from rhostream.storage import agent_files, backups
from rhostream.storage.encoding import FORMAT_VERSION
from rhostream.storage.locations import open_store
from rhostream.storage.migrations.v1_to_v2.spaces import Field
from rhostream.storage.recovery import recover_agent, recover_from_rows
from rhostream.storage.store import Row
from rhostream_agents.checks import generate_example_transitions
from rhostream_agents.learner import PlanType
from rhostream_agents.safety.block_statistics import LEARNER
from support import scenarios
from support.harness import AgentHarness
from support.servers import REPOSITORY_ROOT, TABULAR_SETTINGS, run_cli, wait_until

DATA_DIRECTORY = REPOSITORY_ROOT / "tests/data"
EXPECTED = json.loads(gzip.decompress((DATA_DIRECTORY / "format-1/expected.json.gz").read_bytes()))

LOGGED_AGENTS = msgspec.msgpack.decode(
    lzma.decompress((DATA_DIRECTORY / "format-1-logs/agents.msgpack.xz").read_bytes())
)


@pytest.fixture
def old_directory(tmp_path):
    (directory := tmp_path / "old").mkdir()
    content = gzip.decompress((DATA_DIRECTORY / "format-1/rhostream.db.gz").read_bytes())
    (directory / "rhostream.db").write_bytes(content)
    return directory


def assert_figures(bench, expected, tolerance=1e-9, check_guard=True):
    state = bench.state
    agent = bench.agent
    guard = agent.guard
    estimate = state.policy_view.get_estimate()
    values = agent.learner.values()
    figures = {
        "counts": [
            agent.statistics.transition_count,
            state.missing_count,
            *agent.statistics.action_counts,
        ],
        "by source": [source.transition_count for _, source in sorted(state.sources.items())],
        "earned": [agent.statistics.total_reward, agent.statistics.reward_rate],
        "rho": [
            *(estimate.rho, estimate.rho_iterate, estimate.settled),
            *(agent.has_diverged, estimate.td_error),
        ],
        "values": values.values,
        "preferences": values.preferences,
    }
    if check_guard:  # the guard's other recorded figures exist only in 0.1.0
        expected = expected | {"guard": expected["guard"][:2], "actors": expected["actors"][:2]}
        figures["guard"] = [guard.has_baseline, guard.slack]
        figures["actors"] = [
            guard.experiment.arms[LEARNER].sums.reward_rate,
            guard.experiment.baseline_sums.reward_rate,
        ]
    for key, numbers in figures.items():
        max_error = tolerance if key in ("rho", "values", "preferences") else 1e-9
        actual = np.array(numbers, float).ravel()
        np.testing.assert_allclose(
            actual, expected[key], rtol=max_error, atol=max_error, err_msg=key
        )


@pytest.mark.parametrize("name_suffix", ["", ".stopped"], ids=["a kill", "a clean stop"])
@pytest.mark.parametrize("name", scenarios.AGENTS)
def test_an_agent_opens_and_continues_as_in_the_release(old_directory, name, name_suffix):
    with closing(open_store(str(old_directory), create=False)) as store:
        bench = AgentHarness(recover_agent(store, name + name_suffix).state)
    bench.simulate_crash()  # a round trip through the current format
    assert_figures(bench, EXPECTED[name]["opened"])
    bench.now = 1.0
    for source, kind, payloads in scenarios.iter_commits_after_upgrade(name):
        assert all(
            "action" in reply for reply in bench.send_messages(*payloads, source=source, kind=kind)
        )
    # R-learning now averages rho and its TD error per step, which shifts its corrections.
    is_r_learning = scenarios.AGENTS[name]["algorithm"] == "r-learning"
    assert_figures(
        bench, EXPECTED[name]["later"], 0.03 if is_r_learning else 1e-9, check_guard=False
    )
    assert bench.agent.guard.carryover == pytest.approx(EXPECTED[name]["opened"]["guard"][1])


def read_migrated_figures(name, snapshot, log_rows):
    state = recover_from_rows(name, iter([snapshot]), lambda after: iter(log_rows[after:])).state
    agent = state.agent
    estimate = state.policy_view.get_estimate()
    return {
        "totals": [
            agent.statistics.transition_count,
            agent.statistics.total_reward,
            agent.statistics.reward_rate,
            state.missing_count,
        ],
        "history": [state.history.position, state.history.row_count, state.history.unlogged_count],
        "estimate": [estimate.rho, estimate.rho_iterate, estimate.td_error],
        "rho samples": agent.convergence.samples,
        "values": agent.learner.values(),
        "guard": [agent.guard.slack, agent.guard.experiment.baseline_sums.reward_rate],
        "sources": [
            [source.transition_count, source.last_seen_time] for source in state.sources.values()
        ],
        "next seqs": [
            state.deduplicator.get_window(source, run).next_seq for source in "abcd" for run in "rq"
        ],
    }


@pytest.mark.parametrize("name", LOGGED_AGENTS)
def test_a_log_is_replayed_as_the_release_replayed_it(name):
    """The log has evictions, forfeited steps, gaps, alternating runs and several checks."""
    fixture = LOGGED_AGENTS[name]
    log_rows = [Row(position, data) for position, data in enumerate(fixture["log"], 1)]
    actual = read_migrated_figures(name, Row(0, fixture["first_snapshot"]), log_rows)
    expected = read_migrated_figures(name, Row(len(log_rows), fixture["last_snapshot"]), log_rows)
    for key, numbers in expected.items():
        np.testing.assert_allclose(
            np.array(actual[key], float), np.array(numbers, float), 1e-9, 1e-9, err_msg=key
        )


@pytest.mark.parametrize(("low", "high"), [(-1.3, 5.1), (0.0, 0.7), (990.0, 1040.0)])
def test_a_point_in_tile_widths_converts_to_a_reading_with_the_same_point(low, high):
    def get_points(readings):
        return np.clip((readings - low) / (high - low), 0, 1) * 3

    points = get_points(np.linspace(low - 1, high + 1, 10_001))
    readings = Field("tiles", low, high, size=3).get_raw_values(points)
    assert np.array_equal(get_points(readings), points)


def test_a_backup_opens_in_a_store_and_in_process(tmp_path):
    path = DATA_DIRECTORY / "format-1/guarded.snapshot"
    expected = EXPECTED["guarded"]["opened"]
    with agent_files.open_agent_file(path) as backup, closing(open_store(str(tmp_path))) as store:
        backups.restore_backup(store, backup, tmp_path)
        assert_figures(AgentHarness(recover_agent(store, "guarded").state), expected)
    assert sdk.load_agent(path).rho == expected["rho"][0]


def test_the_service_upgrades_only_the_agents_that_it_runs(old_directory, start_service):
    config = '[agents.sarsa]\nalgorithm = "sarsa"\nstates = 5\nactions = 3\n'
    service = start_service(config, data=old_directory)
    expected = EXPECTED["sarsa"]["opened"]
    with sdk.connect_sync("sarsa", service.broker_url) as agent:
        agent.observe(0, 0, 1, 0)
    service.kill()
    report = service.start().wait_for_transitions("sarsa", expected["counts"][0] + 1)
    assert report["rho_iterate"] == expected["rho"][1]  # SARSA waits for the next action
    assert (report["history"], report["unrewarded"]) == (3, 2)  # its two devices fell silent

    service.config_path.write_text(config.replace('sarsa"', 'td"'))
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "lose 2,122 transitions that were learned before" in service.log)
    assert service.stop() == 0
    with closing(open_store(str(old_directory))) as store:
        assert store.execute_sql("SELECT version FROM rhostream_format").fetchall() == [
            (FORMAT_VERSION,)
        ]
        assert_figures(AgentHarness(recover_agent(store, "td").state), EXPECTED["td"]["opened"])


def test_a_store_whose_count_of_missing_steps_passed_64_bits_opens(start_service, tmp_path):
    """Eleven devices had each sent one transition, with nanoseconds as its seq."""
    data = shutil.copytree(DATA_DIRECTORY / "format-1-clock-seq", tmp_path / "old")
    assert run_cli("snapshot", "save", "--data", data).returncode == 0
    service = start_service(TABULAR_SETTINGS, data=data)
    assert service.wait_for_transitions("plain", 11)["cumulative_reward"] == 22
    assert json.loads(service.request_path("/api/agents")[1])[0]["missing"] == 2**63 - 1
    assert service.stop() == 0
    assert run_cli("snapshot", "reset", "plain", "--data", data).returncode == 0


def test_migrated_counts_are_used_until_as_many_raw_transitions_have_arrived(old_directory):
    with closing(open_store(str(old_directory), create=False)) as store:
        agent = recover_agent(store, "model-based-bins.stopped").state.agent
    migrated_count = agent.statistics.transition_count
    rows = generate_example_transitions(3000)
    rows.state, rows.next_state = np.random.default_rng(0).random(
        (2, 3000, len(agent.problem.fields))
    )
    for row_slice, is_regression_expected in (
        (slice(migrated_count - 100), False),
        (slice(migrated_count - 100, None), True),
    ):
        agent.apply_transitions(rows[row_slice], is_frozen=False)
        agent.planning.update_plan(PlanType.EVALUATION)
        assert agent.learner.has_linear_policy(PlanType.EVALUATION) == is_regression_expected
