"""Changing the bins, fields, algorithm or discount of an agent that has learned."""

import json
import re
import signal

import msgpack
import numpy as np
import pytest

import rhostream as sdk
from rhostream.core.relearning import DataLossError, RelearningJob
from rhostream.settings.agents import parse_agent_settings
from rhostream.storage.encoding import unpack_entry
from support.harness import AgentHarness, make_transitions
from support.servers import get_error_line, run_cli, wait_until
from support.streams import assert_report_matches

ACTIONS = ["off", "on"]


def make_binned_state(bin_count):
    return {"x": {"min": 0, "max": 1, "bins": bin_count}}


def format_settings(algorithm, bins, extra_lines=""):
    field = f"state.x = {{ min = 0, max = 1, bins = {bins} }}"
    return f'[agents.a]\nalgorithm = "{algorithm}"\nactions = 2\n{field}\n{extra_lines}'


def generate_columns(row_count, seed=0):
    rng = np.random.default_rng(seed)
    path = rng.random(row_count + 1)
    actions = rng.integers(2, size=row_count)
    return path[:-1], actions, rng.normal(actions * np.sin(9 * path[:-1])), path[1:]


def train_local_agent(algorithm, bins, *recordings):
    agent = sdk.make_agent(algorithm, state=make_binned_state(bins), actions=2)
    for index, columns in enumerate(recordings):
        agent.observe_many(*columns, source=str(index))
    return agent


def send_columns(service, columns):
    with sdk.connect_sync("a", service.broker_url) as agent:
        agent.observe_many(*columns)


def reload_settings(service, settings):
    service.config_path.write_text(settings)
    service.process.send_signal(signal.SIGHUP)


@pytest.mark.parametrize(
    ("store", "reload_method", "algorithm"),
    [("sqlite", "SIGHUP", "model-based"), ("postgres", "restart", "sarsa")],
)
def test_relearned_agent_equals_one_created_with_the_new_settings(
    request, start_service, store, reload_method, algorithm
):
    data = request.getfixturevalue("postgres").url if store == "postgres" else None
    service = start_service(format_settings("r-learning", 4), data=data)
    columns = generate_columns(50_000)
    send_columns(service, columns)
    if reload_method == "SIGHUP":
        reload_settings(service, format_settings(algorithm, 16))
    else:
        service.kill()
        service.config_path.write_text(format_settings(algorithm, 16))
        service.start()
    wait_until(lambda: "has relearned" in service.log)
    assert_report_matches(service.get_report("a"), train_local_agent(algorithm, 16, columns))
    service.kill()
    assert_report_matches(
        service.start().get_report("a"), train_local_agent(algorithm, 16, columns)
    )
    assert service.log.count("has relearned") == 1

    backup = sdk.load_agent(re.search(r"it is saved in (.*)", service.log)[1])
    np.testing.assert_array_equal(backup.values, train_local_agent("r-learning", 4, columns).values)


def test_old_policy_serves_during_relearning_and_no_transition_is_lost(
    start_service, connect_device
):
    service = start_service(format_settings("q-learning", 4, "history = 3e6\n"))
    columns = generate_columns(1_000_000)
    send_columns(service, columns)
    client = connect_device(service.broker_port, "rhostream/a/action/#")
    later_columns = generate_columns(200_000, 1)
    sent_count = 0
    tiled_settings = format_settings("sarsa", 4, 'history = 3e6\nmode = "live"').replace(
        "bins", "tiles"
    )
    with sdk.connect_sync("a", service.broker_url) as agent:
        reload_settings(service, tiled_settings)
        wait_until(lambda: service.get_metric("relearning_ratio") is not None)
        interim_reply_count = 0
        while (report := service.get_report("a"))["algorithm"] == "q-learning":
            client.publish_message("rhostream/a/step/d", {"state": 0.5, "terminated": True})
            client.receive_message()
            interim_reply_count += 0 < (report["relearning"] or 0) < 1
            agent.observe_many(*(column[sent_count : sent_count + 100] for column in later_columns))
            sent_count = min(sent_count + 100, len(later_columns[0]))
    assert interim_reply_count > 0
    expected = sdk.make_agent("sarsa", state={"x": {"min": 0, "max": 1, "tiles": 4}}, actions=2)
    expected.observe_many(*columns)
    expected.observe_many(*(column[:sent_count] for column in later_columns), source="second")
    report = service.wait_for_transitions("a", 1_000_000 + sent_count)
    assert (report["rho"], report["rho_iterate"]) == (expected.rho, expected.rho_iterate)


