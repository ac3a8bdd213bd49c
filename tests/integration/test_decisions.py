import heapq
import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import rhostream
from rhostream_envs.model import model_of
from rhostream_envs.solver import compute_gain
from support.servers import wait_until

BANDIT_SETTINGS = {"algorithm": "q-learning", "discount": 0, "states": 5, "actions": 1}
SETTINGS = '[agents.a]\nalgorithm = "q-learning"\ndiscount = 0\nstates = 5\nactions = ["go"]\n'


async def test_rewards_from_any_thread_in_any_order_are_credited_once(start_service, mosquitto):
    service = start_service(SETTINGS, mosquitto.url)
    async with rhostream.connect("a", mosquitto.url) as agent:
        first, second, third = (agent.decide(state) for state in (1, 2, 3))
        assert (first.action, first.probability) == ("go", 1)
        assert third.reward(30)
        thread = threading.Thread(target=first.reward, args=[10])
        thread.start()
        thread.join()
        assert second.reward(20)
        assert not second.reward(999)
    report = service.wait_for_transitions("a", 3)
    assert report["values"] == [[None], [10], [20], [30], [None]]
    assert report["cumulative_reward"] == 60


@pytest.mark.parametrize(("default_reward", "expected_value"), [(-1, -1), (None, None)])
def test_timed_out_decision_gets_the_default_reward(default_reward, expected_value):
    clock = FakeClock()
    agent = rhostream.make_agent(
        **BANDIT_SETTINGS, reward_timeout=5, default_reward=default_reward, clock=clock
    )
    expired_decision = agent.decide(0)
    clock.now = 2
    agent.decide(1).reward(8)
    assert agent.transitions == 0
    clock.now = 6
    agent.decide(2)
    assert not expired_decision.reward(100)
    assert agent.timed_out == 1
    assert [None if q != q else q for q in agent.values[:2, 0]] == [expected_value, 8]
    assert agent.reward_rate == (2 if default_reward is None else 7 / 6)


def test_decision_copies_a_mutable_state():
    agent = rhostream.make_agent(**BANDIT_SETTINGS)
    state = {"state": 1}
    decision = agent.decide(state)
    state["state"] = 2
    agent.decide(state)
    with pytest.raises(rhostream.Refusal, match="reward: nan"):
        decision.reward(float("nan"))
    assert decision.reward(4)
    assert agent.values[1, 0] == 4


def test_baseline_acts_and_transitions_are_buffered_without_a_service(start_service, mosquitto):
    with rhostream.connect_sync("a", mosquitto.url, wait=False, buffer=10) as agent:
        for index in range(15):
            decision = agent.decide(index % 5, baseline="go")
            assert decision.action == "go"
            decision.reward(1)
        assert (agent.unconfirmed, agent.dropped) == (10, 4)
        service = start_service(SETTINGS, mosquitto.url)
        wait_until(lambda: agent.unconfirmed == 0)
    report = service.wait_for_transitions("a", 11)
    assert (report["missing"], report["mode"]) == (4, "guarded")


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


def route_requests(agent, clock, call_backend, step_count=6000, **options):
    """Route one request per second, report each cost after its delay, and return the actions."""
    reward_heap = []
    actions = []
    for index in range(step_count):
        clock.now = index
        while reward_heap and reward_heap[0][0] <= index:
            _, _, decision, cost = heapq.heappop(reward_heap)
            assert decision.reward(-cost)
        decision = agent.decide(index % 3, **options)
        actions.append(decision.action)
        cost, delay = call_backend(decision.action)
        heapq.heappush(reward_heap, (index + delay, index, decision, cost))
    return np.array(actions)


@pytest.mark.parametrize("algorithm", ["model-based", "r-learning", "q-learning", "actor-critic"])
@pytest.mark.parametrize("hang_probability", [1.0, 0.6])
def test_hanging_backend_is_avoided_without_imputing_rewards(algorithm, hang_probability):
    clock = FakeClock()
    rng = Random(0)
    agent = rhostream.make_agent(algorithm, states=3, actions=2, seed=0, clock=clock)

    def call_backend(action):
        return (1, 1) if action == 0 else (0.5, math.inf if rng.random() < hang_probability else 1)

    actions = route_requests(agent, clock, call_backend)
    assert actions[3000:].mean() < 0.1  # exploration alone takes 0.05
    assert [agent.greedy(state) for state in range(3)] == [0, 0, 0]
    assert -1 <= agent.reward_rate < -0.9
    assert agent.transitions + agent.unrewarded > 5900
    assert agent.unrewarded == agent.timed_out > 0
    if hang_probability == 1 and algorithm != "actor-critic":
        assert np.isnan(agent.values[:, 1]).all()


