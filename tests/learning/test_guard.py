"""The loss limit and its leases, in process, through the SDK and for devices."""

import itertools
import signal
from collections import deque
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream.core.leases import LeaseAllocator
from rhostream_agents.transitions import BY_BASELINE
from support.harness import AgentHarness, make_transitions
from support.servers import run_cli as run_cli
from support.servers import wait_until
from support.streams import compute_max_shortfall


def act_and_observe(agent, step_count, get_reward=lambda action: 1 - action):
    """Run `step_count` steps with action 0 as the baseline, and return the actions."""
    actions = []
    for _ in range(step_count):
        actions.append(agent.act(0, baseline=0))
        agent.observe(0, actions[-1], get_reward(actions[-1]), 0)
    return actions


def test_per_step_allowance_permits_learning_when_baseline_earns_zero():
    relative_agent, per_step_agent = (
        rhostream.make_agent(states=1, actions=2, seed=0, max_loss=max_loss)
        for max_loss in (0.02, {"per_step": 0.01})
    )
    assert sum(act_and_observe(relative_agent, 8000, get_reward=int)) == 0
    assert (
        np.mean(act_and_observe(per_step_agent, 8000, get_reward=int)[-2000:]) > 0.85
    )  # the maximum share is 0.95


def make_primed_agent(**settings):
    """Return a guarded random agent that has observed the minimum reward once."""
    agent = rhostream.make_agent("random", states=1, actions=2, seed=0, **settings)
    act_and_observe(agent, 40)
    act_and_observe(agent, 1, get_reward=lambda action: 0)
    return agent


def test_loss_limit_holds_when_many_acts_precede_their_observes():
    agent = make_primed_agent()
    actions = []
    for _ in range(150):
        batch = np.array([agent.act(0, baseline=0) for _ in range(200)])
        agent.observe_many(0 * batch, batch, 1 - batch, 0 * batch)
        actions += batch.tolist()
    assert 0.01 < np.mean(actions) <= 0.02


def test_loss_limit_holds_when_bad_action_is_never_rewarded():
    clock = itertools.count()
    agent = make_primed_agent(reward_timeout=5, default_reward=None, clock=lambda: next(clock) / 4)
    actions = []
    for _ in range(30_000):
        decision = agent.decide(0, baseline=0)
        actions.append(decision.action)
        if decision.action == 0:
            decision.reward(1)
    assert 0.01 < np.mean(actions) <= 0.02


@pytest.mark.parametrize("reports_bad_action", [True, False])
def test_loss_limit_holds_for_fleet_of_slow_devices(reports_bad_action):
    bench = AgentHarness(algorithm="random", seed=0)
    last_actions = {}
    actions = []
    for reward in [1] * 40 + [0]:
        bench.send_messages(
            {"state": 0, "baseline": 0, "reward": reward}, source="first", kind="step"
        )
    for cycle, index in itertools.product(range(60), range(300)):
        bench.now = cycle * 3000 + index * 10
        message = {"state": 0, "baseline": 0}
        if index in last_actions and (reports_bad_action or not last_actions[index]):
            message["reward"] = 1 - last_actions[index]
        last_actions[index] = bench.send_messages(message, source=str(index), kind="step")[0][
            "action"
        ]
        actions.append(last_actions[index])
    assert 0.01 < (np.cumsum(actions) / np.arange(1, len(actions) + 1)).max() <= 0.02


def sample_reward(action, rng):
    """Return 1 for the baseline. Action 1 earns 1.2, or fails with probability 0.5: None."""
    return 1 if action == 0 else 1.2 if rng.random() < 0.5 else None


@pytest.mark.parametrize("algorithm", [None, "random"])
@pytest.mark.parametrize("state_count", [1, 50])
def test_loss_limit_holds_when_caller_skips_observe_after_failure(algorithm, state_count):
    agent = rhostream.make_agent(algorithm, states=state_count, actions=2, seed=0)
    rng = Random(0)
    rewards = []
    for _ in range(30_000):
        action = agent.act(state := rng.randrange(state_count), baseline=0)
        rewards.append(sample_reward(action, rng))
        if rewards[-1] is not None:
            agent.observe(state, action, rewards[-1], rng.randrange(state_count))
    assert compute_max_shortfall([reward or 0 for reward in rewards], 1, start_step=0) <= 0.02
    assert rewards[:-4000].count(None) <= agent.unrewarded <= rewards.count(None)
    assert agent.unrewarded > 50