def test_data_loss_is_reported_and_requires_accept_loss(start_service):
    limit_line = "history = 400\n"
    columns = generate_columns(1000)
    service = start_service(format_settings("r-learning", 4, limit_line))
    send_columns(service, columns)
    reload_settings(service, format_settings("r-learning", 8, limit_line))
    wait_until(lambda: "the new settings are refused" in service.log)
    assert "it would lose 600 transitions that have been trimmed" in service.log
    assert_report_matches(service.get_report("a"), train_local_agent("r-learning", 4, columns))
    assert service.stop() == 0
    accept_line = re.search(r'accept_loss = "\w+"', get_error_line(run_cli(*service.arguments)))[0]

    service.config_path.write_text(format_settings("r-learning", 8, limit_line + accept_line))
    service.start()
    wait_until(lambda: "has relearned" in service.log)
    report = service.wait_for_transitions("a", 1000)
    expected = train_local_agent("r-learning", 8, [column[600:] for column in columns])
    np.testing.assert_array_equal(np.array(report["values"], float), expected.values)
    reload_settings(
        service, format_settings("r-learning", 16, limit_line + accept_line)
    )  # valid for one change
    wait_until(lambda: service.log.count("the new settings are refused") == 2)


def test_relearning_is_aborted_if_the_backup_fails(start_service):
    service = start_service(format_settings("r-learning", 4))
    send_columns(service, generate_columns(100))
    (service.data_location / "snapshots").touch()
    reload_settings(service, format_settings("r-learning", 8))
    wait_until(
        lambda: "cannot relearn, and keeps its old settings" in service.request_path("/readyz")[1]
    )
    assert len(service.get_report("a")["policy"]) == 4
    (service.data_location / "snapshots").unlink()
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(service.get_report("a")["policy"]) == 8 and service.is_ready())


TWO_FIELDS = {"x": {"min": 0, "max": 1, "bins": 2}, "door": ["shut", "open"]}


def create_trained_harness(**settings):
    harness = AgentHarness(**{"states": None, "state": TWO_FIELDS, "actions": ACTIONS} | settings)
    rng = np.random.default_rng(0)
    path = [{"x": x, "door": ["shut", "open"][n % 3 == 0]} for n, x in enumerate(rng.random(61))]
    for n in range(60):
        message = {
            "state": path[n],
            "action": ACTIONS[n % 2],
            "reward": n,
            "next_state": path[n + 1],
        }
        harness.send_messages(message | ({"next_allowed": ["on"]} if n % 4 == 0 else {}))
    return harness


@pytest.mark.parametrize(
    "changes",
    [
        {"state": {"door": ["open", "ajar", "shut"], "x": {"period": 1, "bins": 5}}},
        {"state": {"x": "reading"}},
        {"actions": ["boost", "on", "off"]},
        {"algorithm": "q-learning", "discount": 0.5},
    ],
)
def test_fields_and_labels_are_matched_by_name(changes):
    harness = create_trained_harness()
    expected = create_trained_harness(**changes)
    harness.change_settings(**changes)
    np.testing.assert_array_equal(harness.values, expected.values)
    assert harness.agent.statistics.action_shares == expected.agent.statistics.action_shares
    harness.simulate_crash()
    harness.change_settings()  # reverting works, since the history still has every field
    np.testing.assert_array_equal(harness.values, create_trained_harness().values)


@pytest.mark.parametrize(
    ("changes", "expected_text", "expected_visits"),
    [
        ({"state": TWO_FIELDS | {"y": 2}}, "60 transitions that lack the field 'y'", 0),
        ({"actions": ["on"]}, "30 transitions that have a value or an action that is no", 30),
        ({"state": {"door": ["shut"]}}, "40 transitions that have a value or an action", 20),
    ],
)
def test_losses_are_counted(changes, expected_text, expected_visits):
    harness = create_trained_harness()
    with pytest.raises(DataLossError, match=expected_text) as refusal:
        harness.change_settings(**changes)
    harness.change_settings(**changes, accept_loss=re.search(r'"(\w{8})"', str(refusal.value))[1])
    assert (
        harness.agent.learner.weights.visits.sum(),
        harness.agent.statistics.transition_count,
    ) == (
        expected_visits,
        60,
    )