@pytest.mark.parametrize("delay", [120, math.inf])
def test_guard_limits_traffic_to_a_hanging_backend(delay):
    clock = FakeClock()
    agent = rhostream.make_agent(states=3, actions=2, seed=0, clock=clock)
    actions = route_requests(
        agent, clock, lambda a: (120, delay) if a else (1, 1), 20_000, baseline=0
    )
    assert 0 < actions.mean() < 0.005


def test_rewards_missing_at_random_change_neither_policy_nor_rho():
    clock = FakeClock()
    rng = Random(0)
    env = rhostream.make_env("access-control")
    agent = rhostream.make_agent(env="access-control", seed=0, clock=clock)
    state, _ = env.reset(seed=0)
    for clock.now in range(30_000):
        decision = agent.decide(state)
        state, reward, *_ = env.step(decision.action)
        if rng.random() > 0.1:
            decision.reward(reward)
    policy = np.array([agent.greedy([s // 4, s % 4]) == "accept" for s in range(44)], int)
    assert compute_gain(model_of(env), policy) > 0.99 * 3.734421
    assert agent.rho == pytest.approx(3.734421, rel=0.03)
    assert agent.rho_settled


@pytest.mark.parametrize("lag", [0, 1, 100])
def test_a_system_with_steps_of_15_minutes_loses_no_reward(monkeypatch, lag):
    """Each reward comes when `lag` further decisions have been made."""
    clock = FakeClock()
    monkeypatch.setattr(time, "monotonic", clock)
    agent = rhostream.make_agent(**BANDIT_SETTINGS)
    decisions = []
    for index in range(301 + lag):
        decisions.append(agent.decide(index % 5))
        clock.now += 900
        if lag <= index < 300 + lag:
            assert decisions[index - lag].reward(-3)
    assert (agent.transitions, agent.reward_rate) == (300, -3)
    assert agent.values.tolist() == [[-3]] * 5
    assert agent.unrewarded <= lag


@pytest.mark.parametrize("is_guarded", [False, True])
def test_missing_rewards_do_not_block_later_transitions(is_guarded):
    """80 decisions a second; action 1 earns 2 against the baseline's 1."""
    clock = FakeClock()
    rng = Random(0)
    actions = []
    agent = rhostream.make_agent(states=1, actions=2, seed=0, clock=clock)
    for index in range(3 * 4800):
        clock.now = index / 80
        decision = agent.decide(0, baseline=0 if is_guarded else None)
        actions.append(decision.action)
        if rng.random() > 0.05:
            decision.reward(1 + decision.action)
        assert agent.transitions > 0.9 * index - 100
    assert np.mean(actions[-4800:]) > 0.8


def test_flush_sends_transitions_queued_behind_a_pending_decision(start_service, mosquitto):
    service = start_service(SETTINGS, mosquitto.url)
    with rhostream.connect_sync("a", mosquitto.url, clock=FakeClock()) as agent:
        pending_decision = agent.decide(0)
        for _ in range(200):
            agent.decide(1).reward(1)
        assert agent.unconfirmed == 199  # the last decision has no next state yet
        agent.flush()
        service.wait_for_transitions("a", 199)
        assert pending_decision.reward(5)
    report = service.wait_for_transitions("a", 201)
    assert (report["values"][0], report["unrewarded"]) == ([5], 0)


def test_default_reward_applies_after_60_seconds():
    clock = FakeClock()
    agent = rhostream.make_agent(**BANDIT_SETTINGS, default_reward=-9, clock=clock)
    agent.decide(0)
    clock.now = 61
    agent.decide(1)
    assert agent.values[0, 0] == -9


def test_closing_the_connection_truncates_the_stream_without_terminating(start_service, mosquitto):
    settings = SETTINGS.replace("discount = 0", "discount = 0.5\ninitial_value = 8\nstep_size = 1")
    service = start_service(settings + "reward_range = [1, 2]", mosquitto.url)
    with rhostream.connect_sync("a", mosquitto.url) as agent:
        pending_decision = agent.decide(0)
        agent.decide(1).reward(1)
    assert not pending_decision.reward(1)
    report = service.wait_for_transitions("a", 1)
    assert report["values"][:2] == [[8], [1 + 0.5 * 8]]
    assert (report["unrewarded"], report["missing"], report["cumulative_reward"]) == (1, 0, 1)


def test_concurrent_reads_do_not_lose_transitions():
    agent = rhostream.make_agent(states=5, actions=2, seed=0)
    done = threading.Event()

    def make_decisions():
        try:
            for index in range(10_000):
                agent.decide(index % 5).reward(index % 3)
        finally:
            done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor() as pool:
            future = pool.submit(make_decisions)
            while not done.is_set():
                agent.rho, agent.values, agent.rho_interval, agent.greedy(0)
            future.result()
    finally:
        sys.setswitchinterval(interval)
    model = agent._agent.learner.state().counter.build_model(agent.spaces.problem, None)
    assert model.build_graph().visits.sum() == agent.transitions == 9999
