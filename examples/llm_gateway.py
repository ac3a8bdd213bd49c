"""A SimPy model of an overloaded LLM gateway, as a simulator that plugs in to rhostream.

Requests come from a CSV trace with the columns TIMESTAMP, ContextTokens and GeneratedTokens.
An admitted request earns 1, and each second that a request waits for a slot costs `waiting_cost`.

`python llm_gateway.py TRACE.csv [STEPS]` trains on the first half, and evaluates on the second.
"""

import csv
import itertools
import sys
from datetime import datetime
from pathlib import Path

import gymnasium
import numpy as np
import simpy

import rhostream

SHED, ADMIT = range(2)
MAX_QUEUE_LENGTH = 24


def read_trace(path):
    """Return (interarrival seconds, service seconds) for each request except the last."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    arrival_times = [datetime.fromisoformat(row["TIMESTAMP"]).timestamp() for row in rows]
    service_times = [
        int(row["ContextTokens"]) / 5000 + int(row["GeneratedTokens"]) / 50 for row in rows
    ]
    return list(zip(np.diff(arrival_times).tolist(), service_times, strict=False))


class LlmGateway(gymnasium.Env):
    """A gateway whose state is the number of requests that are queued or in service.

    It cycles through the part of the trace between the fractions `start` and `end`.
    """

    action_labels = ("shed", "admit")
    state_names = ("inside",)

    def __init__(self, trace, start=0.0, end=1.0, slots=16, waiting_cost=0.1):
        requests = read_trace(trace)
        self.requests = requests[int(start * len(requests)) : int(end * len(requests))]
        self.slot_count = slots
        self.capacity = slots + MAX_QUEUE_LENGTH
        self.waiting_cost = waiting_cost
        self.observation_space = gymnasium.spaces.Discrete(self.capacity + 1)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.simulation = simpy.Environment()
        self.backend = simpy.Resource(self.simulation, self.slot_count)
        self.arrivals = itertools.cycle(self.requests)
        self.request_count = 0
        self.waiting_seconds = 0.0
        self.last_update_time = 0.0
        return self.request_count, self._get_info()

    def step(self, action):
        interarrival_seconds, service_seconds = next(self.arrivals)
        is_admitted = action == ADMIT and self.request_count < self.capacity
        if is_admitted:
            self.request_count += 1
            self.simulation.process(self._serve_request(service_seconds))
        self.simulation.run(self.simulation.timeout(interarrival_seconds))
        self._accumulate_waiting_time()
        reward = is_admitted - self.waiting_cost * self.waiting_seconds
        self.waiting_seconds = 0.0
        return self.request_count, float(reward), False, False, self._get_info()

    def _serve_request(self, service_seconds):
        with self.backend.request() as slot:
            yield slot
            yield self.simulation.timeout(service_seconds)
        self._accumulate_waiting_time()
        self.request_count -= 1

    def _accumulate_waiting_time(self):
        queue_length = max(0, self.request_count - self.slot_count)
        self.waiting_seconds += queue_length * (self.simulation.now - self.last_update_time)
        self.last_update_time = self.simulation.now

    def _get_info(self):
        return {"action_mask": np.array([1, self.request_count < self.capacity], np.int8)}


def evaluate_policy(env, should_admit):
    """Return the mean reward of the predicate `should_admit(state)` over one pass of the trace."""
    state, _ = env.reset()
    total_reward = 0.0
    for _ in env.requests:
        state, reward, *_ = env.step(int(should_admit(state)))
        total_reward += reward
    return total_reward / len(env.requests)


def run_experiment(trace, step_count=100_000, seed=0):
    """Train an agent, and return the held-out mean reward of its policy and of two baselines."""
    train_env = LlmGateway(trace, end=0.5)
    test_env = LlmGateway(trace, start=0.5)
    agent = rhostream.make_agent(states=train_env.capacity + 1, actions=2, seed=seed)
    state, info = train_env.reset()
    for _ in range(step_count):
        action = agent.act(state, allowed=info["action_mask"])
        next_state, reward, _, _, info = train_env.step(action)
        agent.observe(state, action, reward, next_state, next_allowed=info["action_mask"])
        state = next_state
    reward_by_threshold = {
        threshold: evaluate_policy(test_env, threshold.__gt__)
        for threshold in range(test_env.slot_count - 4, test_env.capacity)
    }
    best_threshold = max(reward_by_threshold, key=reward_by_threshold.get)
    return {
        "admit everyone": evaluate_policy(test_env, lambda state: True),
        f"the best threshold, below {best_threshold}": reward_by_threshold[best_threshold],
        "learned": evaluate_policy(test_env, lambda state: agent.greedy(state) == ADMIT),
    }


if __name__ == "__main__":
    for policy_name, reward in run_experiment(sys.argv[1], *map(int, sys.argv[2:])).items():
        print(f"{policy_name:30} {reward:.4f}")