def test_loss_limit_holds_through_sdk_and_every_failure_is_counted(start_service, mosquitto):
    service = start_service(
        '[agents.a]\nalgorithm = "random"\nstates = 1\nactions = 2\n', mosquitto.url
    )
    rng = Random(0)
    rewards = []
    with rhostream.connect_sync("a", mosquitto.url, seed=0) as agent:
        for _ in range(20_000):
            rewards.append(sample_reward(action := agent.act(0, baseline=0), rng))
            if rewards[-1] is not None:
                agent.observe(0, action, rewards[-1], 0)
    assert compute_max_shortfall([reward or 0 for reward in rewards], 1, start_step=0) <= 0.02
    report = service.wait_for_transitions("a", 20_000 - rewards.count(None))
    assert (report["unrewarded"], report["missing"]) == (rewards.count(None), 0)
    assert service.get_metric("unrewarded_total") == rewards.count(None) > 50


def test_pending_steps_do_not_force_a_commit_per_step(start_service, mosquitto):
    service = start_service("[agents.a]\nstates = 1\nactions = 2\n", mosquitto.url)
    with rhostream.connect_sync("a", mosquitto.url, seed=0) as agent:
        pending_actions = deque(agent.act(0, baseline=0) for _ in range(500))
        for _ in range(10_000):
            agent.observe(0, action := pending_actions.popleft(), 1 + action / 4, 0)
            pending_actions.append(agent.act(0, baseline=0))
    assert service.get_metric("commit_seconds_count") < 2500


def test_round_robin_fleet_is_not_charged_for_pending_steps():
    agent = rhostream.make_agent("random", states=7, actions=2, seed=0)
    pending_actions = [agent.act(source_index % 7, baseline=0) for source_index in range(3000)]
    for source_index in list(range(3000)) * 6:
        agent.observe(source_index % 7, pending_actions[source_index], 1, source_index % 7)
        pending_actions[source_index] = agent.act(source_index % 7, baseline=0)
    assert agent.unrewarded == 0
    assert sum(pending_actions) > 50


@pytest.mark.parametrize("interval_seconds", [0.001, 5])
def test_loss_limit_holds_when_device_crashes_and_changes_source_name(interval_seconds):
    bench = AgentHarness(algorithm="random", seed=0)
    rng = Random(0)
    rewards = [None]
    crash_count = 0
    for step_index in range(15_000):
        bench.now = step_index * interval_seconds
        message = {"state": 0, "baseline": 0} | ({"reward": rewards[-1]} if rewards[-1] else {})
        rewards.append(
            sample_reward(
                bench.send_messages(message, source=str(crash_count), kind="step")[0]["action"], rng
            )
        )
        crash_count += rewards[-1] is None
        if step_index % 3000 == 0:
            bench.simulate_crash()
            bench.write_snapshot()
    assert compute_max_shortfall([reward or 0 for reward in rewards[1:]], 1, start_step=0) <= 0.02
    bench.now += 601
    bench.send_messages()
    bench.simulate_crash()
    assert (
        bench.agent.missing_rewards.total_missing == crash_count + (rewards[-1] is not None) > 150
    )


def test_expired_lease_is_charged():
    bench = AgentHarness(algorithm="random")
    ones = np.ones(5000)
    rows = make_transitions(*[0 * ones] * 2, ones, 0 * ones, flags=BY_BASELINE * ones)
    bench.send_messages(bench.encode_batch(rows))
    assert bench.processor.renew_lease("s", "r", stored_count=5000, now=0).steps > 0
    slack = bench.agent.guard.slack
    bench.now = 3601
    bench.send_messages()
    bench.simulate_crash()
    assert bench.agent.guard.slack == pytest.approx(slack - 1.02, abs=1e-6)


def test_baseline_guards_only_the_source_that_sends_it(start_service, mosquitto, connect_device):
    service = start_service(
        '[agents.a]\nalgorithm = "random"\nstates = 1\nactions = 2\n', mosquitto.url
    )
    client = connect_device(mosquitto.port, "rhostream/a/action/#", "rhostream/a/error/#")

    def send_step(source, **keys):
        client.publish_message(f"rhostream/a/step/{source}", {"state": 0, **keys})
        return client.receive_json()

    with rhostream.connect_sync("a", mosquitto.url) as agent_before_restart:
        assert {send_step("trial", baseline=0)["action"] for _ in range(20)} == {0}
        assert "baseline: is missing" in send_step("trial")["message"]
        assert {send_step("other")["action"] for _ in range(40)} == {0, 1}
        agent_before_restart.act(0)
        agent_before_restart.observe(0, 0, 1, 0)
        agent_before_restart.flush()
        assert {agent_before_restart.act(0) for _ in range(40)} == {0, 1}
    service.kill()
    service.start()
    with rhostream.connect_sync("a", mosquitto.url) as agent_after_restart:
        assert {agent_after_restart.act(0) for _ in range(40)} == {0, 1}
    report = service.get_report("a")
    assert (report["mode"], report["acting"], report["earnings"]["learner"]) == (
        "live",
        "learner",
        1,
    )


def test_guarded_mode_requires_baseline_from_every_source():
    assert (
        AgentHarness(mode="guarded").send_messages({"state": 0}, kind="step")[0]["reason"]
        == "missing_key"
    )