def test_bin_indices_convert_only_to_identical_bins():
    harness = AgentHarness(states=None, state=make_binned_state(4))
    zeros = {"state": bytes(4), "action": bytes(2), "reward": bytes(8), "next_state": bytes(4)}
    harness.send_messages(msgpack.packb(zeros | {"batch": 1, "run": "r", "seq": 0}))
    harness.change_settings(algorithm="td")
    with pytest.raises(DataLossError, match="1 transitions were sent as bin numbers"):
        harness.change_settings(state=make_binned_state(8))


def test_loss_budget_pending_step_and_in_flight_batch_survive_relearning():
    harness = AgentHarness(states=None, state=make_binned_state(4), actions=ACTIONS)
    for _ in range(1200):
        harness.send_messages(
            {"state": 0.3, "reward": 1, "baseline": "on"}, kind="step", source="d"
        )
    slack = harness.agent.guard.slack
    late_batch = harness.encode_batch(make_transitions([0.9], [0], [5], [0.9]))
    harness.change_settings(state=make_binned_state(10), actions=ACTIONS[::-1])
    assert harness.agent.guard.slack == slack > 0
    assert harness.send_messages(late_batch) == []
    harness.send_messages({"state": 0.7, "reward": 2, "baseline": "on"}, kind="step", source="d")
    assert [(r["state"]["x"], r["action"], r["reward"]) for r in harness.read_history()[-2:]] == [
        (0.9, "off", 5),
        (0.3, "on", 2),
    ]


def test_transitions_received_while_frozen_are_not_relearned():
    harness = AgentHarness()
    harness.send_messages([0, 0, 1, 0])
    harness.change_settings(mode="frozen")
    harness.send_messages([1, 0, 1, 0])
    harness.change_settings(mode="frozen", algorithm="q-learning")
    assert np.isnan(harness.values[:2, 0]).tolist() == [False, True]


def test_boolean_labels_do_not_convert_to_integer_labels():
    harness = AgentHarness(states=[False, True])
    harness.send_messages([True, 0, 1, False])
    with pytest.raises(DataLossError, match="1 transitions that have a value"):
        harness.change_settings(states=[0, 1])


def test_incompatible_transition_during_relearning_requires_accept_loss():
    harness = AgentHarness()
    settings = parse_agent_settings("a", {"states": 4, "actions": 1})
    job = RelearningJob(harness.state.history.create_snapshot(), settings)
    harness.send_messages([0, 1, 1, 0])
    job.learn_entry(unpack_entry(harness.log[0].data))
    with pytest.raises(DataLossError, match="1 transitions that came meanwhile"):
        job.build_state(harness.state)


def test_resent_batch_is_a_duplicate_even_if_now_incompatible():
    harness = AgentHarness(history=0)
    harness.send_messages(batch := harness.encode_batch(make_transitions([3], [0], [1], [3])))
    with pytest.raises(DataLossError) as refusal:
        harness.change_settings(states=2)
    harness.change_settings(states=2, accept_loss=re.search(r'"(\w{8})"', str(refusal.value))[1])
    assert (harness.send_messages(batch), harness.processor.duplicate_count) == ([], 1)


def test_source_with_pending_actions_survives_new_fields_and_labels(start_service):
    settings = '[agents.a]\nalgorithm = "random"\nactions = ["a", "b"]\nstate.x = 3\n'
    service = start_service(settings + "state.y = 2")
    state = {"x": 2, "y": 1}
    with sdk.connect_sync("a", service.broker_url) as agent:
        agent.act({"x": 0, "y": 0}, baseline="a")  # it is never observed
        action = agent.act(state, baseline="b")
        reload_settings(service, settings.replace('"a", "b"', '"b", "a"'))
        wait_until(lambda: len(agent.spaces.fields) == 1)
        agent.observe(state, action, 7, state)
        for _ in range(2500):
            agent.observe(1, agent.act(1, baseline="a"), 1, 1)
    assert service.wait_for_transitions("a", 2501)["unrewarded"] == 1
    first_record = json.loads(service.request_path("/api/agents/a/history")[1])["records"][0]
    assert (first_record["action"], first_record["chosen_by"], first_record["state"]) == (
        "b",
        "baseline",
        {"x": 2},
    )
