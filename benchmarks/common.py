"""The benchmarks' command line, result tables, process pool and tabular simulation."""

import argparse
import multiprocessing
import re
import sys
from bisect import bisect
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple, Self

import numpy as np

import rhostream
from rhostream_envs.loading import make_env
from rhostream_envs.model import Model, model_of
from rhostream_envs.solver import compute_gain, solve

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
IMAGE_DIRECTORY = DOCS_DIRECTORY / "img"


def run_in_parallel(function, jobs, isolate_jobs=False):
    """Return `function(*job)` for each of `jobs`, computed in a process pool.

    If `isolate_jobs` is true, each job runs in a new process.
    """
    with multiprocessing.Pool(maxtasksperchild=1 if isolate_jobs else None) as pool:
        return pool.starmap(function, jobs, chunksize=1)


class Table:
    """A result table, which prints as Markdown."""

    def __init__(self, headings, rows):
        self.headings = headings
        self.rows = list(rows)

    def __str__(self):
        lines = self.headings, ["---"] * len(self.headings), *self.rows
        return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def run_parts(parts):
    """Run the parts that the command line names, or all of `parts`, and print their tables.

    A part is a function that returns a `Table` or None. The function `measure_x` is the part `x`.
    """
    parts_by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    module_name = sys.modules["__main__"].__spec__.name.split(".")[1]
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module_name}")
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts_by_name)}")
    parser.add_argument("--write", action="store_true", help="put the tables into the docs")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.parts) - parts_by_name.keys():
        parser.error(f"there is no part {min(unknown_names)!r}")
    for name in arguments.parts or parts_by_name:
        print(f"## {name}\n", flush=True)
        if table := parts_by_name[name]():
            print(table, flush=True)
            if arguments.write:
                write_table(f"<!-- benchmarks.{module_name} {name} -->\n", table)


def write_table(marker, table):
    """Replace the table that follows the comment `marker` in the docs with `table`."""
    pattern = re.compile(re.escape(marker) + r"(\n(\|.*\n)+)?")
    for page in DOCS_DIRECTORY.glob("*.md"):
        if marker in (text := page.read_text()):
            page.write_text(pattern.sub(lambda _: f"{marker}\n{table}", text))


class OutcomeDistribution(NamedTuple):
    """The outcomes of one state-action pair."""

    cumulative_probabilities: list[float]  # without the final 1
    next_states: list[int]
    rewards: list[float]


class SolvedTask(NamedTuple):
    model: Model
    optimum: float
    outcomes: dict[int, OutcomeDistribution]  # by state-action pair index
    masks: list[np.ndarray | None]  # by state; None if every action is allowed


@cache
def solve_task(name, arguments=()) -> SolvedTask:
    """Build and solve the model of the task `name`. `arguments` holds (key, value) pairs."""
    model = model_of(make_env(name, **dict(arguments)))
    outcomes = {}
    for pair_index in np.unique(model.pair_index).tolist():
        rows = np.flatnonzero(model.pair_index == pair_index)
        outcomes[pair_index] = OutcomeDistribution(
            cumulative_probabilities=np.cumsum(model.probability[rows])[:-1].tolist(),
            next_states=model.next_state[rows].tolist(),
            rewards=model.reward[rows].astype(float).tolist(),
        )
    masks = [None if row.all() else row.astype(np.int8) for row in model.allowed]
    return SolvedTask(model=model, optimum=solve(model).optimum, outcomes=outcomes, masks=masks)


class TabularRun:
    """An agent that acts and learns on transitions sampled directly from a task's model.

    The agent is configured with only the numbers of states and actions. `task` holds the arguments
    of `world`. The agent observes each reward multiplied by `scale`, plus `shift`.
    """

    def __init__(self, task, seed, scale=1.0, shift=0.0, **settings):
        self.switch_task(task)
        state_count, self.action_count = self.model.allowed.shape
        defaults = {"states": state_count, "actions": self.action_count, "seed": seed}
        self.agent = rhostream.make_agent(**defaults | settings)
        self.rng = Random(f"world {seed}")
        self.scale = scale
        self.shift = shift
        self.state = self.rng.choices(range(state_count), self.model.initial_distribution)[0]
        self.step_count = 0
        self.total_reward = 0.0  # the total, neither scaled nor shifted

    def switch_task(self, task):
        """Switch to the dynamics of `task`, keeping the agent and the current state."""
        solved_task = solve_task(*task)
        self.model: Model = solved_task.model
        self.optimum = solved_task.optimum
        self.outcomes = solved_task.outcomes
        self.masks = solved_task.masks

    def run_until(self, step_count) -> Self:
        """Run until `step_count` steps have been taken in total."""
        agent = self.agent
        state = self.state
        masks = self.masks
        for _ in range(step_count - self.step_count):
            action = agent.act(state, masks[state])
            outcomes = self.outcomes[state * self.action_count + action]
            index = bisect(outcomes.cumulative_probabilities, self.rng.random())
            next_state = outcomes.next_states[index]
            reward = outcomes.rewards[index] * self.scale + self.shift
            agent.observe(state, action, reward, next_state, next_allowed=masks[next_state])
            self.total_reward += outcomes.rewards[index]
            state = next_state
        self.state = state
        self.step_count = step_count
        return self

    @property
    def gain(self):
        """The exact gain of the agent's greedy policy."""
        return compute_gain(self.model, self.agent.greedy_actions())

    @property
    def relative_gain(self):
        """The greedy policy's gain divided by the optimal gain."""
        return self.gain / self.optimum