def test_leases_never_exceed_the_affordable_total():
    leases = LeaseAllocator()
    assert leases.renew_lease("idle", budget_steps=50, stored_count=0, now=0) == 0
    assert (
        sum(leases.renew_lease(str(n), budget_steps=50, stored_count=250, now=0) for n in range(20))
        == 50
    )
    assert leases.expire_leases(now=3000) == []
    assert leases.expire_leases(now=4000) == list("012345")
    assert leases.renew_lease("later", budget_steps=50, stored_count=250, now=4000) == 25


def test_source_that_sent_a_baseline_must_keep_sending_one():
    agent = rhostream.make_agent(states=1, actions=2)
    agent.act(0)
    assert agent.act(0, baseline=1) == 1
    with pytest.raises(rhostream.Refusal, match=r"baseline: is missing.* guarded"):
        agent.act(0)
    with pytest.raises(rhostream.Refusal, match="not among those allowed"):
        agent.act(0, allowed=[0], baseline=1)


def test_learner_stays_within_its_lease_during_outage(start_service, mosquitto):
    service = start_service(
        '[agents.a]\nalgorithm = "random"\nstates = 1\nactions = 2\n', mosquitto.url
    )
    with rhostream.connect_sync("a", mosquitto.url, seed=0) as agent:
        actions = act_and_observe(agent, 20_000)
        assert 0.002 * len(actions) < sum(actions) <= 0.02 * len(actions)
        while not actions[-1]:
            actions += act_and_observe(agent, 1)
        service.kill()
        actions += act_and_observe(agent, 5000)
        assert sum(actions) <= 0.02 * (len(actions) - 5000)
        service.start()
        for _ in range(100):  # until the randomly assigned learner steps narrow the interval
            actions += act_and_observe(agent, 1000)
            agent.flush()
            if np.ptp(service.wait_for_transitions("a", len(actions))["advantage_interval"]) < 0.45:
                break
    report = service.wait_for_transitions("a", len(actions))
    assert report["mode"] == "guarded"
    assert report["advantage_verdict"] == "worse than your rule"
    low, high = report["advantage_interval"]
    assert low - 0.1 < -0.5 < high + 0.1
    assert report["earnings"]["baseline"] == pytest.approx(1, abs=0.02)
    assert report["cumulative_advantage"] == pytest.approx(-sum(actions), rel=0.1)
    assert service.get_metric("cumulative_advantage") == report["cumulative_advantage"]
    assert service.get_metric("actor_reward_rate", actor="learner") == pytest.approx(0.5, abs=0.1)
    assert "worse than your rule" in run_cli("status", "--http", service.http_address).stdout


def test_sighup_changes_mode_and_rejects_invalid_settings(start_service, mosquitto):
    agent_table = "[agents.a]\nstates = 2\nactions = 2\n"
    service = start_service(agent_table + 'mode = "shadow"', mosquitto.url)

    def reload_config(config_text, log_message):
        previous_count = service.log.count(log_message)
        service.config_path.write_text(config_text)
        service.process.send_signal(signal.SIGHUP)
        wait_until(lambda: service.log.count(log_message) > previous_count)

    with rhostream.connect_sync("a", mosquitto.url) as agent:
        assert act_and_observe(agent, 3000) == [0] * 3000
        agent.observe_many([0] * 50, [1] * 50, [7] * 50, [0] * 50)
        agent.flush()
        values = service.get_report("a")["values"]
        reload_config(
            agent_table + 'mode = "frozen"\n[agents.b]\nstates = 1\nactions = 1', "reloaded"
        )
        wait_until(lambda: agent.act(0, baseline=0) == 1)
        assert set(act_and_observe(agent, 500)) == {1}
        assert {agent.act(1, baseline=0) for _ in range(30)} == {0}  # state 1 is unvisited
    assert service.wait_for_transitions("a", 3550)["values"] == values
    assert service.get_report("b")["transitions"] == 0
    reload_config(agent_table + 'mode = "alive"', "must be one of live, guarded")
    reload_config(agent_table.replace("actions = 2", "actions = 1"), "no longer declared")
    assert service.get_metric("mode", agent="a", mode="frozen") == 1
    reload_config(agent_table + 'mode = "live"', "reloaded")
    assert service.get_report("b") == {}
    service.kill()
    assert service.start().wait_for_transitions("a", 3550)["values"] == values


@pytest.mark.parametrize("declaration", ["reading", {"min": 0, "max": 1, "bins": 4}])
def test_rounded_reading_in_observe_still_counts_for_guard(declaration):
    agent = rhostream.make_agent("random", state={"x": declaration}, actions=2)
    rng = Random(0)
    for reading in (rng.random() for _ in range(1500)):
        agent.observe(round(reading, 6), agent.act(reading, baseline=0), 1, reading)
    assert agent.transitions == 1500
    assert agent._agent.guard.experiment.estimator.step_count > 1400
